"""Parquet files, and the folders in which some of them make one table."""

from __future__ import annotations

import glob
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca import transfers
from streampca.core.blocks import Block
from streampca.errors import InputError, require
from streampca.location import Location
from streampca.sources.axes import Coordinate
from streampca.sources.base import Box, Source
from streampca.sources.choosing import choose
from streampca.sources.failures import reading
from streampca.sources.formats.tables import Column, Table
from streampca.sources.receipt import Receipt
from streampca.sources.remote_files import Extents, joined
from streampca.sources.snapshot import Files

MAGIC = b"PAR1"
# A column being read holds a page as stored, the page decoded, and a dictionary, of 1 MB each.
_COLUMNS_AT_ONCE = 16
_BYTES_OF_A_COLUMN = 3 * 2**20
# Values decoded at a time, so that memory is bounded even if the file is one huge row group.
_BATCH_VALUES = 2**20
# A footer in memory, as a multiple of its size in the file.
_FOOTER_GROWTH = 12
# The folders in which table formats record which of their files are still part of the table.
_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
}


def table_files(folder: Location) -> list[str]:
    """The paths of the Parquet files that pyarrow, and so pandas, takes a folder's table to be."""
    check_no_log(folder)
    pyarrow, dataset = require("pyarrow", "parquet"), require("pyarrow.dataset", "parquet")
    store = None if folder.local else folder.fs
    # With a schema given, no file is opened yet.
    paths = dataset.dataset(folder.path, pyarrow.schema([]), "parquet", filesystem=store).files
    names = [path[len(folder.path) :].strip("/") for path in paths]
    if folder.local:  # pyarrow passes over a link to nothing, which is a part that is missing.
        linked = glob.glob("**/[!_]*.parquet", root_dir=folder.url, recursive=True)
        names += [name for name in linked if not (folder / name).exists()]
    are_parts = transfers.each(lambda name: _is_part(folder / name), names, not folder.local)
    return list(itertools.compress(names, are_parts))


def _is_part(file: Location) -> bool:
    """A README or a checksum may lie beside the table, and Hive's files have no suffix."""
    if file.base.endswith((".parquet", ".parq", ".pq")):
        return True  # If it is damaged, opening it will say so.
    with file.open() as content:
        head = content.read(len(MAGIC))
    return head == MAGIC or (not head and file.base[0].isdigit())


def check_no_log(folder: Location) -> None:
    """Refuse a table whose files alone do not say which rows it has."""
    while "=" in folder.base:  # One partition of a table.
        folder = folder.parent
    found = transfers.each(lambda name: (folder / name).is_folder(), _LOGS, not folder.local)
    kinds = list(itertools.compress(_LOGS.values(), found))
    for top in (folder, folder.parent) if folder.base == "data" else (folder,):
        if any(name.endswith(".metadata.json") for name in (top / "metadata").entries()):
            kinds.append("an Iceberg table")
    if kinds:
        raise InputError(
            f"{folder} is {kinds[0]}, whose files may hold rows that were deleted or replaced. "
            "Read it with its own library and write it as plain Parquet, or list its live files."
        )


@dataclass(kw_only=True, eq=False, repr=False)
class ParquetSource(Source):
    files: Files
    table: Table
    time_column: str | None  # It labels the rows.

    def values(self, box: Box) -> Block:
        rows, features = box
        table, usable = self.table, self.table.usable
        wanted = [i for i in usable if _overlap(table.spans[i], features)]
        values = table.empty(rows.stop - rows.start)
        with _opened(self.files) as file:
            for first in range(0, len(wanted), _COLUMNS_AT_ONCE):
                some = wanted[first : first + _COLUMNS_AT_ONCE]
                for row, batch in self._batches(file, some, rows):
                    out = values[row - rows.start :][: len(batch)]
                    for i in some:
                        column = table.columns[i]
                        self._copy(column, batch.column(column.name), out[:, table.spans[i]], row)
        return values[:, features]

    def _batches(self, file: Any, columns: list[int], rows: slice) -> Iterator[tuple[int, Any]]:
        """These rows of some columns, each batch with the number of its first row."""
        names = [self.table.columns[i].name for i in columns]
        size = max(_BATCH_VALUES // sum(self.table.columns[i].width for i in columns), 64)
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
        found = self.table.labels() if 1 in axes and self.shape[1] else {}
        if 0 in axes and self.time_column:
            held = self.files.held(Receipt(tolerant=True))
            with held, reading(self.name), _opened(self.files) as file:
                times = file.read([self.time_column], use_threads=False).column(0)
            labels = Coordinate.of_times(
                "row", times.to_numpy(), bool(getattr(times.type, "tz", ""))
            )
            is_unnamed = self.time_column.startswith("__index_level_")
            found["time" if is_unnamed else self.time_column] = labels
        return found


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
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        if variable is None:
            fields = [field for field in schema if field.name not in index]
        else:
            fields = [schema.field(choose(location.name, schema.names, variable))]
        about = (schema.pandas_metadata or {}).get("columns", [])
        categories = {each["name"] for each in about if each["pandas_type"] == "categorical"}
        table = Table([_column(file, field, field.name in categories) for field in fields])
        edges, footer = np.unique(_group_starts(file)), file.metadata.serialized_size
        extents = None if location.local else _extents(file, table, edges)
    pages = min(len(table.usable), _COLUMNS_AT_ONCE) * _BYTES_OF_A_COLUMN
    return ParquetSource(
        name=location.name,
        shape=(int(edges[-1]), table.width),
        dtype=table.dtype,
        chunks=(edges, max(table.width, 1)),
        chunk_bytes=2**26 + pages + _FOOTER_GROWTH * footer,
        fastest_axis=-1 if table.has_vectors else 0,
        location=location,
        variable=variable,
        files=files,
        extents=extents,
        table=table,
        time_column=next((field.name for field in schema if _is_time(field)), None),
        **table.facts(),
    )


def _is_time(field: Any) -> bool:
    """A column's name becomes that of an array in the outputs, which a path cannot be."""
    from pyarrow import types

    is_name = re.fullmatch(r"\w[\w -]*", field.name) and field.name not in ("row", "feature")
    return bool(is_name) and (types.is_timestamp(field.type) or types.is_date(field.type))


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
