"""Reading Zarr through its public API with as few copies as it allows."""

from __future__ import annotations

import itertools
import math
import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer import cpu
from zarr.storage import LocalStore

from streampca.sources.base import Box, reading

_LARGE_BYTES = 2**20


class MappedStore(LocalStore):
    """A local store that maps large files, which spares a copy and its fresh pages."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        path = os.path.join(self.root, key)
        prototype = prototype or cpu.buffer_prototype
        start, stop = getattr(byte_range, "start", 0), getattr(byte_range, "end", None)
        if byte_range is not None and stop is None:
            return await super().get(key, prototype, byte_range)
        try:
            with open(path, "rb", buffering=0) as file:
                if (stop or os.fstat(file.fileno()).st_size) - start < _LARGE_BYTES:
                    # Handing a small read to a thread, as the base class does, costs more than it.
                    file.seek(start)
                    return prototype.buffer.from_bytes(file.read(stop - start if stop else -1))
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None
        return prototype.buffer.from_array_like(np.frombuffer(mapped, "B")[start:stop])


class _Borrowing(cpu.NDBuffer):
    """An output buffer that keeps a chunk which fills it whole, in place of copying it."""

    borrowed: np.ndarray | None = None

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, cpu.NDBuffer) and value.shape == self.shape:
            self.borrowed = value.as_numpy_array()
        else:
            super().__setitem__(key, value)


def read(array: zarr.Array, box: Box, name: str) -> np.ndarray:
    """The values in a box. A failure names the chunk."""
    if math.prod(array.chunks) * array.dtype.itemsize < _LARGE_BYTES:
        try:
            return _read(array, box)
        except Exception:
            pass  # Reading the chunks one by one, below, finds the culprit.
    # Large chunks go one at a time, or zarr would hold ten in memory for each worker.
    pieces = list(_by_chunk(box, array.chunks))
    values = _empty(array, box)
    for piece in pieces:
        stored = array.shards or array.chunks
        index = tuple(span.start // size for span, size in zip(piece, stored, strict=True))
        with reading(f"Chunk {array.metadata.encode_chunk_key(index)} of {name}"):
            part = _read(array, piece)
        if len(pieces) == 1:
            return part
        values[
            tuple(
                slice(p.start - b.start, p.stop - b.start) for p, b in zip(piece, box, strict=True)
            )
        ] = part
    return values


def _empty(array: zarr.Array, box: Box) -> np.ndarray:
    # Matching the chunks' order turns each copy into a straight one.
    order = array.order if array.metadata.zarr_format == 2 else "C"
    return np.empty([span.stop - span.start for span in box], array.dtype, order=order)


def _read(array: zarr.Array, box: Box) -> np.ndarray:
    out = _Borrowing(_empty(array, box))
    array.get_basic_selection(box, out=out)
    return out.as_numpy_array() if out.borrowed is None else out.borrowed


def _by_chunk(box: Box, chunks: tuple[int, ...]) -> Iterator[Box]:
    return itertools.product(
        *(
            [
                slice(max(start, span.start), min(start + size, span.stop))
                for start in range(span.start - span.start % size, span.stop, size)
            ]
            for span, size in zip(box, chunks, strict=True)
        )
    )
