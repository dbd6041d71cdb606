"""The pass of `project` that writes one Parquet file, which must get its rows in order."""

from __future__ import annotations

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
    table = score_table.ScoreTable(rows, len(fit.model.variances), fit.model.id)
    scorer, start, skipped = Scorer(fit.model, fit.options, machine.placing), 0, 0
    with table.writing(outputs.file(name), scope_of(fit, rows)) as write_behind:
        for some, scores in in_turn(rows, scorer, Scorer.project, machine):
            write_behind(start, scores)
            read.extend(record.of(some) or ())
            start, skipped = start + len(scores), skipped + int(np.isnan(scores[:, 0]).sum())
    inputs.checker_for(machine, outputs).confirmed(rows, tuple(read))
    counts = {"rows_scored": rows.shape[0] - skipped, "rows_skipped": skipped}
    return counts | {"absent_chunks": rows.receipt.filled}
