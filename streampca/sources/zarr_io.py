"""Reading a box of a Zarr array, chunk by chunk, so that a failure can name its chunk."""

from __future__ import annotations

import itertools
import math
from contextlib import suppress
from typing import Any

import numpy as np
import zarr

from streampca.core import threads
from streampca.sources.base import Box, reading
from streampca.sources.zarr_files import ChunkFiles, Index

# A chunk's index, the part of it that is wanted, and where that goes in the box.
_Overlap = tuple[Index, Box, Box]

_LARGE_BYTES = 2**20


class Reader:
    """An array that is indexed by a slice for each axis, with its start and stop given."""

    def __init__(self, array: zarr.Array, name: str) -> None:
        self.array, self.name, self.files = array, name, ChunkFiles.of(array)
        self.chunk = array.chunks
        self.decoded_bytes = math.prod(self.chunk) * array.dtype.itemsize

    def __getitem__(self, box: Box) -> np.ndarray:
        files, shape = self.files, tuple(span.stop - span.start for span in box)
        # zarr fetches ten chunks at once. That hides a store's latency, but only small ones fit.
        if files is None and self.decoded_bytes < _LARGE_BYTES:
            with suppress(Exception):  # Reading the chunks one by one finds the culprit.
                return np.asarray(self.array[box])
        overlaps = _overlaps(box, self.chunk)
        shards: dict[Index, Any] = {}
        if len(overlaps) == 1 and (files is None or shape == self.chunk):
            return self._part(*overlaps[0][:2], shards, None)
        values = np.empty(shape, self.array.dtype) if files is None else files.empty(shape)

        def fill(span: slice) -> None:
            for index, inside, place in overlaps[span]:
                if (part := self._part(index, inside, shards, out := values[place])) is not out:
                    out[...] = part

        threads.each(fill, threads.spans(len(overlaps), max(_LARGE_BYTES // self.decoded_bytes, 1)))
        return values

    def _part(self, index: Index, inside: Box, shards: dict[Index, Any], out: Any) -> np.ndarray:
        """Some of one chunk: `out`, if it could be decoded there."""
        try:
            if self.files is None:
                corner = zip(np.multiply(index, self.chunk).tolist(), inside, strict=True)
                box = tuple(slice(at + span.start, at + span.stop) for at, span in corner)
                return np.asarray(self.array[box])
            if out is not None and out.shape == self.chunk:
                return self.files.decode(index, shards, out)
            return self.files.decode(index, shards, None)[inside]
        except Exception:
            stored = np.multiply(index, self.chunk) // (self.array.shards or self.chunk)
            key = self.array.metadata.encode_chunk_key(tuple(stored.tolist()))
            with reading(f"Chunk {key} of {self.name}"):
                raise


def _overlaps(box: Box, chunk: tuple[int, ...]) -> list[_Overlap]:
    axes = []
    for span, size in zip(box, chunk, strict=True):
        along = []
        for index in range(span.start // size, -(-span.stop // size)):
            low, high = max(index * size, span.start), min((index + 1) * size, span.stop)
            inside = slice(low - index * size, high - index * size)
            along.append((index, inside, slice(low - span.start, high - span.start)))
        axes.append(along)
    return [tuple(zip(*parts, strict=True)) for parts in itertools.product(*axes)]
