"""Kernels for NumPy arrays, of any real dtype and in either order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from streampca.core import threads
from streampca.core.blocks import fits_float32, is_by_column
from streampca.core.projection import Projection, Scored

#: The most values in a tile that is scored. Wider rows are cut into several tiles.
SCORING_TILE_VALUES = 2**20
# Rows in such a tile: enough to repay reading the components, and few enough to stay in cache.
_FEWEST_SCORING_ROWS, _MOST_SCORING_ROWS = 512, 4096
# NumPy broadcasts slowly over rows of fewer values than this.
_SHORT_ROW = 32
# Up to this many rows, setting up a buffer takes longer than the subtraction.
_FEW_ROWS = 16
# Values looked up at a time, so that their indices stay in cache.
_LOOKUP_VALUES = 2**16
_FLOAT16_EXPONENT = 0x7C00


def holds(block: Any) -> bool:
    return isinstance(block, np.ndarray)


def to_dense(block: np.ndarray) -> np.ndarray:
    return block


def join(blocks: Sequence[np.ndarray], axis: int) -> np.ndarray:
    return np.concatenate(blocks, axis)


def copy(block: np.ndarray) -> np.ndarray:
    return block.copy("K")


def float_copy(block: np.ndarray) -> np.ndarray:
    return block.astype(precision_for(block))


def take_rows(block: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """A plain mask would transpose a block that is stored by column."""
    return block.T.compress(keep, axis=1).T if is_by_column(block) else block[keep]


def take_columns(block: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Plain indexing would transpose a block that is stored by row."""
    return block[:, columns] if is_by_column(block) else block.take(columns, axis=1)


def stored_values(block: np.ndarray) -> np.ndarray:
    return block


def find_gaps(block: np.ndarray) -> np.ndarray:
    if block.dtype == np.float16:  # NumPy tests these one at a time, several times slower.
        return block.view(np.uint16) & _FLOAT16_EXPONENT == _FLOAT16_EXPONENT
    finite = np.isfinite(block)
    return np.logical_not(finite, out=finite)


def find_infinity(block: np.ndarray, gaps: np.ndarray) -> tuple[int, int] | None:
    rows = np.flatnonzero(gaps.any(axis=1))
    infinite = np.isinf(block if len(rows) == len(block) else block[rows])
    if not infinite.any():
        return None
    row, column = np.argwhere(infinite)[0]
    return int(rows[row]), int(column)


def fill(block: np.ndarray, gaps: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(gaps, values, block)


def is_one_tile(block: np.ndarray) -> bool:
    return False


def shifted_tiles(
    block: np.ndarray, shift: np.ndarray, precision: Any, rows: int
) -> tuple[np.ndarray, Iterator[tuple[slice, np.ndarray]]]:
    shift = shift.astype(np.result_type(block.dtype, precision))
    return shift, tiles(block, shift, precision, rows)


def tiles(
    block: np.ndarray, shift: np.ndarray | None, precision: Any, rows: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield `(span, block[span] - shift)`. Each tile overwrites the last, so it stays in cache."""
    n_rows, width = block.shape
    if n_rows <= min(rows, _FEW_ROWS):
        tile = block if shift is None else block - shift
        yield slice(None), tile.astype(precision, copy=False)
        return
    rows, by_column = min(rows, n_rows), is_by_column(block)
    buffer = np.empty(rows * width, precision)
    if shift is not None and width < _SHORT_ROW and n_rows > rows and not by_column:
        shift = np.tile(shift, (rows, 1))
    for start in range(0, n_rows, rows):
        span = slice(start, start + rows)
        values = block[span]
        tile = buffer[: values.size].reshape(values.shape, order="F" if by_column else "C")
        if values.dtype == np.float16 and tile.dtype == np.float32:
            values = _widened(values, tile)
        if shift is not None:
            np.subtract(values, shift[: len(tile)] if shift.ndim == 2 else shift, out=tile)
        elif values is not tile:
            tile[...] = values
        yield span, tile


def _widened(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """float16 as float32, by looking each value up. That is twice as fast as NumPy's cast."""
    codes, flat = (values.T, out.T) if is_by_column(out) else (values, out)
    step = max(_LOOKUP_VALUES // flat.shape[1], 1)
    for first in range(0, len(flat), step):
        span = slice(first, first + step)
        _every_float16().take(codes[span].view(np.uint16), out=flat[span], mode="wrap")
    return out


@cache
def _every_float16() -> np.ndarray:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def scale_rows(tile: np.ndarray, factors: np.ndarray) -> None:
    tile *= factors[:, None]


def gram(tile: np.ndarray) -> np.ndarray:
    return np.dot(tile.T, tile)


def times(tile: np.ndarray, narrow: np.ndarray) -> np.ndarray:
    return tile @ narrow


def times_from_left(tile: np.ndarray, narrow: np.ndarray) -> np.ndarray:
    return narrow.T @ tile


def column_sums(tile: np.ndarray, factors: np.ndarray | None) -> np.ndarray:
    # BLAS sums faster than NumPy does. `@` would hold the GIL for a result of under 500 values.
    return np.dot(np.ones(len(tile), tile.dtype) if factors is None else factors, tile)


def column_squares(tile: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", tile, tile).astype(np.float64)


def row_sums(block: np.ndarray, power: int) -> np.ndarray:
    def sums(rows: np.ndarray) -> np.ndarray:
        if power == 1:
            return rows.sum(axis=1, dtype=np.float64)
        return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)

    found = sums(block)
    has_nan = np.isnan(found)
    found[has_nan] = sums(np.where(np.isnan(block[has_nan]), 0, block[has_nan]))
    return found


def precision_for(block: np.ndarray) -> type:
    return np.float32 if fits_float32(block.dtype) else np.float64


def project(block: np.ndarray, projection: Projection) -> np.ndarray:
    shift, axes, offset = projection.forward
    if shift is None and block.dtype == projection.precision:
        scores = block @ axes
    else:
        scores = np.empty((len(block), len(offset)), projection.precision)
        for rows, columns, tile in _scoring_tiles(block, shift, projection.precision):
            if columns.start:
                scores[rows] += tile @ axes[columns]
            else:
                np.matmul(tile, axes[columns], out=scores[rows])
    scores -= offset
    return scores


def row_squares(block: np.ndarray, projection: Projection) -> np.ndarray:
    squares = np.zeros(len(block))
    for rows, columns, z in _scoring_tiles(block, projection.shift, projection.precision):
        if projection.scaling is not None:
            z *= projection.scaling[columns]
        squares[rows] += np.einsum("ij,ij->i", z, z)
    return squares


def score(block: np.ndarray, projection: Projection, known: np.ndarray | None = None) -> Scored:
    """From the residuals themselves: a difference of squared norms would lose a small error."""
    n_rows, width = block.shape
    components, precision = projection.components, projection.precision
    # A tile's residuals need the scores of its whole rows, so for wide rows those come first.
    whole_rows = known is None and len(_column_spans(n_rows, width)) == 1
    if whole_rows:
        scores: np.ndarray = np.empty((n_rows, len(components)), precision)
    else:
        scores = project(block, projection) if known is None else known
    errors = np.zeros(n_rows)
    feature_errors, feature_sums = np.zeros((2, width))
    # With one component, matmul would not reach BLAS.
    expand = np.multiply if len(components) == 1 else np.matmul
    fitted = np.empty(0)
    for rows, columns, z in _scoring_tiles(block, projection.shift, precision):
        if projection.remainder is not None:
            z -= projection.remainder[columns]
        if projection.scaling is not None:
            z *= projection.scaling[columns].astype(precision, copy=False)
        if whole_rows:
            np.matmul(z, components.T, out=scores[rows])
        feature_sums[columns] += column_sums(z, None)
        if projection.is_complete:
            continue
        fitted = fitted if fitted.shape == z.shape else np.empty_like(z)
        z -= expand(scores[rows], components[:, columns], out=fitted)
        z *= z
        errors[rows] += column_sums(z.T, None)
        feature_errors[columns] += column_sums(z, None)
    return Scored(scores, errors, feature_errors, feature_sums, is_exact=precision is np.float64)


def _column_spans(n_rows: int, width: int) -> list[slice]:
    rows = min(n_rows, _FEWEST_SCORING_ROWS)
    if rows * width <= SCORING_TILE_VALUES:
        return [slice(0, width)]
    return threads.spans(width, SCORING_TILE_VALUES // 4 // rows)


def _scoring_tiles(
    block: np.ndarray, shift: np.ndarray | None, precision: Any
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Each tile of `block - shift`, with its rows and its columns."""
    in_cache = SCORING_TILE_VALUES // 4 // block.shape[1]
    rows = min(max(in_cache, _FEWEST_SCORING_ROWS), _MOST_SCORING_ROWS)
    for columns in _column_spans(*block.shape):
        part_shift = None if shift is None else shift[columns]
        for span, tile in tiles(block[:, columns], part_shift, precision, rows):
            yield span, columns, tile
