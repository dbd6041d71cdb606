"""HDF5 files: .h5ad, and plain datasets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from streampca.errors import require
from streampca.location import Location
from streampca.sources import anndata
from streampca.sources.arrays import ArraySource, from_array
from streampca.sources.axes import Coordinate
from streampca.sources.base import Source, choose, reading


@dataclass
class Node:
    """An h5py group or dataset that can be sent to a worker, where it reopens its file."""

    location: Location
    key: str

    @cached_property
    def _opened(self) -> Any:
        file = self.location.url if self.location.local else self.location.open()
        return require("h5py", "hdf5").File(file, "r")[self.key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.location, self.key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._opened, name)

    def __contains__(self, key: str) -> bool:
        return key in self._opened

    def __getitem__(self, key: Any) -> Any:
        return (
            Node(self.location, f"{self.key}/{key}") if isinstance(key, str) else self._opened[key]
        )


@dataclass(kw_only=True, eq=False, repr=False)
class _Annotated(ArraySource):
    """A dense matrix of an .h5ad file. The cells' names are read only if an output needs them."""

    group: Node

    def coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        return anndata.coordinates(self.group, axes)


def open_hdf5(location: Location, variable: str | None) -> Source:
    require("h5py", "hdf5")
    root = Node(location, "/")
    with reading(location.name):
        if annotated := anndata.is_anndata(root):
            variable = anndata.choose_matrix(root, variable, location.name)
        else:
            keys: list[str] = []
            root.visit(keys.append)
            plausible = [key for key in keys if len(getattr(root[key], "shape", None) or ()) >= 2]
            variable = choose(location.name, plausible, variable, variable in plausible)
        node, name = root[variable], f"{location.name}/{variable}"
        if anndata.is_sparse(node):
            return anndata.from_sparse(node, root, name, location, variable)
        dims = anndata.dims_of(root, node.shape) if annotated else None
        source = from_array(node, name, location=location, variable=variable, dims=dims)
        return _Annotated(**vars(source), group=root) if dims else source
