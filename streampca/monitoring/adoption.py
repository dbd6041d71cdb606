"""Beginning to monitor with a model that is in the folder already."""

from __future__ import annotations

import json
import logging
from dataclasses import replace

import numpy as np

from streampca.fitted import record
from streampca.fitted.fit import Fit
from streampca.monitoring import learning
from streampca.monitoring.folder import LATEST, Folder
from streampca.monitoring.ledger import Batch, Ledger, Norm
from streampca.storage import model_file
from streampca.storage.outputs import MODEL, REPORT

log = logging.getLogger("streampca")


def adopted(folder: Folder) -> Ledger | None:
    """The model's rows become one batch, and those that were set aside become failed ones."""
    if (folder.place / MODEL).version() is None:
        return None
    stored = model_file.load(folder.place / MODEL)
    if stored.record is None:
        log.warning(
            "%s does not say which rows it was fitted on, so all rows count as new. "
            "Any that it has already will count twice.",
            folder.place / MODEL,
        )
    fit = _as_monitors_have_it(stored)
    folder.keep_model(fit, 0)
    learned = Batch(stored.record or (), 0, (), True, folder.keep_summary(fit.summary, 0, 0))
    failed = [Batch(tuple(run), 1, ("max_flagged",)) for run in record.runs(stored.set_aside)]
    report = json.loads((folder.place / LATEST / REPORT).content() or "{}")
    gates = tuple(report.get("gates", {}).get("failed", ()))
    ledger = Ledger(
        run=1,
        model=0,
        model_ids=(fit.model.id,),
        norm=Norm(0, stored.options),
        batches=tuple(sorted([learned, *failed], key=_end)),
        failed=gates,
        reasons=(f"The last rows failed; see {folder.place / LATEST / 'report.html'}.",)
        * bool(gates),
    )
    folder.commit(ledger)
    return ledger


def _end(batch: Batch) -> tuple[str, int]:
    return (batch.record[-1].source, batch.record[-1].stop) if batch.record else ("", 0)


def _as_monitors_have_it(fit: Fit) -> Fit:
    """With its features and its number of components fixed, and its record left to the ledger."""
    model, limits = fit.model, replace(fit.control_limits(), method="provisional")
    options = learning.tolerating_gaps(fit.options)
    options = replace(options, columns=model.used, n_components=len(model.variances))
    summary = fit.summary.reordered(np.flatnonzero(fit.summary.seen))
    return Fit(options, fit.layout, summary, fit.solver, None, model, limits, is_weighted=True)
