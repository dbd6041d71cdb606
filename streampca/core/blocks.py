"""Blocks of rows, dense or CSR, and how they are cut into shifted tiles that stay in cache."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

#: A 2-D NumPy array of any real dtype, or a canonical SciPy CSR array. Never written to.
Block = Any

#: Its multiples, modulo 1, spread evenly without locking on to any period in the data.
GOLDEN = 0.6180339887498949
_thread = threading.local()
_SAMPLE_ROWS = 32
_PLACES = np.arange(_SAMPLE_ROWS) + np.arange(1, _SAMPLE_ROWS + 1) * GOLDEN % 1


def is_sparse(block: Block) -> bool:
    return not isinstance(block, np.ndarray)


def is_by_column(block: Block) -> bool:
    return not is_sparse(block) and abs(block.strides[0]) < abs(block.strides[1])


def dense(block: Block) -> np.ndarray:
    return block.toarray() if is_sparse(block) else block


def joined(blocks: Sequence[Block], axis: int) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    if not all(map(is_sparse, blocks)):
        return np.concatenate([dense(block) for block in blocks], axis)
    from scipy import sparse

    return (sparse.hstack if axis else sparse.vstack)(blocks, format="csr")


def kept_rows(block: Block, keep: np.ndarray) -> Block:
    """The rows in a mask. A mask on a block that is stored by column would transpose it."""
    if keep.all():
        return block
    return block.T.compress(keep, axis=1).T if is_by_column(block) else block[keep]


def fits_float32(dtype: np.dtype) -> bool:
    """Whether float32 holds every value of this dtype."""
    return dtype.itemsize <= (4 if dtype.kind == "f" else 2)


def tile_rows(width: int) -> int:
    """Rows in a tile: about half a million values, or more to keep BLAS busy."""
    return min(max(2**19 // width, 128), max(2**22 // width, 16), 8192)


def rough_mean(block: Block, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of a few rows spread over the block; exact for constant columns."""
    rows = block.shape[0]
    count = min(rows, 4 + rows // 32, _SAMPLE_ROWS)
    where = _PLACES[:count] / count
    if weights is None:
        picked = (where * rows).astype(np.intp)
    else:
        picked = np.searchsorted(np.cumsum(weights), where * weights.sum())
    sample = dense(block[picked]).astype(np.float64)
    first = sample[0].copy()
    sample -= first
    mean = sample.sum(axis=0) / count
    sample -= mean
    return first + mean, np.sqrt(np.einsum("ij,ij->j", sample, sample) / count)


def _scratch(size: int, dtype: Any) -> np.ndarray:
    """Memory that a worker thread keeps, since fresh pages cost as much as the subtraction."""
    if threading.current_thread() is threading.main_thread():
        return np.empty(size, dtype)
    needed = size * np.dtype(dtype).itemsize
    if len(getattr(_thread, "memory", ())) < max(needed, 1):
        _thread.memory = np.empty(needed + 8, np.uint8)
    return _thread.memory[:needed].view(dtype)


def shifted_tiles(
    block: Block, shift: np.ndarray | None, precision: Any, rows: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield `(span, block[span] - shift)`, each tile overwriting the last one of this thread."""
    total, width = block.shape
    if total <= min(rows, 16):  # One row would feel the set-up.
        tile = dense(block) if shift is None else dense(block) - shift
        yield slice(None), tile.astype(precision, copy=False)
        return
    rows = min(rows, total)
    by_column = is_by_column(block)
    buffer = _scratch(rows * width, precision)
    if shift is not None and width < 32 and total > rows and not by_column:
        shift = np.tile(shift, (rows, 1))  # NumPy broadcasts slowly over short rows.
    for start in range(0, total, rows):
        values = dense(block[(span := slice(start, start + rows))])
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
    for first in range(0, len(flat), step := max(2**16 // flat.shape[1], 1)):
        strip = slice(first, first + step)
        _every_float16().take(codes[strip].view(np.uint16), out=flat[strip], mode="wrap")
    return out


@cache
def _every_float16() -> np.ndarray:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
