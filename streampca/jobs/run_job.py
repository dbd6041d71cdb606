"""The whole chain in two reads of the data, doing on a rerun only what is needed."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from typing import Any

from streampca.core.forms import Spectrum
from streampca.core.options import Options
from streampca.engine.machine import Machine
from streampca.engine.partition import TooBig
from streampca.errors import InputError
from streampca.fitted import limits, record
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.jobs import inputs, scoring
from streampca.jobs.applying import write_report
from streampca.jobs.learning import Lesson, counts_of, lesson_for
from streampca.jobs.result import Result
from streampca.jobs.settings import Settings, split
from streampca.location import Location, PathLike
from streampca.sources.alignment import align
from streampca.sources.rows import Rows
from streampca.storage import model_file
from streampca.storage.outputs import ERRORS, MODEL, PAGE, REPORT, RUN, SCORES, Outputs, claim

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
            checker = Checker(machine, outputs)
            earlier, new = _reusable(folder / MODEL, rows, options, checker)
            if earlier is not None and not new:
                content = _current(folder, earlier, rows, settings, checker)
                if content:
                    return Result.of("run", total, earlier, content)
            fit = _brought_up_to_date(earlier, new, rows, options, machine, outputs)
            done = scoring.score(rows, fit.checked().model, machine, outputs, SCORES, ERRORS)
            assert done.statistics is not None
            learned, scored = checker.confirmed(rows, fit.record, done.record)
            calibrated = limits.calibrated(
                fit.model, done.statistics, settings.confidence or limits.CONFIDENCE
            )
            model_file.save(replace(fit, limits=calibrated, record=learned), outputs.file(MODEL))
            done = replace(done, record=scored)
            content = write_report(fit, rows, done, calibrated, settings, outputs, training=True)
            written = outputs.commit()
    counts = counts_of(fit, earlier, rows) | done.counts
    return Result.of("run", total, fit, content, outputs=written, plan=plan, **counts)


def _brought_up_to_date(
    earlier: Fit | None,
    new: list[tuple[int, int]],
    rows: Rows,
    options: Options,
    machine: Machine,
    outputs: Outputs,
) -> Fit:
    if earlier is None:
        return Lesson(rows, options).learn(machine, outputs.checkpoints)
    if not new:
        return earlier
    lesson = lesson_for(earlier, rows, new, options)
    fit = lesson.learn(machine, outputs.checkpoints)
    if lesson.prior is None or fit.accurate:
        return fit
    log.info("The stored summary is not accurate enough any more; fitting again.")
    return Lesson(rows, options, start=earlier).learn(machine, outputs.checkpoints)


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
    place: Location, rows: Rows, options: Options, checker: Checker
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

    if fit.record is None or fit.set_aside or not rows.is_trackable:
        return anew("it is not known whether the saved model is of these rows")
    if differing - recuttable:
        return anew(f"the saved model has other options ({', '.join(sorted(differing))})")
    try:
        if align(rows.features, fit.layout.features, rows.name, "the saved model") is not None:
            return anew("the saved model has other features, or has them in another order")
    except InputError:
        return anew("the data has other features")
    try:
        held = checker.verified(fit.record, rows)
    except record.Rewritten:
        return anew("the data has changed")
    fit, new = replace(fit, record=held), record.unseen(held, rows)
    # With forgetting, the order of the rows matters as well.
    in_order = options.half_life is None or record.is_prefix(held, rows)
    if record.size(held) + record.count(new) != rows.shape[0] or not in_order:
        return anew("the saved model holds other rows")
    if differing and not new and not (fit := fit.recut(options)).accurate:
        return anew("the saved summary is not accurate enough for these components")
    return fit, new


def _current(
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
        held = scoring.held_in(folder / name, array, fit.model, rows, checker)
        if not scoring.is_current(folder / name, held, rows):
            return None
    return content if (folder / PAGE).exists() else None
