"""Reading Zarr through its public API with as few copies as it allows."""

from __future__ import annotations

import asyncio
import itertools
import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BytesCodec, ZstdCodec
from zarr.core.buffer import cpu
from zarr.storage import LocalStore, StorePath

from streampca.sources.base import Box, reading

_LARGE_BYTES = 2**20
_UNTOUCHED = np.frombuffer(b"not yet decoded", np.uint8)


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


def _decompress(codec: Any, data: Any, size: int) -> np.ndarray:
    """numcodecs' own decoding, into NumPy's memory.

    Left to itself it allocates `bytes`, whose fresh small pages cost half as much again as the
    decoding. NumPy asks for huge ones.
    """
    out = np.empty(size, np.uint8)
    out[-len(_UNTOUCHED) :] = _UNTOUCHED
    codec.decode(data, out)
    # numcodecs does not mind an output that is too long, but a short chunk is a damaged one.
    if (out[-len(_UNTOUCHED) :] == _UNTOUCHED).all():
        return np.frombuffer(codec.decode(data), np.uint8)
    return out


class _Zstd(ZstdCodec):
    async def _decode_single(self, chunk_bytes: Any, chunk_spec: Any) -> Any:
        size = math.prod(chunk_spec.shape) * chunk_spec.dtype.to_native_dtype().itemsize
        data = chunk_bytes.as_numpy_array()
        out = await asyncio.to_thread(_decompress, numcodecs.Zstd(), data, size)
        return chunk_spec.prototype.buffer.from_array_like(out)


class _Sized(numcodecs.abc.Codec):
    """A format 2 compressor that knows how large a chunk is."""

    codec_id = "streampca.sized"

    def __init__(self, codec: Any, size: int) -> None:
        self.codec, self.size = codec, size

    def encode(self, buf: Any) -> Any:
        return self.codec.encode(buf)

    def decode(self, buf: Any, out: Any = None) -> Any:
        return _decompress(self.codec, buf, self.size)


def for_reading(array: zarr.Array) -> zarr.Array:
    """The same array, set up to be read with few copies."""
    store, metadata = array.store, array.metadata
    if type(store) is LocalStore:
        store = MappedStore(store.root, read_only=True)
    size = math.prod(array.chunks) * array.dtype.itemsize
    # Later releases of zarr size the output themselves.
    if size >= _LARGE_BYTES and zarr.__version__.startswith("3.1."):
        if metadata.zarr_format == 3:
            if [type(codec) for codec in metadata.codecs] == [BytesCodec, ZstdCodec]:
                metadata = replace(metadata, codecs=(metadata.codecs[0], _Zstd()))
        elif not metadata.filters and type(metadata.compressor) in (
            numcodecs.Zstd,
            numcodecs.Blosc,
        ):
            metadata = replace(metadata, compressor=_Sized(metadata.compressor, size))
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store, array.path)))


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
    out = _Borrowing(_empty(array, box))  # type: ignore[arg-type]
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
