"""The `fit` job."""

from __future__ import annotations

from typing import Any, Unpack

from streampca.fitted.fit import Fit
from streampca.fitted.fitting import Fitting
from streampca.jobs import inputs
from streampca.jobs.result import Result, counts_of
from streampca.jobs.settings import FitKeywords, split, with_keywords
from streampca.location import PathLike
from streampca.storage import model_file
from streampca.storage.outputs import Outputs, claim


@with_keywords
def fit(source: Any, model: PathLike, **keywords: Unpack[FitKeywords]) -> Result:
    """Fit a new model, and save it in place of any that is there.

    Parameters
    ----------
    source : path, glob, array or a list of those
        The data.
    model : path
        The .npz file to write.
    {keywords}

    Returns
    -------
    Result

    Examples
    --------
    >>> import numpy as np
    >>> np.save("x.npy", np.random.default_rng(0).normal(size=(100, 5)))
    >>> fit("x.npy", "model.npz", n_components=2).rows_fitted
    100
    """
    given, settings = split("fit", keywords)
    rows, options = inputs.for_fitting(source, given, settings)
    fitting = Fitting(rows, options, rows.weights())
    folder, name = inputs.file_in_folder(inputs.place(model, source, settings))
    with inputs.machine_for(settings) as machine:
        plan = fitting.plans(machine)[0].describe()
        if settings.dry_run:
            return Result("fit", rows.shape[0], plan=plan)
        with claim(folder, [name], inputs.locations(rows)) as outputs:
            fitted = fitting.run(machine, outputs.checkpoints)
            fitted = inputs.checker_for(machine, outputs).confirmed_fit(fitted, rows)
            written = commit_model(fitted.at_confidence(settings.confidence), outputs)
    counts = counts_of(fitted, None, rows)
    return Result.of("fit", rows.shape[0], fitted, outputs=written, plan=plan, **counts)


def commit_model(fitted: Fit, outputs: Outputs) -> tuple[str, ...]:
    """For a job whose only output is the model."""
    [name] = outputs.names
    model_file.save(fitted.checked(), outputs.file(name))
    return outputs.commit()
