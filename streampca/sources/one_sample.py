"""A file that holds one sample, such as the map of one time step, as a source of one row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from streampca.core.blocks import Block
from streampca.sources.axes import Coordinate, is_vertical
from streampca.sources.base import Box, Source
from streampca.sources.joint import Variables
from streampca.sources.receipt import Receipt
from streampca.sources.snapshot import Snapshot
from streampca.transfers import Request


def as_one_sample(source: Source, dim: str | None = None) -> Source:
    """With a first axis of length 1. By default that is named for the source's date."""
    dates = [name for name, labels in source.coordinates(()).items() if labels.is_time]
    dim = dim or ("time" if "time" in dates else next(iter(dates), "sample"))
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
        if not self.dims or 0 not in axes:
            return found
        # What has no axis labels this sample, unless it places the grid.
        for name, labels in found.items():
            places_grid = name == self.attrs.get("grid_mapping") or is_vertical(name, labels)
            if name == self.dims[0] or not (labels.dims or places_grid):
                found[name] = replace(labels, dims=self.dims[:1], values=labels.values[None])
        own = self.dims[0]  # It comes first, so that reports plot against it.
        return {own: found[own]} | found if own in found else found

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
