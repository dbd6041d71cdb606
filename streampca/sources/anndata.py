"""AnnData's on-disk layout, which is the same in Zarr and in HDF5."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.blocks import Block
from streampca.location import Location
from streampca.sources.arrays import as_block, describe
from streampca.sources.axes import Coordinate
from streampca.sources.base import Box, Source, choose, reading

DIMS = ("obs", "var")
# Stored values in one unit of reading.
_RUN = 2**18


def is_anndata(group: Any) -> bool:
    return group.attrs.get("encoding-type") == "anndata"


def is_sparse(node: Any) -> bool:
    return node.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")


def choose_matrix(group: Any, variable: str | None, name: str) -> str:
    """X by default. A layer may be named with or without `layers/`."""
    for key in ("X",) if variable is None else (variable, f"layers/{variable}"):
        if key in group and (is_sparse(group[key]) or hasattr(group[key], "shape")):
            return key
    layers = [f"layers/{key}" for key in (group["layers"].keys() if "layers" in group else ())]
    return choose(name, ["X"] * ("X" in group) + sorted(layers), variable, present=False)


def dims_of(group: Any, shape: Sequence[int]) -> tuple[str, ...] | None:
    """Name the axes after obs and var if the matrix is cells by genes."""
    return DIMS if tuple(shape) == tuple(_index(group, dim).shape[0] for dim in DIMS) else None


def coordinates(group: Any, axes: Sequence[int]) -> dict[str, Coordinate]:
    return {DIMS[a]: Coordinate.of([DIMS[a]], _index(group, DIMS[a])[:]) for a in axes}


def _index(group: Any, dim: str) -> Any:
    index = group[dim][group[dim].attrs["_index"]]
    return index if hasattr(index, "shape") else index["values"]


@dataclass(kw_only=True, eq=False, repr=False)
class SparseSource(Source):
    """A CSR or CSC matrix kept as three 1-D arrays."""

    group: Any
    data: Any
    indices: Any
    indptr: Any
    by_column: bool

    def read(self, box: Box) -> Block:
        from scipy.sparse import vstack

        with reading(f"{self.name} at {describe(box)}"):
            major, minor = box[::-1] if self.by_column else box
            if minor.stop - minor.start == self.shape[not self.by_column]:
                lines = self._lines(major.start, major.stop)
            else:  # Every line holds some of the box, so all are read, a few at a time.
                edges = self.edges(self.by_column)
                cuts = np.unique(np.clip([*edges[::16], edges[-1]], major.start, major.stop))
                lines = vstack([self._lines(a, b)[:, minor] for a, b in itertools.pairwise(cuts)])
            return as_block(lines.T if self.by_column else lines)

    def _lines(self, start: int, stop: int) -> Any:
        from scipy.sparse import csr_array

        ends = np.asarray(self.indptr[int(start) : int(stop) + 1])
        box = (slice(int(ends[0]), int(ends[-1])),)
        # They are sorted in place below.
        data, indices = (np.require(a[box], requirements="W") for a in (self.data, self.indices))
        ends = (ends - ends[0]).astype(np.result_type(indices.dtype, np.int32))
        shape = (stop - start, self.shape[not self.by_column])
        lines = csr_array((data.astype(self.dtype, copy=False), indices, ends), shape=shape)
        lines.check_format()  # An index out of range would write outside an array later.
        lines.sum_duplicates()
        return lines

    def coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        return coordinates(self.group, axes) if self.dims else {}


def from_sparse(
    node: Any, group: Any, name: str, location: Location | None, variable: str | None
) -> SparseSource:
    shape = tuple(int(length) for length in node.attrs["shape"])
    by_column = node.attrs["encoding-type"] == "csc_matrix"
    ends = np.asarray(node["indptr"][:], dtype=np.int64)
    lines = len(ends) - 1
    edges = np.unique([0, *np.searchsorted(ends, np.arange(0, ends[-1], _RUN)), lines])
    # Rows differ in how full they are, and the fullest stretch decides the memory needed.
    per_line = np.diff(ends[edges]) / np.diff(edges) if lines else np.zeros(1)
    fullest = per_line.mean() if by_column else per_line[:-1].max(initial=ends[-1] / max(lines, 1))
    chunk = (getattr(node["data"], "chunks", None) or (0,))[0]
    return SparseSource(
        name=name,
        shape=shape,
        dtype=np.result_type(node["data"].dtype.newbyteorder("="), np.float32),
        chunks=(max(shape[0], 1), edges) if by_column else (edges, max(shape[1], 1)),
        chunk_bytes=32 * max(chunk, 16 * _RUN if by_column else 0),
        dims=dims_of(group, shape) if group is not None and is_anndata(group) else None,
        density=float(fullest / max(shape[not by_column], 1)),
        location=location,
        variable=variable,
        group=group,
        data=node["data"],
        indices=node["indices"],
        indptr=node["indptr"],
        by_column=by_column,
    )


def from_object(adata: Any, variable: str | None) -> Source:
    """An AnnData object in memory."""
    from streampca.sources.arrays import from_array

    matrices = {"X": adata.X} | {f"layers/{key}": layer for key, layer in adata.layers.items()}
    matrices |= {f"obsm/{key}": matrix for key, matrix in adata.obsm.items()}
    key = f"layers/{variable}" if f"layers/{variable}" in matrices else variable or "X"
    matrix = matrices[choose("The AnnData", list(matrices), key, key in matrices)]
    if key.startswith("obsm/"):
        return from_array(matrix)
    names = (adata.obs_names, adata.var_names)
    coords = {dim: Coordinate.of([dim], index) for dim, index in zip(DIMS, names, strict=True)}
    return from_array(matrix, dims=DIMS, coords=coords)
