"""Dask arrays that read from Zarr, which get the snapshot and the `unwritten` rule of a path."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr

from streampca.sources.base import Source
from streampca.sources.formats.arrays import ArraySource, from_array
from streampca.sources.formats.zarr_source import as_stored
from streampca.sources.receipt import Receipt
from streampca.sources.unwritten import Unwritten


def from_dask(lazy: Any) -> Source:
    layers = getattr(lazy.__dask_graph__(), "layers", {})
    # da.from_zarr puts the array in a layer of its own, under the layer's name.
    found = {name: layers[name].get(name) for name in layers if name.startswith("original-")}
    stores = {name: as_stored(each) for name, each in found.items() if isinstance(each, zarr.Array)}
    only = stores.get(f"original-{lazy.name}")
    if only is not None and len(layers) == 2 and only.shape == lazy.shape:
        return only  # It does nothing else, and is faster without Dask.
    source = from_array(lazy)
    if not stores:
        return source
    source.unwritten = "error"
    return _ComputedFromZarr(**vars(source), stores=stores)


@dataclass(kw_only=True, eq=False, repr=False)
class _ComputedFromZarr(ArraySource):
    """Its graph reads through us. Which axes were rows there is unknown; the first is taken."""

    stores: dict[str, Source]

    def __post_init__(self) -> None:
        if self.lazy is None:
            return
        graph = self.lazy.__dask_graph__()
        rule = "fill" if self.unwritten == "fill" else "error"
        layers = {
            name: {name: _Checked(replace(source, unwritten=rule))}
            for name, source in self.stores.items()
            if source.snapshot is not None or rule == "error"
        }
        self.lazy = self.lazy.copy()
        self.lazy.dask = type(graph)(dict(graph.layers) | layers, graph.dependencies)


@dataclass(frozen=True)
class _Checked:
    source: Source

    def __getitem__(self, key: Any) -> np.ndarray:
        """Dask may have folded any later slicing into the key."""
        shape = self.source.shape
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (len(shape) - len(key))
        box, within = [], []
        for each, length in zip(key, shape, strict=True):
            wanted = (
                np.arange(*each.indices(length))
                if isinstance(each, slice)
                else np.mod(each, length)
            )
            low, high = (int(wanted.min()), int(wanted.max()) + 1) if wanted.size else (0, 0)
            box.append(slice(low, high))
            within.append(slice(None, None, each.step) if isinstance(each, slice) else wanted - low)
        values = self.source.read(tuple(box), Receipt())
        if values.size and len(shape) > 1:  # An absent chunk of one axis is no lost row.
            Unwritten(self.source, (0,)).seen_in(tuple(box), -1)
        return values[tuple(within)]
