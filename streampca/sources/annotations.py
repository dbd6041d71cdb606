"""Named columns that describe the rows or the features: a table's own, or AnnData's obs and var."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from streampca.errors import InputError
from streampca.sources.axes import Coordinate

# What the arrays and axes of outputs are called, so that labels cannot be.
_RESERVED = ("scores", "squared_error", "t2", "flagged", "reconstruction", "component", "feature")


@dataclass(frozen=True)
class Roles:
    """The columns that say something of each row, and so are not features."""

    index: tuple[str, ...] = ()  # They label the rows in every output.
    weight: str | None = None

    @classmethod
    def of(cls, index: Any, weight: Any = None) -> Roles:
        """From the options as users give them."""
        names = [] if index is None else index if isinstance(index, list | tuple) else [index]
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"`index={index!r}` is not valid: give the names of columns.")
        return cls(tuple(dict.fromkeys(names)), weight if isinstance(weight, str) else None)

    @property
    def names(self) -> tuple[str, ...]:
        return self.index if self.weight is None else (*self.index, self.weight)


class Annotations(Protocol):
    """Axis 0 has a value for each row, and axis 1 for each feature."""

    def names(self, axis: int) -> list[str]: ...

    def read(self, name: str, axis: int) -> Coordinate: ...


@dataclass(frozen=True)
class InFrames:
    """Those of pandas, Dask or narwhals frames. The levels of an index count as columns."""

    frames: tuple[Any, Any]  # None for an axis that has none.
    dims: Sequence[str]

    def names(self, axis: int) -> list[str]:
        frame = self.frames[axis]
        if frame is None:
            return []
        return [*(name for name in frame.columns if isinstance(name, str)), *level_names(frame)]

    def read(self, name: str, axis: int) -> Coordinate:
        frame = self.frames[axis]
        if name in frame.columns:
            column = frame[name].compute() if hasattr(frame, "compute") else frame[name]
        else:
            column = frame.index.get_level_values(level_names(frame).index(name))
        has_zone = any(getattr(column.dtype, key, None) for key in ("tz", "time_zone"))
        if has_zone and hasattr(column, "array"):
            column = column.array.tz_convert(None)
        return labels_of(self.dims[axis], column.to_numpy(), has_zone, lambda: list(column))


def labels_of(
    dim: str, values: np.ndarray, in_utc: bool, as_objects: Callable[[], list[Any]]
) -> Coordinate:
    """What is neither numbers nor times becomes text, with nothing for a null."""
    if values.dtype.kind == "M":
        return Coordinate.of_times(dim, values, in_utc)
    # Integers with nulls among them come as floats, which would round large ids.
    may_be_rounded = values.dtype.kind == "f" and (np.abs(values) >= 2**53).any()
    if values.dtype.kind in "biuf" and not may_be_rounded:
        return Coordinate.of([dim], values)
    objects = as_objects()
    if all(isinstance(each, bool | int) for each in objects) or all(
        isinstance(each, float) for each in objects
    ):
        return Coordinate.of([dim], objects)
    return Coordinate.of([dim], np.array([_text(each) for each in objects], str))


def _text(label: Any) -> str:
    if isinstance(label, str | bytes):
        return label if isinstance(label, str) else label.hex()
    is_null = label is None or str(label) in ("nan", "<NA>", "NaT")
    return "" if is_null else str(label)


def level_names(frame: Any) -> list[str]:
    """Those of a pandas frame's index, as `reset_index` would name its columns."""
    levels = getattr(getattr(frame, "index", None), "names", ())
    return index_names(list(levels), list(frame.columns))


def index_names(levels: Sequence[Any], columns: Sequence[Any]) -> list[str]:
    is_plain = len(levels) == 1 and "index" not in columns
    return [
        name if isinstance(name, str) else "index" if is_plain else f"level_{i}"
        for i, name in enumerate(levels)
    ]


def array_name(column: str) -> str:
    """The name of a column's labels in a Zarr output, where it is a path and a word in a list."""
    name = re.sub(r"[^\w-]|^_+", "_", column)
    return f"{name}_" if name in _RESERVED or not name else name
