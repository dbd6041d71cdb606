"""The chunks of a local Zarr array, taken straight from their files.

zarr sends each chunk through an event loop and several copies, which costs ten times the decoding
of a small chunk and half as much again for a large one. For the usual layouts, this hands the
stored bytes to numcodecs directly. Any other layout, and any other store, is left to zarr.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.storage import LocalStore

from streampca.sources.base import file_bytes

Index = tuple[int, ...]

_COMPRESSORS = {"zstd": numcodecs.Zstd, "blosc": numcodecs.Blosc}
_SHARD_INDEX = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
#: Where a shard's index puts a chunk that it does not hold.
ABSENT = 2**64 - 1
_UNTOUCHED = b"not yet decoded"


@dataclass(frozen=True)
class ChunkFiles:
    """Where an array's chunks are, and how their bytes are laid out."""

    folder: str
    metadata: Any
    chunk: tuple[int, ...]
    per_shard: tuple[int, ...] | None
    order: tuple[int, ...]  # The axes as stored, from the slowest to the fastest.
    dtype: np.dtype
    compressor: Any

    @classmethod
    def of(cls, array: zarr.Array) -> ChunkFiles | None:
        """None unless the array is local, and at most transposed, compressed and sharded."""
        layout = _layout_2(array) if array.metadata.zarr_format == 2 else _layout_3(array)
        if type(array.store) is not LocalStore or array.dtype.kind not in "biuf" or not layout:
            return None
        order, dtype, name = layout
        if name not in (None, *_COMPRESSORS):
            return None
        folder = os.path.join(os.path.abspath(array.store.root), array.path)
        per_shard = array.shards and tuple(np.floor_divide(array.shards, array.chunks).tolist())
        compressor = name and _COMPRESSORS[name]()
        return cls(folder, array.metadata, array.chunks, per_shard, order, dtype, compressor)

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        """An array in the chunks' own order, so that filling it is a straight copy."""
        stored = np.empty([shape[axis] for axis in self.order], self.dtype)
        return stored.transpose(self._back)

    @cached_property
    def _back(self) -> list[int]:
        return np.argsort(self.order).tolist()

    def decode(self, index: Index, shards: dict[Index, Any], out: np.ndarray | None) -> np.ndarray:
        """A whole chunk: `out`, if it could be decoded there. `shards` keeps the last one open."""
        data = self._file(index) if self.per_shard is None else self._in_shard(index, shards)
        if data is None:
            out, fill = self.empty(self.chunk) if out is None else out, self.metadata.fill_value
            out[...] = 0 if fill is None else fill
            return out
        if self.compressor is None:
            stored = np.frombuffer(data, self.dtype).reshape([self.chunk[a] for a in self.order])
            return stored.transpose(self._back)
        if out is None or not out.transpose(self.order).flags.c_contiguous:
            out = self.empty(self.chunk)
        _decompress(self.compressor, data, out.transpose(self.order).reshape(-1).view(np.uint8))
        return out

    def _file(self, index: Index) -> memoryview | None:
        try:
            with open(f"{self.folder}/{self.metadata.encode_chunk_key(index)}", "rb") as file:
                return file_bytes(file, 0, os.fstat(file.fileno()).st_size)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

    def _in_shard(self, index: Index, shards: dict[Index, Any]) -> memoryview | None:
        assert self.per_shard is not None
        shard, inside = zip(*map(divmod, index, self.per_shard), strict=True)
        if (opened := shards.get(shard)) is None:
            if (data := self._file(shard)) is None:
                return None
            table = numcodecs.CRC32C().decode(data[-16 * math.prod(self.per_shard) - 4 :])
            shards.clear()
            opened = shards[shard] = data, np.frombuffer(table, "<u8").reshape(*self.per_shard, 2)
        data, places = opened
        start, size = places[inside].tolist()
        return None if start == ABSENT else data[start : start + size]


def _layout_2(array: Any) -> tuple[tuple[int, ...], np.dtype, str | None] | None:
    metadata, axes = array.metadata, tuple(range(array.ndim))
    name = metadata.compressor and metadata.compressor.codec_id
    order = axes if metadata.order == "C" else axes[::-1]
    return None if metadata.filters else (order, array.dtype, name)


def _layout_3(array: Any) -> tuple[tuple[int, ...], np.dtype, str | None] | None:
    codecs = [codec.to_dict() for codec in array.metadata.codecs]
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        shard = codecs[0]["configuration"]
        if shard["index_location"] != "end" or list(shard["index_codecs"]) != _SHARD_INDEX:
            return None
        codecs = list(shard["codecs"])
    order = tuple(range(array.ndim))
    if codecs[0]["name"] == "transpose":
        order = tuple(codecs.pop(0)["configuration"]["order"])
    if codecs[0]["name"] != "bytes" or len(codecs) > 2:
        return None
    big = codecs[0].get("configuration", {}).get("endian") == "big"
    dtype = array.dtype.newbyteorder(">" if big else "<")
    return order, dtype, codecs[1]["name"] if codecs[1:] else None


def _decompress(compressor: Any, data: memoryview, out: np.ndarray) -> None:
    """Fill `out`, or raise. numcodecs alone would let a damaged chunk pass in two ways."""
    # Blosc trusts the length in its header, and would read on past the end of a cut file.
    if compressor.codec_id == "blosc" and len(data) < max(
        int.from_bytes(data[12:16], "little"), 16
    ):
        raise EOFError("it is cut short")
    end = out.data[-len(_UNTOUCHED) :]
    end[:] = mark = _UNTOUCHED[: len(end)]
    compressor.decode(data, out)
    if end == mark and len(compressor.decode(data)) != len(out):
        raise EOFError("it holds too few values")
