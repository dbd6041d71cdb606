"""From a path to the files that it stands for: a glob's matches, or a Parquet folder's parts."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

from streampca import transfers
from streampca.errors import InputError
from streampca.location import Location, PathLike
from streampca.sources.base import is_zarr
from streampca.sources.notes import notes_at

# What Spark, Dask and Hadoop put beside the parts of a table.
_LEFTOVERS = ("_SUCCESS", "_metadata", "_common_metadata", "_committed", "_started", "_temporary")


def is_path(value: Any) -> TypeGuard[PathLike | Location]:
    return isinstance(value, str | os.PathLike | Location)


def expand(location: Location) -> list[Location]:
    """The place itself, or its matches if it is a glob."""
    if not glob.has_magic(location.name) or location.exists():
        return [location]
    pattern = re.sub("^(file|local)://", "", location.name)
    if location.local:
        matches = glob.glob(os.path.expanduser(pattern), recursive=True)
    else:
        matches = [location.fs.unstrip_protocol(match) for match in location.fs.glob(location.path)]
    matches = in_natural_order(_without_leftovers(matches, pattern, location.options))
    if not matches:
        raise InputError(f"Nothing matches {location}. Check the pattern.")
    places = [Location.of(match, location.options) for match in matches]
    # A pattern that suits the data may also catch what an earlier job wrote beside it.
    notes = transfers.each(notes_at, places, not location.local)
    return [place for place, own in zip(places, notes, strict=True) if not own] or places


def _without_leftovers(matches: list[str], pattern: str, options: Mapping[str, Any]) -> list[str]:
    """A wildcard passes over what writers of tables hide from readers, such as `_temporary`."""
    parts = pattern.split("/")
    fixed = next(i for i, part in enumerate(parts) if glob.has_magic(part))
    top = Location.of("/".join(parts[:fixed]) or ("/" if fixed else os.curdir), options)
    if any(match.endswith(".parquet") for match in matches):
        from streampca.sources.formats.parquet_folders import check_no_log

        check_no_log(top)

    def is_hidden(match: str) -> bool:
        names = match.split("/")[fixed:]
        return any(name.startswith(_LEFTOVERS) and name not in parts for name in names)

    return [match for match in matches if not is_hidden(match)]


def files_of(location: Location) -> list[Location]:
    """What to open for a path: each match of a glob, and each part of a Parquet folder."""
    found = transfers.each(_parts_of, expand(location), not location.local)
    return [part for parts in found for part in parts]


def _parts_of(location: Location) -> list[Location]:
    if location.version() or is_zarr(location) or not location.is_folder():
        return [location]
    from streampca.sources.formats.parquet_folders import table_files

    names = in_natural_order(table_files(location))
    if not location.local:
        return [location / name for name in names] or [location]
    # Each part may be a link, and goes by the path that it leads to.
    return [Location.of(f"{location.name.rstrip('/')}/{name}") for name in names] or [location]


def in_natural_order(names: Iterable[str]) -> list[Any]:
    """So that part-2 comes before part-10."""

    def key(name: str) -> list[Any]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

    return sorted(names, key=key)
