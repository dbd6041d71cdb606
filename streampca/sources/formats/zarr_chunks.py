"""The bytes of a Zarr array's chunks, in shards or not, each held against the snapshot."""

from __future__ import annotations

import copy
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numcodecs
import numpy as np
import zarr

from streampca.location import Version
from streampca.sources.base import Box
from streampca.sources.failures import reading
from streampca.sources.formats.zarr_objects import Objects, Request
from streampca.sources.receipt import Receipt, changed
from streampca.sources.snapshot import Snapshot, among, cells_in, grid_of, hold, stamp

Index = tuple[int, ...]

# Where a shard's index puts a chunk that it does not hold.
_ABSENT = 2**64 - 1
# Chunks of a shard that lie this close are fetched in one request.
_GAP_BYTES = 2**16
# Shards whose indexes are in memory together.
_SHARDS_AT_ONCE = 32
_UNKNOWN = Version(None, 0, "")


class Chunks:
    """`meaning` is whatever else decides the values. `shape_now` reads the array's shape again."""

    def __init__(
        self,
        array: zarr.Array,
        name: str,
        objects: Objects,
        meaning: Any,
        shape_now: Callable[[], tuple[int, ...]],
    ) -> None:
        self.name, self.objects, self.shape_now = name, objects, shape_now
        self.shape, self.chunk, self.cell = array.shape, array.chunks, array.shards or array.chunks
        self.per_shard = grid_of(array.shards, array.chunks) if array.shards else None
        self._metadata: Any = array.metadata
        self._meaning = stamp((str(array.dtype), self.cell, str(array.fill_value), meaning))
        # For each object that was looked at, which chunks it holds, if the listing does not say.
        self._seen: dict[Index, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_seen": {}}

    @cached_property
    def snapshot(self) -> Snapshot | None:
        listing = self.objects.listing()
        return None if listing is None else Snapshot.of(self.shape, self.cell, self._own(listing))

    def _own(self, listing: Iterator[tuple[str, Version]]) -> Iterator[tuple[int, Version, int]]:
        grid = grid_of(self.shape, self.cell)
        units = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        pattern = re.escape(self._metadata.encode_chunk_key((0,) * len(grid)))
        is_chunk = re.compile(pattern.replace("0", r"(0|[1-9]\d*)")).fullmatch
        for key, version in listing:
            match = is_chunk(key)
            index = tuple(map(int, match.groups())) if match else grid
            if all(map(int.__lt__, index, grid)):
                position = sum(map(int.__mul__, index, units))
                yield position, version, stamp((self._meaning, key, version.mark))

    def narrowed(self, axis: int, start: int, stop: int) -> Chunks:
        few = copy.copy(self)
        few.snapshot = self.snapshot and self.snapshot.between(axis, start, stop)
        return few

    def key(self, chunk: Index) -> str:
        """That of the object which holds a chunk."""
        return self._metadata.encode_chunk_key(self._holder(chunk))

    def _holder(self, chunk: Index) -> Index:
        return tuple(map(int.__floordiv__, chunk, self.per_shard)) if self.per_shard else chunk

    def fetch(self, chunks: Sequence[Index], receipt: Receipt) -> Iterator[tuple[Index, Any]]:
        """Each chunk with its bytes, or with None if it is absent, in any order."""
        if self.per_shard is None:
            return zip(
                chunks, self._objects([(chunk, None) for chunk in chunks], receipt), strict=True
            )
        shards = itertools.groupby(sorted(chunks, key=self._holder), self._holder)
        return (each for shard, some in shards for each in self._in_shard(shard, [*some], receipt))

    def _objects(
        self, wanted: Sequence[tuple[Index, tuple[int, int] | None]], receipt: Receipt
    ) -> Iterator[memoryview | None]:
        """An object is absent only if the snapshot says so, or if there is no snapshot."""
        snapshot, encode = self.snapshot, self._metadata.encode_chunk_key
        versions = [snapshot.version(index) if snapshot else _UNKNOWN for index, _ in wanted]
        requests: list[Request] = [
            (encode(index), span)
            for (index, span), listed in zip(wanted, versions, strict=True)
            if listed
        ]
        # A job lists the store again before it commits, which shows new tags at no cost.
        replies = self.objects.fetch(requests, with_tags=not receipt.tolerant)
        for (index, _), listed in zip(wanted, versions, strict=True):
            reply = next(replies) if listed else None
            if snapshot is None and self.per_shard is None:
                self._seen[index] = np.array(reply is not None)
            elif snapshot is not None and listed:
                self._hold(index, listed, reply and reply[1], receipt)
            yield reply and reply[0]

    def _hold(self, index: Index, listed: Version, found: Version | None, receipt: Receipt) -> None:
        if found is not None and found[:2] == listed[:2]:
            return
        if found is not None and self._was_appended_to(index):
            return
        hold(
            f"Chunk {self._metadata.encode_chunk_key(index)} of {self.name}", listed, found, receipt
        )

    def _open_axes(self, index: Index) -> list[int]:
        """The axes along which an object has room past the array's end."""
        ends = zip(index, self.cell, self.shape, strict=True)
        return [axis for axis, (at, size, length) in enumerate(ends) if (at + 1) * size > length]

    def _was_appended_to(self, index: Index) -> bool:
        axes = self._open_axes(index)
        shape = self.shape_now() if axes else self.shape
        return len(shape) == len(self.shape) and any(shape[a] > self.shape[a] for a in axes)

    def _in_shard(
        self, shard: Index, chunks: list[Index], receipt: Receipt
    ) -> Iterator[tuple[Index, Any]]:
        assert self.per_shard is not None
        [table] = self._tables([shard], receipt)
        places = []
        for chunk in chunks:
            start, size = table[tuple(map(int.__mod__, chunk, self.per_shard))].tolist()
            if start == _ABSENT:
                yield chunk, None
            else:
                places.append((start, start + size, chunk))
        runs: list[list[tuple[int, int, Index]]] = []
        for place in sorted(places):
            if runs and 0 <= place[0] - runs[-1][-1][1] <= _GAP_BYTES:
                runs[-1].append(place)
            else:
                runs.append([place])
        spans = [(shard, (run[0][0], run[-1][1] - run[0][0])) for run in runs]
        fetched = list(self._objects(spans, receipt))
        # An append moves the chunks within a shard, and may have come between the two requests.
        moved = self._open_axes(shard) and (self._tables([shard], receipt)[0] != table).any()
        for run, data in zip(runs, fetched, strict=True):
            if moved or data is None:
                raise changed(f"Chunk {self.key(chunks[0])} of {self.name}", "was written again")
            for start, stop, chunk in run:
                yield chunk, data[start - run[0][0] : stop - run[0][0]]

    def _tables(self, shards: Sequence[Index], receipt: Receipt) -> list[np.ndarray]:
        """For each shard, where each of its chunks starts and how long it is."""
        assert self.per_shard is not None
        codec = self._metadata.codecs[0].to_dict()["configuration"]
        first, *others = codec["index_codecs"]
        dtype = ">u8" if first.get("configuration", {}).get("endian") == "big" else "<u8"
        size = 16 * math.prod(self.per_shard) + 4 * len(others)  # Only checksums can follow.
        span = (-size if codec["index_location"] == "end" else 0, size)
        fetched, tables = self._objects([(shard, span) for shard in shards], receipt), []
        for shard, data in zip(shards, fetched, strict=True):
            table = np.broadcast_to(np.uint64(_ABSENT), (*self.per_shard, 2))
            if data is not None:
                with reading(
                    f"Chunk {self._metadata.encode_chunk_key(shard)} of {self.name}", decoding=True
                ):
                    for _ in others:
                        data = numcodecs.CRC32C().decode(data)
                    table = np.frombuffer(data, dtype).reshape(table.shape)
            self._seen[shard] = table[..., 0] != _ABSENT
            tables.append(table)
        return tables

    def stored(self, box: Box) -> np.ndarray | None:
        """For each chunk that a box touches, whether it is stored. None if all are."""
        snapshot, cells = self.snapshot, cells_in(box, self.cell)
        if snapshot is not None and self.per_shard is None:
            return (
                None if snapshot.is_full else among(snapshot.entries["cell"], snapshot.grid, cells)
            )
        per_cell = self.per_shard or (1,) * len(cells)
        self._look_at([index for index in itertools.product(*cells) if index not in self._seen])
        stored = np.empty([len(along) * n for along, n in zip(cells, per_cell, strict=True)], bool)
        corner = [along.start * n for along, n in zip(cells, per_cell, strict=True)]
        for index in itertools.product(*cells):
            starts = [i * n - at for i, n, at in zip(index, per_cell, corner, strict=True)]
            stored[tuple(slice(s, s + n) for s, n in zip(starts, per_cell, strict=True))] = (
                self._seen[index]
            )
        wanted = zip(cells_in(box, self.chunk), corner, strict=True)
        return stored[tuple(slice(along.start - at, along.stop - at) for along, at in wanted)]

    def hold(self, box: Box) -> None:
        """Hold the objects in a box against the snapshot, after another library has read them."""
        cells = itertools.product(*cells_in(box, self.cell))
        list(self._objects([(index, (0, 1)) for index in cells], Receipt()))

    def _look_at(self, objects: list[Index]) -> None:
        """Find out what these hold. The reads that follow are the ones that heed time stamps."""
        receipt = Receipt(tolerant=True)
        if self.per_shard is None:
            list(self._objects([(index, (0, 1)) for index in objects], receipt))
        for first in range(0, len(objects) if self.per_shard else 0, _SHARDS_AT_ONCE):
            self._tables(objects[first : first + _SHARDS_AT_ONCE], receipt)
