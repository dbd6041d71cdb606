"""From the stored bytes of one Zarr chunk to its values.

zarr sends each chunk through an event loop and several copies, which costs ten times the decoding
of a small chunk and half as much again for a large one. So the usual layouts go straight to
numcodecs, and only the others to zarr. Tests hold the two ways against each other.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.buffer import cpu
from zarr.storage import MemoryStore, StorePath

_COMPRESSORS = {"zstd": numcodecs.Zstd, "blosc": numcodecs.Blosc}
_UNTOUCHED = b"not yet decoded"


def decoder_for(array: zarr.Array) -> Decoder:
    layout = _layout_2(array) if array.metadata.zarr_format == 2 else _layout_3(array)
    if layout is None or layout[2] not in (None, *_COMPRESSORS) or array.dtype.kind not in "biuf":
        return Decoder(array.chunks, tuple(range(array.ndim)), array.dtype, None, _one_chunk(array))
    order, dtype, name = layout
    return Decoder(array.chunks, order, dtype, name and _COMPRESSORS[name](), None)


@dataclass(frozen=True)
class Decoder:
    chunk: tuple[int, ...]
    order: tuple[int, ...]  # The axes as stored, from the slowest to the fastest.
    dtype: np.dtype
    compressor: Any
    by_zarr: Any  # For an unusual layout, the metadata of an array that is just one such chunk.

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        """An array in the chunks' own order, so that filling it is a straight copy."""
        stored = np.empty([shape[axis] for axis in self.order], self.dtype)
        return stored.transpose(self._back)

    @cached_property
    def _back(self) -> list[int]:
        return np.argsort(self.order).tolist()

    def decode(self, data: memoryview, out: np.ndarray | None) -> np.ndarray:
        """A whole chunk: `out`, if it could be decoded there."""
        if self.by_zarr is not None:
            key = self.by_zarr.encode_chunk_key((0,) * len(self.chunk))
            store = MemoryStore({key: cpu.Buffer.from_array_like(np.frombuffer(data, np.uint8))})
            return np.asarray(zarr.Array(zarr.AsyncArray(self.by_zarr, StorePath(store)))[...])
        if self.compressor is None:
            stored = np.frombuffer(data, self.dtype).reshape([self.chunk[a] for a in self.order])
            return stored.transpose(self._back)
        if out is None or not out.transpose(self.order).flags.c_contiguous:
            out = self.empty(self.chunk)
        _decompress(self.compressor, data, out.transpose(self.order).reshape(-1).view(np.uint8))
        return out


def _chunk_codecs(array: Any) -> list[dict[str, Any]]:
    codecs = [codec.to_dict() for codec in array.metadata.codecs]
    return list(codecs[0]["configuration"]["codecs"]) if array.shards else codecs


def _one_chunk(array: Any) -> Any:
    metadata = array.metadata.to_dict() | {"shape": array.chunks, "attributes": {}}
    if array.shards:
        grid = {"name": "regular", "configuration": {"chunk_shape": array.chunks}}
        metadata |= {"chunk_grid": grid, "codecs": _chunk_codecs(array)}
    return type(array.metadata).from_dict(metadata)


def _layout_2(array: Any) -> tuple[tuple[int, ...], np.dtype, str | None] | None:
    metadata, axes = array.metadata, tuple(range(array.ndim))
    name = metadata.compressor and metadata.compressor.codec_id
    order = axes if metadata.order == "C" else axes[::-1]
    return None if metadata.filters else (order, array.dtype, name)


def _layout_3(array: Any) -> tuple[tuple[int, ...], np.dtype, str | None] | None:
    codecs = _chunk_codecs(array)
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
