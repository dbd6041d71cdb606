"""Parquet files."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.blocks import Block
from streampca.errors import require
from streampca.location import Location
from streampca.sources.annotations import Roles, index_names, labels_of
from streampca.sources.axes import Coordinate
from streampca.sources.base import Box, Source
from streampca.sources.choosing import choose
from streampca.sources.failures import reading
from streampca.sources.formats.tables import Column, Table
from streampca.sources.notes import NOTES
from streampca.sources.receipt import Receipt
from streampca.sources.remote_files import Extents, joined
from streampca.sources.snapshot import Files

# A column being read holds a page as stored, the page decoded, and a dictionary, of 1 MB each.
_COLUMNS_AT_ONCE = 16
_BYTES_OF_A_COLUMN = 3 * 2**20
# Values decoded at a time, so that memory is bounded even if the file is one huge row group.
_BATCH_VALUES, _BATCH_LABELS = 2**20, 2**16
# A footer in memory, as a multiple of its size in the file.
_FOOTER_GROWTH = 12


@dataclass(kw_only=True, eq=False, repr=False)
class ParquetSource(Source):
    files: Files
    table: Table  # The features.
    all_columns: Sequence[Column]
    time_column: str | None  # It labels the rows.

    def values(self, box: Box) -> Block:
        rows, features = box
        table, usable = self.table, self.table.usable
        wanted = [i for i in usable if _overlap(table.spans[i], features)]
        values = table.empty(rows.stop - rows.start)
        with _opened(self.files) as file:
            for first in range(0, len(wanted), _COLUMNS_AT_ONCE):
                some = wanted[first : first + _COLUMNS_AT_ONCE]
                names = [table.columns[i].name for i in some]
                size = max(_BATCH_VALUES // sum(table.columns[i].width for i in some), 64)
                for row, batch in _batches(file, names, rows, size):
                    out = values[row - rows.start :][: len(batch)]
                    for i in some:
                        column = table.columns[i]
                        self._copy(column, batch.column(column.name), out[:, table.spans[i]], row)
        return values[:, features]

    def _copy(self, column: Column, array: Any, out: np.ndarray, row: int) -> None:
        there: Any = slice(None)
        if column.holds_vectors:
            array = getattr(array, "storage", array)
            if array.null_count:
                out[:] = np.nan
                there = array.is_valid().to_numpy(zero_copy_only=False)
            lengths = array.value_lengths().fill_null(column.length).to_numpy()
            column.check_lengths(lengths, self.name, row)
            array = array.flatten()
        if array.null_count or _numpy_dtype(array.type) is None:
            array = array.cast("float64", safe=False)
        out[there] = array.to_numpy(zero_copy_only=False).reshape(-1, column.width)

    def read_coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        return self.table.labels() if 1 in axes and self.shape[1] else {}

    @property
    def index(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*super().index, *filter(None, [self.time_column])]))

    def with_roles(self, roles: Roles) -> Source:
        if roles == self.roles:
            return self
        taken = set(roles.names) - {self.variable}
        table = Table([column for column in self.all_columns if column.name not in taken])
        return replace(self, roles=roles, **_facts_of(table, self.edges(0)))


@dataclass(frozen=True)
class ParquetColumns:
    """A file's columns and its pandas index, as `Annotations`."""

    files: Files
    stored: dict[str, str | range]  # Each one's name in the file. pandas stores no plain range.
    types: dict[str, Any]  # Arrow's. A category has that of its values.

    def names(self, axis: int) -> list[str]:
        return [] if axis else list(self.stored)

    def read(self, name: str, axis: int) -> Coordinate:
        column = self.as_arrow(name, slice(0, sys.maxsize))
        return labels_of(
            "row", column.to_numpy(), bool(getattr(column.type, "tz", "")), column.to_pylist
        )

    def as_arrow(self, name: str, rows: slice) -> Any:
        import pyarrow

        stored = self.stored[name]
        if isinstance(stored, range):
            some = stored[rows]
            return pyarrow.chunked_array([np.arange(some.start, some.stop, some.step)])
        held = self.files.held(Receipt(tolerant=True))
        with held, reading(self.files.versions[0][0].name), _opened(self.files) as file:
            batches = _batches(file, [stored], rows, _BATCH_LABELS)
            kind = file.schema_arrow.field(stored).type
            column = pyarrow.chunked_array([batch.column(0) for _, batch in batches], kind)
        return column.cast(self.types[name])


def _batches(file: Any, names: list[str], rows: slice, size: int) -> Iterator[tuple[int, Any]]:
    """These rows of some columns, each batch with the number of its first row."""
    for group, (first, last) in enumerate(itertools.pairwise(_group_starts(file))):
        if not _overlap(slice(first, last), rows):
            continue
        for batch in file.iter_batches(size, [group], names, use_threads=False):
            low, high = max(first, rows.start), min(first + len(batch), rows.stop)
            if low < high:
                yield low, batch.slice(low - first, high - low)
            first += len(batch)
            if first >= rows.stop:
                break


def _overlap(a: slice, b: slice) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


@contextmanager
def _opened(files: Files) -> Iterator[Any]:
    location, _ = files.versions[0]
    parquet = require("pyarrow.parquet", "parquet")
    with ExitStack() as stack:
        file = location.url if location.local else stack.enter_context(files.open())
        yield stack.enter_context(parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False))


def _group_starts(file: Any) -> list[int]:
    rows = (file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))
    return [0, *itertools.accumulate(rows)]


def _numpy_dtype(kind: Any) -> np.dtype | None:
    from pyarrow import types

    if types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    return np.dtype(str(kind)) if types.is_integer(kind) or types.is_boolean(kind) else None


def open_parquet(location: Location, variable: str | None, files: Files) -> Source:
    with _opened(files) as file:
        schema = file.schema_arrow
        notes = notes_in(schema)
        index, labelling = _index_of(schema, file.metadata.num_rows)
        if notes and variable is None:  # These are scores of ours, beside their labels.
            labelling = tuple(schema.names[:-1])
        if variable is None:
            fields = [f for f in schema if f.name not in (*index.values(), *labelling)]
        else:
            fields = [schema.field(choose(location.name, schema.names, variable))]
        about = (schema.pandas_metadata or {}).get("columns", [])
        categories = {each["name"] for each in about if each["pandas_type"] == "categorical"}
        table = Table([_column(file, field, field.name in categories) for field in fields])
        edges, footer = np.unique(_group_starts(file)), file.metadata.serialized_size
        extents = None if location.local else _extents(file, table, edges)
    stored = index | {name: name for name in schema.names if name not in index.values()}
    times = (key for key, at in stored.items() if isinstance(at, str) and _is_time(schema, at))
    pages = min(len(table.usable), _COLUMNS_AT_ONCE) * _BYTES_OF_A_COLUMN
    return ParquetSource(
        name=location.name,
        chunk_bytes=2**26 + pages + _FOOTER_GROWTH * footer,
        model_id=notes.get("model_id"),
        annotations=ParquetColumns(
            files, stored, {key: _plain_type(schema, at) for key, at in stored.items()}
        ),
        own_index=labelling,
        location=location,
        variable=variable,
        files=files,
        extents=extents,
        all_columns=table.columns,
        time_column=next(times, None),
        **_facts_of(table, edges),
    )


def _facts_of(table: Table, edges: np.ndarray) -> dict[str, Any]:
    return table.facts() | {
        "table": table,
        "shape": (int(edges[-1]), table.width),
        "dtype": table.dtype,
        "chunks": (edges, max(table.width, 1)),
        "fastest_axis": -1 if table.has_vectors else 0,
    }


def notes_in(schema: Any) -> dict[str, Any]:
    """Those of scores that streampca wrote; empty for any other table, or for a changed one."""
    notes = json.loads((schema.metadata or {}).get(NOTES.encode(), "{}"))
    return notes if notes.get("columns") == schema.names else {}


def _index_of(schema: Any, n_rows: int) -> tuple[dict[str, str | range], tuple[str, ...]]:
    """Where a pandas index's levels are stored; and their names, unless they only count rows."""
    levels: list[tuple[Any, str | range]] = []
    for entry in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(entry, dict):
            numbers = range(entry["start"], entry["stop"], entry["step"])
            # Arrow keeps the entry when it slices or joins tables. pandas then ignores it too.
            levels += [(entry["name"], numbers)] if len(numbers) == n_rows else []
        elif entry in schema.names:
            unnamed = "time" if _is_time(schema, entry) and "time" not in schema.names else None
            levels.append((unnamed if entry.startswith("__") else entry, entry))
    names = index_names([name for name, _ in levels], schema.names)
    index = dict(zip(names, (stored for _, stored in levels), strict=True))
    counts = [n is None and isinstance(at, range) and at == range(len(at)) for n, at in levels]
    return index, () if any(counts) else tuple(names)


def _plain_type(schema: Any, stored: str | range) -> Any:
    import pyarrow

    kind = (
        pyarrow.int64()
        if isinstance(stored, range)
        else schema.field(schema.get_all_field_indices(stored)[0]).type
    )
    return kind.value_type if pyarrow.types.is_dictionary(kind) else kind


def _is_time(schema: Any, name: str) -> bool:
    from pyarrow import types

    kind = _plain_type(schema, name)
    return types.is_timestamp(kind) or types.is_date(kind)


def _extents(file: Any, table: Table, edges: np.ndarray) -> Extents:
    """Where each row group has the columns that hold numbers."""
    names, schema = {table.columns[i].name for i in table.usable}, file.metadata.schema
    paths = [schema.column(i).path for i in range(len(schema))]
    leaves = [i for i, path in enumerate(paths) if {path, path.rsplit(".", 2)[0]} & names]
    groups = (file.metadata.row_group(i) for i in range(file.num_row_groups))
    rows = []
    for cell, group in enumerate(group for group in groups if group.num_rows):
        chunks = [group.column(i) for i in leaves]
        starts = [each.dictionary_page_offset or each.data_page_offset for each in chunks]
        sizes = [each.total_compressed_size for each in chunks]
        rows += [(cell, *extent) for extent in joined(zip(starts, sizes, strict=True))]
    return Extents.of([edges, np.array([0, table.width])], rows)


def _column(file: Any, field: Any, is_category: bool) -> Column:
    from pyarrow import types

    if is_category:  # Numbered categories are stored as plain numbers.
        return Column(field.name, None, "category")
    if types.is_null(field.type):  # What a writer makes of a column that has only None.
        return Column(field.name, np.dtype("f4"), "null")
    if getattr(field.type, "extension_name", "") == "arrow.fixed_shape_tensor":
        field = field.with_type(field.type.storage_type)
    is_vector = hasattr(field.type, "value_type") and not types.is_dictionary(field.type)
    kind = field.type.value_type if is_vector else field.type
    dtype = np.dtype("f8") if types.is_decimal(kind) else _numpy_dtype(kind)
    length = _vector_length(file, field) if is_vector and dtype is not None else None
    return Column(field.name, dtype, str(field.type), length)


def _vector_length(file: Any, field: Any) -> int:
    if hasattr(field.type, "list_size"):
        return field.type.list_size
    for batch in file.iter_batches(64, columns=[field.name]) if file.metadata.num_rows else ():
        for vector in batch.column(0).drop_null():
            return len(vector)
    return 0
