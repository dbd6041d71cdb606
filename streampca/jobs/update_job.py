"""The `update` job."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Unpack

from streampca.engine.machine import Machine
from streampca.engine.plan import check_solving
from streampca.errors import InputError
from streampca.fitted import record
from streampca.fitted.checking import Checker, read_all
from streampca.fitted.fit import Fit
from streampca.fitted.inputs import with_weights_loaded
from streampca.fitted.update import new_rows, plan_update
from streampca.jobs import inputs
from streampca.jobs.fit_job import commit_model
from streampca.jobs.result import Result, counts_of
from streampca.jobs.settings import Settings, UpdateKeywords, split, with_keywords
from streampca.location import PathLike
from streampca.sources.binding import bind
from streampca.sources.choosing import NoSuchVariable
from streampca.sources.rows import Rows
from streampca.storage import model_file
from streampca.storage.outputs import claim


@with_keywords
def update(source: Any, model: PathLike, **keywords: Unpack[UpdateKeywords]) -> Result:
    """Add the rows that a model has not seen. Running it again changes nothing.

    Parameters
    ----------
    source : path, glob or a list of those
        Data that has the new rows, with or without the old ones.
    model : path
        The .npz file to update. Options that are not given stay as they are in it.
    {keywords}

    Returns
    -------
    Result

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs
    >>> x = np.random.default_rng(0).normal(size=(100, 5))
    >>> np.save("day1.npy", x[:60])
    >>> _ = jobs.fit("day1.npy", "model.npz", n_components=2)
    >>> np.save("day2.npy", x[60:])
    >>> update("day*.npy", "model.npz").rows_fitted
    40
    """
    given, settings = split("update", keywords)
    folder, name = inputs.file_in_folder(inputs.place(model, source, settings))
    model_file.check_is_model(folder / name)
    claimed = nullcontext() if settings.dry_run else claim(folder, [name], [])
    with claimed as outputs, inputs.machine_for(settings) as machine:
        stored = model_file.load(folder / name)
        rows = inputs.for_model(source, stored, given, settings, stored.options.columns)
        _check_same_variable(source, stored, rows, settings)
        options = bind(with_weights_loaded(replace(stored.options, **given)), rows)
        stored.with_options(options)  # It refuses those that cannot change.
        checker = inputs.checker_for(machine, outputs)
        earlier, new = new_rows(stored, rows, checker)

        planned, plan = None, None
        if new and not settings.set_aside:
            planned = plan_update(earlier, rows, new, options, checker, settings.unwritten)
            plan = planned.fitting.plans(machine)[0].describe()
        is_recut = not planned and {"n_components", "whiten"} & {
            *options.differences(stored.options)
        }
        if is_recut:
            size, what = model_file.form_bytes(folder / name), f"Recutting {folder / name}"
            check_solving(stored.summary.width, size, options, machine, what)
        if outputs is None:
            return Result("update", rows.shape[0], plan=plan)

        fitted = stored
        if planned:
            fitted = planned.run(machine, outputs.checkpoints)
            fitted = checker.confirmed_fit(
                fitted, rows if planned.fitting.prior else planned.fitting.rows
            )
        elif new:
            fitted = _with_set_aside(earlier, rows.take(new), machine, checker)
        if is_recut:
            fitted = fitted.recut(options)
        written = () if fitted is stored else commit_model(fitted, outputs)
    counts = counts_of(fitted, stored, rows)
    return Result.of("update", rows.shape[0], fitted, outputs=written, plan=plan, **counts)


def _with_set_aside(fit: Fit, rows: Rows, machine: Machine, checker: Checker) -> Fit:
    read_all(rows, machine)  # For their checksums.
    [more] = checker.confirmed(rows, record.of(rows))
    return replace(fit, set_aside=fit.set_aside + (more or ()))


def _check_same_variable(data: Any, fit: Fit, rows: Rows, settings: Settings) -> None:
    """`variable` can name the model's quantity in files that call it otherwise, but no other."""
    own, source = fit.layout.variable, rows.parts[0].source
    if not (source.chosen and fit.layout.features.variable and own) or source.variable == own:
        return
    try:
        inputs.sources_of(data, replace(settings, variable=own))
    except NoSuchVariable:
        return
    raise InputError(
        f"{source.name} is not more rows of the model's {own!r}, which lies beside it. "
        "Leave out `variable`, or fit a model of its own."
    )
