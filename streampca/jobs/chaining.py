"""The whole chain in two reads of the data, doing on a rerun only what is needed."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from typing import Any

from streampca.core import limits
from streampca.core.forms import Spectrum
from streampca.core.options import Options
from streampca.engine.division import TooBig
from streampca.engine.machine import Machine
from streampca.errors import InputError
from streampca.jobs import inputs, scoring
from streampca.jobs.applying import write_report
from streampca.jobs.learning import Lesson, lesson_for
from streampca.jobs.result import Result
from streampca.jobs.settings import Settings, split
from streampca.location import Location, PathLike
from streampca.sources.rows import Rows
from streampca.storage import model_file, record
from streampca.storage.fit import Fit
from streampca.storage.outputs import ERRORS, MODEL, PAGE, REPORT, RUN, SCORES, claim

log = logging.getLogger("streampca")


def run(source: Any, out: PathLike, **keywords: Any) -> Result:
    """Fit, project and report, into the folder `out`."""
    given, settings = split("run", keywords)
    rows, options = inputs.for_fitting(source, given, settings)
    folder, total = Location.of(out), rows.shape[0]
    with inputs.machine_for(given, settings) as machine:
        plan = _plan(rows, options, machine)
        if settings.dry_run:
            return Result("run", total, plan=plan)
        with claim(folder, RUN, inputs.locations(rows), whole=True) as outputs:
            fit, new = _reusable(folder / MODEL, rows, options)
            if fit is not None and not new and (content := _current(folder, fit, rows, settings)):
                return Result.of("run", total, fit, content)
            count = total if fit is None else record.count(new)
            if fit is None or new:
                lesson = (
                    Lesson(rows, options) if fit is None else lesson_for(fit, rows, new, options)
                )
                fit = lesson.learn(machine, outputs.checkpoints)
                if lesson.prior is not None and not fit.accurate:
                    log.info("The stored summary is not accurate enough any more; fitting again.")
                    fit = Lesson(rows, options, start=lesson.prior).learn(
                        machine, outputs.checkpoints
                    )
            done = scoring.score(rows, fit.checked().model, machine, outputs, SCORES, ERRORS)
            assert done.statistics is not None
            calibrated = limits.calibrated(
                fit.model, done.statistics, settings.confidence or limits.CONFIDENCE
            )
            model_file.save(replace(fit, limits=calibrated), outputs.file(MODEL))
            content = write_report(fit, rows, done, calibrated, settings, outputs, training=True)
            written = outputs.commit()
    return Result.of(
        "run", total, fit, content, rows_fitted=count, rows_scored=total, outputs=written, plan=plan
    )


def _plan(rows: Rows, options: Options, machine: Machine) -> dict[str, Any]:
    """Both passes, so that a job is refused before any read, with a budget that does for both."""
    k = min(options.count or (100 if options.share else rows.shape[1]), *rows.shape)
    try:
        plan = Lesson(rows, options).plans(machine)[0].describe()
    except TooBig as error:
        try:
            scoring.plan_scoring(rows, machine, k)
        except TooBig as other:
            raise max(error, other, key=lambda refusal: refusal.advised) from None
        raise
    peak = max(plan["projected_peak"], scoring.plan_scoring(rows, machine, k)[0].peak)
    return plan | {"passes": plan["passes"] + 1, "projected_peak": peak}


def _reusable(
    place: Location, rows: Rows, options: Options
) -> tuple[Fit | None, list[tuple[int, int]]]:
    """The saved model, if it is of some of these rows with these options, and the rows it lacks."""
    if not place.exists():
        return None, []
    fit = model_file.load(place)
    differing = set(options.differences(fit.options)) - {"memory", "sample_axes"}
    recuttable = set() if isinstance(fit.summary.form, Spectrum) else {"n_components", "whiten"}

    def anew(reason: str) -> tuple[None, list[tuple[int, int]]]:
        log.info("Fitting anew: %s.", reason)
        return None, []

    if fit.record is None or fit.set_aside or not record.is_trackable(rows):
        return anew("it is not known whether the saved model is of these rows")
    if differing - recuttable:
        return anew(f"the saved model has other options ({', '.join(sorted(differing))})")
    try:
        fit.layout.features.check_same(rows.features, rows.name, "the saved model")
        held = record.verified(fit.record, rows)
    except InputError:
        return anew("the data has changed")
    fit, new = replace(fit, record=held), record.unseen(held, rows)
    # With forgetting, the order of the rows matters as well.
    in_order = options.half_life is None or record.is_prefix(held, rows)
    if record.size(held) + record.count(new) != rows.shape[0] or not in_order:
        return anew("the saved model holds other rows")
    if differing and not new and not (fit := fit.recut(options)).accurate:
        return anew("the saved summary is not accurate enough for these components")
    return fit, new


def _current(folder: Location, fit: Fit, rows: Rows, settings: Settings) -> dict[str, Any] | None:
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
    arrays = {SCORES: "scores", ERRORS: "squared_error"}
    held = [scoring.rows_held(folder / name, arrays[name], fit.model, rows) for name in arrays]
    return content if min(held) == rows.shape[0] and (folder / PAGE).exists() else None
