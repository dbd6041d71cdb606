"""The `merge` job."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from streampca.core.options import Options
from streampca.core.solvers import FLOAT64_BYTES
from streampca.engine.machine import Machine
from streampca.engine.plan import check_solving
from streampca.errors import InputError
from streampca.fitted.fit import Fit
from streampca.fitted.merging import Lineage, merged
from streampca.jobs import inputs
from streampca.jobs.fit_job import commit_model
from streampca.jobs.result import Result
from streampca.jobs.settings import MergeKeywords, split, with_keywords
from streampca.location import Location, PathLike
from streampca.sources.paths import expand
from streampca.storage import model_file
from streampca.storage.outputs import claim


@with_keywords
def merge(
    models: PathLike | Sequence[PathLike], model: PathLike, **keywords: Unpack[MergeKeywords]
) -> Result:
    """Merge models of different rows. No data is read.

    Parameters
    ----------
    models : path, glob or a list of those
        The models, in the order of their rows. The first gives the features and the options.
    model : path
        The .npz file to write. It may be one of them.
    {keywords}

    Returns
    -------
    Result

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs
    >>> np.save("x.npy", np.random.default_rng(0).normal(size=(100, 5)))
    >>> _ = jobs.fit("x.npy", "part1.npz", n_components=2, rows=":60")
    >>> _ = jobs.fit("x.npy", "part2.npz", n_components=2, rows="60:")
    >>> merge("part*.npz", "model.npz").rows
    100
    """
    given, settings = split("merge", keywords)
    paths = [models] if isinstance(models, str | os.PathLike) else list(models)
    places = [
        each for path in paths for each in expand(Location.of(path, settings.storage_options))
    ]
    if not places:
        raise InputError("No models were given to merge.")
    if len({place.identity for place in places}) < len(places):
        raise InputError("A model is given twice, so its rows would count twice.")
    folder, name = inputs.file_in_folder(inputs.place(model, paths, settings))
    with claim(folder, [name], []) as outputs:
        first = model_file.load(places[0], to_apply=True)
        options = replace(first.options, **given)
        _check_budget(places, first.summary.width, options, Machine.local(settings.memory))
        fitted = _merged_files(places).with_options(options).solved()
        if (folder / name).exists():  # Keep its signs, so that series of scores do not flip.
            replaced = model_file.load(folder / name, to_apply=True).model
            if len(replaced.mean) == len(fitted.model.mean):
                fitted = replace(fitted, solved_model=fitted.model.aligned_with(replaced))
        written = commit_model(fitted.at_confidence(settings.confidence), outputs)
    return Result.of("merge", fitted.summary.n_rows, fitted, outputs=written)


def _check_budget(places: list[Location], width: int, options: Options, machine: Machine) -> None:
    sizes = [model_file.form_bytes(place) for place in places]
    # Factors of few rows stack up, but to no more than a square matrix.
    largest = max(*sizes, min(sum(sizes), FLOAT64_BYTES * width**2))
    check_solving(width, largest, options, machine, "Merging these models")


def _merged_files(places: list[Location]) -> Fit:
    """One at a time, so that memory does not grow with their number."""
    so_far, lineage = model_file.load(places[0]), Lineage()
    lineage.admit(so_far, places[0].name)
    for place in places[1:]:
        more = model_file.load(place)
        lineage.admit(more, place.name)
        so_far = merged(so_far, more, (places[0].name, place.name))
    return so_far
