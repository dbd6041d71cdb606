"""Scores as a Parquet file: the labels of the rows, and beside them a column of vectors."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca.core.scoring import score_dtype
from streampca.errors import InputError, require
from streampca.location import Location
from streampca.sources.axes import Coordinate
from streampca.sources.formats.parquet import ParquetColumns
from streampca.sources.notes import NOTES
from streampca.sources.rows import Rows
from streampca.storage.files import replacing

FORMAT_VERSION = 1
SUFFIXES = (".parquet", ".parq", ".pq")
SCORES = "scores"
# A key of the footer. Unlike those of the schema, it does not pass to a user's edited copy.
_SEAL = f"{NOTES}_seal"


def seal_at(location: Location) -> dict[str, Any]:
    """Empty unless this is a table of scores just as streampca wrote it."""
    pyarrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    if location.version() is None:
        return {}
    try:
        with location.open() as file:
            footer = parquet.read_metadata(file)
    except pyarrow.ArrowInvalid:
        return {}
    seal = json.loads((footer.metadata or {}).get(_SEAL.encode(), "{}"))
    return (
        seal if seal.get("shape") == [footer.num_rows, len(footer.schema.to_arrow_schema())] else {}
    )


def streams_labels(rows: Rows) -> bool:
    """Whether they are in Parquet too, and so can be read a few at a time, in their own types."""
    return all(isinstance(part.source.annotations, ParquetColumns) for part in rows.parts)


@dataclass(frozen=True)
class ScoreTable:
    rows: Rows
    n_components: int
    model_id: str

    @contextmanager
    def writing(
        self, place: Location, scope: str | None
    ) -> Iterator[Callable[[int, np.ndarray], None]]:
        """Gives a function of a first row and its scores. It writes while the next are made."""
        parquet, schema = require("pyarrow.parquet", "parquet"), self._schema
        labels = schema.names[:-1]
        # Computed floats barely compress, and trying takes longer than computing them.
        settings = {"compression": dict.fromkeys(labels, "snappy"), "write_statistics": labels}
        with (
            replacing(place) if place.local else place.open("wb") as file,
            parquet.ParquetWriter(file, schema, use_dictionary=False, **settings) as writer,
            ThreadPoolExecutor(1) as behind,
        ):
            pending: list[Future[None]] = []

            def write(start: int, scores: np.ndarray) -> None:
                if pending:
                    pending.pop().result()
                pending.append(
                    behind.submit(lambda: writer.write_table(self._table(start, scores)))
                )

            yield write
            pending.pop().result()
            seal = {"shape": [self.rows.shape[0], len(schema)], "scope": scope}
            writer.add_key_value_metadata({_SEAL: json.dumps(seal)})

    @cached_property
    def _schema(self) -> Any:
        pyarrow = require("pyarrow", "parquet")
        entry = pyarrow.from_numpy_dtype(score_dtype(self.rows.dtype))
        fields = [
            (f"{name}_" if name == SCORES else name, kind) for name, kind in self._types.items()
        ]
        fields.append((SCORES, pyarrow.list_(entry, self.n_components)))
        columns = [name for name, _ in fields]
        notes = {"version": FORMAT_VERSION, "model_id": self.model_id, "columns": columns}
        return pyarrow.schema(fields, {NOTES: json.dumps(notes)})

    @cached_property
    def _types(self) -> dict[str, Any]:
        """Of the labels that all the rows have."""
        pyarrow, parts = require("pyarrow", "parquet"), self.rows.parts
        if not streams_labels(self.rows):
            return {name: each.type for name, each in self._coordinates(0, 1).items()}
        names = [
            name
            for name in parts[0].source.index
            if all(name in each.source.index for each in parts)
        ]
        columns: list[Any] = [part.source.annotations for part in parts]
        schemas = [pyarrow.schema([(name, each.types[name]) for name in names]) for each in columns]
        try:
            unified = pyarrow.unify_schemas(schemas, promote_options="permissive")
        except (pyarrow.ArrowTypeError, pyarrow.ArrowInvalid) as error:
            raise InputError(
                f"The index columns of {self.rows.name} differ in type from file to file "
                f"({error}). Write them with one type."
            ) from None
        return dict(zip(names, unified.types, strict=True))

    def _table(self, start: int, scores: np.ndarray) -> Any:
        pyarrow, stop = require("pyarrow", "parquet"), start + len(scores)
        if streams_labels(self.rows):
            labels = [self._column(name, start, stop) for name in self._types]
        else:
            labels = list(self._coordinates(start, stop).values())
        vectors = pyarrow.FixedSizeListArray.from_arrays(scores.ravel(), self.n_components)
        return pyarrow.Table.from_arrays([*labels, vectors], schema=self._schema)

    def _column(self, name: str, start: int, stop: int) -> Any:
        chunks = []
        for part in self.rows.take([(start, stop)]).parts:
            columns: Any = part.source.annotations
            chunks += (
                columns.as_arrow(name, slice(part.start, part.stop)).cast(self._types[name]).chunks
            )
        return require("pyarrow", "parquet").chunked_array(chunks, self._types[name])

    def _coordinates(self, start: int, stop: int) -> dict[str, Any]:
        samples, found = self.rows.samples, {}
        places = np.unravel_index(np.arange(start, stop), samples.shape)
        for name, labels in samples.coords.items():
            if labels.dims:
                own = tuple(places[samples.dims.index(dim)] for dim in labels.dims)
                found[name] = _as_arrow(replace(labels, dims=("row",), values=labels.values[own]))
        return found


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
