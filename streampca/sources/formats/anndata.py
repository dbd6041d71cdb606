"""AnnData: objects, and the layouts on disk since version 0.6, which are alike in Zarr and HDF5.

Importing anndata would take a second and a third of a small memory budget, so the few facts that
are needed are read here. The tests hold them against anndata's own reader.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from streampca.core.blocks import Block
from streampca.sources.annotations import InFrames
from streampca.sources.axes import Coordinate
from streampca.sources.base import Box, Source
from streampca.sources.choosing import choose
from streampca.sources.failures import damaged, reading
from streampca.sources.formats.arrays import as_block, from_array
from streampca.sources.formats.frames import pandas_values
from streampca.sources.receipt import Receipt
from streampca.transfers import Request

DIMS = ("obs", "var")
# Stored values in one unit of reading.
_RUN = 2**18

Opener = Callable[[], AbstractContextManager[Any]]


def is_anndata(group: Any) -> bool:
    """Files from before anndata 0.8 do not say so, but have both of its frames."""
    kind = group.attrs.get("encoding-type")
    if kind is not None:
        return kind == "anndata"
    return all(key in group and _is_frame(group[key]) for key in DIMS)


def _is_frame(node: Any) -> bool:
    return "_index" in node.attrs or bool(getattr(getattr(node, "dtype", None), "names", None))


def _sparse_format(node: Any) -> str | None:
    kind = node.attrs.get("encoding-type") or f"{node.attrs.get('h5sparse_format')}_matrix"
    return kind if kind in ("csr_matrix", "csc_matrix") else None


def is_sparse(node: Any) -> bool:
    return _sparse_format(node) is not None


def is_matrix(node: Any) -> bool:
    return node is not None and (hasattr(node, "shape") or is_sparse(node))


def _shape(node: Any) -> tuple[int, ...]:
    if hasattr(node, "shape"):
        return tuple(node.shape)
    return tuple(
        int(length) for length in node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
    )


def choose_matrix(group: Any, variable: str | None, name: str) -> str:
    """X by default. A layer may be named with or without `layers/`."""
    keys = (
        ["X"] if variable is None else [variable, f"layers/{variable}", variable.replace("/", ".")]
    )
    for key in keys:
        if is_matrix(group.get(key)):
            return key
    found = [key for key in ("X", "raw/X", "raw.X") if is_matrix(group.get(key))]
    for folder in ("layers", "obsm"):
        keys = sorted(group[folder].keys()) if hasattr(group.get(folder), "keys") else []
        found += [f"{folder}/{key}" for key in keys if is_matrix(group[folder][key])]
    return choose(name, found, variable or "X")


def indexes_of(group: Any, key: str) -> tuple[str | None, ...]:
    """For each axis of a matrix, the frame whose index labels it. Empty if it is not AnnData's."""
    if group is None or not is_anndata(group):
        return ()
    if key.startswith("obsm/"):
        frames: tuple[str | None, ...] = ("obs", None)
    elif key == "X" or key.startswith("layers/"):
        frames = DIMS
    elif key in ("raw/X", "raw.X"):
        frames = ("obs", f"{key[:-1]}var")
    else:
        return ()
    return frames if len(_shape(group[key])) == 2 else ()


def dims_of(indexes: Sequence[str | None]) -> tuple[str, ...]:
    return DIMS if indexes[1] else ("obs", "feature")


def coordinates(
    group: Any, indexes: Sequence[str | None], axes: Sequence[int]
) -> dict[str, Coordinate]:
    frames = {DIMS[axis]: indexes[axis] for axis in axes if indexes[axis]}
    return {dim: Coordinate.of([dim], _index(group[key])) for dim, key in frames.items()}


def _index(frame: Any) -> np.ndarray:
    is_records = hasattr(frame, "dtype")  # Before 0.7, a frame was one array of those.
    return _column(frame, frame.dtype.names[0] if is_records else frame.attrs["_index"])


def _column_names(frame: Any) -> list[str]:
    return [str(name) for name in frame.attrs.get("column-order", ())]


def _column(frame: Any, name: str) -> np.ndarray:
    if hasattr(frame, "dtype"):
        return frame[:][name]
    column = frame[name]
    if hasattr(column, "shape"):
        return column[:]
    if "codes" in column:  # A code of -1 is a value that is missing.
        codes, categories = column["codes"][:], column["categories"]
        categories = categories[:] if hasattr(categories, "shape") else categories["values"][:]
        return (
            np.where(codes < 0, "", categories.astype(object)[codes])
            if -1 in codes
            else categories[codes]
        )
    values, is_missing = column["values"][:], column["mask"][:]
    if values.dtype.kind in "iuf" and is_missing.any():
        return np.where(is_missing, np.nan, values)
    return values & ~is_missing if values.dtype.kind == "b" else values


@dataclass(frozen=True)
class StoredFrames:
    """The columns of obs and var, as `Annotations`."""

    opened: Opener
    indexes: Sequence[str | None]

    def names(self, axis: int) -> list[str]:
        if not self.indexes[axis]:
            return []
        with self.opened() as group:
            frame = group[self.indexes[axis]]
            return list(frame.dtype.names if hasattr(frame, "dtype") else _column_names(frame))

    def read(self, name: str, axis: int) -> Coordinate:
        with reading(f"The column {name!r}"), self.opened() as group:
            return Coordinate.of([DIMS[axis]], _column(group[self.indexes[axis]], name))


class SparseArrays(Protocol):
    def read(self, names: Sequence[str], span: slice, receipt: Receipt) -> list[np.ndarray]:
        """The same span of some of `data`, `indices` and `indptr`."""

    def requests(self, source: Source, name: str, span: slice) -> list[Request]:
        """Those that reading a span of one of them will make."""


@dataclass(kw_only=True, eq=False, repr=False)
class SparseSource(Source):
    """A CSR or CSC matrix kept as three 1-D arrays."""

    arrays: SparseArrays
    opened: Opener  # Gives the group that has the labels.
    indexes: Sequence[str | None]
    by_column: bool
    ends: np.ndarray  # `indptr` at the edges of the chunks.

    def requests(self, box: Box) -> list[Request]:
        lines, edges = box[self.by_column], self.edges(self.by_column)
        first, last = (
            np.searchsorted(edges, lines.start, "right"),
            np.searchsorted(edges, lines.stop),
        )
        stored = slice(int(self.ends[first - 1]), int(self.ends[last]))
        spans = {"indptr": slice(lines.start, lines.stop + 1), "data": stored, "indices": stored}
        return [each for item in spans.items() for each in self.arrays.requests(self, *item)]

    def read(self, box: Box, receipt: Receipt) -> Block:
        from scipy.sparse import vstack

        with self.guarded(box, receipt):
            major, minor = box[::-1] if self.by_column else box
            if minor.stop - minor.start == self.shape[not self.by_column]:
                lines = self._lines(major.start, major.stop, receipt)
            else:  # Every line holds some of the box, so all are read, a few at a time.
                edges = self.edges(self.by_column)
                cuts = np.unique(np.clip([*edges[::16], edges[-1]], major.start, major.stop))
                spans = itertools.pairwise(cuts.tolist())
                lines = vstack([self._lines(a, b, receipt)[:, minor] for a, b in spans])
            return as_block(lines.T if self.by_column else lines)

    def _lines(self, start: int, stop: int, receipt: Receipt) -> Any:
        from scipy.sparse import csr_array

        [ends] = self.arrays.read(["indptr"], slice(start, stop + 1), receipt)
        stored = self.arrays.read(["data", "indices"], slice(int(ends[0]), int(ends[-1])), receipt)
        data, indices = (np.require(each, requirements="W") for each in stored)  # Sorted in place.
        ends = (ends - ends[0]).astype(np.result_type(indices.dtype, np.int32))
        shape = (stop - start, self.shape[not self.by_column])
        with reading(self.name, decoding=True):
            lines = csr_array((data.astype(self.dtype, copy=False), indices, ends), shape=shape)
            lines.check_format()  # An index out of range would write outside an array later.
        lines.sum_duplicates()
        return lines

    def read_coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        if not self.indexes:
            return {}
        with reading(self.name), self.opened() as group:
            return coordinates(group, self.indexes, axes)


def from_sparse(
    node: Any, name: str, arrays: SparseArrays, opened: Opener, indexes: Sequence[str | None]
) -> SparseSource:
    shape, by_column = _shape(node), _sparse_format(node) == "csc_matrix"
    ends = np.asarray(node["indptr"][:], dtype=np.int64)
    lines = len(ends) - 1
    if lines != shape[by_column] or (np.diff(ends) < 0).any() or ends[-1] != node["data"].shape[0]:
        raise damaged(name, "its indptr does not fit its shape and its data")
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
        fastest_axis=0 if by_column else -1,
        density=float(fullest / max(shape[not by_column], 1)),
        arrays=arrays,
        opened=opened,
        indexes=indexes,
        by_column=by_column,
        ends=ends[edges],
    )


def from_object(adata: Any, variable: str | None, open_file: Callable[..., Source]) -> Source:
    """An AnnData object. Of a backed one, only X and raw's X are in the file."""
    matrices = {f"layers/{key}": layer for key, layer in adata.layers.items() if key is not None}
    matrices |= {f"obsm/{key}": matrix for key, matrix in adata.obsm.items()}
    present = {"X": adata.isbacked or adata.X is not None, "raw/X": adata.raw is not None}
    keys = [key for key, is_there in present.items() if is_there] + list(matrices)
    variable = f"layers/{variable}" if f"layers/{variable}" in matrices else variable or "X"
    key = choose("The AnnData", keys, variable)
    owner = adata.raw if key == "raw/X" else adata
    coords = {"obs": Coordinate.of(["obs"], adata.obs_names)}
    if not key.startswith("obsm/"):
        coords["var"] = Coordinate.of(["var"], owner.var_names)
    frames = InFrames((adata.obs, owner.var if "var" in coords else None), DIMS)
    if key in present and adata.isbacked and not adata.is_view:
        # The names may have been changed in memory.
        return replace(open_file(adata.filename, key), coords=coords, annotations=frames)
    dims = DIMS if "var" in coords else ("obs", "feature")
    matrix = owner.X if key in present else matrices[key]
    if hasattr(matrix, "columns"):
        values, table = pandas_values(matrix, None)
        labels = {"coords": coords | table.labels(), **table.facts(), "dims": dims}
        return from_array(values, variable=key, quantity=key, annotations=frames, **labels)
    return from_array(
        matrix, dims=dims, coords=coords, variable=key, quantity=key, annotations=frames
    )
