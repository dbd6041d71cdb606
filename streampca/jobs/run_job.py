"""The `run` job: the whole chain in two reads of the data, and on a rerun only what is needed."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from typing import Any, Unpack

from streampca.core.options import Options
from streampca.engine.machine import Machine
from streampca.engine.partition import TooBig
from streampca.engine.plan import expected_components
from streampca.errors import InputError
from streampca.fitted import limits, record
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.fitted.fitting import Fitting
from streampca.fitted.update import Spans, new_rows, plan_update
from streampca.jobs import inputs, scoring
from streampca.jobs.currency import held_in, is_current
from streampca.jobs.report_job import write_report
from streampca.jobs.result import Result, counts_of
from streampca.jobs.settings import RunKeywords, Settings, split, with_keywords
from streampca.location import Location, PathLike
from streampca.report.calibration import calibrated
from streampca.sources.alignment import align
from streampca.sources.rows import Rows
from streampca.storage import model_file
from streampca.storage.outputs import ERRORS, MODEL, PAGE, REPORT, RUN, SCORES, Outputs, claim

log = logging.getLogger("streampca")


class _NotReusable(Exception):
    """Why the saved model is not a fit of these rows with these options."""


@with_keywords
def run(source: Any, out: PathLike, **keywords: Unpack[RunKeywords]) -> Result:
    """Fit, project and report. A rerun does only what is needed.

    Parameters
    ----------
    source : path, glob, array or a list of those
        The data.
    out : path
        The folder in which to write model.npz, scores.zarr, errors.zarr and the report.
    {keywords}

    Returns
    -------
    Result
        Its `report` is the content of report.json, and `passed` says whether the gates held.

    Examples
    --------
    >>> import numpy as np
    >>> np.save("x.npy", np.random.default_rng(0).normal(size=(100, 5)))
    >>> run("x.npy", "results", n_components=2).rows_fitted
    100
    >>> run("x.npy", "results", n_components=2).outputs
    ()
    """
    given, settings = split("run", keywords)
    rows, options = inputs.for_fitting(source, given, settings)
    folder, n_rows = inputs.place(out, source, settings), rows.shape[0]
    with inputs.machine_for(settings) as machine:
        plan = _plan(rows, options, machine)
        if settings.dry_run:
            return Result("run", n_rows, plan=plan)
        with claim(folder, RUN, inputs.locations(rows), whole=True) as outputs:
            checker = inputs.checker_for(machine, outputs)
            earlier, new = _saved(folder / MODEL, rows, options, checker)
            if earlier is None:
                fit = Fitting(rows, options, rows.weights()).run(machine, outputs.checkpoints)
            elif new:
                fit = _updated(earlier, rows, new, options, checker, outputs, settings)
            elif content := _current_report(folder, earlier, rows, settings, checker):
                return Result.of("run", n_rows, earlier, content)
            else:
                fit = earlier

            done = scoring.score(rows, fit.checked(), machine, outputs, SCORES, ERRORS)
            learned, scored = checker.confirmed(rows, fit.record, done.record)
            assert done.statistics is not None
            found = calibrated(fit.model, done.statistics, settings.confidence or limits.CONFIDENCE)
            model_file.save(replace(fit, limits=found, record=learned), outputs.file(MODEL))
            done = replace(done, record=scored)
            content = write_report(fit, rows, done, found, settings, outputs, training=True)
            written = outputs.commit()
    counts = counts_of(fit, earlier, rows) | done.counts
    return Result.of("run", n_rows, fit, content, outputs=written, plan=plan, **counts)


def _plan(rows: Rows, options: Options, machine: Machine) -> dict[str, Any]:
    """Both passes, so that a job is refused before any read, with a budget that does for both."""
    k = expected_components(options, *rows.shape)
    try:
        plan = Fitting(rows, options).plans(machine)[0].describe()
    except TooBig as error:
        try:
            scoring.plan_scoring(rows, machine, k, options)
        except TooBig as other:
            raise max(error, other, key=lambda refusal: refusal.advised) from None
        raise
    peak = max(plan["projected_peak"], scoring.plan_scoring(rows, machine, k, options)[0].peak)
    return plan | {"passes": plan["passes"] + 1, "projected_peak": peak}


def _saved(
    place: Location, rows: Rows, options: Options, checker: Checker
) -> tuple[Fit | None, Spans]:
    """The saved model, if it is of some of these rows with these options, and the rows it lacks."""
    if not place.exists():
        return None, []
    try:
        return _reused(model_file.load(place), rows, options, checker)
    except _NotReusable as reason:
        log.info("Fitting anew: %s.", reason)
        return None, []


def _reused(saved: Fit, rows: Rows, options: Options, checker: Checker) -> tuple[Fit, Spans]:
    column = rows.parts[0].source.roles.weight
    is_weighted_alike = saved.layout.roles.weight == column and saved.is_weighted == bool(column)
    if saved.record is None or saved.set_aside or not (is_weighted_alike and rows.is_trackable):
        raise _NotReusable("it is not known whether the saved model is of these rows")
    differing = set(options.differences(saved.options)) - {"sample_axes"}
    if differing - {"n_components", "whiten"}:
        raise _NotReusable(f"the saved model has other options ({', '.join(sorted(differing))})")
    try:
        is_in_order = align(rows.features, saved.layout.features, rows.name, "it") is None
    except InputError:
        is_in_order = False
    if not is_in_order:
        raise _NotReusable("the saved model has other features, or has them in another order")
    saved = replace(saved, layout=replace(saved.layout, roles=rows.parts[0].source.roles))
    try:
        saved, new = new_rows(saved, rows, checker)
    except record.Rewritten:
        raise _NotReusable("the data has changed") from None
    held = saved.record or ()
    # With forgetting, the order of the rows matters as well.
    is_same_order = options.half_life is None or record.is_prefix(held, rows)
    if record.size(held) + record.count(new) != rows.shape[0] or not is_same_order:
        raise _NotReusable("the saved model holds other rows")
    if differing and not new:
        try:
            saved = saved.recut(options)
        except InputError:
            raise _NotReusable("the saved model kept too few components") from None
        if not saved.accurate:
            raise _NotReusable("the saved summary is not accurate enough for these components")
    return saved, new


def _updated(
    earlier: Fit,
    rows: Rows,
    new: Spans,
    options: Options,
    checker: Checker,
    outputs: Outputs,
    settings: Settings,
) -> Fit:
    update = plan_update(earlier, rows, new, options, checker, settings.unwritten)
    fit = update.run(checker.machine, outputs.checkpoints)
    if update.fitting.prior is None or fit.accurate:
        return fit
    log.info("The stored summary is not accurate enough any more; fitting again.")
    fitting = Fitting(rows, options, rows.weights(), replaces=earlier)
    return fitting.run(checker.machine, outputs.checkpoints)


def _current_report(
    folder: Location, fit: Fit, rows: Rows, settings: Settings, checker: Checker
) -> dict[str, Any] | None:
    """The report, if every output is that of this model, these rows and these settings."""
    try:
        with (folder / REPORT).open() as file:
            content = json.load(file)
        made = [content["model_id"], content["training"], content["limits"]["confidence"]]
        made += [content["gates"][name] for name in ("max_error", "max_flagged")]
    except (FileNotFoundError, ValueError, KeyError):
        return None
    confidence = settings.confidence or limits.CONFIDENCE
    if made != [fit.model.id, True, confidence, settings.max_error, settings.max_flagged]:
        return None
    for name, array in ((SCORES, "scores"), (ERRORS, "squared_error")):
        if not is_current(folder / name, held_in(folder / name, array, fit, rows, checker), rows):
            return None
    return content if (folder / PAGE).exists() else None
