"""Making one matrix of some sources: which axes are rows, and whether the features agree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca import transfers
from streampca.core.options import Options
from streampca.errors import InputError
from streampca.sources.alignment import align, completed
from streampca.sources.annotations import Roles
from streampca.sources.axes import Axes
from streampca.sources.base import LOOM_DIMS, Source
from streampca.sources.binding import columns_for, with_annotations
from streampca.sources.labels import ABSENT
from streampca.sources.one_sample import as_one_sample
from streampca.sources.part import Part
from streampca.sources.roles import with_usual_roles
from streampca.sources.rows import Rows

_LABELS_AT_ONCE = 16
# What the axes of maps are called.
_MAP_DIMS = (
    *("lat", "latitude", "nlat", "rlat", "y", "j", "south_north"),
    *("lon", "longitude", "nlon", "rlon", "x", "i", "west_east"),
)


def for_new_model(sources: Sequence[Source], options: Options) -> Rows:
    """The first source that has rows sets the features, and the others are aligned with it."""
    sample_axes = options.sample_axes
    sources = _with_sample_axis(with_usual_roles(sources, Roles()), sample_axes)
    first = Part.of(sources[0], sample_axes)

    def sample_axes_of(source: Source) -> Any:
        by_name = first.source.dims and set(first.dims(0)) < set(source.dims or ())
        return first.dims(0) if by_name else sample_axes

    parts = _parts(sources, sample_axes_of)
    name, own = parts[0].source.name, parts[0].labels(1)
    if not own.size:
        raise InputError(
            f"{name} has 0 feature(s) (shape={parts[0].source.shape}) while a minimum of 1 "
            "is required."
        )
    features = with_annotations(own, parts[0].source, options)
    needs_all = len(parts) == 1 or options.needs_all_features
    needed = None if needs_all else columns_for(features, options)
    others, features = _aligned(parts[1:], features, name, needed)
    return Rows([parts[0].with_digest_of(own), *others], features)


def for_model(
    sources: Sequence[Source],
    sample_axes_of: Callable[[Source], Any],
    features: Axes,
    needed: np.ndarray | None,
    expecting: str,
) -> Rows:
    """Aligned with a model's `features`, of which only those `needed` must be there."""
    sources = [as_one_sample(each) if _is_one_sample(each, features) else each for each in sources]
    return Rows(*_aligned(_parts(sources, sample_axes_of), features, expecting, needed))


def snapshot_of(rows: Rows, span: slice = slice(None)) -> Rows:
    """List the sources, and keep the rows in `span`. Unwritten ones are refused here if known."""
    if span != slice(None):
        total = rows.shape[0]
        start, stop, _ = span.indices(total)
        if start >= stop:
            raise InputError(f"`rows` selects no rows of the {total:,} that {rows.name} has.")
        rows = rows.take([(start, stop)])
    transfers.each(_check_written, rows.parts, rows.is_remote)
    return rows


def _check_written(part: Part) -> None:
    if part.source.snapshot is not None and part.source.unwritten == "error":
        part.unwritten.check(part.start, part.stop)


def _parts(sources: Sequence[Source], sample_axes_of: Callable[[Source], Any]) -> list[Part]:
    parts, offset, seen = [], 0, set()
    for source in sources:
        identity = source.identity
        if identity is not None and identity in seen:
            raise InputError(f"{source.name} is given twice, so its rows would count twice.")
        seen.add(identity)
        part = Part.of(source, sample_axes_of(source))
        parts.append(replace(part, offset=offset) if offset else part)
        offset += part.stop
    # A file without rows may not even know how long its vectors are.
    return [part for part in parts if part.stop] or parts[:1]


def _aligned(
    parts: Sequence[Part], features: Axes, expecting: str, needed: np.ndarray | None
) -> tuple[list[Part], Axes]:
    """The parts in the order of `features`, and those with any labels that only parts have."""
    aligned = []
    for part, own in _with_labels(parts):
        if part.source.chosen and features.variable:  # The user has said that this is the one.
            own = replace(own, variable=None)
        positions = _positions(part, own, features, expecting, needed)
        features = completed(features, own)
        part = part.with_digest_of(own)
        aligned.append(part if positions is None else replace(part, positions=positions))
    return aligned, features


def _positions(
    part: Part, own: Axes, features: Axes, expecting: str, needed: np.ndarray | None
) -> np.ndarray | None:
    """As `align`, but a lenient table may lack some of the columns needed, if not all."""
    name, source = part.source.name, part.source
    can_have_gaps = source.is_lenient and source.density is None and part.dtype.kind == "f"
    if not can_have_gaps or own.names is None or features.names is None:
        return align(own, features, name, expecting, needed)
    is_there = np.isin(features.names, own.names)
    there = np.flatnonzero(is_there) if needed is None else needed[is_there[needed]]
    positions = align(own, features, name, expecting, there if len(there) else needed)
    if is_there.all():
        return positions
    return np.where(is_there, np.arange(own.size) if positions is None else positions, ABSENT)


def _with_labels(parts: Sequence[Part]) -> Iterator[tuple[Part, Axes]]:
    """Those of remote parts are read side by side, but not all at once: grids can be large."""
    for first in range(0, len(parts), _LABELS_AT_ONCE):
        some = parts[first : first + _LABELS_AT_ONCE]
        labels = transfers.each(lambda part: part.labels(1), some, some[0].source.is_remote)
        yield from zip(some, labels, strict=True)


def _is_one_sample(source: Source, features: Axes) -> bool:
    grid = max(features.members.values(), key=lambda each: len(each.shape), default=features)
    is_grid = len(grid.shape) > 1 and sorted(source.shape) == sorted(grid.shape)
    return is_grid and bool(source.dims) and grid.named


def _with_sample_axis(sources: Sequence[Source], sample_axes: Any) -> Sequence[Source]:
    """By default the first axis is the rows, which nobody means if a whole file is one sample."""
    source = sources[0]
    if not source.dims:
        return sources
    names = [sample_axes] if isinstance(sample_axes, str) else sample_axes
    if isinstance(names, list | tuple) and len(names) == 1 and names[0] not in source.dims:
        is_date = isinstance(names[0], str) and names[0] in source.coordinates(())
        return [as_one_sample(each, names[0]) for each in sources] if is_date else sources
    if not isinstance(sample_axes, int) or sample_axes or len(source.shape) < 2:
        return sources

    if source.dims == LOOM_DIMS:
        raise InputError(
            f"{source.name} has a row for each gene. Give `sample_axes=1` to fit the cells, or "
            f"`sample_axes={LOOM_DIMS[0]!r}` for the genes."
        )
    parts = [Part.along(each, (0,)) for each in sources[:2]]
    is_a_map = len(source.dims) == 2 and (
        {dim.lower() for dim in source.dims} <= set(_MAP_DIMS) - {"i", "j"} or _cuts_a_map(parts[0])
    )
    if len(sources) > 1 and (is_a_map or _are_time_steps(parts)):
        return [as_one_sample(each) for each in sources]
    if not _cuts_a_map(parts[0]):
        return sources
    raise InputError(
        f"The first axis of {source.name} is {source.dims[0]}, so each row would be a slice of one "
        "map or time step. Name the axes that index samples with `sample_axes`, as in "
        f"`sample_axes={source.dims[0]!r}` if that is meant. If each file is one sample, "
        "give them all."
    )


def _cuts_a_map(part: Part) -> bool:
    """Whether latitude and longitude vary both along the rows and along the features."""
    dims = part.source.dims or ()
    if not any(dim.lower() in _MAP_DIMS for dim in dims[:1]):
        return False  # Its labels may be many, so they are not read without cause.
    coords = part.source.coordinates(range(len(dims)))
    whole = Axes(part.source.shape, dims, coords, True)
    keys = [whole.horizontal(direction) for direction in ("latitude", "longitude")]
    keys += [key for key, labels in coords.items() if labels.attrs.get("axis") in ("X", "Y")]
    if len(dims) == 3 and dims[1].lower() in _MAP_DIMS and dims[2].lower() == "time":
        return True
    spanned = {dim for key in keys if key for dim in coords[key].dims}
    return dims[0] in spanned and bool(spanned & set(dims[1:]))


def _are_time_steps(parts: Sequence[Part]) -> bool:
    """Whether each file has one date, and the same labels down its first axis."""
    if len(parts) < 2 or parts[0].shape(0) != parts[1].shape(0) or parts[0].stop == 1:
        return False
    if parts[0].source.annotations is not None:
        return False
    first, second = (part.labels(0) for part in parts[:2])
    if not any(labels.is_time and not labels.dims for labels in first.coords.values()):
        return False
    ours, theirs = first.index(0), second.index(0)
    if ours is None or theirs is None:
        return first.dims[0].lower() in _MAP_DIMS
    is_time = ours.is_time or ours.attrs.get("standard_name") == "forecast_period"
    return not is_time and np.array_equal(ours.values, theirs.values)
