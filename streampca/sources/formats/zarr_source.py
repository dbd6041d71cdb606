"""Zarr arrays and groups, also as xarray and AnnData write them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import zarr

from streampca import transfers
from streampca.core.blocks import Block
from streampca.errors import InputError
from streampca.location import Location
from streampca.sources.axes import Coordinate
from streampca.sources.base import Box, Source, glance_at
from streampca.sources.choosing import check_single, choose
from streampca.sources.failures import reading
from streampca.sources.formats import anndata, cf, zarr_stores
from streampca.sources.formats.zarr_chunks import Chunks
from streampca.sources.formats.zarr_codecs import decoder_for
from streampca.sources.formats.zarr_reader import BATCH_BYTES, Reader
from streampca.sources.notes import output_notes
from streampca.sources.packing import Packing
from streampca.sources.receipt import Receipt
from streampca.sources.snapshot import Snapshot
from streampca.sources.unwritten import Unwritten
from streampca.transfers import Request


@dataclass(kw_only=True, eq=False, repr=False)
class ZarrSource(Source):
    reader: Reader
    group: zarr.Group | None = None  # Where its labels are.
    label_names: Sequence[str] = ()  # By the CF conventions...
    indexes: Sequence[str | None] = ()  # ...or by AnnData's.

    def read(self, box: Box, receipt: Receipt) -> Block:
        return self.reader.read(box, receipt)

    @property
    def is_remote(self) -> bool:
        return zarr_stores.is_remote(self.reader.chunks.objects)

    def requests(self, box: Box) -> list[Request]:
        return self.reader.requests(box)

    def stored(self, box: Box) -> np.ndarray | None:
        return self.reader.chunks.stored(box)

    @cached_property
    def snapshot(self) -> Snapshot | None:
        return self.reader.chunks.snapshot

    def narrowed(self, axis: int, start: int, stop: int) -> Source:
        chunks = self.reader.chunks.narrowed(axis, start, stop)
        return replace(self, reader=replace(self.reader, chunks=chunks), reopen=None)

    def read_coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        if self.indexes:
            with reading(self.name):
                return anndata.coordinates(self.group, self.indexes, axes)
        if self.group is None or not self.dims:
            return {}
        sizes, found = {self.dims[axis]: self.shape[axis] for axis in axes}, {}
        for name in self.label_names:
            if name in self.dims and name not in sizes:
                continue
            with reading(f"Coordinate {name} of {self.name}"):
                labels = self.group.get(name)
                dims = _dims(labels) if isinstance(labels, zarr.Array) else None
                if not isinstance(labels, zarr.Array) or dims is None or set(dims) - set(sizes):
                    continue
                # Labels may have been appended since the array's shape was read.
                values = labels[tuple(slice(sizes[dim]) for dim in dims)]
                if np.shape(values) == tuple(sizes[dim] for dim in dims):
                    found[name] = Coordinate.of(dims, values, dict(labels.attrs))
                    if dims == (name,):
                        _check_no_lost_labels(labels, np.asarray(values), self.name)
        return found


def _check_no_lost_labels(labels: Any, values: np.ndarray, name: str) -> None:
    """One label may be the fill value, and have no chunk. Several on one axis are a loss."""
    if (
        values.dtype.kind not in "iuf"
        or np.sum(np.isnan(values) | (values == labels.fill_value)) < 2
    ):
        return
    stored = as_stored(labels).stored((slice(0, len(values)),))
    if stored is not None and not stored.all():
        raise InputError(
            f"The coordinate {labels.basename} of {name} lacks its chunk {stored.argmin():,}. "
            "Restore it, or write the labels again."
        )


@dataclass(frozen=True)
class _SparseArrays:
    sources: dict[str, ZarrSource]

    def read(self, names: Sequence[str], span: slice, receipt: Receipt) -> list[np.ndarray]:
        arrays = [self.sources[name].read((span,), receipt) for name in names]
        for name in names:
            # A chunk of nothing but zeros is no more likely here than one of whole rows.
            receipt.filled += Unwritten(self.sources[name], (0,)).seen_in((span,))[1]
        return arrays

    def requests(self, source: Source, name: str, span: slice) -> list[Request]:
        return self.sources[name].requests((span,))


@dataclass(kw_only=True, eq=False, repr=False)
class _SparseZarrSource(anndata.SparseSource):
    arrays: _SparseArrays
    group: zarr.Group | None

    def __post_init__(self) -> None:
        rule = "fill" if self.unwritten == "fill" else "error"  # No row is known to be skipped.
        sources = {key: replace(each, unwritten=rule) for key, each in self.arrays.sources.items()}
        self.arrays = _SparseArrays(sources)

    @cached_property
    def snapshot(self) -> Snapshot | None:
        listed = [each.snapshot for each in self.arrays.sources.values()]
        if self.location is None or None in listed:
            return None
        is_folder = self.location.is_folder()
        files = dict(self.location.versions()) if is_folder else {"": self.location.version()}
        return Snapshot.whole(self.shape, {key: each for key, each in files.items() if each})


def open_zarr(location: Location, variable: str | None, is_zip: bool = False) -> Source:
    """A store at a path."""
    with reading(location.name), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # zarr remarks on stray files and unsettled dtypes.
        node = zarr_stores.open_zip(location) if is_zip else zarr_stores.open_at(location)
        return from_node(node, variable, location)


def from_node(node: Any, variable: str | None, location: Location | None = None) -> Source:
    """An open array or group. An array inside a group gets its labels from there."""
    location = location or zarr_stores.locate(node)
    name, start = location.name if location else "The Zarr array", node
    group: Any
    if isinstance(node, zarr.Group) and not anndata.is_sparse(node):
        if anndata.is_anndata(node):
            variable = anndata.choose_matrix(node, variable, name)
        elif variable is None or not anndata.is_matrix(node.get(variable)):
            variable = choose(name, _candidates(node), variable)
        variable = variable.strip("/")
        folder = "" if anndata.is_anndata(node) else variable.rpartition("/")[0]
        group, key = (node[folder] if folder else node), variable[len(folder) :].strip("/")
        node, name = node[variable], f"{name.rstrip('/')}/{variable}"
    else:
        group, key = zarr_stores.enclosing(node, location)
        if variable not in (key, key.rpartition("/")[2]):
            check_single(name, variable)
        variable = None

    notes = None if group is None else output_notes(group.attrs)
    if notes and not notes["complete"]:
        raise InputError(
            f"{name} is not complete: the job that writes it has not finished. Run it again."
        )
    place = location / variable if location and variable else location
    indexes = anndata.indexes_of(group, key)
    source = (_sparse if anndata.is_sparse(node) else _dense)(node, name, place, group, indexes)
    if indexes:
        frames = anndata.StoredFrames(partial(nullcontext, group), indexes)
        source = replace(source, dims=anndata.dims_of(indexes), quantity=key, annotations=frames)
    elif source.dims:
        source = replace(source, quantity=cf.quantity(key))
    reopen = partial(_reopen, start.store_path, variable, location)
    model_id = None if group is None else group.attrs.get("model_id")
    return replace(source, location=location, variable=variable, reopen=reopen, model_id=model_id)


def _reopen(store_path: Any, variable: str | None, location: Location | None) -> Source:
    with reading(location.name if location else "The Zarr array"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with transfers.remembering():
            if location is not None:
                glance_at(location)
            return from_node(zarr_stores.open_node(store_path), variable, location)


def _dense(
    array: Any, name: str, place: Location | None, group: Any = None, indexes: Any = ()
) -> ZarrSource:
    attrs, dims = dict(array.attrs), _dims(array) or None
    if "_ARRAY_DIMENSIONS" in attrs and array.metadata.zarr_format == 2:
        attrs["_FillValue"] = array.fill_value  # That is where xarray keeps the code in format 2.
    packing = Packing.of(attrs, array.dtype)
    objects = zarr_stores.objects_of(array, place)
    chunks = Chunks(array, name, objects, packing, partial(_shape_now, array.store_path))
    reader = Reader(chunks, decoder_for(array), 0 if array.fill_value is None else array.fill_value)
    return ZarrSource(
        name=name,
        shape=array.shape,
        dtype=array.dtype,
        dims=dims,
        packing=packing,
        attrs=cf.description(attrs),
        unwritten="error",
        chunks=array.chunks,
        chunk_bytes=2 * max(reader.chunk_bytes, BATCH_BYTES),
        fastest_axis=reader.decoder.order[-1] if array.ndim else 0,
        reader=reader,
        group=group,
        label_names=cf.label_names(dims or (), attrs),
        indexes=indexes,
    )


def _sparse(node: Any, name: str, place: Location | None, group: Any, indexes: Any) -> Source:
    keys = ("data", "indices", "indptr")
    arrays = {key: _dense(node[key], f"{name}/{key}", place and place / key) for key in keys}
    source = anndata.from_sparse(
        node, name, _SparseArrays(arrays), partial(nullcontext, group), indexes
    )
    facts = {each.name: getattr(source, each.name) for each in fields(source)}
    # A matrix without values has an indptr of zeros, of which no chunk is stored.
    facts["unwritten"] = "error" if node["data"].size else "fill"
    return _SparseZarrSource(**facts, group=group)


def _shape_now(store_path: Any) -> tuple[int, ...]:
    try:
        return zarr.open_array(store_path, mode="r").shape
    except FileNotFoundError:
        return ()


def as_stored(array: zarr.Array) -> ZarrSource:
    """An array as zarr itself gives it: without labels, and without decoding."""
    source = _dense(array, "X", zarr_stores.locate(array))
    _ = source.snapshot
    return replace(source, dims=None, packing=None, attrs={})


def _dims(array: zarr.Array) -> tuple[str, ...] | None:
    names = getattr(array.metadata, "dimension_names", None)
    dims: Any = names or array.attrs.get("_ARRAY_DIMENSIONS") or ()
    return tuple(dims) if all(dims) and len(set(dims)) == array.ndim else None


def _candidates(group: zarr.Group) -> list[str]:
    arrays: dict[str, Any] = {}
    for key, node in sorted(group.members(max_depth=None), key=lambda member: member[0]):
        if isinstance(node, zarr.Array):
            arrays[key] = (node.ndim, node.dtype, node.attrs)
        elif anndata.is_sparse(node):
            arrays[key] = (2, np.dtype(float), {})
    return cf.candidates(arrays)
