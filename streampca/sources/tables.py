"""DataFrames and Parquet files. A column that is not numbers keeps its place, as NaN."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.blocks import Block, is_coarse
from streampca.errors import InputError, require
from streampca.location import Location
from streampca.sources.arrays import describe, from_array
from streampca.sources.axes import Coordinate
from streampca.sources.base import Box, Source, choose, reading

DIMS = ("row", "feature")


def _names(columns: Sequence[Any]) -> dict[str, Coordinate]:
    """Numbers are not feature names, as in scikit-learn, but they too must stay in order."""
    numbered = all(isinstance(column, int | float | np.number) for column in columns)
    labels = np.array(columns) if numbered else np.array(list(map(str, columns)))
    return {"feature": Coordinate.of(["feature"], labels)}


def _common(dtypes: Sequence[np.dtype]) -> np.dtype:
    return np.dtype(np.float32 if all(map(is_coarse, dtypes)) else np.float64)


def frame_values(frame: Any) -> tuple[Any, dict[int, str]]:
    """A pandas or Dask frame as an array of the same kind, and its unusable columns."""
    dtypes = list(frame.dtypes)
    unusable = {i: str(dtype) for i, dtype in enumerate(dtypes) if dtype.kind not in "biuf"}
    usable = [i for i in range(len(dtypes)) if i not in unusable]
    common = _common(
        [
            getattr(dtypes[i], "numpy_dtype", getattr(dtypes[i], "subtype", dtypes[i]))
            for i in usable
        ]
    )
    if not hasattr(frame, "map_partitions"):
        return _values(frame, usable, common), unusable
    meta = np.empty((0, len(dtypes)), common)
    return frame.map_partitions(_values, usable, common, meta=meta), unusable


def _values(frame: Any, usable: list[int], dtype: np.dtype) -> np.ndarray:
    if len(usable) == frame.shape[1]:
        nullable = not all(isinstance(kind, np.dtype) for kind in frame.dtypes)
        return frame.to_numpy(dtype, na_value=np.nan) if nullable else frame.to_numpy(dtype)
    values = np.full(frame.shape, np.nan, dtype, order="F")
    values[:, usable] = _values(frame.iloc[:, usable], usable, dtype)
    return values


def from_frame(frame: Any) -> Source:
    columns = list(frame.columns)
    if hasattr(frame, "iloc"):
        values, unusable = frame_values(frame)
    else:  # Polars and the like.
        values, unusable = np.asarray(frame), {}
    return from_array(values, dims=DIMS, coords=_names(columns), unusable=unusable)


@dataclass(kw_only=True, eq=False, repr=False)
class ParquetSource(Source):
    """Numeric columns are one feature each, and a column of vectors is one feature an entry."""

    location: Location
    places: dict[str, tuple[int, int]]  # Each usable column's first feature and width.
    names: list[str]

    def read(self, box: Box) -> Block:
        rows, features = box
        values = np.empty((rows.stop - rows.start, self.shape[1]), self.dtype, order=self._order())
        values[:, list(self.unusable)] = np.nan
        with reading(f"{self.name} at {describe(box)}"):
            file = _parquet_file(self.location)
            starts = np.cumsum([0, *_group_rows(file)])
            for group, (first, last) in enumerate(itertools.pairwise(starts)):
                if first >= rows.stop or last <= rows.start:
                    continue
                # Batches keep memory bounded even if the file is one huge row group.
                size = max(2**21 // self.shape[1], 1024)
                for batch in file.iter_batches(size, [group], list(self.places), use_threads=False):
                    low, high = max(first, rows.start), min(first + len(batch), rows.stop)
                    if low < high:
                        out = values[low - rows.start : high - rows.start]
                        self._copy(batch.slice(low - first, high - low), out, low)
                    if (first := first + len(batch)) >= rows.stop:
                        break
        return values[:, features]

    def _order(self) -> Any:
        return "C" if any(width > 1 for _, width in self.places.values()) else "F"

    def _copy(self, batch: Any, out: np.ndarray, row: int) -> None:
        for name, (first, width) in self.places.items():
            column, there = batch.column(name), slice(None)
            if hasattr(column.type, "value_type"):
                if column.null_count:
                    out[:, first : first + width] = np.nan
                    there = column.is_valid().to_numpy(zero_copy_only=False)
                lengths = column.value_lengths().fill_null(width).to_numpy()
                if (odd := np.flatnonzero(lengths != width)).size:
                    raise InputError(
                        f"Column {name!r} of {self.name} has {lengths[odd[0]]} values at row "
                        f"{row + odd[0]:,}, but {width} in its first. Vectors must be equally long."
                    )
                column = column.flatten()
            if column.null_count or _numpy_dtype(column.type) is None:
                column = column.cast("float64", safe=False)
            out[there, first : first + width] = column.to_numpy(zero_copy_only=False).reshape(
                -1, width
            )

    def coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        return _names(self.names) if 1 in axes and self.names else {}


def _parquet_file(location: Location) -> Any:
    parquet = require("pyarrow.parquet", "parquet")
    file = location.url if location.local else location.open()
    return parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def _group_rows(file: Any) -> list[int]:
    return [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]


def _numpy_dtype(kind: Any) -> np.dtype | None:
    from pyarrow import types

    if types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    return np.dtype(str(kind)) if types.is_integer(kind) or types.is_boolean(kind) else None


def open_parquet(location: Location, variable: str | None) -> Source:
    types = require("pyarrow", "parquet").types
    with reading(location.name):
        file = _parquet_file(location)
        schema = file.schema_arrow
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        fields = [field for field in schema if field.name not in index]
        if variable is not None:
            choose(location.name, schema.names, variable, variable in schema.names)
            fields = [schema.field(variable)]
        names: list[str] = []
        places, unusable, dtypes = {}, {}, []
        for field in fields:
            vector = hasattr(field.type, "value_type") and not types.is_dictionary(field.type)
            kind = field.type.value_type if vector else field.type
            dtype = np.dtype("f8") if types.is_decimal(kind) else _numpy_dtype(kind)
            if dtype is None:
                unusable[len(names)] = str(field.type)
                names.append(field.name)
                continue
            width = _vector_width(file, field.name) if vector else 1
            places[field.name] = (len(names), width)
            names += [f"{field.name}[{i}]" for i in range(width)] if vector else [field.name]
            dtypes.append(dtype)
        edges = np.unique(np.cumsum([0, *_group_rows(file)]))
    return ParquetSource(
        name=location.name,
        shape=(int(edges[-1]), len(names)),
        dtype=_common(dtypes),
        chunks=(edges, max(len(names), 1)),
        chunk_bytes=2**26 + 2**21 * min(len(places), 256),
        dims=DIMS,
        unusable=unusable,
        location=location,
        variable=variable,
        places=places,
        names=names,
    )


def _vector_width(file: Any, name: str) -> int:
    for batch in file.iter_batches(64, columns=[name]):
        for vector in batch.column(0).drop_null():
            return len(vector)
    return 0
