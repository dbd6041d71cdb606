"""HDF5 files: plain datasets, and the .h5ad and NetCDF-4 files that are built on them.

A file is open only while it is read, since each open one holds a descriptor and megabytes of cache.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.blocks import Block
from streampca.errors import InputError, require
from streampca.location import Location
from streampca.sources.axes import Coordinate
from streampca.sources.base import LOOM_DIMS, Box, Source
from streampca.sources.choosing import choose
from streampca.sources.failures import reading
from streampca.sources.formats import anndata, cf
from streampca.sources.packing import Packing
from streampca.sources.receipt import Receipt
from streampca.sources.remote_files import Extents
from streampca.sources.snapshot import Files, among, cells_in, grid_of
from streampca.transfers import Request

# HDF5 holds a chunk as stored, inflated in a buffer that grows by doubling, and unshuffled.
_COPIES_OF_A_CHUNK = 4


@dataclass(frozen=True)
class _File:
    """A file to open for each read, or an h5py group that the user holds open."""

    location: Location | None
    group: Any = None
    files: Files | None = None  # As listed, if it may be remote.

    @contextmanager
    def __call__(self) -> Iterator[Any]:
        if self.location is None:
            yield self.group
            return
        with ExitStack() as stack:
            place = self.location
            file = stack.enter_context(self.files.open()) if self.files else place.url
            # A read visits each chunk once, so a cache would only hold memory.
            yield stack.enter_context(require("h5py", "hdf5").File(file, "r", rdcc_nbytes=0))


@dataclass(kw_only=True, eq=False, repr=False)
class HDF5Source(Source):
    opened: _File
    key: str
    written: np.ndarray | None  # The flat positions of the chunks stored, unless all are.
    indexes: Sequence[str | None] = ()  # In an .h5ad file, the frame that labels each axis.

    def values(self, box: Box) -> Block:
        with self.opened() as root:
            return root[self.key][box]

    def stored(self, box: Box) -> np.ndarray | None:
        if self.written is None:
            return None
        chunk = [int(length) for length in self.chunks or ()]
        return among(self.written, grid_of(self.shape, chunk), cells_in(box, chunk))

    def read_coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        if not self.dims:
            return {}
        with reading(self.name), self.opened() as root:
            if self.indexes:
                return anndata.coordinates(root, self.indexes, axes)
            scales = {self.dims[axis]: _scale(root[self.key], axis) for axis in axes}
            found = {dim: each for dim, each in scales.items() if each is not None}
            return {dim: Coordinate.of([dim], each[:], each.attrs) for dim, each in found.items()}


@dataclass(frozen=True)
class _SparseArrays:
    """The three arrays of a sparse matrix."""

    opened: _File
    key: str
    extents: dict[str, Extents | None]

    def read(self, names: Sequence[str], span: slice, receipt: Receipt) -> list[np.ndarray]:
        with self.opened() as root:
            return [root[self.key][name][span] for name in names]

    def requests(self, source: Source, name: str, span: slice) -> list[Request]:
        extents = self.extents.get(name)
        return source.file_requests(extents.within((span,))) if extents else []


def open_hdf5(location: Location, variable: str | None, files: Files) -> Source:
    opened = _File(location, files=None if location.local else files)
    with opened() as root:
        if not _is_netcdf(root):
            return _from_root(root, variable, location.name, opened, files)
    from streampca.sources.formats.netcdf import open_netcdf

    source = open_netcdf(location, variable, files, is_classic=False)
    if location.local:
        return source
    with opened() as root:
        return replace(source, extents=_extents(root.get(source.variable)))


def _extents(dataset: Any) -> Extents | None:
    """Where a dataset's values are in its file, if they are there."""
    if not getattr(dataset, "ndim", 0):
        return None
    if dataset.chunks is None:
        start = dataset.id.get_offset()
        return start and Extents.of_slabs(dataset.shape, 0, start, dataset.id.get_storage_size())
    grid, rows = grid_of(dataset.shape, dataset.chunks), []

    def note(chunk: Any) -> None:
        cell = np.ravel_multi_index(np.floor_divide(chunk.chunk_offset, dataset.chunks), grid)
        rows.append((int(cell), chunk.byte_offset, chunk.size))

    dataset.id.chunk_iter(note)
    steps = zip(grid, dataset.chunks, strict=True)
    return Extents.of((np.arange(count + 1) * step for count, step in steps), rows)


def from_h5py(node: Any, variable: str | None) -> Source:
    """An open group or dataset that is not simply a file on disk, or is being written."""
    if hasattr(node, "shape"):
        return _from_dataset(node, "X", _File(None, node.file), None)
    return _from_root(node, variable, "X", _File(None, node), None)


def _is_netcdf(root: Any) -> bool:
    if "_NCProperties" in root.attrs or "_nc3_strict" in root.attrs:
        return True
    # Libraries older than netCDF 4.4.1 marked only the dimensions.
    nodes = (root.get(key) for key in ([] if anndata.is_anndata(root) else root))
    return any(node is not None and "_Netcdf4Dimid" in node.attrs for node in nodes)


def _from_root(
    root: Any, variable: str | None, name: str, opened: _File, files: Files | None
) -> Source:
    if anndata.is_anndata(root):
        variable = anndata.choose_matrix(root, variable, name)
    elif variable is None or not anndata.is_matrix(root.get(variable)):
        variable = choose(name, _candidates(root), variable)
    variable = variable.strip("/")
    node, name = root[variable], f"{name}/{variable}"
    indexes = anndata.indexes_of(root, variable)
    if anndata.is_sparse(node):
        extents = {key: _extents(node[key]) for key in node} if opened.files else {}
        arrays = _SparseArrays(opened, node.name, extents)
        source: Source = anndata.from_sparse(node, name, arrays, opened, indexes)
        source = replace(source, files=files)
    else:
        source = replace(_from_dataset(node, name, opened, files), key=variable, indexes=indexes)
    if variable == "matrix" and "row_attrs" in root and "col_attrs" in root:
        source = replace(source, dims=LOOM_DIMS)
    if indexes:
        frames = anndata.StoredFrames(opened, indexes)
        source = replace(
            source, dims=anndata.dims_of(indexes), quantity=variable, annotations=frames
        )
    return replace(source, location=opened.location, variable=variable)


def _candidates(root: Any) -> list[str]:
    arrays: dict[str, Any] = {}

    def note(key: str) -> None:
        node = root.get(key)
        if hasattr(node, "shape"):
            arrays[key] = (node.ndim, node.dtype, node.attrs)
        elif node is not None and anndata.is_sparse(node):
            arrays[key] = (2, node["data"].dtype, {})

    root.visit(note)
    # A link into another file is a candidate too. A link within this one is only another name.
    external = require("h5py", "hdf5").ExternalLink
    root.visititems_links(lambda key, link: note(key) if isinstance(link, external) else None)
    return cf.candidates(arrays)


def _from_dataset(dataset: Any, name: str, opened: _File, files: Files | None) -> HDF5Source:
    members = _members(dataset, name)
    if files is not None:
        own = files.versions[0][0]
        if own.local:  # The dataset itself may be behind an external link.
            members.append(Location.of(dataset.file.filename))
        files = files.plus(member for member in dict.fromkeys(members) if member != own)
    chunks, written = dataset.chunks, None
    if _lacks_chunks(dataset):
        corners: list[tuple[int, ...]] = []
        dataset.id.chunk_iter(lambda info: corners.append(info.chunk_offset))
        cells = np.reshape(corners, (-1, dataset.ndim)).astype(np.int64) // chunks
        written = np.sort(np.ravel_multi_index(tuple(cells.T), grid_of(dataset.shape, chunks)))
    elif dataset.size and not (dataset.is_virtual or dataset.id.get_storage_size()):
        chunks, written = dataset.shape, np.zeros(0, np.int64)
    elif dataset.is_virtual and dataset.size:
        chunks, written = _mapped_rows(dataset)
    scales = [_scale(dataset, axis) for axis in range(dataset.ndim)]
    dims = tuple(
        f"dim_{axis}" if scale is None else scale.name.rpartition("/")[2]
        for axis, scale in enumerate(scales)
    )
    has_dims = any(scale is not None for scale in scales) and len(set(dims)) == len(dims)
    chunk_bytes = math.prod(dataset.chunks or (0,)) * dataset.dtype.itemsize
    return HDF5Source(
        name=name,
        shape=dataset.shape or (),
        dtype=dataset.dtype,
        dims=dims if has_dims else None,
        packing=Packing.of(dataset.attrs, dataset.dtype),
        attrs=cf.description(dataset.attrs),
        unwritten=None if written is None else "error",
        chunks=chunks,
        chunk_bytes=_COPIES_OF_A_CHUNK * chunk_bytes,
        files=files,
        extents=_extents(dataset) if opened.files else None,
        opened=opened,
        key=dataset.name,
        written=written,
    )


def _scale(dataset: Any, axis: int) -> Any:
    """The dataset that is attached to an axis as its labels, if there is one."""
    attached = dataset.dims[axis].values() if "DIMENSION_LIST" in dataset.attrs else []
    return next((each for each in attached if each.shape == (dataset.shape[axis],)), None)


def _mapped_rows(dataset: Any) -> tuple[tuple[int, ...] | None, np.ndarray | None]:
    """If nothing is mapped to parts of a virtual dataset's first axis: chunks, and those mapped."""
    mapped = np.zeros(len(dataset), bool)
    for mapping in dataset.virtual_sources():
        if "%b" in mapping.file_name + mapping.dset_name:
            return None, None
        first, last = mapping.vspace.get_select_bounds()
        mapped[first[0] : last[0] + 1] = True
    if mapped.all():
        return None, None
    step = math.gcd(len(mapped), *(np.flatnonzero(np.diff(mapped)) + 1).tolist())
    return (step, *dataset.shape[1:]), np.flatnonzero(mapped[::step])


def _lacks_chunks(dataset: Any) -> bool:
    chunks = dataset.chunks
    return bool(chunks) and dataset.id.get_num_chunks() < math.prod(grid_of(dataset.shape, chunks))


def _members(dataset: Any, name: str) -> list[Location]:
    """The other files that hold a dataset's values. HDF5 would read a lost one as fill values."""
    members = [Location.of(path) for path, _, _ in dataset.external or ()]
    mappings = dataset.virtual_sources() if dataset.is_virtual else ()
    for file, key in dict.fromkeys((each.file_name, each.dset_name) for each in mappings):
        if "%b" in file + key:
            continue  # A pattern, for which the dataset is as long as the files that are there.
        # The places where HDF5 looks, in its order.
        home = os.path.dirname(dataset.file.filename)
        folders = [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), home, os.curdir]
        relative = os.path.basename(file) if os.path.isabs(file) else file
        places = [file] if os.path.isabs(file) else []
        places += [os.path.join(f.replace("${ORIGIN}", home), relative) for f in folders if f]
        found = [each for each in map(Location.of, places) if file != "." and each.version()]
        member = _File(found[0]) if found else _File(None, dataset.file if file == "." else {})
        with member() as root:
            if key not in root:
                raise InputError(
                    f"{name} is a virtual dataset, and its part {key!r} in {file} is absent. "
                    "Restore that file beside it."
                )
            if _lacks_chunks(root[key]):
                raise InputError(
                    f"{name} is a virtual dataset, and its part {key!r} in {file} has chunks that "
                    "were never written. Finish that file, or give the parts themselves."
                )
            members += found[:1] + _members(root[key], name)
    return members
