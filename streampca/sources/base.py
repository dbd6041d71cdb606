"""What an adapter for a format provides: an N-d array that can be read a box at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca import transfers
from streampca.core.blocks import Block
from streampca.core.devices import HOST, Device
from streampca.location import Location
from streampca.sources.annotations import Annotations, Roles, array_name
from streampca.sources.axes import Axes, Coordinate
from streampca.sources.failures import reading
from streampca.sources.packing import Packing
from streampca.sources.receipt import Receipt
from streampca.sources.remote_files import Extent, Extents, joined, requests_for
from streampca.sources.snapshot import Files, Snapshot
from streampca.transfers import Request

Box = tuple[slice, ...]

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
#: A .loom file is the one format whose samples are always on the second axis.
LOOM_DIMS = ("loom_genes", "loom_cells")


@dataclass(kw_only=True, eq=False)
class Source:
    """An array with its labels. Which axes are rows is decided later, by `sample_axes`."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype  # As stored.

    # What the values mean.
    dims: tuple[str, ...] | None = None
    coords: dict[str, Coordinate] | None = None  # The labels, if they are in memory.
    packing: Packing | None = None
    quantity: str | None = None  # What they are of, where names say that: "sst", "layers/log".
    attrs: dict[str, Any] = field(default_factory=dict)  # Their units, and so on.
    model_id: str | None = None  # Of the model that made them, if they are an output of ours.
    unusable: dict[int, str] = field(default_factory=dict)  # Columns that are not numbers.
    doubtful: tuple[int, ...] = ()  # Columns that may not be meant as features, such as an id.
    unwritten: str | None = None  # What rows without a stored chunk mean, if there can be any.
    # Whether to read as gaps: inf, values whose squares near it, and named features that it lacks.
    is_lenient: bool = False

    # What else is known of the rows and the features, by name.
    annotations: Annotations | None = None
    roles: Roles = Roles()
    own_index: tuple[str, ...] = ()  # A pandas index that does more than count the rows.

    # How they are best read.
    # For each axis, a chunk's length or the positions where chunks meet. None: any box is cheap.
    chunks: tuple[int | np.ndarray, ...] | None = None
    chunk_bytes: int = 0  # What a read needs besides the block itself.
    fastest_axis: int = -1  # The one along which the values read lie side by side in memory.
    density: float | None = None  # The share of values stored, if blocks are sparse.
    resident: bool = False  # In memory, so that results are too.
    device: Device = HOST  # Whose memory that is.
    lazy: Any = None  # The Dask array, if that is what this is.

    # Where they are.
    location: Location | None = None
    variable: str | None = None  # The array's key in its container.
    chosen: bool = False  # Whether the user gave that key.
    files: Files | None = None  # As they were on opening, for a format that is not in chunk files.
    reopen: Callable[[], Source] | None = None
    # For a remote file: where its values lie, and what its library reads each time that it opens.
    extents: Extents | None = None
    metadata: tuple[Extent, ...] = ()

    def __repr__(self) -> str:
        return f"<Source {self.name}: {self.shape} {self.dtype}>"

    def read(self, box: Box, receipt: Receipt) -> Block:
        """The values in a box, if the source is still what it was on opening."""
        if self.resident or self.lazy is not None:
            return self.values(box)
        with self.guarded(box, receipt):
            return self.values(box)

    @contextmanager
    def guarded(self, box: Box, receipt: Receipt) -> Iterator[None]:
        """Around a read: hold it against the files, and name the place of a failure."""
        place = ", ".join(f"{span.start}:{span.stop}" for span in box)
        held = self.files.held(receipt) if self.files else nullcontext()
        with held, reading(f"{self.name} at [{place}]"):
            yield

    def values(self, box: Box) -> Block:
        """What a format provides, unless it holds its reads against the snapshot itself."""
        raise NotImplementedError

    @property
    def is_remote(self) -> bool:
        return self.location is not None and not self.location.local

    def requests(self, box: Box) -> list[Request]:
        """Those that reading a box of a remote source will make, so that they can be sent ahead."""
        return self.file_requests([] if self.extents is None else self.extents.within(box))

    def file_requests(self, extents: list[Extent]) -> list[Request]:
        if not extents or self.location is None:
            return []
        return requests_for(self.location, [*self.metadata, *joined(extents)])

    def coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        """The labels that vary along these axes at most."""
        if self.coords is None:
            found = self.read_coordinates(axes)
        else:
            dims = {self.dims[axis] for axis in axes} if self.dims else set()
            found = {name: each for name, each in self.coords.items() if set(each.dims) <= dims}
        if 0 not in axes or self.annotations is None:
            return found
        return {array_name(name): self.annotations.read(name, 0) for name in self.index} | found

    @property
    def index(self) -> tuple[str, ...]:
        """The annotations that label the rows."""
        return self.roles.index or self.own_index

    def with_roles(self, roles: Roles) -> Source:
        """A table takes those columns out of its features."""
        return self if roles == self.roles else replace(self, roles=roles)

    @property
    def members(self) -> list[Source]:
        """The stored arrays that it is made of."""
        return [self]

    def member_features(self) -> dict[str, Axes]:
        """For joint variables, the features of each."""
        return {}

    def arranged(self, sample_axes: Any) -> tuple[Source, Any]:
        """The source to read if these are the sample axes, and which they are in that one."""
        return self, sample_axes

    def read_coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        """Those of the rows can be large, and files many, so a format reads them when asked."""
        return {}

    def stored(self, box: Box) -> np.ndarray | None:
        """For each chunk that a box touches, whether it is stored. None if all are."""
        return None

    @cached_property
    def snapshot(self) -> Snapshot | None:
        """None if the source cannot say what it holds, as with an array in memory."""
        return self.files.snapshot(self.shape) if self.files else None

    def narrowed(self, axis: int, start: int, stop: int) -> Source:
        """The same, with no more of the snapshot than a worker needs for these positions."""
        return self

    def reopened(self) -> Source:
        """The source as it is now."""
        if self.reopen is None or (self.files is not None and self.files.are_unchanged):
            return self
        fresh = replace(self.reopen(), is_lenient=self.is_lenient, own_index=self.own_index)
        if self.coords is not None:  # Its labels are those in memory.
            fresh = replace(fresh, coords=self.coords, annotations=self.annotations)
        return fresh.as_asked(self.unwritten, self.chosen).with_roles(self.roles)

    def as_asked(self, unwritten: str | None, chosen: bool) -> Source:
        """With the user's word on unwritten rows, if there can be any, and on the variable."""
        if self.unwritten != "error" or unwritten is None:
            unwritten = self.unwritten
        if (unwritten, chosen) == (self.unwritten, self.chosen):
            return self
        return replace(self, unwritten=unwritten, chosen=chosen)

    @property
    def meaning(self) -> tuple[Any, ...]:
        """What a job goes by when it opens a source, besides the shape and the labels."""
        return self.dtype, self.dims, self.packing, self.quantity, self.attrs, self.model_id

    @property
    def identity(self) -> str | None:
        """The same for every way of naming this array."""
        if self.location is None:
            return None
        return self.location.identity + (f"/{self.variable}" if self.variable else "")

    def edges(self, axis: int) -> np.ndarray:
        """The positions along an axis where chunks meet, from 0 to its length."""
        step, length = 1 if self.chunks is None else self.chunks[axis], self.shape[axis]
        if isinstance(step, np.ndarray):
            return step
        enough = 2**12 if self.chunks is None else 2**22
        step *= 1 + length // step // enough
        return np.append(np.arange(0, length, step), length)


def is_zarr(location: Location) -> bool:
    places = [location / name for name in ZARR_METADATA]
    if location.local or location.is_web:
        return any(place.exists() for place in places)
    return any(transfers.fetch([place.request() for place in places]))


def glance_at(location: Location) -> None:
    """While `transfers.remembering`: ask at once for all that opening a Zarr array will."""
    if not (location.local or location.is_web):
        transfers.reply_to(location.version_request)
        for folder in (location, location.parent):
            for name in (*ZARR_METADATA, ".zattrs", ".zmetadata"):
                transfers.reply_to((folder / name).request())


def file_bytes(file: Any, start: int, size: int) -> memoryview:
    """Part of a file that was just opened, or that is read in order.

    It is not mapped, since a mapping crashes its process if the file is cut short.
    """
    buffer, done = np.empty(size, np.uint8).data, 0
    if start:
        file.seek(start)
    while done < size and (more := file.readinto(buffer[done:])):
        done += more
    return buffer[:done]


def distinct(ascending: np.ndarray) -> np.ndarray:
    """np.unique for sorted values, which is a hundred times faster for a million."""
    return ascending[np.append(True, ascending[1:] != ascending[:-1])]
