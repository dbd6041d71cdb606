"""Kernels for dense arrays of any real dtype: NumPy's, in either order, or a device's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streampca.core import devices, threads
from streampca.core.blocks import DEVICE_TILE_VALUES, fits_float32, is_by_column, rows_in
from streampca.core.devices import Array, cast, dtype_of, is_tensor, like, namespace, to_host
from streampca.core.kernels import numpy_tiles
from streampca.core.projection import Projection, Scored

#: The most values in a tile that is scored on the host. Wider rows are cut into several tiles.
SCORING_TILE_VALUES = 2**20
# Rows in such a tile: enough to repay reading the components, and few enough to stay in cache.
_FEWEST_SCORING_ROWS, _MOST_SCORING_ROWS = 512, 4096
_PANEL_ROWS = 512
_FLOAT16_EXPONENT = 0x7C00


def holds(block: Any) -> bool:
    return isinstance(block, np.ndarray) or is_tensor(block)


def to_dense(block: Array) -> Array:
    return block


def join(blocks: Sequence[Array], axis: int) -> Array:
    blocks = devices.together(*blocks)
    if is_tensor(blocks[0]) and len({block.dtype for block in blocks}) > 1:
        dtype = np.result_type(np.float32, *map(dtype_of, blocks))
        blocks = [cast(block, dtype) for block in blocks]
    return namespace(blocks[0]).concat(blocks, axis=axis)


def copy(block: Array) -> Array:
    return namespace(block).asarray(block, copy=True)


def float_copy(block: Array) -> Array:
    return cast(block, np.float32 if fits_float32(dtype_of(block)) else np.float64, copy=True)


def take_rows(block: Array, keep: np.ndarray) -> Array:
    if is_tensor(block):
        return devices.take(block, keep, 0)
    if is_by_column(block) and keep.dtype == bool:  # Plain indexing would transpose it.
        return block.T.compress(keep, axis=1).T
    return block[keep]


def take_columns(block: Array, columns: np.ndarray) -> Array:
    return block[:, columns] if is_by_column(block) else devices.take(block, columns, 1)


def stored_values(block: Array) -> Array:
    return block


def all_finite(block: Array) -> bool:
    return dtype_of(block).kind != "f" or not namespace(block).any(_not_finite(block))


def find_gaps(block: Array) -> np.ndarray:
    return to_host(_not_finite(block))


def _not_finite(block: Array) -> Array:
    if isinstance(block, np.ndarray) and block.dtype == np.float16:
        # NumPy tests these one at a time, several times slower.
        return block.view(np.uint16) & _FLOAT16_EXPONENT == _FLOAT16_EXPONENT
    return ~namespace(block).isfinite(block)


def find_infinity(block: Array, gaps: np.ndarray) -> tuple[int, int] | None:
    xp, has_gaps = namespace(block), np.any(gaps, axis=1)
    infinite = xp.isinf(block if has_gaps.all() else take_rows(block, np.asarray(has_gaps)))
    if not xp.any(infinite):
        return None
    row, column = np.argwhere(to_host(infinite))[0]
    return int(np.flatnonzero(has_gaps)[row]), int(column)


def fill(block: Array, gaps: np.ndarray, values: np.ndarray) -> Array:
    return namespace(block).where(like(gaps, block), like(values, block), block)


def is_one_tile(block: Array) -> bool:
    return False


def shifted_tiles(
    block: Array, shift: np.ndarray, precision: Any, rows: int
) -> tuple[np.ndarray, Iterator[tuple[slice, Array]]]:
    shift = shift.astype(np.result_type(dtype_of(block), precision))
    return shift, _tiles(block, like(shift, block), precision, rows)


def _tiles(
    block: Array, shift: Array | None, precision: Any, rows: int
) -> Iterator[tuple[slice, Array]]:
    """Yield `(span, block[span] - shift)`, in tiles of at least so many rows."""
    if not is_tensor(block):
        yield from numpy_tiles.tiles(block, shift, precision, rows)
        return
    for span in threads.spans(block.shape[0], max(rows, DEVICE_TILE_VALUES // block.shape[1])):
        tile = cast(block[span, :], precision, copy=True)
        if shift is not None:
            tile -= shift
        yield span, tile


def scale_rows(tile: Array, factors: np.ndarray) -> None:
    tile *= like(factors[:, None].astype(dtype_of(tile)), tile)


def gram(tile: Array) -> Array:
    if is_tensor(tile):
        return _gram_by_panels(tile)
    return np.dot(tile.T, tile)  # `@` would hold the GIL for a result of under 500 values.


def _panels(tile: Array) -> tuple[Array, Array]:
    """A stack of short runs of rows, and the rows that are left over.

    A device may add up all rows in one running sum, whose rounding grows with their number. So
    it sums panel by panel, as NumPy's BLAS does of itself, and as `ROUNDING` assumes.
    """
    count = tile.shape[0] // _PANEL_ROWS
    whole = rows_in(tile, slice(count * _PANEL_ROWS))
    stack = namespace(tile).reshape(whole, (count, _PANEL_ROWS, tile.shape[1]))
    return stack, rows_in(tile, slice(count * _PANEL_ROWS, None))


def _gram_by_panels(tile: Array) -> Array:
    xp, (n_rows, width) = namespace(tile), tile.shape
    stack, rest = _panels(tile)
    total, count = rest.T @ rest, stack.shape[0]
    at_once = max(n_rows // width // 4, 1)  # Their products take a quarter of the tile's room.
    for first in range(0, count, at_once):
        some = stack[first : min(first + at_once, count), ...]
        total += xp.sum(xp.matrix_transpose(some) @ some, axis=0)
    return total


def times(tile: Array, narrow: Array) -> Array:
    return tile @ narrow


def times_from_left(tile: Array, narrow: Array) -> Array:
    return narrow.T @ tile


def column_sums(tile: Array, factors: np.ndarray | None) -> np.ndarray:
    if is_tensor(tile):
        xp = namespace(tile)
        stack, rest = _panels(tile if factors is None else tile * like(factors[:, None], tile))
        return to_host(xp.sum(xp.sum(stack, axis=1), axis=0) + xp.sum(rest, axis=0))
    # As a product, which BLAS does faster than NumPy sums.
    factors = np.ones(tile.shape[0], dtype_of(tile)) if factors is None else factors
    return np.dot(factors, tile)


def column_squares(tile: Array) -> np.ndarray:
    return devices.sums_of_squares(tile, axis=0).astype(np.float64)


def row_sums(block: Array, power: int) -> np.ndarray:
    xp, sums = namespace(block), np.zeros(block.shape[0])
    for rows, _, tile in _scoring_tiles(block, None, np.float64):
        tile = tile if all_finite(tile) else xp.where(xp.isnan(tile), 0.0, tile)
        sums[rows] += (
            column_sums(tile.T, None) if power == 1 else devices.sums_of_squares(tile, axis=1)
        )
    return sums


def precision_for(block: Array) -> type:
    return np.float32 if not is_tensor(block) and fits_float32(block.dtype) else np.float64


def project(block: Array, projection: Projection) -> Array:
    shift, axes, offset = projection.forward
    if shift is None and block.dtype == axes.dtype:
        scores = block @ axes
    else:
        scores = projection.zeros(block.shape[0])
        for rows, columns, tile in _scoring_tiles(block, shift, projection.precision):
            scores[rows, :] += tile @ axes[columns, :]
    scores -= offset
    return scores


def row_squares(block: Array, projection: Projection) -> np.ndarray:
    squares = np.zeros(block.shape[0])
    for rows, _, z in _fitted_tiles(block, projection):
        squares[rows] += devices.sums_of_squares(z, axis=1)
    return squares


def score(block: Array, projection: Projection, known: np.ndarray | None = None) -> Scored:
    """From the residuals themselves: a difference of squared norms would lose a small error."""
    n_rows, width = block.shape
    components = projection.components
    # A tile's residuals need the scores of its whole rows, so for wide rows those come first.
    whole_rows = known is None and len(_column_spans(block)) == 1
    if whole_rows:
        scores = projection.zeros(n_rows)
    else:
        scores = project(block, projection) if known is None else known
    errors = np.zeros(n_rows)
    feature_errors, feature_sums = np.zeros((2, width))
    for rows, columns, z in _fitted_tiles(block, projection):
        if whole_rows:
            scores[rows, :] = z @ components.T
        feature_sums[columns] += column_sums(z, None)
        if projection.is_complete:
            continue
        z -= _expanded(scores[rows, :], components[:, columns], is_by_column(z))
        z *= z
        errors[rows] += column_sums(z.T, None)
        feature_errors[columns] += column_sums(z, None)
    is_exact = projection.precision is np.float64
    return Scored(to_host(scores), errors, feature_errors, feature_sums, is_exact)


def _expanded(scores: Array, components: Array, by_column: bool) -> Array:
    """`scores @ components`, in the order of the tile that it is taken from."""
    left, right = (components.T, scores.T) if by_column else (scores, components)
    # With one component, a matrix product would not reach BLAS.
    product = left * right if components.shape[0] == 1 else left @ right
    return product.T if by_column else product


def _fitted_tiles(block: Array, projection: Projection) -> Iterator[tuple[slice, slice, Array]]:
    """Each tile in the space that was fitted."""
    for rows, columns, z in _scoring_tiles(block, projection.shift, projection.precision):
        if projection.remainder is not None:
            z -= projection.remainder[columns]
        if projection.scaling is not None:
            z *= projection.factors[columns]
        yield rows, columns, z


def _column_spans(block: Array) -> list[slice]:
    rows, width = min(block.shape[0], _FEWEST_SCORING_ROWS), block.shape[1]
    if rows * width <= SCORING_TILE_VALUES or is_tensor(block):
        return [slice(0, width)]
    return threads.spans(width, SCORING_TILE_VALUES // 4 // rows)


def _scoring_tiles(
    block: Array, shift: Array | None, precision: Any
) -> Iterator[tuple[slice, slice, Array]]:
    """Each tile of `block - shift`, with its rows and its columns."""
    in_cache = SCORING_TILE_VALUES // 4 // block.shape[1]
    rows = min(max(in_cache, _FEWEST_SCORING_ROWS), _MOST_SCORING_ROWS)
    for columns in _column_spans(block):
        part_shift = None if shift is None else shift[columns]
        for span, tile in _tiles(block[:, columns], part_shift, precision, rows):
            yield span, columns, tile
