"""Reading a box of a Zarr array: fetch each chunk, decode it, and put it in its place."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core import threads
from streampca.sources.base import Box
from streampca.sources.failures import reading
from streampca.sources.formats.zarr_chunks import Chunks, Index
from streampca.sources.formats.zarr_codecs import Decoder
from streampca.sources.receipt import Receipt
from streampca.transfers import Request

#: Of the chunks that are fetched together, once decoded.
BATCH_BYTES = 2**23


@dataclass(frozen=True)
class Reader:
    chunks: Chunks
    decoder: Decoder
    fill_value: Any

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.decoder.chunk) * self.decoder.dtype.itemsize

    def read(self, box: Box, receipt: Receipt) -> np.ndarray:
        """`box` has a slice for each axis, with its start and stop given."""
        shape = tuple(span.stop - span.start for span in box)
        overlaps = _overlaps(box, self.decoder.chunk)
        indices = list(overlaps)
        if len(indices) == 1 and shape == self.decoder.chunk:
            [(index, data)] = self.chunks.fetch(indices, receipt)
            if data is not None:
                return self._decoded(index, data, None)
        values = self.decoder.empty(shape)

        def fill(batch: slice) -> None:
            for index, data in self.chunks.fetch(indices[batch], receipt):
                inside, place = overlaps[index]
                out = values[place]
                if data is None:
                    out[...] = self.fill_value
                    continue
                is_whole = out.shape == self.decoder.chunk
                chunk = self._decoded(index, data, out if is_whole else None)
                if chunk is not out:
                    out[...] = chunk[inside]

        threads.each(fill, self._batches(len(indices)))
        return values

    def requests(self, box: Box) -> list[Request]:
        """Those that `read` will make."""
        indices = list(_overlaps(box, self.decoder.chunk))
        batches = self._batches(len(indices))
        return [request for batch in batches for request in self.chunks.requests(indices[batch])]

    def _batches(self, n_chunks: int) -> list[slice]:
        return threads.spans(n_chunks, max(BATCH_BYTES // self.chunk_bytes, 1))

    def _decoded(self, index: Index, data: memoryview, out: np.ndarray | None) -> np.ndarray:
        try:
            return self.decoder.decode(data, out)
        except Exception:
            # This raises if the chunk has changed, which is then the cause, and not damage.
            list(self.chunks.fetch([index], Receipt()))
            with reading(f"Chunk {self.chunks.key(index)} of {self.chunks.name}", decoding=True):
                raise


def _overlaps(box: Box, chunk: tuple[int, ...]) -> dict[Index, tuple[Box, Box]]:
    """For each chunk in a box, the part of it that is wanted, and where that goes in the box."""
    axes = []
    for span, size in zip(box, chunk, strict=True):
        along = []
        for index in range(span.start // size, -(-span.stop // size)):
            low, high = max(index * size, span.start), min((index + 1) * size, span.stop)
            inside = slice(low - index * size, high - index * size)
            along.append((index, inside, slice(low - span.start, high - span.start)))
        axes.append(along)
    combined = (zip(*parts, strict=True) for parts in itertools.product(*axes))
    return {index: (inside, place) for index, inside, place in combined}
