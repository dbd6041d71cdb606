"""The bytes of a Zarr array's chunks, in shards or not, each held against the snapshot."""

from __future__ import annotations

import copy
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numcodecs
import numpy as np
import zarr

from streampca import transfers
from streampca.location import Reply, Version
from streampca.sources.base import Box
from streampca.sources.failures import reading
from streampca.sources.formats.zarr_objects import Objects, Remote, Store, Wanted
from streampca.sources.receipt import Receipt, changed
from streampca.sources.snapshot import Snapshot, among, cells_in, grid_of, hold, stamp
from streampca.transfers import IN_FLIGHT, LARGEST_REQUEST, Request, Span

Index = tuple[int, ...]
#: Chunks that lie together in a shard, each with the start and the stop of its bytes.
Run = list[tuple[int, int, Index]]

# Where a shard's index puts a chunk that it does not hold.
_ABSENT = 2**64 - 1
# Chunks of a shard that lie this close are fetched in one request.
_GAP_BYTES = 2**16
# Shards whose indexes are in memory together.
_SHARDS_AT_ONCE = IN_FLIGHT
# A store lists 1,000 keys at a time. A stretch is meant to take one such page, if they are few.
_KEYS_PER_STRETCH, _MOST_STRETCHES, _SAMPLED_PER_STRETCH = 700, 64, 32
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
        self._object_bytes = math.prod(self.cell) * array.dtype.itemsize
        self._metadata: Any = array.metadata
        self._meaning = stamp((str(array.dtype), self.cell, str(array.fill_value), meaning))
        # For each object that was looked at, which chunks it holds, if the listing does not say.
        self._seen: dict[Index, np.ndarray] = {}
        # The indexes of remote shards, as they were listed. With those, a read is one request.
        self._indexes: dict[Index, np.ndarray] = {}
        self._is_narrowed = False

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets what is known of its own shards, and no more."""
        indexes = self._indexes if self._is_narrowed else {}
        return vars(self) | {"_seen": {at: self._seen[at] for at in indexes}, "_indexes": indexes}

    @cached_property
    def snapshot(self) -> Snapshot | None:
        listing = self.objects.listing(self._splits())
        return None if listing is None else Snapshot.of(self.shape, self.cell, self._own(listing))

    def _splits(self) -> list[str]:
        """Keys that cut a remote listing into stretches of about one length."""
        grid = grid_of(self.shape, self.cell)
        count = min(math.prod(grid) // _KEYS_PER_STRETCH + 1, _MOST_STRETCHES)
        if count == 1 or not isinstance(self.objects, Remote):
            return []
        cells = np.random.default_rng(0).integers(
            grid, size=(count * _SAMPLED_PER_STRETCH, len(grid))
        )
        keys = sorted(self._metadata.encode_chunk_key(tuple(cell)) for cell in cells.tolist())
        return keys[_SAMPLED_PER_STRETCH::_SAMPLED_PER_STRETCH]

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
        few._seen = self._seen
        few.snapshot = self.snapshot and self.snapshot.between(axis, start, stop)
        box = [slice(0, length) for length in self.shape]
        box[axis] = slice(start, stop)
        shards = itertools.product(*cells_in(box, self.cell)) if self._indexes else ()
        few._indexes = {shard: self._indexes[shard] for shard in shards if shard in self._indexes}
        few._is_narrowed = True
        return few

    def key(self, chunk: Index) -> str:
        """That of the object which holds a chunk."""
        return self._metadata.encode_chunk_key(self._holder(chunk))

    def _holder(self, chunk: Index) -> Index:
        return tuple(map(int.__floordiv__, chunk, self.per_shard)) if self.per_shard else chunk

    def fetch(self, chunks: Sequence[Index], receipt: Receipt) -> Iterator[tuple[Index, Any]]:
        """Each chunk with its bytes, or with None if it is absent, in any order."""
        if self.per_shard is None:
            replies = self._replies([(chunk, None) for chunk in chunks], receipt)
            return zip(chunks, (reply and reply[0] for reply in replies), strict=True)
        shards = self._by_shard(chunks).items()
        return (each for shard, some in shards for each in self._in_shard(shard, some, receipt))

    def requests(self, chunks: Sequence[Index]) -> list[Request]:
        """Those that `fetch` will make."""
        if not isinstance(self.objects, Remote | Store):
            return []
        spans: list[tuple[Index, Span]] = [(chunk, None) for chunk in chunks]
        if self.per_shard is not None:
            shards = self._by_shard(chunks)
            self._look_at([shard for shard in shards if shard not in self._seen])
            spans = [
                (shard, _span_of(run))
                for shard in shards.keys() & self._indexes.keys()
                for run in self._runs(self._indexes[shard], shards[shard])
            ]
        return [self.objects.request(*each) for each in self._wanted(spans)[1]]

    def _by_shard(self, chunks: Sequence[Index]) -> dict[Index, list[Index]]:
        groups = itertools.groupby(sorted(chunks, key=self._holder), self._holder)
        return {shard: list(some) for shard, some in groups}

    def _wanted(self, spans: Sequence[tuple[Index, Span]]) -> tuple[list[Any], list[Wanted]]:
        """Each object's version as listed, or None; and what to ask for of those that are."""
        snapshot, encode = self.snapshot, self._metadata.encode_chunk_key
        versions = [snapshot.version(index) if snapshot else _UNKNOWN for index, _ in spans]
        return versions, [
            (encode(index), span, listed.size or self._object_bytes)
            for (index, span), listed in zip(spans, versions, strict=True)
            if listed
        ]

    def _replies(self, spans: Sequence[tuple[Index, Span]], receipt: Receipt) -> Iterator[Reply]:
        """An object is absent only if the snapshot says so, or if there is no snapshot."""
        versions, wanted = self._wanted(spans)
        # A job lists the store again before it commits, which shows new tags at no cost.
        replies = self.objects.fetch(wanted, with_tags=not receipt.tolerant)
        for (index, _), listed in zip(spans, versions, strict=True):
            reply = next(replies) if listed else None
            if self.snapshot is None and self.per_shard is None:
                self._seen[index] = np.array(reply is not None)
            elif self.snapshot is not None and listed:
                self._hold(index, listed, reply and reply[1], receipt)
            yield reply

    def _is_as_listed(self, index: Index, reply: Reply) -> bool:
        """True also if the store cannot tell, and no append can have touched the object."""
        listed = self.snapshot and self.snapshot.version(index)
        if reply and listed and listed.tag and reply[1].tag:
            return reply[1][:2] == listed[:2]
        return reply is not None and not self._open_axes(index)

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
        table = self._indexes.get(shard)
        fetched = None if table is None else self._through(table, shard, chunks, receipt)
        if fetched is None:
            [table] = self._tables([shard], receipt)
            fetched = self._through(table, shard, chunks, receipt, is_fresh=True)
        if fetched is None:
            raise changed(f"Chunk {self.key(chunks[0])} of {self.name}", "was written again")
        return ((chunk, fetched.get(chunk)) for chunk in chunks)

    def _through(
        self,
        table: np.ndarray,
        shard: Index,
        chunks: list[Index],
        receipt: Receipt,
        is_fresh: bool = False,
    ) -> dict[Index, memoryview] | None:
        """The bytes of the chunks that an index has. None if it does not hold for them."""
        runs = self._runs(table, chunks)
        # Replies that were asked for ahead are older than a fresh index.
        with transfers.anew() if is_fresh else nullcontext():
            replies = list(self._replies([(shard, _span_of(run)) for run in runs], receipt))
        # An append moves the chunks within a shard, and may have come between two requests.
        may_have_moved = not all(self._is_as_listed(shard, reply) for reply in replies)
        if may_have_moved and not (is_fresh and (self._tables([shard], receipt)[0] == table).all()):
            return None
        found: dict[Index, memoryview] = {}
        for run, reply in zip(runs, replies, strict=True):
            if reply is None:
                return None
            first = run[0][0]
            found |= {chunk: reply[0][start - first : stop - first] for start, stop, chunk in run}
        return found

    def _runs(self, table: np.ndarray, chunks: list[Index]) -> list[Run]:
        """The stored ones among some chunks of a shard, grouped by the request for them."""
        places = []
        for chunk in chunks:
            start, size = table[tuple(map(int.__mod__, chunk, table.shape))].tolist()
            if start != _ABSENT:
                places.append((start, start + size, chunk))
        runs: list[Run] = []
        for start, stop, chunk in sorted(places):
            is_close = runs and 0 <= start - runs[-1][-1][1] <= _GAP_BYTES
            if not (is_close and stop - runs[-1][0][0] <= LARGEST_REQUEST):
                runs.append([])
            runs[-1].append((start, stop, chunk))
        return runs

    def _tables(self, shards: Sequence[Index], receipt: Receipt) -> list[np.ndarray]:
        """For each shard, where each of its chunks starts and how long it is."""
        assert self.per_shard is not None
        codec = self._metadata.codecs[0].to_dict()["configuration"]
        first, *others = codec["index_codecs"]
        dtype = ">u8" if first.get("configuration", {}).get("endian") == "big" else "<u8"
        size = 16 * math.prod(self.per_shard) + 4 * len(others)  # Only checksums can follow.
        span = (-size if codec["index_location"] == "end" else 0, size)
        replies, tables = self._replies([(shard, span) for shard in shards], receipt), []
        for shard, reply in zip(shards, replies, strict=True):
            table = np.broadcast_to(np.uint64(_ABSENT), (*self.per_shard, 2))
            if reply is not None:
                data = reply[0]
                with reading(
                    f"Chunk {self._metadata.encode_chunk_key(shard)} of {self.name}", decoding=True
                ):
                    for _ in others:
                        data = numcodecs.CRC32C().decode(data)
                    table = np.frombuffer(data, dtype).reshape(table.shape)
            self._seen[shard] = table[..., 0] != _ABSENT
            if isinstance(self.objects, Remote | Store) and self._is_as_listed(shard, reply):
                self._indexes[shard] = table.copy()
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
        list(self._replies([(index, (0, 1)) for index in cells], Receipt()))

    def _look_at(self, objects: list[Index]) -> None:
        """Find out what these hold. The reads that follow are the ones that heed time stamps."""
        receipt = Receipt(tolerant=True)
        if self.per_shard is None:
            list(self._replies([(index, (0, 1)) for index in objects], receipt))
        for first in range(0, len(objects) if self.per_shard else 0, _SHARDS_AT_ONCE):
            self._tables(objects[first : first + _SHARDS_AT_ONCE], receipt)


def _span_of(run: Run) -> Span:
    return run[0][0], run[-1][1] - run[0][0]
