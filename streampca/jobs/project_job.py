"""The `project` job."""

from __future__ import annotations

from typing import Any, Unpack

from streampca.engine.machine import Machine
from streampca.fitted.fit import Fit
from streampca.jobs import inputs, scoring, to_parquet
from streampca.jobs.currency import held_in, is_current
from streampca.jobs.result import Result
from streampca.jobs.settings import ProjectKeywords, split, with_keywords
from streampca.location import PathLike
from streampca.sources.rows import Rows
from streampca.storage import score_table
from streampca.storage.outputs import Outputs, claim


@with_keywords
def project(
    source: Any, model: PathLike, out: PathLike, **keywords: Unpack[ProjectKeywords]
) -> Result:
    """Write the scores of some data. A rerun adds only the new rows to a Zarr group.

    Parameters
    ----------
    source : path, glob, array or a list of those
        The data.
    model : path
        The model's .npz file.
    out : path
        The Zarr group to write, with the array `scores`. Or a file that ends in .parquet, with
        the index columns and a column of vectors, `scores`.
    {keywords}

    Returns
    -------
    Result

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs
    >>> np.save("x.npy", np.random.default_rng(0).normal(size=(100, 5)))
    >>> _ = jobs.fit("x.npy", "model.npz", n_components=2)
    >>> project("x.npy", "model.npz", "scores.zarr").rows_scored
    100
    """
    given, settings = split("project", keywords)
    stored = inputs.place(model, source, settings)
    folder, name = inputs.file_in_folder(inputs.place(out, source, settings))
    fit = inputs.model_to_apply(stored, given, settings, folder, name)
    rows = inputs.for_model(source, fit, given, settings, fit.model.used)
    n_rows = rows.shape[0]
    with inputs.machine_for(settings) as machine:
        partition, _ = scoring.plan_scoring(rows, machine, len(fit.model.variances), fit.options)
        plan = partition.describe()
        if settings.dry_run:
            return Result("project", n_rows, plan=plan)
        with claim(folder, [name], [*inputs.locations(rows), stored]) as outputs:
            if name.endswith(score_table.SUFFIXES):
                return _into_parquet(rows, fit, machine, outputs, plan)
            checker = inputs.checker_for(machine, outputs)
            held = held_in(folder / name, "scores", fit, rows, checker)
            if is_current(folder / name, held, rows):
                return Result.of("project", n_rows, fit)
            done = scoring.score(rows, fit, machine, outputs, name, None, held)
            done.confirmed(checker, rows).finish()
            written = outputs.commit()
    return Result.of("project", n_rows, fit, outputs=written, plan=plan, **done.counts)


def _into_parquet(
    rows: Rows, fit: Fit, machine: Machine, outputs: Outputs, plan: dict[str, Any]
) -> Result:
    scope = to_parquet.scope_of(fit, rows)
    if scope and scope == score_table.seal_at(outputs.folder / outputs.names[0]).get("scope"):
        return Result.of("project", rows.shape[0], fit)
    counts = to_parquet.write(rows, fit, machine, outputs)
    return Result.of("project", rows.shape[0], fit, outputs=outputs.commit(), plan=plan, **counts)
