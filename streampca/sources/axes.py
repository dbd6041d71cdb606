"""Names and labels of the sample axes and the feature axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.options import listed
from streampca.errors import InputError, require

# These describe storage, or point at variables that are not carried over.
_DROPPED_ATTRS = ("_FillValue", "_ARRAY_DIMENSIONS", "bounds", "coordinates", "dtype")


@dataclass(frozen=True)
class Coordinate:
    """Labels as CF files store them: plain numbers or text, with dates as numbers and `units`."""

    dims: tuple[str, ...]
    values: np.ndarray
    attrs: dict[str, Any]

    @classmethod
    def of(
        cls, dims: Sequence[str], values: Any, attrs: Mapping[str, Any] | None = None
    ) -> Coordinate:
        values = np.asarray(values)
        if values.dtype.kind not in "biufU":
            text = [v.decode() if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()]
            values = np.array(text, dtype=str).reshape(values.shape)
        plain = {
            str(key): value.item() if isinstance(value, np.generic) else value
            for key, value in (attrs or {}).items()
            if key not in _DROPPED_ATTRS
            and (
                isinstance(value, str)
                or (isinstance(value, int | float | np.number) and np.isfinite(value))
            )
        }
        return cls(tuple(dims), values.astype(values.dtype.newbyteorder("="), copy=False), plain)

    @classmethod
    def from_xarray(cls, variable: Any) -> Coordinate:
        coders = require("xarray", "xarray").coders
        for coder in (coders.CFDatetimeCoder(), coders.CFTimedeltaCoder()):
            variable = coder.encode(variable)
        return cls.of([str(dim) for dim in variable.dims], variable.values, variable.attrs)

    @property
    def is_time(self) -> bool:
        return " since " in str(self.attrs.get("units", ""))

    def to_xarray(self) -> Any:
        xarray = require("xarray", "xarray")
        raw = xarray.Dataset({"labels": (self.dims, self.values, self.attrs)})
        return xarray.decode_cf(raw, decode_timedelta=False)["labels"].variable


@dataclass(frozen=True)
class Axes:
    """Some axes of an array, which flatten in C order to the rows or to the features."""

    shape: tuple[int, ...]
    dims: tuple[str, ...]
    coords: dict[str, Coordinate]
    named: bool  # Whether `dims` came with the data.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> np.ndarray | None:
        """One name a position, as tables and AnnData have."""
        labels = self.coords.get(self.dims[0]) if len(self.dims) == 1 else None
        return labels.values if labels is not None and labels.values.dtype.kind == "U" else None

    def labels(self, flat: Sequence[int] | np.ndarray) -> list[str]:
        """Text that says where each position is; empty if its number says all."""
        places, columns = np.unravel_index(np.asarray(flat, dtype=np.intp), self.shape), []
        for dim, place in zip(self.dims, places, strict=True):
            labels = self.coords.get(dim)
            if labels is not None and labels.dims == (dim,):
                text = _texts(Coordinate(labels.dims, labels.values[place], labels.attrs))
            elif len(self.dims) > 1:
                text = [str(index) for index in place]
            else:
                return [""] * len(place)
            columns.append(text if self.names is not None else [f"{dim}={t}" for t in text])
        return [", ".join(parts) for parts in zip(*columns, strict=True)]

    @property
    def plane(self) -> tuple[int, ...]:
        """The axes that a picture shows, down and across: the two longest, or the only one."""
        longest = sorted(np.argsort(self.shape, kind="stable")[-2:].tolist())
        axes = tuple(axis for axis in longest if self.shape[axis] > 1) or (0,)
        return axes[::-1] if self.dims[axes[0]].lower() in ("lon", "longitude", "x") else axes

    def picture(self, most: int, through: int = 0) -> np.ndarray:
        """Up to `most` flat positions on the `plane` that passes `through` a position, upright."""
        axes, at = self.plane, np.unravel_index(through, self.shape)
        grid = np.moveaxis(np.arange(self.size).reshape(self.shape), axes, range(len(axes)))
        others: list[Any] = [at[axis] for axis in range(len(at)) if axis not in axes]
        grid = grid[..., *others]
        # North is up on a map, whereas row 0 is up in a photograph.
        down = self.coords.get(self.dims[axes[0]])
        if len(axes) == 2 and down is not None and down.values.flat[0] < down.values.flat[-1]:
            grid = grid[::-1]
        while grid.size > most:
            grid = grid[::2] if len(grid) >= grid.shape[-1] else grid[:, ::2]
        return grid

    def check_same(self, other: Axes, name: str, expecting: str) -> None:
        """Refuse features that are not these. Labels count where both sides have them."""
        mine, theirs = self.names, other.names
        if mine is not None and theirs is not None and not np.array_equal(mine, theirs):
            lacking, extra = np.setdiff1d(mine, theirs), np.setdiff1d(theirs, mine)
            problems = [
                f"{verb} {listed(list(names))}"
                for verb, names in (("lacks", lacking), ("adds", extra))
                if len(names)
            ] or [f"has {listed(list(theirs))} in place of {listed(list(mine))}"]
            raise InputError(
                f"The feature names of {name} are not those that {expecting} is expecting: it "
                f"{' and '.join(problems)}. Give the same columns in the same order."
            )
        if other.size != self.size:
            raise InputError(
                f"{name} has {other.size} features, but {expecting} is expecting {self.size} "
                "features as input. Check that it is the same kind of data."
            )
        if len(other.shape) == 1 and len(self.shape) > 1:
            return  # A flattened grid.
        reordered = self.dims != other.dims and set(self.dims) == set(other.dims)
        if len(self.shape) > 1 and (
            self.shape != other.shape or (reordered and self.named and other.named)
        ):
            raise InputError(
                f"{name} has features on the grid {other}, but {expecting} is expecting {self}. "
                "Transpose the data to match."
            )
        for dim in set(self.dims) & self.coords.keys() & other.coords.keys():
            a, b = self.coords[dim].values, other.coords[dim].values
            if "U" not in (a.dtype.kind, b.dtype.kind) and not np.allclose(a, b, 1e-6, 0, True):
                raise InputError(
                    f"The {dim} of {name} runs {b[0]} to {b[-1]} and differs from the one that "
                    f"{expecting} is expecting, {a[0]} to {a[-1]}. "
                    "Give it the same labels, in the same order."
                )

    def __str__(self) -> str:
        return (
            "(" + ", ".join(f"{d}: {n:,}" for d, n in zip(self.dims, self.shape, strict=True)) + ")"
        )


def _texts(labels: Coordinate) -> list[str]:
    if labels.is_time:
        try:
            times = labels.to_xarray().values
        except (InputError, ValueError):  # Without xarray, or in a calendar that it lacks.
            return [f"{value} {labels.attrs['units']}" for value in labels.values]
        return [str(time)[:19].replace("T", " ").removesuffix(" 00:00:00") for time in times]
    return [f"{v:.5g}" if isinstance(v, float) else str(v) for v in labels.values.tolist()]


def concatenated(pieces: Sequence[Axes]) -> Axes:
    """Sample axes joined along the first, keeping the labels that every piece has."""
    first, total = pieces[0], sum(piece.size for piece in pieces)
    if any(piece.shape[1:] != first.shape[1:] for piece in pieces):
        return Axes((total,), ("row",), {}, False)
    coords = {}
    for name, labels in first.coords.items():
        parts = [piece.coords.get(name) for piece in pieces]
        same = [part for part in parts if part is not None and part.dims == labels.dims]
        if len(same) < len(parts):
            continue
        if first.dims[0] not in labels.dims:
            if all(np.array_equal(part.values, labels.values) for part in same):
                coords[name] = labels
        elif all(part.attrs == labels.attrs for part in same):
            values = np.concatenate(
                [part.values for part in same], labels.dims.index(first.dims[0])
            )
            coords[name] = Coordinate(labels.dims, values, labels.attrs)
        else:  # Each file counts time from its own start.
            decoded = [part.to_xarray() for part in same]
            joined = type(decoded[0]).concat(decoded, first.dims[0])
            joined.encoding = {k: v for k, v in labels.attrs.items() if k == "calendar"}
            coords[name] = Coordinate.from_xarray(joined)
    length = sum(piece.shape[0] for piece in pieces)
    return Axes((length, *first.shape[1:]), first.dims, coords, first.named)


def sliced(axes: Axes, start: int, stop: int) -> Axes:
    """The axes of flat positions `start` to `stop`, flattened if those are not whole slabs."""
    unit = math.prod(axes.shape[1:])
    if not unit or start % unit or stop % unit:
        return Axes((stop - start,), ("row",), {}, False)
    lead, span = axes.dims[0], slice(start // unit, stop // unit)
    coords = {
        name: Coordinate(
            c.dims, c.values[tuple(span if dim == lead else slice(None) for dim in c.dims)], c.attrs
        )
        for name, c in axes.coords.items()
    }
    return Axes((span.stop - span.start, *axes.shape[1:]), axes.dims, coords, axes.named)


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """The fewest boxes that cover flat positions `start` to `stop` of `shape`, in order."""
    unit = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, unit)
        if not inside and (whole := (stop - start) // unit):
            yield (slice(index, index + whole), *(slice(0, length) for length in shape[1:]))
            start += whole * unit
        else:
            end = min(unit, inside + stop - start)
            yield from ((slice(index, index + 1), *rest) for rest in boxes(shape[1:], inside, end))
            start += end - inside
