"""From what the user names or passes to the right adapter."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from streampca.core.options import UNWRITTEN
from streampca.errors import InputError
from streampca.location import Location, PathLike
from streampca.sources.arrays import from_array
from streampca.sources.base import NoSuchVariable, Source, check_single, is_zarr
from streampca.sources.notes import notes_at
from streampca.sources.npy import open_npy


def open_source(path: Any, variable: str | None = None, unwritten: str = "error") -> Source:
    """Open one array without reading its values.

    Parameters
    ----------
    path
        A path or URL of Zarr (also zipped), NetCDF, HDF5, .h5ad, Parquet or .npy data, or an
        object that is already open, such as a Zarr group or an xarray Dataset.
    variable
        Which array to take from a container that holds several.
    unwritten
        What Zarr rows without any stored chunk mean: an "error", the "fill" value, or "skip".
    """
    if unwritten not in UNWRITTEN:
        raise InputError(f"`unwritten={unwritten!r}` is not valid: give error, fill or skip.")
    if isinstance(path, Source):
        check_single(path.name, None if variable == path.variable else variable)
        return path if unwritten == "error" else _with_unwritten(path, unwritten)
    source = _open(Location.of(path), variable) if is_path(path) else _adapt(path, variable)
    if source.dtype.kind not in "biuf":
        raise InputError(
            f"{source.name} holds {source.dtype} values. "
            + ("Complex data not supported: use" if source.dtype.kind == "c" else "Convert them to")
            + " real numbers."
        )
    if len(source.shape) < 2:
        raise InputError(
            f"{source.name} has shape {source.shape}, but PCA needs rows and features. "
            "Reshape your data: (-1, 1) for one feature, or (1, -1) for one row."
        )
    return _with_unwritten(source, unwritten)


def _with_unwritten(source: Source, unwritten: str) -> Source:
    """Only Zarr can lack chunks, and the other sources stay at "fill"."""
    settled = source.unwritten in ("fill", unwritten)
    return source if settled else replace(source, unwritten=unwritten)


def open_sources(
    data: Any, variable: str | None = None, unwritten: str = "error", usual: str | None = None
) -> list[Source]:
    """One source, or several: a list of them, a glob, or a folder of Parquet files.

    `usual` is the variable to take if none is given and a source has one of that name.
    """
    several = isinstance(data, list | tuple) and all(
        is_path(item) or len(getattr(item, "shape", ())) >= 2 for item in data[:1]
    )
    items = [
        found
        for item in (data if several else [data])
        for found in (expand(item) if is_path(item) else [item])
    ]
    if not items:
        raise InputError("No data was given.")
    if variable is None and usual is not None:
        with suppress(NoSuchVariable):
            return [open_source(item, usual, unwritten) for item in items]
    return [open_source(item, variable, unwritten) for item in items]


def as_chunks(data: Any) -> Iterator[Any] | None:
    """The chunks of an iterator or a loader, at least one; None for other data."""
    container = ("shape", "__array__", "keys", "columns")
    if (
        not isinstance(data, Iterable)
        or isinstance(data, str | bytes | list | tuple)
        or any(hasattr(type(data), name) for name in container)
    ):
        return None

    def chunks() -> Iterator[Any]:
        empty = True
        for chunk in data:
            empty = False
            yield chunk
        if empty:
            raise InputError("The iterator gave no chunks. If it was read before, make a new one.")

    return chunks()


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def expand(path: PathLike) -> list[PathLike]:
    """The matches of a glob in natural order, so that part-2 comes before part-10."""
    location = Location.of(path)
    if location.exists():
        if not location.is_folder() or is_zarr(location):
            return [path]
        location = location / "**/*.parquet"
    elif not glob.has_magic(location.name):
        return [path]
    if location.local:
        matches = glob.glob(os.path.expanduser(location.name), recursive=True)
    else:
        matches = [location.fs.unstrip_protocol(match) for match in location.fs.glob(location.path)]
    if not matches and glob.has_magic(os.fspath(path)):
        raise InputError(f"Nothing matches {location}. Check the pattern.")
    # A pattern that suits the data may also catch what an earlier job wrote beside it.
    matches = [match for match in matches if not notes_at(Location.of(match))] or matches
    return [*sorted(matches, key=_natural)] or [path]


def _natural(text: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", text))]


def _open(location: Location, variable: str | None) -> Source:
    """Tell formats apart by their first bytes, since people name files as they please."""
    head = b""
    if not (is_store := is_zarr(location)):
        if not location.exists():
            raise InputError(f"{location} does not exist. Check the path.")
        if not location.is_folder():
            with location.open() as file:
                head = file.read(8)
    if is_store or (head.startswith(b"PK") and location.base.endswith(".zip")):
        from streampca.sources.zarr_source import open_zarr

        return open_zarr(location, variable)
    if head.startswith(b"\x93NUMPY"):
        check_single(location.name, variable)
        return open_npy(location)
    if head.startswith(b"PAR1"):
        from streampca.sources.tables import open_parquet

        return open_parquet(location, variable)
    if head.startswith(b"\x89HDF") and location.base.endswith((".h5ad", ".h5", ".hdf5")):
        from streampca.sources.hdf5 import open_hdf5

        return open_hdf5(location, variable)
    if head.startswith((b"CDF", b"\x89HDF")):
        from streampca.sources.labelled import open_netcdf

        return open_netcdf(location, variable)
    if re.search(r"\.(csv|tsv|txt)(\.\w+)?$", location.base, re.IGNORECASE):
        raise InputError(
            f"{location} is text, which streampca does not parse. Convert it in Python: "
            f"pandas.read_csv({location.name!r}, sep=None, engine='python')"
            ".to_parquet('data.parquet')"
        )
    raise InputError(
        f"{location} is not Zarr, zipped Zarr, NetCDF, HDF5, .h5ad, Parquet or .npy data. "
        "Point at one of those; for several files, give a glob."
    )


def _adapt(data: Any, variable: str | None) -> Source:
    library = type(data).__module__.partition(".")[0]
    if library == "zarr":
        from streampca.sources.zarr_source import from_node

        return from_node(data, variable, None, None)
    if library == "dask" and hasattr(data, "chunks") and "zarr" in sys.modules:
        from streampca.sources.zarr_source import behind

        return behind(data) or from_array(data)
    if library == "xarray":
        from streampca.sources.labelled import from_xarray

        return from_xarray(data, variable)
    if library == "h5py" and hasattr(data, "keys"):
        key = "/".join(filter(None, [data.name.strip("/"), variable])) or None
        return _open(Location.of(data.file.filename), key)
    if library == "anndata" and getattr(data, "isbacked", False) and not data.is_view:
        return _open(Location.of(data.filename), variable)
    if library == "anndata" and hasattr(data, "obs_names"):
        from streampca.sources.anndata import from_object

        return from_object(data, variable)
    if hasattr(data, "columns"):
        from streampca.sources.tables import from_frame

        return from_frame(data)
    if library == "pandas":
        data = data.to_numpy()
    return from_array(data)
