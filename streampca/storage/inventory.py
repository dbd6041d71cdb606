"""Which files a Zarr output should have, and what someone else has added to it.

A group's notes list each array before any file of it is written. The names of all the group's
files follow from that list, so it decides both what may be deleted and what must be there.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from streampca import transfers
from streampca.location import Location
from streampca.sources.notes import NOTES, output_notes
from streampca.storage import files

METADATA = "zarr.json"
_GROUP_ATTRIBUTES = ("model_id", NOTES)
# The arrays, other than coordinates, of groups whose notes have no list of arrays.
_UNLISTED_ARRAYS = ("scores", "squared_error", "t2", "reconstruction")


@dataclass(frozen=True)
class Entry:
    """An array as streampca wrote it. The fields are stored in the notes under these names."""

    shape: list[int]
    chunks: list[int]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> Entry:
        chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        return cls(metadata["shape"], chunks, metadata.get("attributes", {}))

    def chunk_paths(self, name: str) -> list[str]:
        sizes = zip(self.shape, self.chunks, strict=True)
        counts = [math.ceil(length / max(chunk, 1)) for length, chunk in sizes]
        return [chunk_path(name, index) for index in itertools.product(*map(range, counts))]


def chunk_path(name: str, index: tuple[int, ...]) -> str:
    return "/".join([name, "c", *map(str, index)])


def paths_of(arrays: Mapping[str, Entry]) -> list[str]:
    """The files that these arrays should have, in a fixed order."""
    paths = []
    for name in sorted(arrays):
        paths += [f"{name}/{METADATA}", *arrays[name].chunk_paths(name)]
    return paths


def metadata_at(node: Location) -> dict[str, Any]:
    """A group's or an array's metadata, which is empty if it is absent or damaged."""
    try:
        metadata = json.loads((node / METADATA).content() or b"{}")
    except ValueError:
        return {}
    return metadata if isinstance(metadata, dict) else {}


def notes_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if the group is not streampca's."""
    try:
        notes = output_notes(metadata["attributes"])
    except (KeyError, TypeError, ValueError):
        return {}
    return notes if isinstance(notes, dict) else {}


@dataclass(frozen=True)
class Inventory:
    """What a folder holds, beside what streampca says it wrote there."""

    location: Location
    attributes: dict[str, Any]
    notes: dict[str, Any]
    arrays: dict[str, Entry]
    found: set[str]

    @classmethod
    def at(cls, location: Location) -> Inventory:
        looks = (partial(metadata_at, location), partial(files.paths_below, location))
        metadata, found = transfers.together(*looks, far=not location.local)
        notes = notes_in(metadata)
        if "arrays" in notes:
            arrays = {name: Entry(**fields) for name, fields in notes["arrays"].items()}
        else:
            arrays = _unlisted_arrays(location, metadata) if notes else {}
        attributes = metadata.get("attributes", {})
        return cls(location, attributes, notes, arrays, found)

    def own(self) -> set[str]:
        """The files and folders there that streampca wrote, with those that a kill left partial."""
        expected = paths_of(self.arrays) + ([METADATA] if self.notes else [])
        folders = files.folders_of(expected)
        drafts = {
            path
            for path in self.found
            if files.is_partial(path) and files.folders_of([path]) <= folders
        }
        return self.found & {*expected, *folders, *drafts}

    def missing(self) -> list[str]:
        """The files that should be there and are not."""
        members = [name for name in self.notes.get("members", ()) if name != METADATA]
        lost_arrays = [name for name in members if name not in self.arrays]
        return lost_arrays + [path for path in paths_of(self.arrays) if path not in self.found]

    def strangers(self) -> list[str]:
        """What someone else has added, in words for a message. A folder stands for its content."""
        paths = self.found - self.own()
        added = [repr(path) for path in sorted(paths) if not files.folders_of([path[:-1]]) & paths]
        added += [
            f"the attribute {key!r}" for key in self.attributes if key not in _GROUP_ATTRIBUTES
        ]
        nodes = [self.location / name for name in self.arrays]
        stored = transfers.each(metadata_at, nodes, not self.location.local)
        for (name, entry), metadata in zip(self.arrays.items(), stored, strict=True):
            if metadata.get("shape", entry.shape) != entry.shape:
                added.append(f"a resized {name!r}")
            for key, value in metadata.get("attributes", {}).items():
                # Compared as text, because NaN differs from itself.
                if json.dumps(value) != json.dumps(entry.attributes.get(key)):
                    added.append(f"the attribute {key!r} of {name!r}")
        return added

    def remove_arrays(self) -> None:
        """Delete streampca's files, all but the notes that say which those are."""
        files.remove(self.location, self.own() - {METADATA})


def _unlisted_arrays(location: Location, metadata: Mapping[str, Any]) -> dict[str, Entry]:
    """The arrays of a group from a release that did not list them in its notes."""
    # The copy in the group's metadata shows an array as it was when the group was finished.
    copies = (metadata.get("consolidated_metadata") or {}).get("metadata", {})
    members = notes_in(metadata).get("members")
    arrays, pending = {}, list(_UNLISTED_ARRAYS)
    while pending:
        name = pending.pop()
        if name in arrays or (members is not None and name not in members):
            continue
        array = copies.get(name) or metadata_at(location / name)
        if "chunk_grid" not in array:
            continue
        if name in _UNLISTED_ARRAYS:
            auxiliary = array.get("attributes", {}).get("coordinates", "")
            array = array | {"attributes": {"coordinates": auxiliary}}
            # Without `members`, the coordinates are known by the array that refers to them.
            pending += members or [*filter(None, array["dimension_names"]), *auxiliary.split()]
        arrays[name] = Entry.of(array)
    return arrays
