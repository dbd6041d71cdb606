"""The jobs that apply a model: project, reconstruct and report."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from streampca.core.blocks import Block
from streampca.core.limits import Limits
from streampca.core.scoring import Scorer, score_dtype
from streampca.engine.division import divide_for_output
from streampca.engine.graph import Runner
from streampca.jobs import inputs, scoring
from streampca.jobs.learning import new_rows
from streampca.jobs.result import Result
from streampca.jobs.settings import Settings, split
from streampca.location import Location, PathLike
from streampca.reporting import numbers
from streampca.sources.rows import Rows
from streampca.storage import model_file, record, results
from streampca.storage.checkpoints import digest
from streampca.storage.files import replacing
from streampca.storage.fit import Fit
from streampca.storage.outputs import (
    ERRORS,
    PAGE,
    REPORT,
    REPORTING,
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
    rows = inputs.for_model(source, fit, given, settings)
    total = rows.shape[0]
    with inputs.machine_for(given, settings) as machine:
        plan = scoring.plan_scoring(rows, machine, len(fit.model.variances))[0].describe()
        if settings.dry_run:
            return Result("project", total, plan=plan)
        with claim(folder, [name], [*inputs.locations(rows), Location.of(model)]) as outputs:
            if (held := scoring.rows_held(folder / name, "scores", fit.model, rows)) == total:
                return Result.of("project", total, fit)
            scoring.score(rows, fit.model, machine, outputs, name, None, held).finish()
            written = outputs.commit()
    return Result.of("project", total, fit, rows_scored=total - held, outputs=written, plan=plan)


def reconstruct(scores: Any, model: PathLike, out: PathLike, **keywords: Any) -> Result:
    """Write the data that `scores` stand for to the Zarr group `out`, in the original shape."""
    given, settings = split("reconstruct", keywords)
    folder, name = inputs.file_in_folder(out)
    fit = _load(model, given, settings, folder, name)
    rows = scoring.open_scores(scores, fit.model, settings.span)
    total, features = rows.shape[0], fit.layout.features
    dtype = score_dtype(rows.dtype)
    with inputs.machine_for(given, settings) as machine:
        division, chunk = divide_for_output(
            rows, machine, fit.model.components.shape, dtype.itemsize * features.size
        )
        if settings.dry_run:
            return Result("reconstruct", total, plan=division.describe())
        with claim(folder, [name], [*inputs.locations(rows), Location.of(model)]) as outputs:
            witness = record.Witness.of(rows)
            scope = digest(fit.model.id, witness.record, chunk) if witness else None
            group = results.Group(outputs.group(name), fit.model.id, scope)
            order = fit.layout.axis_order(len(rows.samples.shape))
            target = group.array("reconstruction", rows.samples, chunk, features, dtype, order)
            runner = Runner(rows, machine, outputs.checkpoints(scope) if scope else None)
            work = partial(_reconstruct, Scorer(fit.model), target)
            runner.fold(division, work, _no_result, label="reconstruct", key=group.attempt)
            group.finish({})
            written = outputs.commit()
    return Result.of(
        "reconstruct", total, fit, rows_scored=total, outputs=written, plan=division.describe()
    )


def _no_result(*_: None) -> None:
    """The merge of a pass whose tasks only write."""


def _reconstruct(scorer: Scorer, target: results.Target, block: Block, start: int) -> None:
    target.write(start, scorer.reconstruct(block))


def report(source: Any, model: PathLike, out: PathLike, **keywords: Any) -> Result:
    """Write errors.zarr, report.json and report.html for `source` to the folder `out`."""
    given, settings = split("report", keywords)
    fit = _load(model, given, settings, Location.of(out), *REPORTING)
    rows = inputs.for_model(source, fit, given, settings)
    total = rows.shape[0]
    if settings.new_only:
        rows = rows.take(new_rows(fit, rows)[1])
        if not rows.shape[0]:
            return Result.of("report", total, fit)
    with inputs.machine_for(given, settings) as machine:
        plan = scoring.plan_scoring(rows, machine, len(fit.model.variances))[0].describe()
        if settings.dry_run:
            return Result("report", total, plan=plan)
        places = [*inputs.locations(rows), Location.of(model)]
        with claim(Location.of(out), REPORTING, places, whole=True) as outputs:
            done = scoring.score(rows, fit.model, machine, outputs, None, ERRORS)
            limits = fit.control_limits(settings.confidence)
            content = write_report(fit, rows, done, limits, settings, outputs, training=False)
            written = outputs.commit()
    return Result.of(
        "report", total, fit, content, rows_scored=rows.shape[0], outputs=written, plan=plan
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
    from streampca.reporting.page import render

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
