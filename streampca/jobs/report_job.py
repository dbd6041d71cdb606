"""The `report` job."""

from __future__ import annotations

from typing import Any, Unpack

from streampca.errors import InputError
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.fitted.limits import Limits
from streampca.fitted.update import new_rows
from streampca.jobs import inputs, scoring
from streampca.jobs.currency import agrees_with, held_in
from streampca.jobs.result import Result
from streampca.jobs.settings import ReportKeywords, Settings, split, with_keywords
from streampca.location import Location, PathLike
from streampca.report import numbers
from streampca.sources.notes import notes_at
from streampca.sources.rows import Rows
from streampca.storage.files import replacing
from streampca.storage.outputs import ERRORS, PAGE, REPORT, REPORTING, SCORES, Outputs, claim


@with_keywords
def report(
    source: Any, model: PathLike, out: PathLike, **keywords: Unpack[ReportKeywords]
) -> Result:
    """Report how well a model describes some data.

    Parameters
    ----------
    source : path, glob, array or a list of those
        The data.
    model : path
        The model's .npz file.
    out : path
        The folder in which to write errors.zarr, report.json and report.html.
    {keywords}

    Returns
    -------
    Result
        Its `report` is the content of report.json, and `passed` says whether the gates held.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs
    >>> x = np.random.default_rng(0).normal(size=(100, 5))
    >>> _ = jobs.fit(x, "model.npz", n_components=2)
    >>> report(x + 10, "model.npz", "shifted", max_flagged=0.1).passed
    False
    """
    given, settings = split("report", keywords)
    stored, folder = (inputs.place(path, source, settings) for path in (model, out))
    fit = inputs.model_to_apply(stored, given, settings, folder, *REPORTING)
    rows = inputs.for_model(source, fit, given, settings, fit.model.used)
    n_rows = rows.shape[0]
    with inputs.machine_for(settings) as machine:
        if settings.new_only:
            rows = rows.take(new_rows(fit, rows, Checker(machine))[1])
            if not rows.shape[0]:
                return Result.of("report", n_rows, fit)
        partition, _ = scoring.plan_scoring(rows, machine, len(fit.model.variances), fit.options)
        plan = partition.describe()
        if settings.dry_run:
            return Result("report", n_rows, plan=plan)
        places = [*inputs.locations(rows), stored]
        with claim(folder, REPORTING, places, whole=True) as outputs:
            checker = inputs.checker_for(machine, outputs)
            _check_same_data(folder, fit, rows, checker)
            done = scoring.score(rows, fit, machine, outputs, None, ERRORS).confirmed(checker, rows)
            limits = fit.control_limits(settings.confidence)
            content = write_report(fit, rows, done, limits, settings, outputs, training=False)
            written = outputs.commit()
    return Result.of("report", n_rows, fit, content, outputs=written, plan=plan, **done.counts)


def _check_same_data(folder: Location, fit: Fit, rows: Rows, checker: Checker) -> None:
    """Errors beside a folder's scores are taken to be of the same rows and the same model."""
    notes = notes_at(folder / SCORES)
    if notes is None:
        return
    if rows.is_trackable and notes.get("record"):
        is_same = bool(held_in(folder / SCORES, "scores", fit, rows, checker))
    else:
        is_same = agrees_with(folder / SCORES, fit, rows)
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
    assert done.statistics is not None
    gates = {"max_error": settings.max_error, "max_flagged": settings.max_flagged}
    content = numbers.build(fit, rows, done.statistics, limits, done.flag(limits), gates, training)
    write_pages(content, fit, outputs)
    done.finish()
    return content


def write_pages(content: dict[str, Any], fit: Fit, outputs: Outputs) -> None:
    from streampca.report.page import render

    for name, text in ((PAGE, render(content, fit)), (REPORT, numbers.dumps(content))):
        with replacing(outputs.file(name)) as file:
            file.write(text.encode())
