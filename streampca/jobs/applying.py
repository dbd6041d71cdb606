"""The jobs that apply a model: project, reconstruct and report."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from operator import add
from typing import Any

import numpy as np

from streampca.core.blocks import Block, dense
from streampca.core.scoring import Scorer, score_dtype
from streampca.engine.partition import divide_for_output
from streampca.engine.reduction import Runner
from streampca.errors import InputError
from streampca.fitted import record
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.fitted.limits import Limits
from streampca.jobs import inputs, scoring
from streampca.jobs.learning import new_rows
from streampca.jobs.result import Result
from streampca.jobs.settings import Settings, split
from streampca.location import Location, PathLike
from streampca.report import numbers
from streampca.sources.notes import notes_at
from streampca.sources.rows import Rows
from streampca.storage import model_file, results
from streampca.storage.checkpoints import digest
from streampca.storage.files import replacing
from streampca.storage.outputs import (
    ERRORS,
    PAGE,
    REPORT,
    REPORTING,
    SCORES,
    Outputs,
    claim,
    finish_commits,
)


def _load(
    model: PathLike, given: dict[str, Any], settings: Settings, folder: Location, *names: str
) -> Fit:
    """The model to apply, for a job that will write `names` in `folder`."""
    if not settings.dry_run:
        finish_commits(folder, names)
    fit = model_file.load(Location.of(model), to_apply=True)
    if "missing" in given:
        fit = replace(fit, model=replace(fit.model, missing=given["missing"]))
    return fit


def project(source: Any, model: PathLike, out: PathLike, **keywords: Any) -> Result:
    """Write the scores of `source` to the Zarr group `out`. A rerun adds only new rows."""
    given, settings = split("project", keywords)
    folder, name = inputs.file_in_folder(out)
    fit = _load(model, given, settings, folder, name)
    rows = inputs.for_model(source, fit, given, settings, fit.model.used)
    total = rows.shape[0]
    with inputs.machine_for(given, settings) as machine:
        plan = scoring.plan_scoring(rows, machine, len(fit.model.variances))[0].describe()
        if settings.dry_run:
            return Result("project", total, plan=plan)
        with claim(folder, [name], [*inputs.locations(rows), Location.of(model)]) as outputs:
            checker = Checker(machine, outputs)
            held = scoring.held_in(folder / name, "scores", fit.model, rows, checker)
            if scoring.is_current(folder / name, held, rows):
                return Result.of("project", total, fit)
            done = scoring.score(rows, fit.model, machine, outputs, name, None, held)
            done.confirmed(checker, rows).finish()
            written = outputs.commit()
    return Result.of("project", total, fit, outputs=written, plan=plan, **done.counts)


def reconstruct(scores: Any, model: PathLike, out: PathLike, **keywords: Any) -> Result:
    """Write the data that `scores` stand for to the Zarr group `out`, in the original shape."""
    given, settings = split("reconstruct", keywords)
    folder, name = inputs.file_in_folder(out)
    fit = _load(model, given, settings, folder, name)
    rows = scoring.open_scores(scores, fit.model, settings.span)
    total, features = rows.shape[0], fit.layout.features
    dtype = score_dtype(rows.dtype)
    with inputs.machine_for(given, settings) as machine:
        partition, chunk = divide_for_output(
            rows, machine, fit.model.components.shape, dtype.itemsize * features.size
        )
        if settings.dry_run:
            return Result("reconstruct", total, plan=partition.describe())
        with claim(folder, [name], [*inputs.locations(rows), Location.of(model)]) as outputs:
            listed = record.listed(rows)
            scope = digest(fit.model.id, listed, chunk) if listed else None
            group = results.Group(outputs.group(name), fit.model.id, scope)
            order = fit.layout.axis_order(len(rows.samples.shape))
            target = group.array(
                "reconstruction", rows.samples, chunk, features, dtype, order, attrs=features.attrs
            )
            runner = Runner(rows, machine, outputs.checkpoints(scope) if scope else None)
            work = partial(_reconstruct, Scorer(fit.model), target)
            skipped = runner.fold(partition, work, add, label="reconstruct", key=group.attempt)
            Checker(machine, outputs).confirmed(rows, record.of(rows))
            group.finish({})
            written = outputs.commit()
    counts = {"rows_scored": total - skipped, "rows_skipped": skipped}
    counts["absent_chunks"] = rows.receipt.filled
    return Result.of(
        "reconstruct", total, fit, outputs=written, plan=partition.describe(), **counts
    )


def _reconstruct(scorer: Scorer, target: results.Target, block: Block, start: int) -> int:
    """Returns how many rows had no scores."""
    target.write(start, scorer.reconstruct(block))
    return int(np.isnan(dense(block[:, :1])).sum())


def report(source: Any, model: PathLike, out: PathLike, **keywords: Any) -> Result:
    """Write errors.zarr, report.json and report.html for `source` to the folder `out`."""
    given, settings = split("report", keywords)
    fit = _load(model, given, settings, Location.of(out), *REPORTING)
    rows = inputs.for_model(source, fit, given, settings, fit.model.used)
    total, folder = rows.shape[0], Location.of(out)
    with inputs.machine_for(given, settings) as machine:
        if settings.new_only:
            rows = rows.take(new_rows(fit, rows, Checker(machine))[1])
            if not rows.shape[0]:
                return Result.of("report", total, fit)
        plan = scoring.plan_scoring(rows, machine, len(fit.model.variances))[0].describe()
        if settings.dry_run:
            return Result("report", total, plan=plan)
        places = [*inputs.locations(rows), Location.of(model)]
        with claim(folder, REPORTING, places, whole=True) as outputs:
            checker = Checker(machine, outputs)
            _check_same_data(folder, fit, rows, checker)
            done = scoring.score(rows, fit.model, machine, outputs, None, ERRORS)
            done = done.confirmed(checker, rows)
            limits = fit.control_limits(settings.confidence)
            content = write_report(fit, rows, done, limits, settings, outputs, training=False)
            written = outputs.commit()
    return Result.of("report", total, fit, content, outputs=written, plan=plan, **done.counts)


def _check_same_data(folder: Location, fit: Fit, rows: Rows, checker: Checker) -> None:
    """Errors beside a folder's scores are taken to be of the same rows and the same model."""
    notes = notes_at(folder / SCORES)
    if notes is None:
        return
    if rows.is_trackable and notes.get("record"):
        is_same = bool(scoring.held_in(folder / SCORES, "scores", fit.model, rows, checker))
    else:
        is_same = scoring.agrees_with(folder / SCORES, fit.model, rows)
    if not is_same:
        raise InputError(
            f"{folder} holds the scores of other rows or another model, which this report's "
            "errors would seem to belong to. Choose another folder for the output."
        )


def write_report(
    fit: Fit,
    rows: Rows,
    done: scoring.Scoring,
    limits: Limits,
    settings: Settings,
    outputs: Outputs,
    training: bool,
) -> dict[str, Any]:
    """Stage both reports, and mark the pass's groups complete."""
    from streampca.report.page import render

    assert done.statistics is not None
    gates = {"max_error": settings.max_error, "max_flagged": settings.max_flagged}
    content = numbers.build(
        fit, rows, done.statistics, limits, done.flagged(limits), gates, training
    )
    for name, text in ((PAGE, render(content, fit)), (REPORT, numbers.dumps(content))):
        with replacing(outputs.file(name)) as file:
            file.write(text.encode())
    done.finish()
    return content
