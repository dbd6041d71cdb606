"""The jobs that make or extend a model: fit, update and merge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.counting import too_many
from streampca.core.forms import Spectrum
from streampca.core.options import SHAPING, Options
from streampca.core.summary import Summary, check_extensible
from streampca.engine import fitting
from streampca.engine.machine import Machine
from streampca.engine.plan import Plan, check_solving, plan_fit
from streampca.engine.reduction import Runner
from streampca.errors import InputError
from streampca.fitted import record
from streampca.fitted.checking import Checker, read_all
from streampca.fitted.fit import Fit, Layout, Learned, merged
from streampca.fitted.record import Record
from streampca.jobs import inputs
from streampca.jobs.result import Result
from streampca.jobs.settings import split
from streampca.location import Location, PathLike
from streampca.sources.choosing import NoSuchVariable
from streampca.sources.opening import open_sources
from streampca.sources.paths import expand
from streampca.sources.rows import Rows
from streampca.storage import model_file
from streampca.storage.checkpoints import Checkpoints, digest
from streampca.storage.outputs import Outputs, claim


@dataclass(frozen=True)
class Lesson:
    """Rows to read into a model: on their own, on top of a `prior`, or from a `start`."""

    rows: Rows
    options: Options
    prior: Fit | None = None
    start: Fit | None = None
    weights: np.ndarray | None = None

    def plans(self, machine: Machine) -> list[Plan]:
        (height, width), columns, count = self.rows.shape, self.options.columns, self.options.count
        width = width if columns is None else len(columns)
        repeats = 0 if self.weights is None else self.weights.sum()
        if self.prior is None and height and count and count > min(max(height, repeats), width):
            raise too_many(count, height, width)
        return plan_fit(
            self.rows, self.options, machine, self.prior.summary if self.prior else None
        )

    def learn(
        self,
        machine: Machine,
        checkpoints: Callable[[str], Checkpoints] | None = None,
    ) -> Fit:
        rows, options, prior = self.rows, self.options, self.prior
        plans, listed = self.plans(machine), record.listed(rows)
        runner = Runner(rows, machine)
        # Without a record there is no telling whether a checkpoint is of the same data.
        if checkpoints and listed:
            earlier = [fit and fit.model.id for fit in (prior, self.start)]
            positions = [part.positions for part in rows.parts]
            scope = digest(replace(options, memory=None), listed, positions, earlier)
            runner.checkpoints = checkpoints(scope)
        start = None if self.start is None else options.select(self.start.model.components)
        fitted = fitting.fit(
            runner, plans, options, self.weights, prior.summary if prior else None, start
        )
        seen = record.of(rows)
        before = prior or self.start
        if before is not None and before.record and seen:
            known = {stretch.source for stretch in before.record}
            fresh = tuple(stretch for stretch in seen if stretch.source not in known)
            record.check_not_copied(before.record + before.set_aside, fresh)
        if prior is not None and prior.record is not None and seen is not None:
            seen = record.extended(prior.record, seen, rows)
        solver = fitted.solver if isinstance(fitted.summary.form, Spectrum) else None
        layout = Layout.of(rows) if prior is None else replace(prior.layout, features=rows.features)
        fit = Fit.solve(options, layout, fitted.summary, seen, fitted.spectrum, solver)
        return (
            fit if before is None else replace(fit.succeeding(before), set_aside=before.set_aside)
        )


def lesson_for(
    earlier: Fit, rows: Rows, new: Sequence[tuple[int, int]], options: Options
) -> Lesson:
    """How to add the `new` ranges of `rows` to a model."""
    summary = earlier.summary
    if not isinstance(summary.form, Spectrum) and options.missing != "mean":
        return Lesson(rows.take(new), options, prior=earlier)
    old = rows.shape[0] - record.count(record.unseen(earlier.record or (), rows))
    if old < summary.rows:
        reason = (
            "kept only its leading components"
            if options.missing != "mean"
            else "fills gaps with means"
        )
        raise InputError(
            f"This model {reason}, so an update reads all its rows again, but only {old:,} of its "
            f"{summary.rows:,} are among those given. Give the old sources too."
        )
    return Lesson(rows.take(record.unseen(earlier.set_aside, rows)), options, start=earlier)


def fit(source: Any, model: PathLike, **keywords: Any) -> Result:
    """Fit a new model to `source` and save it at `model`."""
    given, settings = split("fit", keywords)
    rows, options = inputs.for_fitting(source, given, settings)
    lesson, (folder, name) = Lesson(rows, options), inputs.file_in_folder(model)
    with inputs.machine_for(given, settings) as machine:
        plan = lesson.plans(machine)[0].describe()
        if settings.dry_run:
            return Result("fit", rows.shape[0], plan=plan)
        with claim(folder, [name], inputs.locations(rows)) as outputs:
            fitted = lesson.learn(machine, outputs.checkpoints)
            fitted = Checker(machine, outputs).confirmed_fit(fitted, rows)
            written = _save(fitted.at_confidence(settings.confidence), outputs)
    counts = counts_of(fitted, None, rows)
    return Result.of("fit", rows.shape[0], fitted, outputs=written, plan=plan, **counts)


def counts_of(fit: Fit, earlier: Fit | None, rows: Rows) -> dict[str, int]:
    """For a `Result`: what became of the rows that one fit has beyond an earlier one."""
    read = fit.summary.rows - (earlier.summary.rows if earlier else 0)
    used = max(fit.summary.used - (earlier.summary.used if earlier else 0), 0)
    return {"rows_fitted": used, "rows_skipped": read - used, "absent_chunks": rows.receipt.filled}


def update(source: Any, model: PathLike, **keywords: Any) -> Result:
    """Add the rows of `source` that the model at `model` has not seen."""
    given, settings = split("update", keywords)
    folder, name = inputs.file_in_folder(model)
    model_file.check_is_model(folder / name)
    claimed = nullcontext() if settings.dry_run else claim(folder, [name], [])
    with claimed as outputs, inputs.machine_for(given, settings) as machine:
        fitted = earlier = model_file.load(folder / name)
        rows = inputs.for_model(source, earlier, given, settings, earlier.options.columns)
        options, total = _continued(earlier.options, given, rows), rows.shape[0]
        _check_same_variable(source, earlier, rows)
        checker = Checker(machine, outputs)
        checked, new = new_rows(earlier, rows, checker)
        lesson = lesson_for(checked, rows, new, options) if new and not settings.set_aside else None
        plan = lesson.plans(machine)[0].describe() if lesson else None
        recut = not lesson and {"n_components", "whiten"} & set(
            options.differences(earlier.options)
        )
        if recut:
            size = model_file.form_bytes(folder / name)
            check_solving(earlier.summary, size, options, machine, f"Recutting {folder / name}")
        if outputs is None:
            return Result("update", total, plan=plan)
        if lesson:
            fitted = checker.confirmed_fit(lesson.learn(machine, outputs.checkpoints), rows)
        elif new:
            read_all(passed_over := rows.take(new), machine)
            [more] = checker.confirmed(rows, record.of(passed_over))
            fitted = replace(checked, set_aside=checked.set_aside + (more or ()))
        if recut:
            fitted = fitted.recut(options).succeeding(earlier)
        written = () if fitted is earlier else _save(fitted, outputs)
    counts = counts_of(fitted, earlier, rows)
    return Result.of("update", total, fitted, outputs=written, plan=plan, **counts)


def _check_same_variable(data: Any, fit: Fit, rows: Rows) -> None:
    """`variable` can name the model's quantity in files that call it otherwise, but no other."""
    own, source = fit.layout.variable, rows.parts[0].source
    if not (source.chosen and fit.layout.features.variable and own) or source.variable == own:
        return
    try:
        open_sources(data, own)
    except NoSuchVariable:
        return
    raise InputError(
        f"{source.name} is not more rows of the model's {own!r}, which lies beside it. "
        "Leave out `variable`, or fit a model of its own."
    )


def new_rows(fit: Fit, rows: Rows, checker: Checker) -> tuple[Fit, list[tuple[int, int]]]:
    """Check the model's history against the sources, and find the rows that it lacks."""
    if fit.record is None or not rows.is_trackable:
        culprit = (
            "The model was fitted to data in memory"
            if fit.record is None
            else f"{rows.name} is not a file, or its server does not say when it changes"
        )
        raise InputError(
            f"{culprit}, so there is no telling which rows are new. "
            "Use IncrementalPCA.partial_fit, or fit the model from files."
        )
    held = checker.verified(fit.record, rows)
    # Rows that were set aside and have been repaired since are new again.
    aside = checker.verified(fit.set_aside, rows, forget=True)
    return replace(fit, record=held, set_aside=aside), record.unseen(held + aside, rows)


def _continued(stored: Options, given: dict[str, Any], rows: Rows) -> Options:
    options = inputs.bound(rows, replace(stored, **given))
    if differing := [name for name in options.differences(stored) if name in SHAPING]:
        raise InputError(
            f"`{differing[0]}` differs from what the model was fitted with, and an update cannot "
            "change it. Leave it out, or fit the data again."
        )
    return options


def merge(models: Sequence[PathLike], model: PathLike, **keywords: Any) -> Result:
    """Merge the models in the files `models`, in order, and save the result at `model`."""
    given, settings = split("merge", keywords)
    paths = [models] if isinstance(models, str) else models
    places = [Location.of(match) for path in paths for match in expand(path)]
    if not places:
        raise InputError("No models were given to merge.")
    folder, name = inputs.file_in_folder(model)
    with claim(folder, [name], []) as outputs:
        first = model_file.load(places[0], to_apply=True)
        if len({place.identity for place in places}) < len(places):
            raise InputError("A model is given twice, so its rows would count twice.")
        options = replace(first.options, **given)
        (_, layout, summary, seen), set_aside = _merged_files(places, first.summary, options)
        fitted = Fit.solve(options, layout, summary, seen)
        if (folder / name).exists():
            replaced = model_file.load(folder / name, to_apply=True).model
            if len(replaced.mean) == len(fitted.model.mean):
                fitted = replace(fitted, model=fitted.model.aligned_with(replaced))
        aside = tuple(
            stretch
            for stretch in set_aside
            if not any(record.overlap(stretch, held) for held in seen or ())
        )
        fitted = replace(fitted.at_confidence(settings.confidence), set_aside=aside)
        written = _save(fitted, outputs)
    return Result.of("merge", summary.rows, fitted, outputs=written)


def _merged_files(
    places: Sequence[Location], like: Summary, options: Options
) -> tuple[Learned, Record]:
    """One at a time, so that memory does not grow with their number. Also the rows set aside."""
    sizes = [model_file.form_bytes(place) for place in places]
    # Factors of few rows stack up, but to no more than a square matrix.
    largest = max(*sizes, min(sum(sizes), 8 * len(like.seen) ** 2))
    check_solving(like, largest, options, Machine.local(options.memory), "Merging these models")
    so_far: Learned | None = None
    aside: Record = ()
    for place in places:
        fit = model_file.load(place)
        more: Learned = (fit.options, fit.layout, fit.summary, fit.record)
        so_far = more if so_far is None else merged(so_far, more, (places[0].name, place.name))
        aside += fit.set_aside
    assert so_far is not None
    check_extensible(so_far[2])
    return so_far, aside


def _save(fit: Fit, outputs: Outputs) -> tuple[str, ...]:
    [name] = outputs.names
    model_file.save(fit.checked(), outputs.file(name))
    return outputs.commit()
