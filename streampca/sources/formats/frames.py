"""Frames in memory: pandas and Dask by themselves, and polars, Arrow and others by narwhals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.sources.annotations import InFrames, Roles, level_names
from streampca.sources.axes import Coordinate
from streampca.sources.base import Source
from streampca.sources.choosing import choose
from streampca.sources.formats.arrays import ArraySource, from_array
from streampca.sources.formats.tables import Column, Table


@dataclass(kw_only=True, eq=False, repr=False)
class _FrameSource(ArraySource):
    frame: Any  # Of pandas, Dask or narwhals, with all its columns.

    def with_roles(self, roles: Roles) -> Source:
        changed = set(roles.names) ^ set(self.roles.names)
        if any(name in self.frame.columns for name in changed):
            return _with_roles(self.frame, self.variable, roles)
        return replace(self, roles=roles)


def _with_roles(frame: Any, variable: str | None, roles: Roles) -> Source:
    taken = [name for name in roles.names if name in frame.columns and name != variable]
    if hasattr(frame, "iloc"):
        source = _from_pandas(frame.drop(columns=taken) if taken else frame, variable)
    else:
        source = _from_narwhals(frame.drop(taken), variable)
    columns = InFrames((frame, None), ("row", "feature"))
    source = replace(source, annotations=columns, roles=roles, own_index=_own_index(frame))
    return _FrameSource(**vars(source), frame=frame)


def _own_index(frame: Any) -> tuple[str, ...]:
    index: Any = getattr(frame, "index", None)
    if not hasattr(index, "names"):
        return ()
    only_counts = index.dtype.kind == "i" and np.array_equal(index, np.arange(len(index)))
    return () if only_counts and index.name is None else tuple(level_names(frame))


def from_frame(data: Any, variable: str | None) -> Source | None:
    """None unless this is a frame, or a column of vectors."""
    if hasattr(data, "iloc"):
        if data.ndim == 1 and data.dtype.kind != "O":
            return None
        frame = data.to_frame(data.name or "values") if data.ndim == 1 else data
        return _with_roles(frame, variable, Roles())
    import narwhals.stable.v2 as narwhals

    if type(data).__module__.startswith("pyarrow") and not hasattr(data, "to_batches"):
        import pyarrow

        data = pyarrow.table(data if hasattr(data, "schema") else {"values": data})
    frame = narwhals.from_native(data, pass_through=True, allow_series=True)
    if isinstance(frame, narwhals.LazyFrame):
        raise InputError(
            "X is a query that has not been run. Collect it, or write it to Parquet and give the "
            "path."
        )
    if isinstance(frame, narwhals.Series):
        if not frame.dtype.is_nested():
            return None
        frame = frame.to_frame()
    return _with_roles(frame, variable, Roles()) if isinstance(frame, narwhals.DataFrame) else None


def _from_narwhals(frame: Any, variable: str | None) -> Source:
    import narwhals.stable.v2 as narwhals

    # Arrow keeps a pandas index as a column.
    from_pandas = getattr(getattr(frame.to_native(), "schema", None), "pandas_metadata", None)
    index = (from_pandas or {}).get("index_columns", [])
    names = [name for name in frame.columns if name not in index]
    columns, schema = [], frame.schema
    for name in names if variable is None else [choose("X", names, variable)]:
        kind = schema[name]
        is_vector = kind in (narwhals.List, narwhals.Array)
        inner, dtype, length = kind.inner if is_vector else kind, None, None
        if inner.is_numeric() or inner == narwhals.Boolean:
            dtype = _numpy_dtype(str(inner))
            if is_vector:
                first = frame[name].drop_nulls().head(1).to_list()
                length = len(first[0]) if first else 0
        columns.append(Column(name, dtype, kind, length))
    table = Table(columns)

    def values(i: int) -> np.ndarray:
        series = frame[columns[i].name]
        if not columns[i].holds_vectors:
            return series.cast(narwhals.Float64).to_numpy()
        return series.to_numpy()

    array = _filled(table, len(frame), values)
    return from_array(array, coords=table.labels(), variable=variable, **table.facts())


def _numpy_dtype(name: str) -> np.dtype:
    """Decimals and 128-bit integers have none, and are rounded."""
    name = "bool" if name == "Boolean" else name.lower()
    return np.dtype(name if name in np.sctypeDict and "128" not in name else "float64")


def _from_pandas(data: Any, variable: str | None) -> Source:
    values, table = pandas_values(data, variable)
    coords = table.labels()
    if data.columns.nlevels > 1 and table.width == data.shape[1]:  # Such as an unstacked grid.
        levels = {str(key): data.columns.get_level_values(key) for key in data.columns.names if key}
        coords |= {key: Coordinate.of(["feature"], level) for key, level in levels.items()}
    return from_array(values, coords=coords, variable=variable, **table.facts())


def pandas_values(frame: Any, variable: str | None) -> tuple[Any, Table]:
    """A pandas or Dask frame as an array of the same kind, and what its columns are."""
    if variable is not None:
        frame = frame[[choose("X", list(frame.columns), variable)]]
    dtypes = list(frame.dtypes)
    table = Table(
        [_column(frame, i, *each) for i, each in enumerate(zip(frame.columns, dtypes, strict=True))]
    )
    if not hasattr(frame, "map_partitions"):
        return _values(frame, table), table
    return frame.map_partitions(_dense_values, table, meta=table.empty(0)), table


def _column(frame: Any, i: int, name: Any, kind: Any) -> Column:
    if kind.kind in "biuf":
        return Column(name, getattr(kind, "numpy_dtype", getattr(kind, "subtype", kind)), kind)
    if str(kind) == "object" or "list" in str(kind):
        for first in frame.iloc[:, i].dropna().head(1):
            vector = np.asarray(first if isinstance(first, np.ndarray | list | tuple) else "")
            if vector.ndim == 1 and vector.dtype.kind in "biuf":
                return Column(name, vector.dtype, kind, len(vector))
    return Column(name, None, kind)


def _values(frame: Any, table: Table) -> Any:
    has_zeros = (getattr(column.kind, "fill_value", None) == 0 for column in table.columns)
    if any(has_zeros) and not table.has_vectors:
        return _sparse_values(frame, table)
    return _dense_values(frame, table)


def _dense_values(frame: Any, table: Table) -> np.ndarray:
    if all(column.kind is column.dtype for column in table.columns):
        return frame.to_numpy(table.dtype)  # Often without a copy.

    def values(i: int) -> np.ndarray:
        if table.columns[i].holds_vectors:
            return frame.iloc[:, i].to_numpy(object, na_value=None)
        return frame.iloc[:, i].to_numpy(table.dtype, na_value=np.nan)

    return _filled(table, len(frame), values)


def _sparse_values(frame: Any, table: Table) -> Any:
    """One column at a time, so that the frame is never dense as a whole."""
    from scipy import sparse

    columns = [sparse.csc_array((len(frame), 1), dtype=table.dtype)] * table.width
    for i in table.usable:
        values = frame.iloc[:, i].to_numpy(table.dtype, na_value=np.nan)
        [rows] = values.nonzero()
        columns[i] = sparse.csc_array((values[rows], rows, [0, len(rows)]), (len(frame), 1))
    return sparse.hstack(columns, format="csc")


def _filled(table: Table, rows: int, values: Callable[[int], np.ndarray]) -> np.ndarray:
    """The table as one array, from each column's numbers, or its vectors with None for a null."""
    array = table.empty(rows)
    for i in table.usable:
        column, found, out = table.columns[i], values(i), array[:, table.spans[i]]
        if found.dtype.kind != "O":
            out[:] = found.reshape(out.shape)
            continue
        lengths = [column.length if each is None else np.size(each) for each in found]
        column.check_lengths(np.array(lengths), "X", 0)
        for row, vector in enumerate(found):
            out[row] = np.nan if vector is None else vector
    return array
