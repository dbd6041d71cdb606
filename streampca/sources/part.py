"""A range of one source's rows, with its other axes flattened into features."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from streampca.core import kernels
from streampca.core.blocks import Block, is_sparse
from streampca.core.devices import dtype_of, namespace
from streampca.core.options import check_weights
from streampca.errors import InputError
from streampca.sources.axes import Axes, boxes, is_vertical, sliced
from streampca.sources.base import Box, Source, distinct
from streampca.sources.checksum import Checksum
from streampca.sources.digests import OPENING_ROWS, block_digest
from streampca.sources.formats.arrays import as_block
from streampca.sources.labels import ABSENT
from streampca.sources.receipt import Receipt, changed
from streampca.sources.snapshot import stamp
from streampca.sources.unwritten import Unwritten
from streampca.transfers import Request

# By the size of a float, the largest value that can be a reading.
_LARGEST = {2: 65504, 4: 1e30, 8: 1e100, 16: 1e100}


@dataclass(frozen=True, eq=False)
class Part:
    """Rows `start` to `stop` of a source. In `axes[i]`, 0 means rows and 1 means features."""

    source: Source
    axes: tuple[tuple[int, ...], tuple[int, ...]]
    start: int
    stop: int
    offset: int = 0  # Rows in the sources before this one.
    # For each feature of the model, the source's own or ABSENT. None if they are in the same order.
    positions: np.ndarray | None = None
    label_digest: str | None = None  # Tells if the same values come to be of other features.
    # Given to take one checksum of all these rows, in the order and dtype of this earlier one.
    like: Checksum | None = None

    @classmethod
    def of(cls, source: Source, sample_axes: Any) -> Part:
        source, sample_axes = source.arranged(sample_axes)
        return cls.along(source, resolve_axes(source, sample_axes))

    @classmethod
    def along(cls, source: Source, rows: tuple[int, ...]) -> Part:
        features = tuple(axis for axis in range(len(source.shape)) if axis not in rows)
        return cls(source, (rows, features), 0, math.prod(source.shape[axis] for axis in rows))

    def shape(self, side: int) -> tuple[int, ...]:
        return tuple(self.source.shape[axis] for axis in self.axes[side])

    def dims(self, side: int) -> tuple[str, ...]:
        dims, axes = self.source.dims, self.axes[side]
        if dims:
            return tuple(dims[axis] for axis in axes)
        return (("row", "feature")[side],) if len(axes) == 1 else tuple(f"dim_{a}" for a in axes)

    @property
    def n_source_rows(self) -> int:
        return math.prod(self.shape(0))

    @property
    def width(self) -> int:
        """Of the blocks."""
        return math.prod(self.shape(1)) if self.positions is None else len(self.positions)

    @property
    def dtype(self) -> np.dtype:
        """Of the blocks."""
        packing = self.source.packing
        dtype = np.dtype(packing.dtype) if packing else self.source.dtype.newbyteorder("=")
        return np.result_type(dtype, np.float32) if self.source.unwritten == "skip" else dtype

    @property
    def unwritten(self) -> Unwritten:
        return Unwritten(self.source, self.axes[0])

    def labels(self, side: int) -> Axes:
        """The source's own, whatever `positions` makes of them."""
        source = self.source
        if side and (members := source.member_features()):
            return Axes(self.shape(1), self.dims(1), {}, False, members=members)
        coords = source.coordinates(self.axes[side])
        if side:
            # Of the labels without an axis, such as a date, only those that place the grid will
            # hold for later data too.
            projection = source.attrs.get("grid_mapping")
            coords = {
                key: labels
                for key, labels in coords.items()
                if labels.dims or key == projection or is_vertical(key, labels)
            }
        named = bool(source.dims)
        whole = Axes(
            self.shape(side), self.dims(side), coords, named, source.quantity, source.attrs
        )
        return whole if side else sliced(whole, self.start, self.stop)

    def with_digest_of(self, features: Axes) -> Part:
        """From the source's own feature labels. Only a source with a lasting place needs one."""
        if self.source.location is None:
            return self
        labels = [each for own in features.members.values() or [features] for each in _order(own)]
        weights = self.weights
        if weights is not None:  # The checksum of the values does not cover them.
            labels.append([hashlib.sha256(weights.tobytes()).hexdigest()])
        return replace(self, label_digest=f"{stamp(labels):x}" if labels else None)

    @property
    def weights(self) -> np.ndarray | None:
        """Of all the source's rows, if it has a column of them."""
        source, name = self.source, self.source.roles.weight
        if name is None or source.annotations is None:
            return None
        column = source.annotations.read(name, 0)
        if column.values.dtype.kind not in "biuf" or column.is_time:
            raise InputError(
                f"`sample_weight={name!r}` is not a column of numbers in {source.name}."
            )
        weights = column.values.astype(np.float64)
        if len(weights) != self.n_source_rows:
            raise InputError(
                f"`sample_weight={name!r}` has {len(weights):,} values, but {source.name} has the "
                f"rows {self.shape(0)}. Check `sample_axes`."
            )
        check_weights(weights, "sample_weight", f" of {source.name}")
        return weights

    def reopened(self) -> Part:
        """The same rows of the source as it is now, which may only have grown."""
        old = self.source
        try:
            new = replace(self, source=old.reopened())
            if new.source is old:
                return self
            lead, shape = self.axes[0][0], new.source.shape
            others_same = (
                shape[:lead] + shape[lead + 1 :] == old.shape[:lead] + old.shape[lead + 1 :]
            )
            if not others_same or shape[lead] < old.shape[lead]:
                raise changed(old.name, f"has gone from shape {old.shape} to {shape}")
            if new.source.meaning != old.meaning:
                raise changed(old.name, "has been replaced")
            return new.with_digest_of(new.labels(1))
        except (InputError, FileNotFoundError) as error:
            raise changed(old.name, "has gone or been cut short") from error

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

    def along_lead(self, start: int, stop: int) -> tuple[int, int, int]:
        """Flat rows as the first sample axis and the positions along it that hold them."""
        unit = max(math.prod(self.shape(0)[1:]), 1)
        return self.axes[0][0], start // unit, -(-stop // unit)

    def stretches(self) -> list[tuple[int, int]]:
        """Up to three ranges: the rows that fill their stored objects, and those on either side.

        An append rewrites the last object, and then only the last range needs to be read again.
        """
        start, stop, snapshot = self.start, self.stop, self.source.snapshot
        if snapshot is None or self.like:
            return [(start, stop)]
        slab = max(snapshot.cell[self.axes[0][0]] * math.prod(self.shape(0)[1:]), 1)
        head = min(-(-start // slab) * slab, stop)
        return list(pairwise(sorted({start, head, max(stop // slab * slab, head), stop})))

    def key(self, start: int, stop: int) -> str:
        """The name of some of the source's rows in a receipt."""
        return f"{self.offset + start}:{self.offset + stop}"

    def read(self, rows: slice, features: slice, receipt: Receipt) -> Block:
        """Rows counted from `start`. With `positions`, only whole rows can be read."""
        own = Receipt(receipt.tolerant)
        block = self.values(rows, features, own)
        if not self.source.resident and self.source.lazy is None:
            self._sign(block, self.start + rows.start, features.start, receipt)
            receipt.filled += own.filled
            receipt.restamped += (self.source.name,) if own.restamped else ()
        return self.in_order(_without_absurd(block) if self.source.is_lenient else block)

    def values(self, rows: slice, features: slice, receipt: Receipt) -> Block:
        """The same in the source's own order, and with no checksum."""
        bands = [
            kernels.join([self._read_box(box, receipt) for box in band], 1)
            for band in self._boxes(rows, features)
        ]
        return kernels.join(bands, 0)

    def requests(self, rows: slice, features: slice) -> list[Request]:
        """Those that `read` will make."""
        grid = self._boxes(rows, features) if self.source.is_remote else []
        return [each for band in grid for box in band for each in self.source.requests(box)]

    def _boxes(self, rows: slice, features: slice) -> list[list[Box]]:
        """The boxes of the source that make up a block, arranged as they lie in it."""
        if self.positions is not None:
            features = slice(0, math.prod(self.shape(1)))
        order = self.axes[0] + self.axes[1]
        back = [order.index(axis) for axis in range(len(order))]
        columns = list(boxes(self.shape(1), features.start, features.stop))
        return [
            [tuple((band + box)[at] for at in back) for box in columns]
            for band in boxes(self.shape(0), self.start + rows.start, self.start + rows.stop)
        ]

    def _read_box(self, box: Box, receipt: Receipt) -> Block:
        block = self.flattened(self.source.read(box, receipt))
        if self.source.unwritten is None:
            return block
        skipped, filled = self.unwritten.seen_in(box, self.along_lead(self.start, self.stop)[1])
        receipt.filled += filled
        block = block.astype(self.dtype, copy=False)
        return block if skipped is None else np.where(skipped[:, None], np.nan, block)

    def _sign(self, block: Block, row: int, column: int, receipt: Receipt) -> None:
        """Enter a block, whose first value is at this place in the source, in the receipt."""
        end, width = row + block.shape[0], math.prod(self.shape(1))
        by_column = self.source.fastest_axis % len(self.source.shape) in self.axes[0]
        order = self.like.order if self.like else "columns" if by_column else "rows"
        block = self.like.as_its_dtype(block) if self.like else block
        for start, stop in self.stretches():
            low, high = max(start, row), min(stop, end)
            if low >= high:
                continue
            values = block if (low, high) == (row, end) else block[low - row : high - row]
            if is_sparse(values) and order == "columns":
                checksum = Checksum.of_entries(values, low, column)
            elif is_sparse(values):
                checksum = Checksum.of_sparse(values)
            else:
                checksum = Checksum.of_dense(values, low, column, width, order)
            receipt.add(self.key(start, stop), checksum)
        # Only rows that get a record are read tolerantly, and only a record needs these.
        for early in (self.start + offset for offset in OPENING_ROWS) if receipt.tolerant else ():
            if row <= early < end:
                values = block[early - row : early - row + 1]
                receipt.openings[self.key(early, early + 1)] = block_digest(values, 0, column)

    def flattened(self, values: Any) -> Block:
        """What the source gives for a box, as decoded rows of its own features."""
        block = as_block(values)
        if is_sparse(block):
            return block if self.axes[0] == (0,) else as_block(block.T)
        xp, split = namespace(block), len(self.axes[0])
        block = xp.permute_dims(block, self.axes[0] + self.axes[1])
        block = xp.reshape(block, (math.prod(block.shape[:split]), math.prod(block.shape[split:])))
        if self.source.packing:
            return self.source.packing.decode(block)
        return block if dtype_of(block).isnative else block.astype(block.dtype.newbyteorder("="))

    def in_order(self, block: Block) -> Block:
        """Whole rows of the source's own features, as rows of the model's."""
        if self.positions is None:
            return block
        block = as_block(kernels.of(block).take_columns(block, self.positions))
        if self.source.is_lenient and ABSENT in self.positions:
            block[:, self.positions == ABSENT] = np.nan
        return block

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
        chunks = [(math.prod(self.shape(0)),), (self.width,)]
        chunks[side] = tuple(size * unit for size in array.chunks[axes[0]])
        flat = da.blockwise(
            replace(self, source=replace(self.source, lazy=None))._as_block,
            (axes[0], -1) if side == 0 else (-1, axes[0]),
            array,
            tuple(range(array.ndim)),
            new_axes={-1: chunks[1 - side][0]},
            adjust_chunks={axes[0]: chunks[side]},
            concatenate=True,
            meta=np.empty((0, 0), self.dtype) if self.source.density is None else array._meta,
        )
        return flat[self.start : self.stop].rechunk({side: tuple(np.diff(cuts).tolist())})

    def _as_block(self, values: Any) -> Block:
        return self.in_order(self.flattened(values))


def _order(features: Axes) -> list[list[Any]]:
    """The labels that decide the order of the features."""
    indexes = [features.index(axis) for axis in range(len(features.shape))]
    if None in indexes:
        indexes = [features.coords[key] for key in sorted(features.coords)]
    return [each.values.tolist() for each in indexes if each is not None and each.dims]


def _without_absurd(block: Block) -> Block:
    kind = kernels.of(block)
    values = kind.stored_values(block)
    if values.dtype.kind != "f":
        return block
    is_absurd = np.abs(values) > _LARGEST[values.dtype.itemsize]
    if not is_absurd.any():
        return block
    block = kind.copy(block)
    kind.stored_values(block)[is_absurd] = np.nan
    return block


def resolve_axes(source: Source, sample_axes: Any) -> tuple[int, ...]:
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
