"""Kernels for SciPy CSR arrays, which are never densified as a whole. They work in float64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streampca.core.blocks import Block, is_sparse
from streampca.core.kernels import sparse_gram
from streampca.core.projection import Projection, Scored

# Above this share of stored values, dense products beat sparse ones.
_SPARSE_BELOW = 0.2


def holds(block: Any) -> bool:
    return is_sparse(block)


def to_dense(block: Block) -> np.ndarray:
    return block.toarray()


def join(blocks: Sequence[Block], axis: int) -> Block:
    from scipy import sparse

    return (sparse.hstack if axis else sparse.vstack)(blocks, format="csr")


def copy(block: Block) -> Block:
    return block.copy()


def take_rows(block: Block, keep: np.ndarray) -> Block:
    return block[keep]


def take_columns(block: Block, columns: np.ndarray) -> Block:
    return block[:, columns]


def stored_values(block: Block) -> np.ndarray:
    return block.data


def find_gaps(block: Block) -> Block:
    return _with_data(block, ~np.isfinite(block.data))


def find_infinity(block: Block, gaps: Block) -> tuple[int, int] | None:
    infinite = np.isinf(block.data)
    if not infinite.any():
        return None
    rows, columns = _with_data(block, infinite).nonzero()
    return int(rows[0]), int(columns[0])


def fill(block: Block, gaps: Block, values: np.ndarray) -> Block:
    return _with_data(block, np.where(gaps.data, values[block.indices], block.data))


def is_one_tile(block: Block) -> bool:
    return block.nnz < _SPARSE_BELOW * block.shape[0] * block.shape[1]


def shifted_tiles(
    block: Block, shift: np.ndarray, precision: Any, rows: int
) -> tuple[np.ndarray, Iterator[tuple[slice, Block]]]:
    if is_one_tile(block):
        tile, shift = _shifted(block, shift)
        return shift, iter([(slice(None), tile)])
    shift = shift.astype(np.result_type(block.dtype, precision))
    spans = (slice(first, first + rows) for first in range(0, block.shape[0], rows))
    return shift, ((s, np.asarray(block[s].toarray() - shift, precision)) for s in spans)


def _shifted(block: Block, mean: np.ndarray) -> tuple[Block, np.ndarray]:
    """Subtract `mean` from the fully stored columns; return the shift applied.

    Only those can have a mean that dwarfs their spread, and shifting them costs no sparsity.
    """
    full = np.bincount(block.indices, minlength=block.shape[1]) == block.shape[0]
    shift = np.where(full, mean, 0.0)
    data = block.data - shift[block.indices] if shift.any() else block.data.astype(np.float64)
    return _with_data(block, data), shift


def _with_data(block: Block, data: np.ndarray) -> Block:
    """The same pattern with other values."""
    return type(block)((data, block.indices, block.indptr), shape=block.shape)


def scale_rows(tile: Block, factors: np.ndarray) -> None:
    tile.data *= np.repeat(factors, np.diff(tile.indptr))


def gram(tile: Block) -> np.ndarray:
    return sparse_gram.gram(tile)


def column_squares(tile: Block) -> np.ndarray:
    return np.bincount(tile.indices, tile.data**2, tile.shape[1])


def precision_for(block: Block) -> type:
    return np.float64


def project(block: Block, projection: Projection) -> np.ndarray:
    return _fitted_rows(block, projection)[2]


def _fitted_rows(block: Block, projection: Projection) -> tuple[Block, np.ndarray, np.ndarray]:
    """The fitted space's rows as `y - rest`, with `y` as sparse as the block; and their scores."""
    y, shift = _shifted(block, projection.subtracted)
    rest = projection.subtracted - shift
    if projection.scaling is not None:
        y.data *= projection.scaling[y.indices]
        rest *= projection.scaling
    components = projection.components
    return y, rest, y @ np.ascontiguousarray(components.T) - components @ rest


def score(block: Block, projection: Projection) -> Scored:
    """Residuals would be dense, so the errors are differences of squared norms."""
    n_rows, width = block.shape
    components = projection.components
    y, rest, scores = _fitted_rows(block, projection)
    sums = np.ones(n_rows) @ y - n_rows * rest
    if projection.is_complete:
        return Scored(scores, np.zeros(n_rows), np.zeros(width), sums, is_exact=True)
    # (y - rest)**2 is this at the stored places, plus rest**2 everywhere.
    stored = _with_data(y, y.data * (y.data - 2 * rest[y.indices]))
    errors = stored @ np.ones(width) + rest @ rest - np.einsum("ij,ij->i", scores, scores)
    cross = scores.T @ y - np.outer(scores.sum(axis=0), rest)
    explained = (components * (2 * cross - scores.T @ scores @ components)).sum(axis=0)
    feature_errors = np.maximum(np.ones(n_rows) @ stored + n_rows * rest**2 - explained, 0)
    return Scored(scores, errors, feature_errors, sums, is_exact=False)
