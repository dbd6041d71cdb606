"""Several variables of the same samples, side by side as the features of one source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from streampca.core import kernels
from streampca.core.blocks import Block, is_sparse
from streampca.errors import InputError
from streampca.location import Version
from streampca.sources.axes import Axes, Coordinate
from streampca.sources.base import Box, Source, distinct
from streampca.sources.labels import are_same, comparable, tolerances
from streampca.sources.part import Part, resolve_axes
from streampca.sources.receipt import Receipt
from streampca.sources.snapshot import Snapshot
from streampca.transfers import Request

#: Between the identities of the members, in that of a joint source. Paths do not have it.
SEPARATOR = "\t"


@dataclass(kw_only=True, eq=False, repr=False)
class Variables(Source):
    """As opened, before it is known which axes are the samples. It has its lead's shape."""

    sources: dict[str, Source]
    are_named: bool  # False if they are all of a Dataset's, so that some may be static fields.

    @classmethod
    def of(cls, sources: dict[str, Source], are_named: bool = True) -> Variables:
        lead = _lead(sources)
        names = dict.fromkeys(source.name for source in sources.values())
        return cls(
            name=" with ".join(names),
            shape=lead.shape,
            dtype=np.result_type(*(source.dtype for source in sources.values())),
            dims=lead.dims,
            location=lead.location,
            annotations=lead.annotations,
            sources=sources,
            are_named=are_named,
        )

    @property
    def members(self) -> list[Source]:
        return list(self.sources.values())

    @property
    def identity(self) -> str | None:
        identities = [source.identity for source in self.members]
        return None if None in identities else SEPARATOR.join(map(str, identities))

    def read_coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        return _lead(self.sources).coordinates(axes)

    def with_members(self, members: Sequence[Source]) -> Variables:
        fresh = Variables.of(dict(zip(self.sources, members, strict=True)), self.are_named)
        return replace(fresh, roles=self.roles, is_lenient=self.is_lenient)

    def reopened(self) -> Source:
        return self.with_members([source.reopened() for source in self.members])

    def as_asked(self, unwritten: str | None, chosen: bool) -> Source:
        return self.with_members([source.as_asked(unwritten, chosen) for source in self.members])

    def arranged(self, sample_axes: Any) -> tuple[Source, Any]:
        lead = _lead(self.sources)
        # Variables that are each one number a sample have no other axis.
        axes = (0,) if len(lead.shape) == 1 else resolve_axes(lead, sample_axes)
        parts = {}
        for name, source in self.sources.items():
            own = _sample_axes(source, lead, axes)
            if own is not None:
                parts[name] = Part.along(source, own)
            elif self.are_named:
                raise _differing(
                    name, source, lead, f"it has the axes {source.dims}, not {lead.dims}"
                )
        first = next(part for part in parts.values() if part.source is lead)
        for name, part in parts.items():
            _check_same_samples(name, part, first)
        return Joint.of(self, parts, sample_axes), tuple(range(len(axes)))


def _lead(sources: dict[str, Source]) -> Source:
    """The first of those with the most axes. `sample_axes` counts its axes."""
    return max(sources.values(), key=lambda source: len(source.shape))


def _sample_axes(source: Source, lead: Source, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    if not (source.dims and lead.dims):
        return axes if max(axes) < len(source.shape) else None
    dims = [lead.dims[axis] for axis in axes]
    own = tuple(axis for axis, dim in enumerate(source.dims) if dim in dims)
    return own if [source.dims[axis] for axis in own] == dims else None


def _check_same_samples(name: str, part: Part, lead: Part) -> None:
    if part.shape(0) != lead.shape(0):
        sizes = [" x ".join(f"{n:,}" for n in each.shape(0)) for each in (part, lead)]
        raise _differing(name, part.source, lead.source, "it has {}, not {}".format(*sizes))
    if part is lead or (part.source.location and part.source.location == lead.source.location):
        return  # Within one container, an axis has one set of labels.
    theirs, ours = part.labels(0).coords, lead.labels(0).coords
    for key in theirs.keys() & ours.keys():
        values = comparable(theirs[key], ours[key])
        if values is None or not ours[key].dims or theirs[key].dims != ours[key].dims:
            continue
        differing = np.flatnonzero(~are_same(*values, tolerances(values[1])))
        if len(differing):
            found, expected = (each[key].texts(9)[differing[0]] for each in (theirs, ours))
            how = f"its {key} is {found} at position {differing[0]:,}, not {expected}"
            raise _differing(name, part.source, lead.source, how)


def _differing(name: str, source: Source, lead: Source, how: str) -> InputError:
    return InputError(
        f"The samples of {name!r} in {source.name} differ from those of {lead.name}: {how}. Joint "
        "variables must have the same samples in the same order; xarray.align finds those."
    )


@dataclass(kw_only=True, eq=False, repr=False)
class Joint(Source):
    """The sample axes, then one axis with the features of each variable in turn."""

    variables: Variables
    sample_axes: Any  # Of its `variables`.
    parts: dict[str, Part]

    @classmethod
    def of(cls, variables: Variables, parts: dict[str, Part], sample_axes: Any) -> Joint:
        first, sources = next(iter(parts.values())), [part.source for part in parts.values()]
        densities = [source.density for source in sources if source.density is not None]
        return cls(
            name=variables.name,
            shape=(*first.shape(0), sum(part.width for part in parts.values())),
            dtype=np.result_type(*(part.dtype for part in parts.values())),
            dims=(*first.dims(0), "feature") if first.source.dims else None,
            chunks=_chunks(list(parts.values())),
            chunk_bytes=max(source.chunk_bytes for source in sources),
            density=max(densities) if len(densities) == len(sources) else None,
            resident=all(source.resident for source in sources),
            location=variables.location if variables.identity else None,
            annotations=variables.annotations,
            roles=variables.roles,
            is_lenient=variables.is_lenient,
            variables=variables,
            sample_axes=sample_axes,
            parts=parts,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs neither the whole snapshot nor a way to open the source again."""
        return vars(self) | {"variables": None, "snapshot": None}

    @property
    def members(self) -> list[Source]:
        return [part.source for part in self.parts.values()]

    @property
    def identity(self) -> str | None:
        return self.variables.identity

    @property
    def meaning(self) -> tuple[Any, ...]:
        return tuple(source.meaning for source in self.members)

    @property
    def is_remote(self) -> bool:
        return any(source.is_remote for source in self.members)

    def member_features(self) -> dict[str, Axes]:
        return {name: part.labels(1) for name, part in self.parts.items()}

    def read_coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        first = next(iter(self.parts.values()))
        own = [first.axes[0][axis] for axis in axes if axis < len(first.axes[0])]
        found = first.source.coordinates(own) if own else {}
        # One variable's height, say, is not that of the others.
        return {name: labels for name, labels in found.items() if labels.dims}

    def read(self, box: Box, receipt: Receipt) -> Block:
        blocks = [part.values(*spans, receipt) for part, spans in self._within(box)]
        block = kernels.join(blocks, 1).astype(self.dtype, copy=False)
        return block if is_sparse(block) else block.reshape([at.stop - at.start for at in box])

    def requests(self, box: Box) -> list[Request]:
        return [each for part, spans in self._within(box) for each in part.requests(*spans)]

    def _within(self, box: Box) -> Iterator[tuple[Part, tuple[slice, slice]]]:
        """Each variable's rows and features in a box, whose rows always follow one another."""
        *samples, features = box
        start = int(np.ravel_multi_index([span.start for span in samples], self.shape[:-1]))
        rows = slice(start, start + math.prod(span.stop - span.start for span in samples))
        first = 0
        for part in self.parts.values():
            own = slice(max(features.start - first, 0), min(features.stop - first, part.width))
            if own.start < own.stop:
                yield part, (rows, own)
            first += part.width

    @cached_property
    def snapshot(self) -> Snapshot | None:
        """An entry for each run of rows, which changes with any object that holds some of them."""
        listed = [(part.source.snapshot, part.axes[0][0]) for part in self.parts.values()]
        snapshots = [(snapshot, axis) for snapshot, axis in listed if snapshot is not None]
        if len(snapshots) < len(listed):
            return None
        length = max(max(snapshot.cell[axis] for snapshot, axis in snapshots), 1)
        objects = []
        for cell, start in enumerate(range(0, self.shape[0], length)):
            held = [each.between(axis, start, start + length).entries for each, axis in snapshots]
            entries = np.concatenate(held)
            version = Version(None, 0, "", int(entries["ctime"].sum()))
            objects.append((cell, version, int(entries["stamp"].sum())))
        return Snapshot.of(self.shape, (length, *self.shape[1:]), objects)

    def narrowed(self, axis: int, start: int, stop: int) -> Source:
        parts = {
            name: replace(part, source=part.source.narrowed(part.axes[0][0], start, stop))
            for name, part in self.parts.items()
        }
        return replace(self, parts=parts)

    def reopened(self) -> Source:
        return self.variables.reopened().arranged(self.sample_axes)[0]


def _chunks(parts: Sequence[Part]) -> tuple[np.ndarray, ...] | None:
    """Rows are cut only where every variable's chunks meet."""
    chunked = [part for part in parts if part.source.chunks is not None]
    if not chunked:
        return None
    along_samples = [
        reduce(np.intersect1d, [part.source.edges(part.axes[0][i]) for part in chunked])
        for i in range(len(parts[0].axes[0]))
    ]
    edges = np.zeros(1, np.int64)
    for part in parts:
        own = part.edges(1) if part.axes[1] and part.source.density is None else [part.width]
        edges = np.append(edges, edges[-1] + np.asarray(own))
    return (*along_samples, distinct(edges))
