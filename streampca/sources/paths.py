"""From a path to the files that it stands for: a glob's matches, or a Parquet folder's parts."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from typing import Any, TypeGuard

from streampca.errors import InputError
from streampca.location import Location, PathLike
from streampca.sources.base import is_zarr
from streampca.sources.notes import notes_at

# What Spark, Dask and Hadoop put beside the parts of a table.
_LEFTOVERS = ("_SUCCESS", "_metadata", "_common_metadata", "_committed", "_started", "_temporary")


def is_path(value: Any) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def expand(path: PathLike) -> list[PathLike]:
    """The path itself, or its matches if it is a glob."""
    location = Location.of(path)
    if not glob.has_magic(location.name) or location.exists():
        return [path]
    pattern = re.sub("^(file|local)://", "", location.name)
    if location.local:
        matches = glob.glob(os.path.expanduser(pattern), recursive=True)
    else:
        matches = [location.fs.unstrip_protocol(match) for match in location.fs.glob(location.path)]
    matches = _without_leftovers(matches, pattern)
    if not matches:
        raise InputError(f"Nothing matches {location}. Check the pattern.")
    # A pattern that suits the data may also catch what an earlier job wrote beside it.
    return in_natural_order(
        [each for each in matches if not notes_at(Location.of(each))] or matches
    )


def _without_leftovers(matches: list[str], pattern: str) -> list[str]:
    """A wildcard passes over what writers of tables hide from readers, such as `_temporary`."""
    parts = pattern.split("/")
    fixed = next(i for i, part in enumerate(parts) if glob.has_magic(part))
    top = Location.of("/".join(parts[:fixed]) or ("/" if fixed else os.curdir))
    if any(match.endswith(".parquet") for match in matches):
        from streampca.sources.formats.parquet import check_no_log

        check_no_log(top)

    def is_hidden(match: str) -> bool:
        names = match.split("/")[fixed:]
        return any(name.startswith(_LEFTOVERS) and name not in parts for name in names)

    return [match for match in matches if not is_hidden(match)]


def files_of(path: PathLike) -> list[PathLike]:
    """What to open for a path: each match of a glob, and each part of a Parquet folder."""
    found: list[PathLike] = []
    for match in expand(path):
        location = Location.of(match)
        if not location.is_folder() or is_zarr(location):
            found.append(match)
            continue
        from streampca.sources.formats.parquet import table_files

        names = in_natural_order(table_files(location))
        found += [f"{os.fspath(match).rstrip('/')}/{name}" for name in names] or [match]
    return found


def in_natural_order(names: Iterable[str]) -> list[Any]:
    """So that part-2 comes before part-10."""

    def key(name: str) -> list[Any]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

    return sorted(names, key=key)
