"""`block.T @ block` for a CSR block, compiled by Numba if that is installed."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from streampca.core.blocks import Block

# Below this many multiplications, loading Numba costs more than it saves.
_WORTH_COMPILING = 2e7
# Stored values in a tile: with their indices, they fill a core's cache.
_TILE_ENTRIES = 250_000
_FEWEST_TILE_ROWS = 64
# Columns mirrored at a time, which are two cache lines of a row.
_MIRRORED = 16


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
    tile = max(_FEWEST_TILE_ROWS, _TILE_ENTRIES * rows // max(len(data), 1))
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
    for corner in range(0, width, _MIRRORED):
        for j in range(corner, width):
            for i in range(corner, min(corner + _MIRRORED, j)):
                out[j, i] = out[i, j]
