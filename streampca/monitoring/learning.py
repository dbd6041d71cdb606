"""A summary for each batch, and the model that they come to."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.options import Options
from streampca.core.solvers.covariance import Scatter, as_scatter
from streampca.core.summary import Summary, merge
from streampca.engine import fitting
from streampca.engine.machine import Machine
from streampca.engine.plan import plan_summary
from streampca.engine.reduction import Runner
from streampca.errors import InputError
from streampca.fitted.fit import Fit
from streampca.fitted.update import weights_for
from streampca.monitoring.folder import Folder
from streampca.monitoring.gates import Evidence
from streampca.monitoring.ledger import Batch, Ledger
from streampca.sources.opening import is_gone

_QUIETER = 0.25


def tolerating_gaps(options: Options) -> Options:
    """A gap must not end a night. The gate on skipped rows says when there are too many."""
    return replace(options, missing="drop") if options.missing == "error" else options


def with_count_fixed(fit: Fit) -> Fit:
    """A share of the variance could take another number each night, and limits would not hold."""
    return replace(fit, options=replace(fit.options, n_components=len(fit.model.variances)))


def summary_of(evidence: Evidence, batch: int, into: Fit | None, machine: Machine) -> Summary:
    """Of a batch's sound rows, to be merged `into` a model or to begin one."""
    rows, is_sound = evidence.arrivals.rows_of(batch), evidence.is_sound[evidence.span(batch)]
    like = evidence.fit
    weights = weights_for(like, rows)
    if not is_sound.all():
        weights = is_sound * (1.0 if weights is None else weights)
    # With more rows than features, a factor was chosen for a spectrum too steep for a scatter.
    is_steep = like.solver == "svd" and like.summary.n_used > 2 * like.summary.width
    plan = plan_summary(
        rows, like.options, machine, into.summary.max_rank if into else None, is_steep
    )
    means = like.options.select(like.model.mean)
    return fitting.summary(Runner(rows, machine), plan, like.options, weights, means)


def merged(summaries: Iterable[Summary], options: Options) -> Summary | None:
    """One at a time, so that memory does not grow with their number."""
    total = None
    for summary in summaries:
        if total is not None and Scatter in (type(total.form), type(summary.form)):
            total, summary = as_scatter(total), as_scatter(summary)
        total = summary if total is None else merge(total, summary, options)
    return total


def rebuilt(ledger: Ledger, folder: Folder, options: Options) -> Summary | None:
    """Of all the batches in the model, as if each had always been as it is now."""
    names = (batch.summary for batch in ledger.batches if ledger.is_in_model(batch))
    return merged((folder.summary(name) for name in names if name), options)


def with_summary(fit: Fit, summary: Summary | None) -> Fit:
    """The next model, with the signs of this one. Too few rows leave this one as it is."""
    if summary is None or summary.n_used <= (fit.options.count or 1):
        return fit
    return replace(fit.with_rows(summary, None), is_weighted=True).checked().succeeding(fit)


def compacted(ledger: Ledger, folder: Folder, options: Options) -> Ledger:
    """Summaries are kept apart only for as long as a correction or a revert can reach them.

    So the folder grows no faster than the data that is retained.
    """
    settled = min((step.run for step in ledger.steps), default=ledger.run)
    first_run = min((step.norm.first_run for step in ledger.steps), default=ledger.norm.first_run)
    batches = [
        replace(batch, summary=None) if batch.summary and batch.run < first_run else batch
        for batch in ledger.batches
    ]
    # With `half_life` the order counts, so only the oldest are merged.
    oldest: list[int] = []
    for i, batch in enumerate(batches):
        if not (batch.summary and ledger.is_in_model(batch)):
            continue
        if batch.run >= settled or not _is_gone(batch, folder):
            break
        batches[i] = replace(batch, is_closed=True)
        oldest.append(i)
    if len(oldest) > 1:
        summaries = (folder.summary(batches[i].summary or "") for i in oldest)
        total = merged(summaries, options)
        assert total is not None
        for i in oldest:
            batches[i] = replace(batches[i], summary=None)
        name = folder.keep_summary(total, ledger.run, len(ledger.batches))
        batches[oldest[-1]] = replace(batches[oldest[-1]], summary=name)
    return replace(ledger, batches=tuple(batches))


def _is_gone(batch: Batch, folder: Folder) -> bool:
    try:
        return batch.is_closed or any(
            is_gone(source, folder.source_options) for source in {s.source for s in batch.record}
        )
    except InputError:  # Its store cannot be reached from here, which says nothing of its rows.
        return False


def usual_shares(evidence: Evidence, batches: list[int]) -> dict[str, Any]:
    """For a `Norm`. A feature counts as lively as in its quieter batches."""
    tallies = [evidence.tally(batch) for batch in batches]
    present = np.sum([tally.present for tally in tallies], axis=0)
    changing = [tally.changes / np.maximum(tally.pairs, 1) for tally in tallies]
    liveliness = np.quantile(changing, _QUIETER, axis=0, method="lower")
    return {"presence": present / max(present.max(), 1), "liveliness": liveliness}
