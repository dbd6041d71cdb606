"""A file that holds one sample, such as the map of one time step, as a source of one row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from streampca.core.blocks import Block
from streampca.sources.axes import Coordinate
from streampca.sources.base import Box, Source
from streampca.sources.joint import Variables
from streampca.sources.receipt import Receipt
from streampca.sources.snapshot import Snapshot
from streampca.transfers import Request


def as_one_sample(source: Source, dim: str | None = None) -> Source:
    """With a first axis of length 1. By default that is named for the source's date."""
    dim = dim or next(
        (name for name, labels in source.coordinates(()).items() if labels.is_time), "sample"
    )
    if isinstance(source, Variables):
        return source.with_members([as_one_sample(member, dim) for member in source.members])
    facts = {each.name: getattr(source, each.name) for each in fields(Source)}
    facts |= {
        "shape": (1, *source.shape),
        "dims": source.dims and (dim, *source.dims),
        "chunks": source.chunks and (1, *source.chunks),
        "fastest_axis": source.fastest_axis % len(source.shape) + 1,
        "coords": None,
        "lazy": None if source.lazy is None else source.lazy[None],
    }
    return _OneSample(**facts, inner=source)


@dataclass(kw_only=True, eq=False, repr=False)
class _OneSample(Source):
    inner: Source

    def read(self, box: Box, receipt: Receipt) -> Block:
        return self.inner.read(box[1:], receipt)[None]

    @property
    def is_remote(self) -> bool:
        return self.inner.is_remote

    def requests(self, box: Box) -> list[Request]:
        return self.inner.requests(box[1:])

    def stored(self, box: Box) -> np.ndarray | None:
        stored = self.inner.stored(box[1:])
        return None if stored is None else stored[None]

    def read_coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        found = self.inner.coordinates([axis - 1 for axis in axes if axis])
        if self.dims and 0 in axes and self.dims[0] in found:
            labels = found[self.dims[0]]
            found[self.dims[0]] = replace(labels, dims=self.dims[:1], values=labels.values[None])
        return found

    @cached_property
    def snapshot(self) -> Snapshot | None:
        inner = self.inner.snapshot
        return inner and replace(inner, cell=(1, *inner.cell), grid=(1, *inner.grid))

    def reopened(self) -> Source:
        fresh = self.inner.reopened()
        return (
            self
            if fresh is self.inner
            else as_one_sample(fresh, self.dims[0] if self.dims else None)
        )
