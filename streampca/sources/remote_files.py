"""Files in an object store: where their values lie, and a file object that reads them from there.

A format's library decides what to read, a little at a time. If each of its reads were a request,
it would wait most of the time. So the bytes that a block will need are requested ahead, and the
library's reads are answered from the replies.
"""

from __future__ import annotations

import io
import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca import transfers
from streampca.location import Location, Version
from streampca.sources.receipt import changed
from streampca.transfers import LARGEST_REQUEST, Request

#: A start and a size, in bytes.
Extent = tuple[int, int]

# What no plan has foreseen is read in pages. One takes little longer than a single byte would.
_PAGE_BYTES = 2**16
_PAGES_KEPT = 64
# Extents that are smaller than this are worth joining, if they lie within a page of each other.
_SMALL_EXTENT = 2**20

_versions_met: ContextVar[set[Version] | None] = ContextVar("versions_met", default=None)


@dataclass(frozen=True, eq=False)
class Extents:
    """Where the chunks of an array are in its file. A chunk may have several extents, or none."""

    edges: tuple[np.ndarray, ...]  # For each axis, where chunks meet.
    table: np.ndarray  # A row for each extent: its chunk's flat position, its start and its size.

    @classmethod
    def of(cls, edges: Iterable[np.ndarray], rows: Iterable[tuple[int, int, int]]) -> Extents:
        return cls(tuple(edges), np.array(sorted(rows), np.int64).reshape(-1, 3))

    @classmethod
    def of_slabs(cls, shape: tuple[int, ...], axis: int, start: int, size: int) -> Extents:
        """For an array in one piece of `size` bytes, in which `axis` varies the slowest."""
        slab = size // max(shape[axis], 1)
        step = max(2 * _SMALL_EXTENT // max(slab, 1), 1)
        edges = [np.array([0, length]) for length in shape]
        edges[axis] = np.append(np.arange(0, shape[axis], step), shape[axis])
        spans = enumerate(itertools.pairwise(edges[axis].tolist()))
        return cls.of(edges, ((i, start + a * slab, (b - a) * slab) for i, (a, b) in spans))

    def within(self, box: tuple[slice, ...]) -> list[Extent]:
        cells = [
            range(
                np.searchsorted(edges, span.start, "right") - 1, np.searchsorted(edges, span.stop)
            )
            for edges, span in zip(self.edges, box, strict=True)
        ]
        grid = [len(edges) - 1 for edges in self.edges]
        wanted, known = np.ravel_multi_index(np.ix_(*cells), grid).ravel(), self.table[:, 0]
        bounds = zip(*(np.searchsorted(known, wanted, side) for side in ("left", "right")))  # noqa: B905
        return [(start, size) for a, b in bounds for _, start, size in self.table[a:b].tolist()]


def joined(extents: Iterable[Extent]) -> list[Extent]:
    """Small extents that lie close together, as one."""
    runs: list[Extent] = []
    for start, size in sorted(extents):
        first, length = runs[-1] if runs else (0, LARGEST_REQUEST)
        is_close = start - (first + length) < _PAGE_BYTES
        if is_close and size < _SMALL_EXTENT and length < LARGEST_REQUEST // 2:
            runs[-1] = first, max(length, start + size - first)
        else:
            runs.append((start, size))
    return runs


def requests_for(location: Location, extents: Iterable[Extent]) -> list[Request]:
    """Large extents are shared among several requests."""
    return [
        location.request((at, min(LARGEST_REQUEST, start + size - at)))
        for start, size in extents
        for at in range(start, start + size, LARGEST_REQUEST)
    ]


def extents_read(location: Location, replies: transfers.Replies) -> tuple[Extent, ...]:
    """The parts of a file that some requests were for."""
    return tuple(each.span for each in list(replies) if each.name == location and each.span)


@contextmanager
def noting_versions() -> Iterator[set[Version]]:
    """The versions of a file that replies have shown, which spares asking for it again."""
    met: set[Version] = set()
    token = _versions_met.set(met)
    try:
        yield met
    finally:
        _versions_met.reset(token)


def open_listed(location: Location, version: Version) -> Any:
    """A file, local or not, that had this version when it was listed."""
    if location.local or version.size is None:
        return location.open()
    return _RemoteFile(location, version.size)


class _RemoteFile(io.RawIOBase):
    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size, self._position = location, size, 0
        self._versions = _versions_met.get()
        planned = transfers.at_hand().items()
        self._planned = sorted(
            ((each.span, reply) for each, reply in planned if each.name == location and each.span),
            key=lambda pair: pair[0],
        )
        self._starts = [start for (start, _), _ in self._planned]
        self._pages: dict[int, memoryview] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, done = np.frombuffer(buffer, np.uint8), 0
        wanted = max(min(len(out), self._size - self._position), 0)
        while done < wanted:
            for data in self._from(self._position + done, wanted - done):
                part = np.frombuffer(data[: wanted - done], np.uint8)
                out[done : done + len(part)] = part  # NumPy copies without the GIL.
                done += len(part)
        self._position += done
        return done

    def _from(self, start: int, size: int) -> Iterator[memoryview]:
        """The bytes from `start` on: at least one, and perhaps more than `size`."""
        later = bisect_right(self._starts, start)
        # A page of metadata may lie inside a run of values, and so come after it in this order.
        for (first, length), reply in reversed(self._planned[:later]):
            if start < first + length:
                yield self._content(reply.result())[start - first :]
                return
        page = start - start % _PAGE_BYTES
        if page in self._pages or size <= _PAGE_BYTES:
            yield self._page(page)[start - page :]
            return
        requests = requests_for(self._location, [(start, size)])
        yield from map(self._content, transfers.fetch(requests))

    def _page(self, start: int) -> memoryview:
        if start not in self._pages:
            if len(self._pages) == _PAGES_KEPT:
                self._pages.clear()
            reply = self._location.read((start, min(_PAGE_BYTES, self._size - start)))
            self._pages[start] = self._content(reply)
        return self._pages[start]

    def _content(self, reply: tuple[memoryview, Version] | None) -> memoryview:
        if reply is None or reply[1].size not in (None, self._size) or not len(reply[0]):
            raise changed(self._location.name, "has gone or been replaced")
        if self._versions is not None:
            self._versions.add(reply[1])
        return reply[0]
