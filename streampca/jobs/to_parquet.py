"""The pass of `project` that writes one Parquet file, which must get its rows in order."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np

from streampca.core.scoring import Scorer
from streampca.engine.machine import Machine
from streampca.engine.mapping import in_turn
from streampca.fitted import record
from streampca.fitted.fit import Fit
from streampca.jobs import inputs
from streampca.jobs.currency import labels_of
from streampca.sources.rows import Rows
from streampca.storage import score_table
from streampca.storage.checkpoints import digest
from streampca.storage.outputs import Outputs


def scope_of(fit: Fit, rows: Rows) -> str | None:
    """The same for as long as the file would be. None if there is no telling."""
    listed = record.listed(rows)
    labels = (
        [part.source.index for part in rows.parts]
        if score_table.streams_labels(rows)
        else labels_of(rows)
    )
    gaps = (fit.options.missing, fit.options.missing_values)
    return digest(fit.model.id, gaps, labels, [vars(each) for each in listed]) if listed else None


def write(rows: Rows, fit: Fit, machine: Machine, outputs: Outputs) -> dict[str, int]:
    """Stage the file, and return the counts for a `Result`."""
    [name] = outputs.names
    read: list[record.Stretch] = []
    skipped = 0

    def tables() -> Iterator[Any]:
        nonlocal skipped
        start = 0
        for some, scores in in_turn(rows, Scorer(fit.model, fit.options), Scorer.project, machine):
            read.extend(record.of(some) or ())
            skipped += int(np.isnan(scores[:, 0]).sum())
            yield score_table.table_of(
                score_table.labels_between(rows, start, start + len(scores)), scores
            )
            start += len(scores)

    notes = {"model_id": fit.model.id, "scope": scope_of(fit, rows)}
    remaining = tables()
    first = next(remaining)
    with (
        score_table.writing(outputs.file(name), first.schema, notes) as writer,
        ThreadPoolExecutor(1) as behind,
    ):
        writing: Future[None] = behind.submit(lambda: None)
        for table in chain([first], remaining):
            writing.result()
            writing = behind.submit(
                writer.write_table, score_table.joined([table], first.schema, rows)
            )
        writing.result()
    inputs.checker_for(machine, outputs).confirmed(rows, tuple(read))
    counts = {"rows_scored": rows.shape[0] - skipped, "rows_skipped": skipped}
    return counts | {"absent_chunks": rows.receipt.filled}
