"""NetCDF files, with the values missing that netCDF4 masks.

A file is open only while it is read, since each open one holds a descriptor and megabytes of cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from streampca.core.blocks import Block
from streampca.errors import require
from streampca.location import Location, Version
from streampca.sources.axes import Coordinate
from streampca.sources.base import Box, Source
from streampca.sources.choosing import check_single, choose
from streampca.sources.failures import damaged, reading
from streampca.sources.formats import cf
from streampca.sources.formats.arrays import as_block
from streampca.sources.packing import Packing
from streampca.sources.receipt import Receipt
from streampca.sources.remote_files import open_listed
from streampca.sources.snapshot import Files

# HDF5 holds a chunk as stored, inflated in a buffer that grows by doubling, and unshuffled.
_COPIES_OF_A_CHUNK = 4
_SCALING = ("scale_factor", "add_offset")


def _library_lock() -> Any:
    """The C library is not safe for threads, so we take turns with xarray's readers too."""
    return require("xarray.backends.locks", "xarray").NETCDFC_LOCK


@dataclass(frozen=True)
class _File:
    location: Location
    version: Version
    is_classic: bool  # NetCDF-3, and not HDF5.

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """netCDF4's Dataset, giving the values as they are stored."""
        if not self.location.local and not self.is_classic:
            # netCDF4 reads only from paths. h5netcdf has its interface, and fetches what it needs.
            library = require("h5netcdf.legacyapi", "xarray")
            with (
                open_listed(self.location, self.version) as file,
                library.Dataset(file, "r") as dataset,
            ):
                yield dataset
            return
        library = require("netCDF4", "xarray")
        with _library_lock():  # It also keeps threads from each holding a whole file.
            content = None if self.location.local else _downloaded(self.location, self.version)
            path = self.location.url if content is None else "remote.nc"
            with library.Dataset(path, memory=content) as dataset:
                dataset.set_auto_maskandscale(False)
                dataset.set_auto_chartostring(False)
                yield dataset


@lru_cache(maxsize=1)
def _downloaded(location: Location, version: Version) -> bytes:
    with open_listed(location, version) as file:
        return file.read(version.size)


@dataclass(kw_only=True, eq=False, repr=False)
class NetCDFSource(Source):
    file: _File
    label_names: list[str]

    def values(self, box: Box) -> Block:
        with self.file.opened() as dataset:
            variable = dataset[self.variable]
            if self.chunks is not None and self.file.location.local:
                variable.set_var_chunk_cache(size=0)  # A read visits each chunk once.
            return np.asarray(variable[box])

    def read_coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        assert self.dims and self.files
        sizes, found = {self.dims[axis]: self.shape[axis] for axis in axes}, {}
        # A new time stamp may pass: the job's check of the content covers the labels too.
        held = self.files.held(Receipt(tolerant=True))
        with held, reading(self.name), self.file.opened() as dataset:
            folder = str(self.variable).rpartition("/")[0]
            for name in self.label_names:
                labels = _coordinate(dataset[folder] if folder else dataset, name, sizes)
                if labels is not None:
                    found[name] = labels
        return found


def _coordinate(group: Any, name: str, sizes: dict[str, int]) -> Coordinate | None:
    """The labels of this name, here or in a group further out, if they vary only along `sizes`."""
    while name not in group.variables:
        if group.parent is None:
            return None
        group = group.parent
    variable = group.variables[name]
    is_text = variable.dtype == "S1" and variable.ndim > 0  # Its last axis runs along the letters.
    dims = variable.dimensions[:-1] if is_text else variable.dimensions
    if tuple(sizes.get(dim) for dim in dims) != variable.shape[: len(dims)]:
        return None
    values = np.asarray(variable[...])
    if is_text and values.dtype == "S1":
        values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
    attrs = _attrs(variable)
    if getattr(variable, "scale", False):  # The user's open file has unpacked them.
        attrs = {key: value for key, value in attrs.items() if key not in _SCALING}
    return Coordinate.of(dims, values, attrs)


def open_netcdf(location: Location, variable: str | None, files: Files, is_classic: bool) -> Source:
    version = files.versions[0][1]
    file = _File(location, version, is_classic)
    with file.opened() as dataset:
        if is_classic and version.size is not None and version.size < _least_size(dataset):
            # The library would read zeros past the end.
            raise damaged(location.name, "it is cut short of what its header declares")
        variable, array = _chosen(dataset, variable, location.name)
        attrs, dtype, chunking = _attrs(array), np.dtype(array.dtype), array.chunking()
        shape, dims = tuple(array.shape), tuple(array.dimensions)
    if "_FillValue" not in attrs:
        attrs["_FillValue"] = _default_fill(dtype)
    chunks = None if chunking in (None, "contiguous") else tuple(chunking)
    whole_file = (version.size or 0) if is_classic and not location.local else 0
    return NetCDFSource(
        name=location.name,
        shape=shape,
        dtype=dtype,
        dims=dims if len(set(dims)) == len(dims) else tuple(f"dim_{i}" for i in range(len(dims))),
        packing=Packing.of(attrs, dtype, with_range=True),
        quantity=cf.quantity(variable),
        attrs=cf.description(attrs),
        chunks=chunks,
        chunk_bytes=_COPIES_OF_A_CHUNK * math.prod(chunks or (0,)) * dtype.itemsize + whole_file,
        location=location,
        variable=variable,
        files=files,
        file=file,
        label_names=cf.label_names(dims, attrs),
    )


def _chosen(group: Any, variable: str | None, name: str) -> tuple[str, Any]:
    arrays = dict(_variables(group))
    key = variable and variable.strip("/")
    if key is None or key not in arrays:
        facts = {path: (each.ndim, each.dtype, _attrs(each)) for path, each in arrays.items()}
        key = choose(name, cf.candidates(facts), variable)
    return key, arrays[key]


def _variables(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield prefix + name, variable
    for name, inner in group.groups.items():
        yield from _variables(inner, f"{prefix}{name}/")


def _attrs(node: Any) -> dict[str, Any]:
    return {key: node.getncattr(key) for key in node.ncattrs()}


def _default_fill(dtype: np.dtype) -> Any:
    """What marks a value that was never written, in a variable that does not say."""
    if dtype.kind not in "iuf" or dtype.itemsize == 1:  # Bytes have no value to spare.
        return None
    return dtype.type(require("netCDF4", "xarray").default_fillvals[dtype.str[1:]])


def _least_size(dataset: Any) -> int:
    """The bytes of a NetCDF-3 file, by its specification. A writer may leave room besides."""
    count = 8 if dataset.data_model == "NETCDF3_64BIT_DATA" else 4
    offset = 4 if dataset.data_model == "NETCDF3_CLASSIC" else 8
    tag = 4

    def counted(size: int) -> int:
        return count + size + -size % 4

    def attributes(node: Any) -> int:
        size = tag + count
        for key, value in _attrs(node).items():
            length = len(value) if isinstance(value, str | bytes) else np.asarray(value).nbytes
            size += counted(len(key)) + tag + counted(length)
        return size

    size = tag + count + 2 * (tag + count) + attributes(dataset)
    size += sum(counted(len(name)) + count for name in dataset.dimensions)
    for name, variable in dataset.variables.items():
        size += counted(len(name)) + count * (2 + variable.ndim) + attributes(variable)
        size += tag + offset + math.prod(variable.shape) * variable.dtype.itemsize
    return size


@dataclass(kw_only=True, eq=False, repr=False)
class _OpenVariable(Source):
    array: Any

    def values(self, box: Box) -> Block:
        with _library_lock():
            return as_block(self.array[box]).astype(self.dtype, copy=False)


def from_object(node: Any, variable: str | None) -> Source:
    """A netCDF4 Dataset or Variable, with the values and the mask that it gives itself."""
    if hasattr(type(node), "variables"):
        variable, array = _chosen(node, variable, "X")
    else:
        array = node
        check_single("X", None if variable == array.name else variable)
    attrs, dims = _attrs(array), tuple(array.dimensions)
    sizes = dict(zip(dims, array.shape, strict=True))
    found = {key: _coordinate(array.group(), key, sizes) for key in cf.label_names(dims, attrs)}
    first = array[(slice(1),) * array.ndim]
    # One value can be masked and stay unscaled, so the attributes have a say in the dtype.
    scales = [np.asarray(value) for key, value in attrs.items() if key in _SCALING]
    return _OpenVariable(
        name="X",
        shape=array.shape,
        dtype=np.result_type(first.dtype, np.float32, *scales),
        dims=dims if len(sizes) == len(dims) else None,
        coords={key: labels for key, labels in found.items() if labels is not None},
        quantity=cf.quantity(array.name),
        attrs=cf.description(attrs),
        variable=variable,
        resident=True,
        array=array,
    )
