"""Shifted tiles of a NumPy array, made so that they stay in a core's cache."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from streampca.core.blocks import is_by_column

# NumPy broadcasts slowly over rows of fewer values than this.
_SHORT_ROW = 32
# Up to this many rows, setting up a buffer takes longer than the subtraction.
_FEW_ROWS = 16
# Values looked up at a time, so that their indices stay in cache.
_LOOKUP_VALUES = 2**16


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
        span = slice(start, min(start + rows, n_rows))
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
