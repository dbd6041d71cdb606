"""Work on CSR blocks, as loops that Numba compiles if it is installed, or else by SciPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from streampca.core.blocks import Block

# Below this many multiplications, loading Numba costs more than it saves.
_WORTH_COMPILING = 2e7
# A sum over a block is one multiplication for each value, and counts as this many: whatever
# block is summed is multiplied too.
_WORK_OF_A_SUM = 32
# Stored values in a tile: with their indices, they fill a core's cache.
_TILE_ENTRIES = 250_000
_FEWEST_TILE_ROWS = 64
# Columns mirrored at a time, which are two cache lines of a row.
_MIRRORED = 16
_CACHE_LINE_BYTES = 64
# The dense rows for a panel of columns stay in a core's cache, if they take no more than this.
_PANEL_BYTES = 640_000
# Each panel walks through all sparse rows, which it takes this many values of a row to repay.
_FEWEST_IN_PANEL = 16


def gram(block: Block) -> np.ndarray:
    """`block.T @ block` as a dense matrix."""
    rows, width = block.shape
    kernel = _kernel(_gram, block.nnz**2 / rows)
    if kernel is None:
        return (block.T @ block).toarray()
    product = np.zeros((width, width))
    indptr, indices, data = _arrays(block)
    kernel(indptr, indices.astype(np.uint16) if width <= 2**16 else indices, data, product)
    return product


def times(block: Block, narrow: np.ndarray) -> np.ndarray:
    kernel = _kernel(_times, block.nnz * narrow.shape[1])
    if kernel is None:
        return block @ np.ascontiguousarray(narrow)
    aligned, product = _zeros(len(narrow), narrow), _zeros(block.shape[0], narrow)
    aligned[:] = narrow
    for panel in _panels(block, aligned.nbytes):
        kernel(*panel, aligned, product)
    return product


def times_from_left(block: Block, narrow: np.ndarray) -> np.ndarray:
    """In float64: a column's terms are added one by one, and equal ones would all round alike."""
    narrow = np.ascontiguousarray(narrow, np.float64)
    kernel = _kernel(_transpose_times, block.nnz * narrow.shape[1])
    if kernel is None:
        return narrow.T @ block
    product = _zeros(block.shape[1], narrow)
    for panel in _panels(block, product.nbytes):
        kernel(*panel, narrow, product)
    return product.T


def _panels(block: Block, dense_bytes: int) -> Iterator[tuple[np.ndarray, ...]]:
    """For each panel, where each row's values start and stop, and the block's arrays.

    A product looks up one dense row for each stored value, and all over a wide matrix each would
    miss the cache. Equal shares of the rows' values lie in about the same columns.
    """
    indptr, indices, data = _arrays(block)
    affordable = block.nnz // block.shape[0] // _FEWEST_IN_PANEL
    count = max(min(-(-dense_bytes // _PANEL_BYTES), affordable), 1)
    edges = (indptr[:-1] + np.diff(indptr) * number // count for number in range(count + 1))
    for starts, stops in pairwise(edges):
        yield starts, stops, indices, data


def column_sums(block: Block, power: int) -> np.ndarray:
    """Of the stored values to the power 0, 1 or 2, in float64."""
    kernel = _kernel(_column_sums, _WORK_OF_A_SUM * block.nnz)
    if kernel is None:
        values = np.power(block.data, power, dtype=np.float64) if power else None
        return np.bincount(block.indices, values, block.shape[1]).astype(np.float64)
    sums = np.zeros(block.shape[1])
    kernel(*_arrays(block)[1:], power, sums)
    return sums


def row_sums(block: Block, power: int) -> np.ndarray:
    """Of the stored values that are not NaN, to the power 1 or 2, in float64."""
    sums = np.zeros(block.shape[0])
    kernel = _kernel(_row_sums, _WORK_OF_A_SUM * block.nnz)
    if kernel is None:
        values = block.data if power == 1 else np.square(block.data, dtype=np.float64)
        values = np.where(np.isnan(values), 0, values)
        has_values = np.diff(block.indptr) > 0
        sums[has_values] = np.add.reduceat(values, block.indptr[:-1][has_values], dtype=np.float64)
    else:
        kernel(_arrays(block)[0], block.data, power, sums)
    return sums


def scale_rows(block: Block, factors: np.ndarray) -> None:
    """In place."""
    kernel = _kernel(_scale_rows, _WORK_OF_A_SUM * block.nnz)
    if kernel is None:
        block.data *= np.repeat(factors, np.diff(block.indptr))
    else:
        kernel(_arrays(block)[0], block.data, factors)


def take_columns(block: Block, columns: np.ndarray) -> Block:
    """`block[:, columns]`. The loop is for a selection that keeps their order."""
    kernel = _kernel(_take_columns, _WORK_OF_A_SUM * block.nnz)
    if kernel is None or (np.diff(columns) <= 0).any():
        return block[:, columns]
    places = np.full(block.shape[1], -1, block.indices.dtype)
    places[columns] = np.arange(len(columns))
    data, indices, indptr = map(np.empty_like, (block.data, block.indices, block.indptr))
    kernel(*_arrays(block), places, indptr, indices, data)
    kept = slice(indptr[-1])
    return type(block)((data[kept], indices[kept], indptr), shape=(block.shape[0], len(columns)))


def shifted_values(block: Block, shift: np.ndarray) -> np.ndarray:
    """The stored values, each less its column's shift."""
    kernel = _kernel(_subtract, _WORK_OF_A_SUM * block.nnz)
    if kernel is None:
        return block.data - shift[block.indices]
    values = np.empty(len(block.data), shift.dtype)
    kernel(*_arrays(block)[1:], shift, values)
    return values


def _arrays(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unsigned indices spare Numba a test for negative ones in the inner loop."""
    indices = block.indices.view(f"u{block.indices.itemsize}")
    return block.indptr.astype(np.uint64), indices, block.data


def _zeros(n_rows: int, like: np.ndarray) -> np.ndarray:
    """Rows like these, starting on a cache line. A vector that straddles two loads half as fast."""
    size = n_rows * like.shape[1] * like.itemsize
    room = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
    start = -room.ctypes.data % _CACHE_LINE_BYTES
    return room[start : start + size].view(like.dtype).reshape(n_rows, like.shape[1])


def _kernel(loop: Callable[..., None], work: float) -> Any:
    return _compiled(loop) if work > _WORTH_COMPILING else None


@cache
def _compiled(loop: Callable[..., None]) -> Any:
    try:
        import numba
    except ImportError:
        return None
    return numba.njit(loop, nogil=True, cache=True, fastmath={"contract"})


def _times(
    starts: np.ndarray,
    stops: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    narrow: np.ndarray,
    out: np.ndarray,
) -> None:
    """Four stored values at a time, so that a row of `out` is written a quarter as often."""
    for row in range(len(out)):
        target, start, stop = out[row], np.int64(starts[row]), np.int64(stops[row])
        even = stop - (stop - start) % 4
        for at in range(start, even, 4):
            a, b = narrow[indices[at]], narrow[indices[at + 1]]
            c, d = narrow[indices[at + 2]], narrow[indices[at + 3]]
            w, x, y, z = data[at], data[at + 1], data[at + 2], data[at + 3]
            for j in range(len(target)):
                target[j] += w * a[j] + x * b[j] + y * c[j] + z * d[j]
        for at in range(even, stop):
            a, w = narrow[indices[at]], data[at]
            for j in range(len(target)):
                target[j] += w * a[j]


def _transpose_times(
    starts: np.ndarray,
    stops: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    narrow: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(narrow)):
        source = narrow[row]
        for at in range(starts[row], stops[row]):
            target, value = out[indices[at]], data[at]
            for j in range(len(source)):
                target[j] += value * source[j]


def _column_sums(indices: np.ndarray, data: np.ndarray, power: int, out: np.ndarray) -> None:
    for at in range(len(data)):
        value = np.float64(data[at])
        out[indices[at]] += 1.0 if power == 0 else value if power == 1 else value * value


def _row_sums(indptr: np.ndarray, data: np.ndarray, power: int, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = 0.0
        for at in range(indptr[row], indptr[row + 1]):
            value = np.float64(data[at])
            if not np.isnan(value):
                total += value if power == 1 else value * value
        out[row] = total


def _scale_rows(indptr: np.ndarray, data: np.ndarray, factors: np.ndarray) -> None:
    for row in range(len(factors)):
        values, factor = data[indptr[row] : indptr[row + 1]], factors[row]
        for at in range(len(values)):
            values[at] *= factor


def _take_columns(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    places: np.ndarray,
    new_indptr: np.ndarray,
    new_indices: np.ndarray,
    new_data: np.ndarray,
) -> None:
    """`places` has each column's new number, or -1."""
    n_kept = new_indptr[0] = 0
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            # An unwanted value is overwritten by the next. A branch would often be mispredicted.
            place = places[indices[at]]
            new_indices[n_kept], new_data[n_kept] = place, data[at]
            n_kept += place >= 0
        new_indptr[row + 1] = n_kept


def _subtract(indices: np.ndarray, data: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(data)):
        out[at] = data[at] - shift[indices[at]]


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
