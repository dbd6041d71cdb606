"""Products of CSR blocks, which are never densified as a whole."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from streampca.core.blocks import Block

# Below this many multiplications, loading Numba costs more than it saves.
_WORTH_COMPILING = 2e7


def shifted(block: Block, mean: np.ndarray) -> tuple[Block, np.ndarray]:
    """Subtract `mean` from the fully stored columns, in float64; return the shift applied.

    Only those can have a mean that dwarfs their spread, and shifting them costs no sparsity.
    """
    full = np.bincount(block.indices, minlength=block.shape[1]) == block.shape[0]
    shift = np.where(full, mean, 0.0)
    data = block.data - shift[block.indices] if shift.any() else block.data.astype(np.float64)
    return with_data(block, data), shift


def with_data(block: Block, data: np.ndarray) -> Block:
    """The same pattern with other values."""
    return type(block)((data, block.indices, block.indptr), shape=block.shape)


def gram(block: Block) -> np.ndarray:
    """`block.T @ block` as a dense matrix."""
    rows, width = block.shape
    kernel = _compiled() if block.nnz**2 / rows > _WORTH_COMPILING else None
    if kernel is None:
        return (block.T @ block).toarray()
    product = np.zeros((width, width))
    # Unsigned indices spare Numba a test for negative ones in the inner loop.
    indices = block.indices.astype(np.uint16 if width <= 2**16 else np.uint32)
    kernel(block.indptr.astype(np.uint64), indices, block.data, product)
    return product


@cache
def _compiled() -> Any:
    try:
        import numba
    except ImportError:
        return None
    return numba.njit(_gram, nogil=True, cache=True, fastmath={"contract"})


def _gram(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, out: np.ndarray) -> None:
    """Walk each tile column by column, so that one row of `out` stays in cache."""
    rows, width = len(indptr) - 1, len(out)
    tile = max(64, 250_000 * rows // max(len(data), 1))
    for first in range(0, rows, tile):
        last = min(first + tile, rows)
        # A counting sort lists the tile's entries by column, each with the end of its row.
        ends = np.zeros(width + 1, np.int64)
        for entry in range(indptr[first], indptr[last]):
            ends[indices[entry] + 1] += 1
        ends = np.cumsum(ends)
        spans = np.empty((ends[-1], 2), np.uint64)
        for row in range(first, last):
            for entry in range(indptr[row], indptr[row + 1]):
                place = ends[indices[entry]]
                spans[place, 0], spans[place, 1] = entry, indptr[row + 1]
                ends[indices[entry]] += 1
        for place in range(len(spans)):
            start, stop = spans[place, 0], spans[place, 1]
            value, target = data[start], out[indices[start]]
            for entry in range(start, stop):
                target[indices[entry]] += value * data[entry]
    for corner in range(0, width, 16):
        for j in range(corner, width):
            for i in range(corner, min(corner + 16, j)):
                out[j, i] = out[i, j]
