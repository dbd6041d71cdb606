"""Names and labels of the sample axes and the feature axes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streampca.errors import InputError, require

# These describe storage, or point at variables that are not carried over.
_DROPPED_ATTRS = ("_FillValue", "_ARRAY_DIMENSIONS", "bounds", "coordinates", "dtype")
# These say what a coordinate's numbers mean.
_MEANING_ATTRS = ("units", "calendar", "scale_factor", "add_offset")
_EPOCH = "1970-01-01"
_UNITS = {"seconds": "s", "milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
_VERTICAL_NAMES = ("level", "lev", "plev", "pressure_level", "depth", "height", "altitude", "z")
# By CF's conventions, and by the names that files without them use.
_HORIZONTAL = {
    "latitude": (("lat", "latitude", "nav_lat"), "degrees?_?(north|n)"),
    "longitude": (("lon", "longitude", "nav_lon"), "degrees?_?(east|e)"),
}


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
        if values.dtype.kind == "M":
            values = np.reshape([_time_text(time) for time in values.flat], values.shape)
        if values.dtype.kind not in "biufU":
            text = [
                v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v)
                for v in values.ravel().tolist()
            ]
            values = np.array(text, dtype=str).reshape(values.shape)
        native = values.astype(values.dtype.newbyteorder("="), copy=False)
        return cls(tuple(dims), native, plain_attrs(attrs or {}))

    @classmethod
    def of_times(cls, dim: str, times: np.ndarray, in_utc: bool = False) -> Coordinate:
        names = {code: name for name, code in _UNITS.items()}
        unit = np.datetime_data(times.dtype)[0]
        times = times if unit in names else times.astype("M8[s]")
        attrs = {
            "units": f"{names.get(unit, 'seconds')} since {_EPOCH}",
            "calendar": "proleptic_gregorian",
        }
        return cls((dim,), times.view(np.int64), attrs | ({"time_zone": "UTC"} if in_utc else {}))

    @classmethod
    def from_xarray(cls, variable: Any) -> Coordinate:
        coders = require("xarray", "xarray").coders
        for coder in (coders.CFDatetimeCoder(), coders.CFTimedeltaCoder()):
            variable = coder.encode(variable)
        return cls.of([str(dim) for dim in variable.dims], variable.values, variable.attrs)

    @property
    def is_time(self) -> bool:
        return " since " in str(self.attrs.get("units", ""))

    @property
    def meaning(self) -> list[Any]:
        """Equal for two coordinates if equal numbers in them are equal labels."""
        return [self.attrs.get(key) for key in _MEANING_ATTRS]

    @property
    def unpacked(self) -> np.ndarray:
        if "scale_factor" not in self.attrs and "add_offset" not in self.attrs:
            return self.values
        return self.values * self.attrs.get("scale_factor", 1.0) + self.attrs.get("add_offset", 0.0)

    def to_xarray(self) -> Any:
        """With dates as dates, unless they are in units without a fixed length, such as months."""
        xarray = require("xarray", "xarray")
        raw = xarray.Dataset({"labels": (self.dims, self.values, self.attrs)})
        try:
            return xarray.decode_cf(raw, decode_timedelta=False)["labels"].variable
        except ValueError:
            return raw["labels"].variable

    def as_dates(self) -> np.ndarray:
        """Times as NumPy's or cftime's dates, or else as the numbers that they are stored as."""
        unit, _, since = self.attrs["units"].partition(" since ")
        is_numpys = (since, self.attrs.get("calendar")) == (_EPOCH, "proleptic_gregorian")
        if is_numpys and unit in _UNITS and self.values.dtype == np.int64:
            return self.values.astype(f"M8[{_UNITS[unit]}]")
        try:
            return self.to_xarray().values
        except InputError:  # Labels are not worth installing xarray for.
            return self.values

    def texts(self, digits: int = 5) -> list[str]:
        """Each label as a person would write it, in C order."""
        if not self.is_time:
            values = self.unpacked.ravel().tolist()
            return [
                f"{value:.{digits}g}" if isinstance(value, float) else str(value)
                for value in values
            ]
        zone = " UTC" if self.attrs.get("time_zone") == "UTC" else ""
        times = self.as_dates().ravel()
        if times.dtype.kind in "iuf":
            return [f"{value} {self.attrs['units']}" for value in times]
        return [_time_text(time) + zone for time in times]


@dataclass(frozen=True)
class Axes:
    """Some axes of an array, which flatten in C order to the rows or to the features."""

    shape: tuple[int, ...]
    dims: tuple[str, ...]
    coords: dict[str, Coordinate]
    named: bool  # Whether `dims` came with the data.
    variable: str | None = None  # What the values are of, where the data has a name for that.
    attrs: dict[str, Any] = field(default_factory=dict)  # The values' own, such as `units`.
    # For joint variables: those of each, which follow one another along the only axis here.
    members: dict[str, Axes] = field(default_factory=dict)

    @classmethod
    def plain(cls, dim: str, size: int) -> Axes:
        return cls((size,), (dim,), {}, False)

    @classmethod
    def of_xarray(cls, data: Any) -> Axes:
        coords = {
            str(name): Coordinate.from_xarray(labels.variable.to_base_variable())
            for name, labels in data.coords.items()
        }
        return cls(tuple(data.shape), tuple(map(str, data.dims)), coords, True)

    @classmethod
    def of_index(cls, dim: str, index: Any) -> Axes:
        """One axis with a pandas index, or any list, as its labels."""
        return cls((len(index),), (dim,), {dim: Coordinate.of([dim], index)}, False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def spans(self) -> Iterator[tuple[str, slice, Axes]]:
        """Each member with its name and its flat positions."""
        start = 0
        for name, member in self.members.items():
            yield name, slice(start, start + member.size), member
            start += member.size

    def index(self, axis: int) -> Coordinate | None:
        """The labels that have the name of their axis."""
        labels = self.coords.get(self.dims[axis])
        return labels if labels is not None and labels.dims == (self.dims[axis],) else None

    def is_copy_of(self, other: Axes) -> bool:
        """Whether these are the other's axes, and have each of its labels exactly."""
        if (self.shape, self.dims) != (other.shape, other.dims):
            return False
        coords = self.coords
        return all(key in coords and _is_copy(coords[key], c) for key, c in other.coords.items())

    def spread(self, values: np.ndarray, dims: Sequence[str]) -> np.ndarray:
        """Values along some of these axes, repeated along the others and flattened."""
        values = values.transpose([dims.index(dim) for dim in self.dims if dim in dims])
        values = np.expand_dims(values, [i for i, dim in enumerate(self.dims) if dim not in dims])
        return np.broadcast_to(values, self.shape).ravel()

    def horizontal(self, direction: str) -> str | None:
        """The coordinate that is the "latitude" or the "longitude". Attributes outrank names."""
        names, units = _HORIZONTAL[direction]
        varying = {name: labels for name, labels in self.coords.items() if labels.dims}
        for name, labels in varying.items():
            has_units = re.fullmatch(units, str(labels.attrs.get("units")), re.IGNORECASE)
            if has_units or labels.attrs.get("standard_name") == direction:
                return name
        # An axis called "lat" may only count the rows of a grid whose latitude is 2-D.
        by_name = [name for name in varying if name.lower() in names]
        return max(by_name, key=lambda name: len(varying[name].dims), default=None)

    @property
    def names(self) -> np.ndarray | None:
        """One name a position, as tables and AnnData have."""
        labels = self.index(0) if len(self.dims) == 1 else None
        return labels.values if labels is not None and labels.values.dtype.kind == "U" else None

    def times(self, flat: Sequence[int] | np.ndarray) -> list[str] | None:
        """The date and time at each position, if the first axis has any."""
        along = (each for each in self.coords.values() if each.dims == self.dims[:1])
        labels = next((each for each in along if each.is_time), None)
        if labels is None:
            return None
        places = np.asarray(flat, np.intp) // math.prod(self.shape[1:])
        return replace(labels, values=labels.values[places]).texts()

    def labels(self, flat: Sequence[int] | np.ndarray) -> list[str]:
        """Text that says where each position is; empty if its number says all."""
        if self.members:
            return [self._label_in_member(position) for position in flat]
        places, columns = np.unravel_index(np.asarray(flat, dtype=np.intp), self.shape), []
        for dim, place in zip(self.dims, places, strict=True):
            labels = self.coords.get(dim)
            if labels is not None and labels.dims == (dim,):
                text = replace(labels, values=labels.values[place]).texts()
            elif len(self.dims) > 1:
                text = [str(index) for index in place]
            else:
                return [""] * len(place)
            columns.append(text if self.names is not None else [f"{dim}={t}" for t in text])
        return [", ".join(parts) for parts in zip(*columns, strict=True)]

    def _label_in_member(self, position: int) -> str:
        name, span, member = next(each for each in self.spans() if position < each[1].stop)
        if not member.shape:
            return name
        return f"{name}: {member.labels([position - span.start])[0] or position - span.start}"

    def row_labels(self, flat: Sequence[int] | np.ndarray) -> list[str]:
        """As `labels`, with the further columns that label the rows of a table."""
        if len(self.dims) > 1:
            return self.labels(flat)
        columns = [self.labels(flat)]
        for name, labels in self.coords.items():
            if labels.dims == self.dims and name != self.dims[0]:
                texts = replace(labels, values=labels.values[flat]).texts(digits=15)
                columns.append([f"{name}={text}" for text in texts])
        return [", ".join(filter(None, parts)) for parts in zip(*columns, strict=True)]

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

    def __str__(self) -> str:
        if self.members:
            return ", ".join(f"{name} {member}" for name, member in self.members.items())
        return (
            "(" + ", ".join(f"{d}: {n:,}" for d, n in zip(self.dims, self.shape, strict=True)) + ")"
        )


def side_by_side(features: Axes) -> list[tuple[str, slice, Axes]]:
    """The `spans` of joint variables, fit for one Dataset.

    There a name has one meaning, so where two grids differ the later one's names get a suffix.
    """
    sizes: dict[str, int] = {}
    coords: dict[str, Coordinate] = {}
    found = []
    for name, span, member in features.spans():
        lengths = dict(zip(member.dims, member.shape, strict=True))
        clashing = {dim for dim, length in lengths.items() if sizes.get(dim, length) != length}
        clashing |= {key for key, c in member.coords.items() if not _is_copy(coords.get(key, c), c)}
        clashing |= {key for key, c in member.coords.items() if clashing & set(c.dims)}
        member = _renamed(member, {key: f"{key}_{name}" for key in clashing})
        sizes |= dict(zip(member.dims, member.shape, strict=True))
        coords |= member.coords
        found.append((name, span, member))
    return found


def _renamed(axes: Axes, names: Mapping[str, str]) -> Axes:
    def new(keys: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(key, key) for key in keys)

    coords = {names.get(key, key): replace(c, dims=new(c.dims)) for key, c in axes.coords.items()}
    attrs = dict(axes.attrs)
    if attrs.get("grid_mapping") in names:
        attrs["grid_mapping"] = names[attrs["grid_mapping"]]
    return replace(axes, dims=new(axes.dims), coords=coords, attrs=attrs)


def is_vertical(name: str, labels: Coordinate) -> bool:
    by_cf = labels.attrs.get("axis") == "Z" or "positive" in labels.attrs
    return by_cf or name.lower() in _VERTICAL_NAMES


def _time_text(time: Any) -> str:
    return re.sub(r"( 00:00:00)?(\.0+)?$", "", str(time).replace("T", " "))


def plain_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that JSON can hold: text, finite numbers, and tuples of those numbers."""
    plain = {}
    for key, value in attrs.items():
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        items = value if isinstance(value, list | tuple) else [value]
        finite = all(isinstance(item, int | float) and math.isfinite(item) for item in items)
        if key not in _DROPPED_ATTRS and (finite or isinstance(value, str)):
            plain[str(key)] = tuple(value) if isinstance(value, list) else value
    return plain


def concatenated(pieces: Sequence[Axes]) -> Axes:
    """Sample axes joined along the first, keeping the labels that every piece has."""
    first, coords = pieces[0], {}
    for name, labels in first.coords.items():
        parts = [piece.coords[name] for piece in pieces if name in piece.coords]
        if len(parts) < len(pieces) or any(part.dims != labels.dims for part in parts):
            continue
        if first.dims[0] in labels.dims:
            coords[name] = _joined(parts, first.dims[0])
        elif all(_is_copy(part, labels) for part in parts):
            coords[name] = labels
    length = sum(piece.shape[0] for piece in pieces)
    return replace(first, shape=(length, *first.shape[1:]), coords=coords)


def _is_copy(a: Coordinate, b: Coordinate) -> bool:
    # A map projection is all in its attributes.
    same_meaning = a.meaning == b.meaning if a.dims else a.attrs == b.attrs
    with_nan = a.values.dtype.kind == b.values.dtype.kind == "f"
    return a.dims == b.dims and same_meaning and np.array_equal(a.values, b.values, with_nan)


def _joined(parts: Sequence[Coordinate], dim: str) -> Coordinate:
    first = parts[0]
    axis = first.dims.index(dim)
    if all(part.meaning == first.meaning for part in parts):
        return replace(first, values=np.concatenate([part.values for part in parts], axis))
    # Files often count time from their own start, or pack their labels each in its own way.
    decoded = [part.to_xarray() for part in parts]
    kinds = {(type(each.values.flat[0]), each.attrs.get("units")) for each in decoded if each.size}
    if len(kinds) == 1:
        joined = type(decoded[0]).concat(decoded, dim)
        joined.encoding = {key: value for key, value in first.attrs.items() if key == "calendar"}
        return Coordinate.from_xarray(joined)
    texts = [np.reshape(part.texts(), part.values.shape) for part in parts]
    return Coordinate(first.dims, np.concatenate(texts, axis), {})


def sliced(axes: Axes, start: int, stop: int) -> Axes:
    """The axes of flat positions `start` to `stop`, flattened if those are not whole slabs."""
    unit = math.prod(axes.shape[1:])
    if not unit or start % unit or stop % unit:
        return Axes.plain("row", stop - start)
    lead, span = axes.dims[0], slice(start // unit, stop // unit)
    coords = {}
    for name, labels in axes.coords.items():
        box = [span if dim == lead else slice(None) for dim in labels.dims]
        coords[name] = replace(labels, values=labels.values[(..., *box)])
    return replace(axes, shape=(span.stop - span.start, *axes.shape[1:]), coords=coords)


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
