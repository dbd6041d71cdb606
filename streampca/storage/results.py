"""Zarr outputs: groups that xarray opens, with one entry of each array for each row."""

from __future__ import annotations

import json
import math
import os
import shutil
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr

from streampca.location import Location
from streampca.sources.axes import Axes, boxes
from streampca.sources.notes import NOTES, notes_at
from streampca.storage.files import replacing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Target:
    """An array to fill with flat rows. `order` moves (samples..., rest...) to its own order."""

    array: zarr.Array
    samples: tuple[int, ...]
    order: Sequence[int]

    def write(self, start: int, values: np.ndarray) -> None:
        [box] = boxes(self.samples, start, start + len(values))
        rest = [
            self.array.shape[self.order.index(axis)] for axis in range(len(box), len(self.order))
        ]
        spans = (*box, *(slice(None) for _ in rest))
        shaped = values.reshape(*(span.stop - span.start for span in box), *rest)
        self.array[tuple(spans[axis] for axis in self.order)] = shaped.transpose(self.order)


def strangers(location: Location) -> list[str]:
    """What someone else has added to a finished group."""
    ours = (notes_at(location) or {}).get("members")
    return [name for name in location.entries() if name not in ours] if ours else []


def is_whole(location: Location) -> bool:
    """Whether a group is finished, and no file of it has been lost since."""
    notes = notes_at(location) or {}
    return bool(notes.get("complete")) and notes["files"] <= len(location.listing())


class Group:
    """A group being written. It counts as unfinished until `finish`."""

    def __init__(
        self, location: Location, model_id: str, scope: str | None, base: Location | None = None
    ) -> None:
        """Resume an unfinished group of the same `scope`, or start as `base` or from nothing."""
        earlier = notes_at(location) or {}
        resumed = scope is not None and earlier.get("scope") == scope
        # Checkpoints name this attempt, so that they never vouch for chunks that were deleted.
        self.attempt: str = earlier["attempt"] if resumed else uuid.uuid4().hex
        self.location, self.model_id = location, model_id
        if not resumed and base != location:
            self._note({"complete": False})
            for name in set(location.entries()) - {"zarr.json"}:
                (location / name).remove()
            if base is not None:
                # Links cost no space, and zarr replaces a file rather than writing into it.
                for name in set(base.entries()) - {"zarr.json"}:
                    shutil.copytree((base / name).url, (location / name).url, copy_function=_link)
        self._note({"complete": False, "scope": scope, "attempt": self.attempt})
        self.group = zarr.open_group(location.url, mode="r+", use_consolidated=False)

    def _note(self, notes: dict[str, Any]) -> None:
        text = json.dumps({"version": FORMAT_VERSION} | notes)
        attributes = {"model_id": self.model_id, NOTES: text}
        metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        with replacing(self.location / "zarr.json") as file:
            file.write(json.dumps(metadata).encode())

    def array(
        self,
        name: str,
        samples: Axes,
        chunk: tuple[int, ...],
        rest: Axes | None,
        dtype: Any,
        order: Sequence[int] | None = None,
    ) -> Target:
        """Create an array with its coordinates, or grow the one that is there."""
        groups = [samples] if rest is None else [samples, rest]
        shape, dims = sum((g.shape for g in groups), ()), sum((g.dims for g in groups), ())
        chunks = chunk + shape[len(chunk) :]
        order = list(range(len(shape))) if order is None else order
        labels = {key: coordinate for group in groups for key, coordinate in group.coords.items()}
        for key, coordinate in labels.items():
            values = coordinate.values
            created = self.group.create_array(
                key,
                shape=values.shape,
                dtype=str if values.dtype.kind == "U" else values.dtype,
                dimension_names=coordinate.dims,
                attributes=coordinate.attrs,
                overwrite=True,
            )
            created[...] = values
        if name in self.group:
            self.group[name].resize(tuple(shape[axis] for axis in order))  # type: ignore[union-attr]
        else:
            auxiliary = " ".join(key for key in labels if key not in dims)
            self.group.create_array(
                name,
                shape=tuple(shape[axis] for axis in order),
                chunks=tuple(chunks[axis] for axis in order),
                dtype=dtype,
                fill_value=np.nan,
                compressors=None,  # Computed floats barely compress, and trying doubles the time.
                dimension_names=[dims[axis] for axis in order],
                attributes={"coordinates": auxiliary} if auxiliary else {},
            )
        # An all-NaN chunk is stored too, so that an absent one always means a lost file.
        stored = zarr.open_array((self.location / name).url, mode="r+")
        return Target(stored.with_config({"write_empty_chunks": True}), samples.shape, order)

    def finish(self, notes: dict[str, Any]) -> None:
        content = {"members": self.location.entries(), "files": len(self.location.listing())}
        self._note({"complete": True} | content | notes)
        # xarray looks for consolidated metadata, while zarr warns that it is an extension.
        with warnings.catch_warnings(action="ignore"):
            zarr.consolidate_metadata(self.location.url, zarr_format=3)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has links.
        shutil.copy2(source, target)


def chunks_of(location: Location, name: str) -> tuple[int, ...]:
    return zarr.open_array((location / name).url, mode="r").chunks


def count_above(arrays: Sequence[Any], limits: Sequence[float]) -> tuple[int, int, int]:
    """Entries of two arrays that are above the first's limit, the second's, and either."""
    shape, counts = arrays[0].shape, np.zeros(3, np.int64)
    step = math.prod(arrays[0].chunks)
    step *= max(2**19 // step, 1)
    for start in range(0, total := math.prod(shape), step):
        for box in boxes(shape, start, min(start + step, total)):
            first, second = (
                array[box] > limit for array, limit in zip(arrays, limits, strict=True)
            )
            counts += [np.count_nonzero(above) for above in (first, second, first | second)]
    return int(counts[0]), int(counts[1]), int(counts[2])
