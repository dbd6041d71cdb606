"""A range of one source's rows, with its other axes flattened into features."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.blocks import Block, is_sparse, joined
from streampca.errors import InputError
from streampca.sources.arrays import as_block
from streampca.sources.axes import Axes, boxes, sliced
from streampca.sources.base import Box, Grid, Source, distinct


@dataclass(frozen=True, eq=False)
class Part:
    """Rows `start` to `stop` of a source. In `axes[i]`, 0 means rows and 1 means features."""

    source: Source
    axes: tuple[tuple[int, ...], tuple[int, ...]]
    start: int
    stop: int
    offset: int = 0  # Rows in the sources before this one.
    # For `unwritten="skip"`: a chunk's shape and, over the sample axes, where none is stored.
    holes: Grid | None = None

    @classmethod
    def of(cls, source: Source, sample_axes: Any) -> Part:
        rows = _resolve(source, sample_axes)
        features = tuple(axis for axis in range(len(source.shape)) if axis not in rows)
        return cls(source, (rows, features), 0, math.prod(source.shape[axis] for axis in rows))

    def shape(self, side: int) -> tuple[int, ...]:
        return tuple(self.source.shape[axis] for axis in self.axes[side])

    @property
    def dtype(self) -> np.dtype:
        """Of the blocks."""
        packing = self.source.packing
        dtype = np.dtype(packing.dtype) if packing else self.source.dtype.newbyteorder("=")
        return dtype if self.holes is None else np.result_type(dtype, np.float32)

    def labels(self, side: int) -> Axes:
        dims, axes = self.source.dims, self.axes[side]
        plain = ("row", "feature")[side]
        names = [dims[a] if dims else plain if len(axes) == 1 else f"dim_{a}" for a in axes]
        whole = Axes(self.shape(side), tuple(names), self.source.coordinates(axes), bool(dims))
        return whole if side else sliced(whole, self.start, self.stop)

    def edges(self, side: int) -> np.ndarray:
        """The flat positions at which a block can start without splitting a chunk."""
        shape, axes = self.shape(side), self.axes[side]
        edges, depth = self.source.edges(axes[0]), 1
        # The next axis offers more edges only if chunks are one position thick along those before.
        while depth < len(axes) and math.prod(shape[:depth]) < len(edges) <= 4096:
            inner = np.add.outer(edges[:-1] * shape[depth], self.source.edges(axes[depth])[:-1])
            edges, depth = np.append(inner, edges[-1] * shape[depth]), depth + 1
        edges = edges * math.prod(shape[depth:])
        if side or (self.start, self.stop) == (0, edges[-1]):
            return edges
        return distinct(np.clip(edges, self.start, self.stop)) - self.start

    def read(self, rows: slice, features: slice) -> Block:
        columns = list(boxes(self.shape(1), features.start, features.stop))
        bands = boxes(self.shape(0), self.start + rows.start, self.start + rows.stop)
        return joined([joined([self._box(band, box) for box in columns], 1) for band in bands], 0)

    def _box(self, band: Box, columns: Box) -> Block:
        order = self.axes[0] + self.axes[1]
        spans = dict(zip(order, band + columns, strict=True))
        values = self.source.read(tuple(spans[axis] for axis in range(len(order))))
        block = self._flat(values)
        if self.holes is not None:
            sizes, absent = self.holes
            index = [
                np.arange(s.start, s.stop) // size for s, size in zip(band, sizes, strict=True)
            ]
            block = np.where(absent[np.ix_(*index)].reshape(-1, 1), self.dtype.type(np.nan), block)
        return block

    def _flat(self, values: Any) -> Block:
        block = as_block(values)
        if is_sparse(block):
            return block if self.axes[0] == (0,) else as_block(block.T)
        block = block.transpose(self.axes[0] + self.axes[1])
        split = len(self.axes[0])
        block = block.reshape(math.prod(block.shape[:split]), math.prod(block.shape[split:]))
        if self.source.packing:
            return self.source.packing.decode(block)
        return block if block.dtype.isnative else block.astype(block.dtype.newbyteorder("="))

    def lazy(self, side: int, cuts: np.ndarray) -> Any:
        """The Dask array of a lazy source as a 2-D one, cut at `cuts` along one side only."""
        import dask.array as da

        array, axes = self.source.lazy, self.axes[side]
        if self.source.density is None:
            # One leading axis stays chunked, so that flattening is a plain reshape of each chunk.
            array = array.rechunk({axis: -1 for axis in range(array.ndim) if axis != axes[0]})
        else:
            whole = self.axes[1 - side][0]
            array = array if array.numblocks[whole] == 1 else array.rechunk({whole: -1})
        unit = math.prod(self.shape(side)[1:])
        chunks = [(math.prod(self.shape(0)),), (math.prod(self.shape(1)),)]
        chunks[side] = tuple(size * unit for size in array.chunks[axes[0]])
        flatten = replace(self, source=replace(self.source, lazy=None))._flat
        flat = da.blockwise(
            flatten,
            (axes[0], -1) if side == 0 else (-1, axes[0]),
            array,
            tuple(range(array.ndim)),
            new_axes={-1: chunks[1 - side][0]},
            adjust_chunks={axes[0]: chunks[side]},
            concatenate=True,
            meta=np.empty((0, 0), self.dtype) if self.source.density is None else array._meta,
        )
        return flat[self.start : self.stop].rechunk({side: tuple(np.diff(cuts).tolist())})

    def skips(self, start: int, stop: int) -> bool:
        """Whether any of these rows of the source may be left out as unwritten."""
        if self.holes is None:
            return False
        band = self.holes[0][0] * math.prod(self.shape(0)[1:])
        return bool(self.holes[1][start // band : -(-stop // band)].any())

    def checked(self, stamps: Grid | None) -> Part:
        """Apply `unwritten` to the rows for which no chunk is stored."""
        if stamps is None or self.source.unwritten == "fill" or self.stop == self.start:
            return self
        chunk, written = self.source.written(stamps)
        sizes = tuple(chunk[axis] for axis in self.axes[0])
        absent = ~np.asarray(written.any(axis=self.axes[1]))
        if self.source.unwritten == "skip":
            return replace(self, holes=(sizes, absent)) if absent.any() else self
        unit = math.prod(self.shape(0)[1:]) * sizes[0]
        first = self.start // unit
        if not (wanted := absent[first : -(-self.stop // unit)]).any():
            return self
        index = np.argwhere(wanted)[0] + np.eye(len(sizes), dtype=int)[0] * first
        ends = index + 1
        if len(sizes) == 1:
            ends = index + np.append(absent[index[0] :], False).argmin()
        spans = " x ".join(
            f"{i * size:,} to {min(end * size, length) - 1:,}"
            for i, end, size, length in zip(index, ends, sizes, self.shape(0), strict=True)
        )
        raise InputError(
            f"{self.source.name} has no chunk stored for rows {spans} ({wanted.sum():,} of "
            f"{absent.size:,} chunks of rows are absent). If files were lost, restore them or "
            "write them again. Otherwise `unwritten='skip'` leaves such rows out of a fit, and "
            "`unwritten='fill'` reads them as the fill value; the estimator takes it through "
            "streampca.open_source."
        )


def _resolve(source: Source, sample_axes: Any) -> tuple[int, ...]:
    count, dims, axes = len(source.shape), source.dims or (), set()
    for axis in sample_axes if isinstance(sample_axes, list | tuple) else [sample_axes]:
        if isinstance(axis, str) and axis in dims:
            axes.add(dims.index(axis))
        elif isinstance(axis, int | np.integer) and -count <= axis < count:
            axes.add(int(axis) % count)
        else:
            known = f"0 to {count - 1}" + (f", named {', '.join(dims)}" if dims else "")
            raise InputError(f"`sample_axes` holds {axis!r}, but {source.name} has axes {known}.")
    if not 0 < len(axes) < count:
        raise InputError(
            f"`sample_axes={sample_axes!r}` must leave {source.name}, of shape {source.shape}, "
            "at least one axis for rows and one for features."
        )
    return tuple(sorted(axes))
