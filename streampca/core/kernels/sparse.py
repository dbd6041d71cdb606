"""Kernels for SciPy CSR arrays, which are never densified as a whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streampca.core.blocks import Block, is_sparse
from streampca.core.kernels import dense, sparse_loops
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


def float_copy(block: Block) -> Block:
    return _with_data(block, dense.float_copy(block.data))


def take_rows(block: Block, keep: np.ndarray) -> Block:
    return block[keep]


def take_columns(block: Block, columns: np.ndarray) -> Block:
    return sparse_loops.take_columns(block, columns)


def stored_values(block: Block) -> np.ndarray:
    return block.data


def all_finite(block: Block) -> bool:
    return dense.all_finite(block.data)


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
        tile, shift = _shifted(block, shift, precision)
        return shift, iter([(slice(None), tile)])
    shift = shift.astype(np.result_type(block.dtype, precision))
    spans = (slice(first, first + rows) for first in range(0, block.shape[0], rows))
    return shift, ((s, np.asarray(block[s].toarray() - shift, precision)) for s in spans)


def _shifted(
    block: Block, mean: np.ndarray, precision: Any = np.float64
) -> tuple[Block, np.ndarray]:
    """Subtract `mean` from the fully stored columns; return the shift applied.

    Only those can have a mean that dwarfs their spread, and shifting them costs no sparsity.
    """
    is_full = sparse_loops.column_sums(block, power=0) == block.shape[0]
    shift = np.where(is_full, mean, 0).astype(np.result_type(block.dtype, precision))
    data = sparse_loops.shifted_values(block, shift)
    return _with_data(block, data.astype(precision, copy=False)), shift


def _with_data(block: Block, data: np.ndarray) -> Block:
    """The same pattern with other values."""
    return type(block)((data, block.indices, block.indptr), shape=block.shape)


def scale_rows(tile: Block, factors: np.ndarray) -> None:
    sparse_loops.scale_rows(tile, factors)


def gram(tile: Block) -> np.ndarray:
    return sparse_loops.gram(tile)


def times(tile: Block, narrow: np.ndarray) -> np.ndarray:
    return sparse_loops.times(tile, narrow)


def times_from_left(tile: Block, narrow: np.ndarray) -> np.ndarray:
    return sparse_loops.times_from_left(tile, narrow)


def column_sums(tile: Block, factors: np.ndarray | None) -> np.ndarray:
    if factors is None:
        return sparse_loops.column_sums(tile, power=1)
    return factors.astype(np.float64) @ tile


def column_squares(tile: Block) -> np.ndarray:
    return sparse_loops.column_sums(tile, power=2)


def row_sums(block: Block, power: int) -> np.ndarray:
    return sparse_loops.row_sums(block, power)


def precision_for(block: Block) -> type:
    return np.float64


def project(block: Block, projection: Projection) -> np.ndarray:
    return _scores(*_fitted_rows(block, projection), projection)


def _fitted_rows(block: Block, projection: Projection) -> tuple[Block, np.ndarray]:
    """The fitted space's rows as `y - rest`, with `y` as sparse as the block."""
    y, shift = _shifted(block, projection.subtracted)
    rest = projection.subtracted - shift
    if projection.scaling is not None:
        y.data *= projection.scaling[y.indices]
        rest *= projection.scaling
    return y, rest


def _scores(y: Block, rest: np.ndarray, projection: Projection) -> np.ndarray:
    return times(y, projection.components.T) - projection.components @ rest


def _stored_squares(y: Block, rest: np.ndarray) -> Block:
    """`(y - rest)**2` is this at the stored places, plus `rest**2` everywhere."""
    return _with_data(y, y.data * (y.data - 2 * rest[y.indices]))


def row_squares(block: Block, projection: Projection) -> np.ndarray:
    y, rest = _fitted_rows(block, projection)
    return _stored_squares(y, rest) @ np.ones(len(rest)) + rest @ rest


def score(block: Block, projection: Projection, known: np.ndarray | None = None) -> Scored:
    """Residuals would be dense, so the errors are differences of squared norms."""
    n_rows, width = block.shape
    components = projection.components
    y, rest = _fitted_rows(block, projection)
    own = _scores(y, rest, projection)
    scores = own if known is None else known
    sums = column_sums(y, None) - n_rows * rest
    if projection.is_complete:
        return Scored(scores, np.zeros(n_rows), np.zeros(width), sums, is_exact=True)
    stored = _stored_squares(y, rest)
    # Over whole rows the components are orthonormal, and this comes to the scores.
    along = own if known is None else 2 * own - known @ (components @ components.T)
    errors = stored @ np.ones(width) + rest @ rest - np.einsum("ij,ij->i", scores, along)
    cross = times_from_left(y, scores) - np.outer(scores.sum(axis=0), rest)
    explained = (components * (2 * cross - scores.T @ scores @ components)).sum(axis=0)
    feature_errors = np.maximum(column_sums(stored, None) + n_rows * rest**2 - explained, 0)
    return Scored(scores, errors, feature_errors, sums, is_exact=False)
