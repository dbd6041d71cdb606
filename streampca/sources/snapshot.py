"""What a source's stored objects were when it was opened. Every read is held against that."""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.location import Location, Version
from streampca.sources.receipt import Receipt, changed
from streampca.sources.remote_files import noting_versions, open_listed

# A row of a snapshot. `cell` is the object's flat position in the grid, and an unknown size is -1.
_ENTRY = np.dtype([(name, "i8") for name in ("cell", "size", "tag", "ctime")] + [("stamp", "u8")])


def stamp(value: Any) -> int:
    """A non-zero 64-bit digest of a value's repr."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest()) | 1


def grid_of(shape: Sequence[int], cell: Sequence[int]) -> tuple[int, ...]:
    """How many cells it takes to cover each axis."""
    return tuple(-(-length // max(size, 1)) for length, size in zip(shape, cell, strict=True))


def cells_in(box: Sequence[slice], cell: Sequence[int]) -> list[range]:
    """The cells that a box touches, along each axis."""
    return [
        range(span.start // size, -(-span.stop // size))
        for span, size in zip(box, cell, strict=True)
    ]


def among(known: np.ndarray, grid: tuple[int, ...], cells: Sequence[range]) -> np.ndarray:
    """For a box of cells, whether each is among some sorted flat positions."""
    wanted = np.ravel_multi_index(np.ix_(*cells), grid)
    return np.searchsorted(known, wanted, "right") > np.searchsorted(known, wanted)


def hold(name: str, listed: Version, found: Version | None, receipt: Receipt) -> None:
    """Refuse an object that is not as it was listed."""
    if found is None:
        raise changed(name, "has gone")
    if None not in (listed.size, found.size) and found.size != listed.size:
        raise changed(name, f"has gone from {listed.size:,} to {found.size:,} bytes")
    if listed.tag and found.tag and found.tag != listed.tag:
        receipt.restamp(name)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The objects that hold an array, each with one cell of a grid. Absent ones take no room."""

    cell: tuple[int, ...]  # The shape of what one object holds.
    grid: tuple[int, ...]
    entries: np.ndarray  # In the order of their cells.

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        cell: tuple[int, ...],
        objects: Iterable[tuple[int, Version, int]],
    ) -> Snapshot:
        """From each object's flat position, its version, and a stamp that changes with it."""
        rows = (
            (
                position,
                -1 if version.size is None else version.size,
                version.tag,
                version.ctime,
                own,
            )
            for position, version, own in objects
        )
        entries = np.fromiter(rows, _ENTRY)
        return cls(cell, grid_of(shape, cell), entries[np.argsort(entries["cell"])])

    @classmethod
    def whole(cls, shape: tuple[int, ...], files: dict[str, Version]) -> Snapshot:
        """For files in which any byte may matter to any row."""
        marks = sorted((key, version.mark) for key, version in files.items())
        ctime = stamp(sorted(version.ctime for version in files.values())) >> 1
        return cls.of(shape, shape, [(0, Version(None, 0, "", ctime), stamp(marks))])

    @property
    def is_full(self) -> bool:
        return len(self.entries) == math.prod(self.grid)

    def version(self, index: Sequence[int]) -> Version | None:
        """That of the object at a cell; None if it is absent."""
        position = 0
        for at, length in zip(index, self.grid, strict=True):
            position = position * length + at
        row = position if self.is_full else bisect_left(self.entries["cell"], position)
        if row == len(self.entries):
            return None
        cell, size, tag, ctime, _ = self.entries[row].item()
        return Version(None if size < 0 else size, tag, "", ctime) if cell == position else None

    def between(self, axis: int, start: int, stop: int) -> Snapshot:
        """Only the objects that hold some of these positions along an axis."""
        [cells] = cells_in([slice(start, stop)], [max(self.cell[axis], 1)])
        unit, positions = math.prod(self.grid[axis + 1 :]), self.entries["cell"]
        if axis == 0:
            first, last = (bisect_left(positions, at * unit) for at in (cells.start, cells.stop))
            return replace(self, entries=self.entries[first:last])
        along = positions // unit % self.grid[axis]
        return replace(self, entries=self.entries[(along >= cells.start) & (along < cells.stop)])


@dataclass(frozen=True)
class Files:
    """The files behind a source that a library reads: its own, then any that it refers to."""

    versions: tuple[tuple[Location, Version], ...]

    @classmethod
    def of(cls, *locations: Location) -> Files:
        versions = []
        for location in locations:
            version = location.version()
            if version is None:
                raise changed(location.name, "has gone")
            versions.append((location, version))
        return cls(tuple(versions))

    def open(self) -> Any:
        """The source's own file."""
        return open_listed(*self.versions[0])

    def plus(self, locations: Iterable[Location]) -> Files:
        return Files(self.versions + Files.of(*locations).versions)

    @property
    def are_unchanged(self) -> bool:
        return all(location.version() == version for location, version in self.versions)

    def snapshot(self, shape: tuple[int, ...]) -> Snapshot | None:
        """None if a server does not say when its files change."""
        (_, own), *others = self.versions
        if not own.tag and not self.versions[0][0].local:
            return None
        return Snapshot.whole(shape, {"": own} | {place.url: each for place, each in others})

    @contextmanager
    def held(self, receipt: Receipt) -> Iterator[None]:
        """Check, once a read is over, that it was of the files listed.

        If it failed on files that have changed, then the change is the cause, and not damage.
        """
        try:
            with noting_versions() as met:
                yield
        except Exception:
            self._check(Receipt(), set())
            raise
        self._check(receipt, met)

    def _check(self, receipt: Receipt, met: set[Version]) -> None:
        """`met` has the versions of its own file that a store's replies have shown."""
        for location, listed in self.versions:
            shown = met if location == self.versions[0][0] else None
            for found in shown or [location.version()]:
                hold(location.name, listed, found, receipt)
