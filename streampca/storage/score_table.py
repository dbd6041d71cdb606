"""Scores as a Parquet file: the labels of the rows, and beside them a column of vectors."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.errors import InputError, require
from streampca.location import Location
from streampca.sources.axes import Coordinate
from streampca.sources.formats.parquet import ParquetColumns, notes_in
from streampca.sources.notes import NOTES
from streampca.sources.rows import Rows
from streampca.storage.files import replacing

FORMAT_VERSION = 1
SCORES = "scores"


def notes_at(location: Location) -> dict[str, Any]:
    """Empty unless this is a table of scores just as streampca wrote it."""
    pyarrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    if location.version() is None:
        return {}
    try:
        with location.open() as file:
            return notes_in(parquet.read_schema(file))
    except pyarrow.ArrowInvalid:
        return {}


def streams_labels(rows: Rows) -> bool:
    """Whether they are in Parquet too, and so can be read a few at a time, in their own types."""
    return all(isinstance(part.source.annotations, ParquetColumns) for part in rows.parts)


def labels_between(rows: Rows, start: int, stop: int) -> dict[str, Any]:
    """Those of some rows, as Arrow arrays by name."""
    if not streams_labels(rows):
        samples = rows.samples
        places = dict(
            zip(samples.dims, np.unravel_index(np.arange(start, stop), samples.shape), strict=True)
        )
        return {
            name: _as_arrow(
                replace(each, dims=("row",), values=each.values[tuple(map(places.get, each.dims))])
            )
            for name, each in samples.coords.items()
            if each.dims
        }
    pyarrow = require("pyarrow", "parquet")
    indexes = [part.source.index for part in rows.parts]
    names = [name for name in indexes[0] if all(name in index for index in indexes)]
    tables = []
    for part in rows.take([(start, stop)]).parts:
        columns, span = part.source.annotations, slice(part.start, part.stop)
        assert isinstance(columns, ParquetColumns)
        tables.append(pyarrow.table({name: columns.as_arrow(name, span) for name in names}))
    return dict(zip(names, joined(tables, tables[0].schema, rows).columns, strict=True))


def joined(tables: Sequence[Any], schema: Any, rows: Rows) -> Any:
    """In the types of the first file, as far as those hold the values."""
    try:
        return require("pyarrow", "parquet").concat_tables([each.cast(schema) for each in tables])
    except (ValueError, NotImplementedError) as error:
        raise InputError(
            f"The index columns of {rows.name} differ in type from file to file ({error}). "
            "Write them with one type."
        ) from None


def _as_arrow(labels: Coordinate) -> Any:
    """Dates in a calendar that Arrow lacks become text."""
    pyarrow = require("pyarrow", "parquet")
    if not labels.is_time:
        return pyarrow.array(labels.unpacked)
    times = labels.as_dates()
    if times.dtype.kind != "M":
        return pyarrow.array(labels.texts())
    unit = np.datetime_data(times.dtype)[0]
    return pyarrow.array(times, pyarrow.timestamp(unit, labels.attrs.get("time_zone")))


def table_of(labels: Mapping[str, Any], scores: np.ndarray) -> Any:
    pyarrow = require("pyarrow", "parquet")
    vectors = pyarrow.FixedSizeListArray.from_arrays(scores.ravel(), scores.shape[1])
    columns = {f"{name}_" if name == SCORES else name: each for name, each in labels.items()}
    return pyarrow.table(columns | {SCORES: vectors})


@contextmanager
def writing(place: Location, schema: Any, notes: Mapping[str, Any]) -> Iterator[Any]:
    """A ParquetWriter. In an object store too, what it is given does not stay in memory."""
    parquet = require("pyarrow.parquet", "parquet")
    content = {"version": FORMAT_VERSION, "columns": schema.names, **notes}
    labels = schema.names[:-1]
    with (
        replacing(place) if place.local else place.open("wb") as file,
        # Computed floats barely compress, and trying takes longer than computing them.
        parquet.ParquetWriter(
            file,
            schema.with_metadata({NOTES: json.dumps(content)}),
            compression=dict.fromkeys(labels, "snappy"),
            use_dictionary=False,
            write_statistics=labels,
        ) as writer,
    ):
        yield writer
