"""The `monitor` job."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Unpack

from streampca.core.options import Options
from streampca.errors import InputError
from streampca.fitted import record
from streampca.fitted.checking import Checker
from streampca.jobs import inputs, scoring
from streampca.jobs.monitor_run import Run, as_it_stands, line_without_rows
from streampca.jobs.result import Result
from streampca.jobs.settings import MonitorKeywords, Settings, split, with_keywords
from streampca.location import PathLike
from streampca.monitoring import intake, learning
from streampca.monitoring.adoption import adopted
from streampca.monitoring.folder import Folder, claimed
from streampca.monitoring.ledger import STEPS_KEPT, Ledger
from streampca.sources.failures import Unreadable
from streampca.storage.lease import Lease

_NOTHING_TO_ACCEPT = "The last rows that were judged passed, so there is nothing to accept."


@with_keywords
def monitor(source: Any, out: PathLike, **keywords: Unpack[MonitorKeywords]) -> Result:
    """Judge the new rows by the model as it stands, learn from the sound ones, and keep a history.

    Parameters
    ----------
    source : path, glob or a list of those
        Data that has the new rows, with or without the old ones.
    out : path
        The monitor's folder. The first run fits its model.
    {keywords}

    Returns
    -------
    Result
        Its `rows` are those that were judged. `passed` says whether the gates held, and `reasons`
        why not. `notes` are warnings that failed no gate. Without new rows, it has the verdict of
        the last run.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(900, 5))
    >>> np.save("day1.npy", x[:600])
    >>> monitor("day*.npy", "watch", n_components=2).rows_fitted
    600
    >>> np.save("day2.npy", x[600:] + [0, 0, 9, 0, 0])
    >>> result = monitor("day*.npy", "watch")
    >>> result.failed_gates, result.rows_fitted
    (('max_flagged',), 0)
    """
    given, settings = split("monitor", keywords)
    if settings.accept and settings.revert:
        raise InputError("Give `accept` or `revert`, not both.")
    place = inputs.place(out, source, settings)
    request = request_for(source, given, settings)
    with inputs.machine_for(settings) as machine:
        if settings.dry_run:
            folder = Folder(place, Lease(), settings.storage_options)
            return _planned(request, folder, Checker(machine))
        with claimed(place, request.places, settings.storage_options) as folder:
            ledger = folder.ledger() or adopted(folder)
            written: tuple[str, ...] = ()
            if ledger is not None and not folder.is_published(ledger):
                written = folder.publish(ledger)
            if settings.revert:
                # If the last run was a revert that was killed, publishing has just finished it.
                if ledger is None or not (written and ledger.is_after_revert):
                    ledger = _revert(ledger, folder)
                    written = folder.publish(ledger)
                return as_it_stands(ledger, folder, ledger.last_line["notes"], written)
            if settings.accept and ledger is not None and not ledger.last_failures():
                return as_it_stands(ledger, folder, [_NOTHING_TO_ACCEPT], written)
            try:
                result = Run(request, settings, folder, machine, ledger).result()
            except Unreadable:
                if len(request.items) == 1:
                    raise
                # Damage in the middle of a file is too rare to look for on every night.
                wary = replace(request, is_wary=True)
                result = Run(wary, settings, folder, machine, ledger).result()
            return replace(result, outputs=result.outputs or written)


def request_for(source: Any, given: dict[str, Any], settings: Settings) -> intake.Request:
    return intake.Request(
        source,
        given,
        settings.variable,
        settings.roles,
        settings.unwritten,
        settings.storage_options,
        settings.span,
    )


def _planned(request: intake.Request, folder: Folder, checker: Checker) -> Result:
    ledger = folder.ledger()
    fit = folder.model(ledger.model) if ledger else None
    found = intake.take(request, ledger, fit, checker)
    if found.arrivals is None:
        return Result("monitor", 0)
    rows, k = found.arrivals.rows, 1 if fit is None else len(fit.model.variances)
    plan = scoring.plan_scoring(rows, checker.machine, k, Options(), by_columns=False)[0].describe()
    return Result("monitor", rows.shape[0], plan=plan | {"batches": len(found.arrivals.spans)})


def _revert(ledger: Ledger | None, folder: Folder) -> Ledger:
    if ledger is None or not ledger.steps:
        raise InputError(
            f"{folder.place} has no earlier model to go back to. It keeps those from before the "
            f"last {STEPS_KEPT} runs that learned."
        )
    step, before = ledger.steps[-1], ledger.reverted()
    fit = folder.model(step.model)
    if step.is_outdated:
        rebuilt = learning.with_summary(fit, learning.rebuilt(before, folder, fit.options))
        fit = replace(rebuilt, limits=fit.limits)
    run = ledger.run + 1
    folder.keep_model(fit, run)
    n_rows = sum(record.size(batch.record) for batch in ledger.batches if batch.run == step.run)
    note = (
        f"Went back to the model from before run {step.run}, whose {n_rows:,} rows stay out until "
        "they are corrected."
    )
    line = line_without_rows(run, [note], reverted_run=step.run)
    before = replace(before, run=run, model=run, line=line).with_model_id(fit.model.id)
    folder.commit(before)
    return before
