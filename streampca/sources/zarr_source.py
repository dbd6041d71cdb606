"""Zarr arrays and groups, also as xarray and AnnData write them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, LocalStore, WrapperStore, ZipStore

from streampca.core.blocks import Block
from streampca.errors import InputError
from streampca.location import Location
from streampca.sources import anndata, zarr_listing
from streampca.sources.axes import Coordinate
from streampca.sources.base import (
    ZARR_METADATA,
    Box,
    Grid,
    Source,
    check_single,
    choose,
    is_zarr,
    reading,
)
from streampca.sources.notes import output_notes
from streampca.sources.packing import Packing
from streampca.sources.zarr_io import Reader


@dataclass(kw_only=True, eq=False, repr=False)
class ZarrSource(Source):
    reader: Reader
    group: zarr.Group | None = None  # Where its coordinates are.

    @classmethod
    def of(cls, array: zarr.Array, name: str, **rest: Any) -> ZarrSource:
        reader = Reader(array, name)
        facts: dict[str, Any] = {"shape": array.shape, "dtype": array.dtype, "chunks": array.chunks}
        needed = max(2 * reader.decoded_bytes, 2**24)
        return cls(name=name, reader=reader, chunk_bytes=needed, **facts, **rest)

    @property
    def array(self) -> zarr.Array:
        return self.reader.array

    def read(self, box: Box) -> Block:
        return self.reader[box]

    def coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        if self.group is None:
            return {}
        if anndata.is_anndata(self.group):
            return anndata.coordinates(self.group, axes) if self.dims == anndata.DIMS else {}
        sizes = {self.dims[axis]: self.shape[axis] for axis in axes} if self.dims else {}
        found = {}
        for name in [*sizes, *str(self.array.attrs.get("coordinates", "")).split()]:
            with reading(f"Coordinate {name} of {self.name}"):
                labels = self.group.get(name)
                dims = _dims(labels) if isinstance(labels, zarr.Array) else None
                if not isinstance(labels, zarr.Array) or not dims or not set(dims) <= set(sizes):
                    continue
                # Labels may have been appended since the array's shape was read.
                values = labels[tuple(slice(sizes[dim]) for dim in dims)]
                if np.shape(values) == tuple(sizes[dim] for dim in dims):
                    found[name] = Coordinate.of(dims, values, dict(labels.attrs))
        return found

    def stamps(self) -> Grid | None:
        if self.location is not None and not isinstance(self.array.store, ZipStore):
            if self.location.url.startswith("http"):
                return None  # A web server cannot be asked what it holds.
            listing = (self.location / self.variable if self.variable else self.location).listing()
        elif self.array.store.supports_listing:
            listing = zarr_listing.keys(self.array)
        else:
            return None
        return zarr_listing.stamps(self.array, listing, self.packing)

    def written(self, stamps: Grid) -> Grid:
        if self.array.shards is None:
            return super().written(stamps)
        with reading(self.name):
            return self.array.chunks, zarr_listing.within_shards(self.array, stamps[1] > 0)


def open_zarr(location: Location, variable: str | None) -> Source:
    """A store at a path. An array inside a group is opened through it, for its coordinates."""
    with reading(location.name), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # zarr remarks on stray files and unsettled dtypes.
        node = _open(location)
        return from_node(node, variable, location.name, location)


def _open(location: Location, path: str = "") -> Any:
    store: Any = location.url
    if location.base.endswith(".zip"):
        import zipfile

        if not location.local:
            raise InputError(f"{location} is a remote zip file. Download it, or unpack it there.")
        # People zip the store's folder as often as its contents.
        with zipfile.ZipFile(location.url) as archive:
            roots = [
                n.rpartition("/")[0]
                for n in archive.namelist()
                if n.rpartition("/")[2] in ZARR_METADATA
            ]
        store, path = ZipStore(location.url, mode="r"), min(roots, key=len, default="")
    # Consolidated metadata goes stale when an array grows.
    try:
        return zarr.open_array(store, mode="r", path=path)
    except (FileNotFoundError, zarr.errors.NodeTypeValidationError, zarr.errors.ContainsGroupError):
        return zarr.open_group(store, mode="r", path=path, use_consolidated=False)


def from_node(
    node: Any, variable: str | None, name: str | None, location: Location | None
) -> Source:
    """An open array or group."""
    location = location or _locate(node)
    name = name or (location.name if location else "The Zarr array")
    group = node
    if isinstance(node, zarr.Group) and not anndata.is_sparse(node):
        if anndata.is_anndata(node):
            variable = anndata.choose_matrix(node, variable, name)
        else:
            present = variable is not None and variable in node and _is_matrix(node[variable])
            variable = choose(name, [] if present else _plausible(node), variable, present)
        node, name = node[variable], f"{name.rstrip('/')}/{variable}"
        if not anndata.is_anndata(group) and "/" in variable:
            group = group[variable.rpartition("/")[0]]
    else:
        if location and not location.url.endswith(f"/{variable}"):
            check_single(name, variable)
        group, variable = _enclosing(node, location), None

    if group is not None and (notes := output_notes(group.attrs)) and not notes["complete"]:
        raise InputError(
            f"{name} is not complete: the job that writes it has not finished. Run it again."
        )
    if anndata.is_sparse(node):
        source = anndata.from_sparse(node, group, name, location, variable)
        data, indices = (Reader(node[key], f"{name}/{key}") for key in ("data", "indices"))
        return replace(source, data=data, indices=indices)
    attrs, dims = dict(node.attrs), _dims(node)
    if group is not None and anndata.is_anndata(group):
        dims = anndata.dims_of(group, node.shape)
    if "_ARRAY_DIMENSIONS" in attrs and node.metadata.zarr_format == 2:
        attrs["_FillValue"] = node.fill_value  # That is where xarray keeps the code in format 2.
    return ZarrSource.of(
        node,
        name,
        group=group,
        dims=dims,
        packing=Packing.of(attrs, node.dtype),
        location=location,
        variable=variable,
        unwritten="error",
    )


def behind(lazy: Any) -> ZarrSource | None:
    """The array that a Dask array reads, if it does nothing else. It is faster without Dask."""
    layers = getattr(lazy.__dask_graph__(), "layers", {})
    original = f"original-{lazy.name}"
    if not lazy.name.startswith("from-zarr-") or layers.keys() != {lazy.name, original}:
        return None
    array = layers[original].get(original)
    if not isinstance(array, zarr.Array) or array.shape != lazy.shape:
        return None
    return ZarrSource.of(array, "X")


def _locate(node: Any) -> Location | None:
    store = node.store
    while isinstance(store, WrapperStore):
        store = store._store
    if isinstance(store, LocalStore):
        return Location.of(store.root / node.path)
    if isinstance(store, FsspecStore) and not store.fs.storage_options.keys() - {"asynchronous"}:
        # With settings of its own, the URL alone might lead somewhere else.
        return Location.of(store.fs.unstrip_protocol(f"{store.path}/{node.path}"))
    return None


def _enclosing(node: Any, location: Location | None) -> zarr.Group | None:
    """The group around an array that was named directly, if there is one."""
    parents = []
    if location is not None and not isinstance(node.store, ZipStore):
        up = location.parent
        up = up.parent if up.base == "layers" else up
        parents = [up.url] if not up.local or is_zarr(up) else []
    elif node.path:
        parents = [zarr.storage.StorePath(node.store, node.path.rpartition("/")[0])]  # type: ignore[list-item]
    for parent in parents:
        try:
            return zarr.open_group(parent, mode="r", use_consolidated=False)
        except (OSError, ValueError):
            pass
    return None


def _dims(array: zarr.Array) -> tuple[str, ...] | None:
    dims: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get(
        "_ARRAY_DIMENSIONS"
    )
    return tuple(dims) if dims and all(dims) and len(set(dims)) == array.ndim else None


def _is_matrix(node: Any) -> bool:
    return isinstance(node, zarr.Array) or anndata.is_sparse(node)


def _plausible(group: zarr.Group) -> list[str]:
    """The arrays that could be data, leaving out the coordinates and bounds of others."""
    arrays = {
        name: node for name, node in group.members(max_depth=3) if isinstance(node, zarr.Array)
    }
    helpers = {
        name
        for array in arrays.values()
        for key in ("bounds", "climatology", "coordinates")
        for name in str(array.attrs.get(key, "")).split()
    }
    return sorted(
        name
        for name, array in arrays.items()
        if array.ndim >= 2 and array.dtype.kind in "biuf" and name.rpartition("/")[2] not in helpers
    )
