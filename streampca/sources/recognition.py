"""Which format a file or an object is in. A file is known by its content, whatever its name."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from streampca import transfers
from streampca.core.devices import is_tensor
from streampca.errors import InputError
from streampca.location import Location, PathLike
from streampca.sources.base import Source, is_zarr
from streampca.sources.choosing import check_single
from streampca.sources.failures import reading
from streampca.sources.formats.arrays import from_array
from streampca.sources.receipt import Receipt
from streampca.sources.remote_files import extents_read
from streampca.sources.snapshot import Files

_HDF5 = b"\x89HDF\r\n\x1a\n"
# HDF5 lets a writer put a block of its own first, of 512 bytes or twice any such size.
_HDF5_STARTS = [0, *(2**power for power in range(9, 17))]
# These need no look at the last of those places, which would be another request to a store.
_KNOWN_AT_ONCE = (_HDF5, b"PAR1", b"\x93NUMPY")


def _format(name: str) -> ModuleType:
    """Imported on demand, since each brings a library of its own."""
    return import_module(f"streampca.sources.formats.{name}")


def open_path(path: PathLike | Location, variable: str | None) -> Source:
    location = Location.of(path)
    try:
        with transfers.remembering() as replies:
            return _open(location, variable, replies)
    except PermissionError as error:
        if not location.local:  # An expired token looks the same, and a retry may have a new one.
            raise
        raise InputError(
            f"{location} cannot be read ({error.strerror}). Get permission to read it."
        ) from error


def _open(location: Location, variable: str | None, replies: transfers.Replies) -> Source:
    # A web server may answer for a folder with a page that looks like a file.
    if (location.is_web or not location.version()) and is_zarr(location):
        return _format("zarr_source").open_zarr(location, variable)
    if not location.exists():
        raise InputError(f"{location} does not exist. Check the path.")
    if location.is_folder():
        raise _unknown(location, b"")
    files = Files.of(location)
    with files.held(Receipt(tolerant=True)), reading(location.name):
        with files.open() as file:
            head = file.read(_HDF5_STARTS[-1])
            head += file.read(len(_HDF5)) if not head.startswith(_KNOWN_AT_ONCE) else b""
        if head.startswith(b"PK"):
            return _format("zarr_source").open_zarr(location, variable, is_zip=True)
        source = _opener(location, head)(location, variable, files)
    reopen = partial(open_path, location, source.variable)
    return replace(source, reopen=reopen, metadata=extents_read(location, replies))


def _opener(location: Location, head: bytes) -> Callable[[Location, str | None, Files], Source]:
    if head.startswith(b"\x93NUMPY"):
        return _format("npy").open_npy
    if head.startswith(b"PAR1"):
        return _format("parquet").open_parquet
    if head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05")):
        return partial(_format("netcdf").open_netcdf, is_classic=True)
    if head.startswith(b"MATLAB"):
        raise InputError(
            f"{location} is a MATLAB file, whose matrices are stored transposed. Load it with "
            "scipy.io.loadmat, or open it with h5py and give the dataset with `sample_axes=1`."
        )
    if any(head.startswith(_HDF5, start) for start in _HDF5_STARTS):
        return _format("hdf5").open_hdf5
    raise _unknown(location, head)


def _unknown(location: Location, head: bytes) -> InputError:
    if head.startswith(b"version https://git-lfs"):
        return InputError(f"{location} is only a Git LFS pointer. Fetch its content: git lfs pull")
    if re.search(r"\.(csv|tsv|txt)(\.\w+)?$", location.name, re.IGNORECASE):
        return InputError(
            f"{location} is text, which streampca does not parse. Convert it in Python: "
            f"pandas.read_csv({location.name!r}, sep=None, engine='python')"
            ".to_parquet('data.parquet')"
        )
    if not head and not location.is_folder():
        return InputError(f"{location} is empty. Restore it or write it again.")
    return InputError(
        f"{location} is not Zarr, zipped Zarr, NetCDF, HDF5, .h5ad, Parquet or .npy data. "
        "Point at one of those; for several files, give a glob."
    )


def adapt(data: Any, variable: str | None) -> Source:
    """An object that is already open, or in memory."""
    if isinstance(data, list | tuple) and data and hasattr(data[0], "iloc"):
        data = sys.modules["pandas"].DataFrame(list(data))  # Each row goes by its own labels.
    source = (
        None
        if isinstance(data, np.ndarray | list | tuple) or is_tensor(data)
        else _by_library(data, variable)
    )
    if source is not None:
        return source
    check_single("X", variable)
    if hasattr(data, "__dask_graph__") and hasattr(data, "chunks") and "zarr" in sys.modules:
        return _format("zarr_dask").from_dask(data)
    return from_array(data)


def _by_library(data: Any, variable: str | None) -> Source | None:
    libraries = {cls.__module__.partition(".")[0] for cls in type(data).__mro__}
    if "zarr" in libraries:
        return _format("zarr_source").from_node(data, variable)
    if "xarray" in libraries and hasattr(data, "coords"):
        return _format("xarrays").from_xarray(data, variable)
    if "anndata" in libraries and hasattr(data, "obs_names"):
        return _format("anndata").from_object(data, variable, open_path)
    if "torch" in libraries:
        raise InputError(
            f"X is a {type(data).__name__}, not an array. Give a tensor, or give the estimator a "
            "DataLoader that yields batches."
        )
    if "h5py" in libraries:
        return _from_h5py(data, variable)
    if "netCDF4" in libraries:
        return _format("netcdf").from_object(data, variable)
    if "anndata" in libraries and not (
        isinstance(data, np.ndarray) or hasattr(data, "tocsr") or hasattr(data, "iloc")
    ):
        raise InputError(
            f"X is an anndata {type(data).__name__}. Give the AnnData itself, and name its matrix "
            "as in streampca.open_source(adata, 'raw/X')."
        )
    if isinstance(data, Mapping) and not hasattr(data, "tocsr"):
        return _format("batches").from_mapping(data, variable)
    if hasattr(data, "tocsr") or (hasattr(data, "chunks") and "pyarrow" not in libraries):
        return None
    return _format("frames").from_frame(data, variable)


def _from_h5py(node: Any, variable: str | None) -> Source:
    """By its path if it can be, so that workers can open it and jobs can keep a record of it."""
    file = node.file
    if hasattr(node, "shape") and variable != node.name.strip("/"):
        check_single("X", variable)
    if file.driver == "sec2" and file.mode == "r" and _is_at_its_path(file):
        key = _joined(node.name, None if hasattr(node, "shape") else variable)
        with suppress(InputError):  # HDF5 will not open a file twice with different settings.
            return open_path(file.filename, key)
    return _format("hdf5").from_h5py(node, variable)


def _is_at_its_path(file: Any) -> bool:
    """It may have been replaced since it was opened, or the working folder changed."""
    opened = os.fstat(file.id.get_vfd_handle())
    return os.path.exists(file.filename) and os.path.samestat(opened, os.stat(file.filename))


def _joined(group: str, variable: str | None) -> str | None:
    return "/".join(filter(None, [group.strip("/"), variable])) or None
