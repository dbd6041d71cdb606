"""Dask arrays that read from Zarr, which get the snapshot and the `unwritten` rule of a path."""

from __future__ import annotations

import gc
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr

from streampca.sources.base import Box, Source
from streampca.sources.formats.arrays import ArraySource, from_array
from streampca.sources.formats.zarr_source import ZarrSource, as_stored
from streampca.sources.unwritten import Unwritten

# xarray wraps a Zarr array once for each step of its decoding and lazy indexing.
_MOST_WRAPPERS = 16


def from_dask(lazy: Any, **labels: Any) -> Source:
    layers = getattr(lazy.__dask_graph__(), "layers", {})
    readers, stores = {}, {}
    for name, layer in layers.items():
        # Dask puts what it reads from in a layer of its own, under the layer's name.
        reader = layer.get(name) if name.startswith("original-") else None
        array = _zarr_array_in(reader)
        if array is not None and array.ndim > 1 and array.shape == getattr(reader, "shape", None):
            readers[name], stores[name] = reader, as_stored(array)
        for argument, _ in getattr(layer, "indices", ()):  # Or inlines it in each task.
            inlined = getattr(argument, "value", argument)
            if isinstance(inlined, zarr.Array) and inlined.ndim > 1:
                Unwritten(as_stored(inlined), (0,)).check(0, inlined.shape[0])
    own = f"original-{lazy.name}"
    only_reads = len(layers) == 2 and isinstance(readers.get(own), zarr.Array)
    if only_reads and stores[own].shape == lazy.shape and not labels:
        return stores[own]  # That is faster without Dask.
    source = from_array(lazy, **labels)
    if not stores:
        return source
    source.unwritten = "error"
    return _ComputedFromZarr(**vars(source), readers=readers, stores=stores)


def _zarr_array_in(wrapper: Any) -> zarr.Array | None:
    """The Zarr array that an object is, or that xarray's wrappers around one hold."""
    for _ in range(_MOST_WRAPPERS):
        if wrapper is None or isinstance(wrapper, zarr.Array):
            return wrapper
        inside = [*gc.get_referents(wrapper), *getattr(wrapper, "__dict__", {}).values()]
        arrays = (each for each in inside if _is_lazy_array(each) and each is not wrapper)
        wrapper = next(arrays, None) if type(wrapper).__module__.startswith("xarray") else None
    return None


def _is_lazy_array(value: Any) -> bool:
    return type(value).__module__.startswith(("xarray", "zarr")) and hasattr(value, "dtype")


@dataclass(kw_only=True, eq=False, repr=False)
class _ComputedFromZarr(ArraySource):
    """Each read of its graph is checked, with the store's first axis taken for the rows."""

    readers: dict[str, Any]
    stores: dict[str, ZarrSource]

    def __post_init__(self) -> None:
        if self.lazy is None:
            return
        graph = self.lazy.__dask_graph__()
        layers = {
            name: {name: _Checked(self.readers[name], replace(store, unwritten=self._rule(store)))}
            for name, store in self.stores.items()
        }
        self.lazy = self.lazy.copy()
        self.lazy.dask = type(graph)(dict(graph.layers) | layers, graph.dependencies)

    def _rule(self, store: ZarrSource) -> str:
        """Rows can be skipped only by being NaN, since what the graph makes of them is unknown."""
        are_missing = self.unwritten == "skip" and np.isnan(store.reader.fill_value)
        return "fill" if self.unwritten == "fill" or are_missing else "error"


@dataclass(frozen=True)
class _Checked:
    reader: Any
    store: ZarrSource

    def __getitem__(self, key: Any) -> np.ndarray:
        values, box = np.asarray(self.reader[key]), _box_around(key, self.store.shape)
        if values.size:
            self.store.reader.chunks.hold(box)
            Unwritten(self.store, (0,)).seen_in(box)
        return values


def _box_around(key: Any, shape: tuple[int, ...]) -> Box:
    """Dask may have folded any later slicing into the key."""
    key = key if isinstance(key, tuple) else (key,)
    key += (slice(None),) * (len(shape) - len(key))
    box = []
    for index, length in zip(key, shape, strict=True):
        if isinstance(index, slice):
            positions = np.arange(*index.indices(length))
        else:
            positions = np.mod(index, length)
        box.append(slice(int(positions.min(initial=length)), int(positions.max(initial=0)) + 1))
    return tuple(box)
