"""Zarr outputs: groups that xarray opens, with one entry of each array for each row."""

from __future__ import annotations

import errno
import itertools
import json
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import zarr

from streampca import transfers
from streampca.location import Location
from streampca.sources.axes import Axes, boxes
from streampca.sources.notes import NOTES
from streampca.storage import conditional, files
from streampca.storage.inventory import (
    METADATA,
    Entry,
    Inventory,
    chunk_path,
    metadata_at,
    notes_in,
    paths_of,
)
from streampca.storage.lease import Lease, Ticket
from streampca.transfers import Transfers

FORMAT_VERSION = 1
# How long a process goes on writing before it looks again whether it may. Looking before each
# chunk would multiply the requests to an object store.
_PERMIT_SECONDS = 1.0
_FLAG_BYTES = 2**24  # Of flags on their way to an object store.
_checking = threading.Lock()  # So that one thread looks for all.


@dataclass(frozen=True)
class Place:
    """Where a job writes a group, the lease that lets it, and the list of its open groups."""

    location: Location
    lease: Lease = field(default_factory=Lease)
    groups: list[Group] = field(default_factory=list)


@dataclass(frozen=True)
class _Permit:
    """What a task needs to tell that it is writing to its own job's group."""

    location: Location
    writer: str
    host: str
    ticket: Ticket | None

    def check(self, metadata: Mapping[str, Any]) -> None:
        """Raise unless `metadata`, as read from the group just now, names this job."""
        if notes_in(metadata).get("writer") != self.writer:
            raise OSError(
                errno.ESTALE,
                f"A process on {socket.gethostname()} does not see the output that this job began "
                f"at {self.location}. Either it is a worker that lacks that mount or store, or the "
                "output was deleted or replaced. Give every worker the same path, and run again.",
            )


@lru_cache(maxsize=16)
def _check_once(permit: _Permit, period: int) -> None:
    checks = [lambda: permit.check(metadata_at(permit.location))]
    if permit.ticket is not None:
        checks.insert(0, permit.ticket.check)
    transfers.together(*checks)


@dataclass(frozen=True)
class Target:
    """An array to fill with flat rows. `order` moves (samples..., rest...) to its own order.

    Its chunks are plain bytes, so they are written here: zarr's event loop, which all threads
    share, would take longer than computing them.
    """

    name: str
    entry: Entry
    dtype: np.dtype
    samples: tuple[int, ...]
    order: Sequence[int]
    permit: _Permit

    def write(self, start: int, values: np.ndarray) -> None:
        """Write the rows of one chunk."""
        [box] = boxes(self.samples, start, start + len(values))
        box = box[: len(self.samples)]  # An array of one number has no axes.
        shape, chunks = self.entry.shape, self.entry.chunks
        rest = [shape[self.order.index(axis)] for axis in range(len(box), len(self.order))]
        spans = (*box, *(slice(0, length) for length in rest))
        shaped = values.reshape([span.stop - span.start for span in spans]).transpose(self.order)
        if list(shaped.shape) != list(chunks):  # Zarr stores a whole chunk at the array's end too.
            padding = [(0, size - own) for size, own in zip(chunks, shaped.shape, strict=True)]
            shaped = np.pad(shaped, padding, constant_values=np.nan)
        corner = zip(self.order, chunks, strict=True)
        index = tuple(spans[axis].start // size for axis, size in corner)
        self.write_chunk(self.permit.location / chunk_path(self.name, index), shaped)

    @property
    def chunks(self) -> list[Location]:
        return [self.permit.location / path for path in self.entry.chunk_paths(self.name)]

    def write_chunk(self, chunk: Location, values: np.ndarray) -> None:
        content = np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data
        store = partial(self._store, chunk, content)
        if self.permit.location.local:
            store()
        else:
            transfers.write_behind(store, len(content))

    def _store(self, chunk: Location, content: memoryview) -> None:
        with _checking:
            # The wall clock, unlike the monotonic one, also moves while a machine is suspended.
            _check_once(self.permit, int(time.time() / _PERMIT_SECONDS))
        if not chunk.local:
            chunk.write(content)
            return
        # Waiting here would idle a core for each chunk. `Group.flush` waits for many at once.
        files.write_unflushed(chunk.url, content)
        if socket.gethostname() != self.permit.host:
            files.flush(chunk.url)  # The job's own machine cannot flush this one's cache.

    def chunks_read(self) -> Iterator[np.ndarray]:
        """The values of each chunk that was written, flat and with its padding of NaN."""
        chunks = self.chunks
        if self.permit.location.local:
            contents: Iterator[Any] = (chunk.content() for chunk in chunks)
        else:
            replies = transfers.fetch([chunk.request() for chunk in chunks])
            contents = (reply and reply[0] for reply in replies)
        # One that is absent is left for `Group.finish` to report.
        return (np.frombuffer(content or b"", self.dtype) for content in contents)


class Group:
    """A group being written. It counts as unfinished until `finish`."""

    def __init__(
        self,
        place: Place,
        model_id: str,
        scope: str | None,
        base: Location | None = None,
    ) -> None:
        """Resume a group of the same `scope`, or start as `base` or from nothing."""
        self.location, self.model_id, self._lease = place.location, model_id, place.lease
        tickets = (ticket for ticket in place.lease.tickets if ticket.output == self.location)
        writer = uuid.uuid4().hex
        self._permit = _Permit(self.location, writer, socket.gethostname(), next(tickets, None))
        self._labelled: set[str] = set()  # Coordinates that this job has written.
        self._flushed: dict[str, tuple[int, int]] = {}

        earlier = Inventory.at(self.location)
        resumed = scope is not None and earlier.notes.get("scope") == scope
        # Checkpoints name this attempt, so that they never vouch for chunks that were deleted.
        self.attempt: str = earlier.notes["attempt"] if resumed else uuid.uuid4().hex
        self._arrays = dict(earlier.arrays)
        in_place = resumed or base == self.location
        # With no scope in the notes, a kill during the preparation leaves nothing to resume.
        self._scope = scope if in_place else None
        self._note(first=True)
        if not in_place:
            self._clear(earlier)
            if base is not None:
                self._link_from(base)
            self._scope = scope
        place.groups.append(self)

    def _clear(self, earlier: Inventory) -> None:
        earlier.remove_arrays()
        # s3fs does not report keys that it failed to delete, and they would pass for new chunks.
        if self.present().any():
            raise OSError(errno.EIO, f"The old chunks of {self.location} could not be deleted.")
        self._arrays = {}

    def _link_from(self, base: Location) -> None:
        self._arrays = Inventory.at(base).arrays
        self._note()
        for path in paths_of(self._arrays):
            _link(base / path, self.location / path)
        self.flush()

    def _note(
        self,
        notes: Mapping[str, Any] | None = None,
        consolidated: Mapping[str, Any] | None = None,
        first: bool = False,
    ) -> None:
        """Write the group's metadata, if this job still has the right to."""
        # Taken before the checks, so that even a job that is paused after them cannot write late.
        version = conditional.version(self.location / METADATA)
        self._lease.confirm()
        current = metadata_at(self.location)
        if not first:
            self._permit.check(current)
        state = {
            "version": FORMAT_VERSION,
            "complete": False,
            "scope": self._scope,
            "attempt": self.attempt,
            "writer": self._permit.writer,
            "arrays": {name: asdict(entry) for name, entry in self._arrays.items()},
            **(notes or {}),
        }
        # Attributes that someone has added meanwhile stay.
        ours = {"model_id": self.model_id, NOTES: json.dumps(state)}
        attributes = current.get("attributes", {}) | ours
        metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        if consolidated:
            inline = {"kind": "inline", "must_understand": False, "metadata": consolidated}
            metadata["consolidated_metadata"] = inline
        conditional.replace(self.location / METADATA, json.dumps(metadata).encode(), version)

    def array(
        self,
        name: str,
        samples: Axes,
        chunk: tuple[int, ...],
        rest: Axes | None,
        dtype: Any,
        order: Sequence[int] | None = None,
        *,
        attrs: Mapping[str, Any] | None = None,
    ) -> Target:
        """Create an array with its coordinates, or grow the one that is there."""
        groups = [samples] if rest is None else [samples, rest]
        shape, dims = sum((g.shape for g in groups), ()), sum((g.dims for g in groups), ())
        chunks = chunk + shape[len(chunk) :]
        order = list(range(len(shape))) if order is None else order
        labels = {key: coordinate for group in groups for key, coordinate in group.coords.items()}
        attributes = dict(attrs or {})
        if auxiliary := " ".join(key for key in labels if key not in dims):
            attributes["coordinates"] = auxiliary
        labels = {key: each for key, each in labels.items() if key not in self._labelled}
        self._labelled |= labels.keys()
        arrays = {
            key: _metadata(
                shape=coordinate.values.shape,
                dtype=str if coordinate.values.dtype.kind == "U" else coordinate.values.dtype,
                dimension_names=coordinate.dims,
                attributes=coordinate.attrs,
            )
            for key, coordinate in labels.items()
        }
        arrays[name] = _metadata(
            shape=tuple(shape[axis] for axis in order),
            chunks=tuple(chunks[axis] for axis in order),
            dtype=dtype,
            fill_value=False if np.dtype(dtype) == bool else np.nan,
            compressors=None,  # Computed floats barely compress, and trying doubles the time.
            dimension_names=[dims[axis] for axis in order],
            attributes=attributes,
        )
        self._define(arrays, growing=name)
        self._each(lambda key: self._write_labels(key, labels[key].values), labels)
        stored = np.dtype(dtype).newbyteorder("<")
        return Target(name, self._arrays[name], stored, samples.shape, order, self._permit)

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:
        """Add attributes to an array."""
        metadata = metadata_at(self.location / name)
        metadata["attributes"] = metadata.get("attributes", {}) | dict(attributes)
        self._define({name: metadata}, growing=name)

    def _each(self, work: Callable[[str], Any], names: Iterable[str]) -> list[Any]:
        return transfers.each(work, names, not self.location.local)

    def _define(self, arrays: Mapping[str, dict[str, Any]], growing: str) -> None:
        """Store these arrays' metadata. Only the one that is `growing` keeps its chunks."""
        # The old files go, the notes change, and then the new files come. So wherever a kill
        # falls, the notes account for every file.
        outdated = []
        for name in arrays.keys() & self._arrays.keys():
            outdated.append(f"{name}/{METADATA}")
            if name != growing:
                outdated += self._arrays[name].chunk_paths(name)
        if outdated:
            found = files.paths_below(self.location)
            files.remove(self.location, found & {*outdated, *files.folders_of(outdated)})
        self._arrays |= {name: Entry.of(metadata) for name, metadata in arrays.items()}
        self._note()

        def store(name: str) -> None:
            with files.replacing(self.location / name / METADATA) as file:
                file.write(json.dumps(arrays[name]).encode())

        self._each(store, arrays)

    def _write_labels(self, name: str, values: np.ndarray) -> None:
        place = self.location / name
        options = dict(place.options) or None
        stored = zarr.open_array(place.url, mode="r+", zarr_format=3, storage_options=options)
        # A chunk of fill values is stored too, so that an absent one always means a lost file.
        stored.with_config({"write_empty_chunks": True})[...] = values

    def present(self) -> np.ndarray:
        """For each file that the arrays should have, whether it is there."""
        found = files.paths_below(self.location)
        return np.array([path in found for path in paths_of(self._arrays)], dtype=bool)

    def flush(self) -> np.ndarray:
        """Wait until all that was written is on the disk, and return which files are `present`."""
        present = self.present()
        if not self.location.local:
            return present
        root, changed = self.location.url, {}
        for path in itertools.compress(paths_of(self._arrays), present):
            status = os.stat(f"{root}/{path}")
            stamp = (status.st_ino, status.st_mtime_ns)
            if self._flushed.get(path) != stamp:
                changed[path] = stamp
        files.flush_all(f"{root}/{path}" for path in (*changed, *files.folders_of(changed), ""))
        self._flushed |= changed
        return present

    def finish(self, notes: dict[str, Any]) -> None:
        """Mark the group complete, or raise an OSError if it lacks any file that it should have."""
        self._lease.confirm()
        present = self.flush()
        if not present.all():
            missing = list(itertools.compress(paths_of(self._arrays), ~present))
            self._scope = None  # The checkpoints count those chunks as written.
            self._note()
            raise OSError(
                errno.EIO,
                f"{self.location} lacks {len(missing):,} of its {len(present):,} files, such as "
                f"{missing[0]}. They were deleted, or a worker wrote them to another disk. "
                "Give every worker the same path, and run again.",
            )
        inventory = Inventory.at(self.location)
        files.remove(self.location, list(filter(files.is_partial, inventory.own())))
        # xarray looks for a copy of the arrays' metadata here, and sees no array that it omits.
        consolidated = None
        if not inventory.strangers():
            found = self._each(lambda name: metadata_at(self.location / name), self._arrays)
            consolidated = dict(zip(self._arrays, found, strict=True))
        members = sorted([*self._arrays, METADATA])
        content = {"complete": True, "members": members, "files": len(present) + 1}
        self._note(content | notes, consolidated)


def _metadata(**settings: Any) -> dict[str, Any]:
    """What zarr would store for a new array."""
    store: dict[str, Any] = {}
    zarr.create_array(store, zarr_format=3, **settings)
    return json.loads(store[METADATA].to_bytes())


def _link(source: Location, target: Location) -> None:
    """A link costs no space, and a chunk's file is replaced, never written into."""
    os.makedirs(target.parent.url, exist_ok=True)
    try:
        os.link(source.url, target.url)
    except OSError:  # Not every file system has links.
        shutil.copy2(source.url, target.url)


def is_whole(location: Location) -> bool:
    """Whether a group is finished, and has every file that it should."""
    inventory = Inventory.at(location)
    return bool(inventory.notes.get("complete")) and not inventory.missing()


def chunks_of(location: Location, name: str) -> tuple[int, ...]:
    return tuple(Entry.of(metadata_at(location / name)).chunks)


def flag_above(
    targets: Sequence[Target], limits: Sequence[float], flags: Target
) -> tuple[int, int, int]:
    """Mark where either of two arrays is above its limit. Count the first, the second, and both."""
    counts = np.zeros(3, np.int64)
    chunks = zip(flags.chunks, *(target.chunks_read() for target in targets), strict=True)
    with closing(Transfers((), lambda _: [], _FLAG_BYTES)) as writes, writes.writing():
        for chunk, ours, theirs in chunks:
            if len(ours) == len(theirs) > 0:
                first, second = ours > limits[0], theirs > limits[1]
                counts += [np.count_nonzero(above) for above in (first, second, first | second)]
                flags.write_chunk(chunk, first | second)
        writes.finish_writes()
    return int(counts[0]), int(counts[1]), int(counts[2])
