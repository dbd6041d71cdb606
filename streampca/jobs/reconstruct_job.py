"""The `reconstruct` job."""

from __future__ import annotations

from functools import partial
from operator import add
from typing import Any, Unpack

import numpy as np

from streampca.core import kernels
from streampca.core.blocks import Block
from streampca.core.devices import to_host
from streampca.core.scoring import Scorer, score_dtype
from streampca.engine.partition import divide_for_output
from streampca.engine.reduction import Reduction, Runner
from streampca.fitted import record
from streampca.fitted.inputs import open_scores
from streampca.fitted.patterns import attrs_of, grids_of
from streampca.jobs import inputs
from streampca.jobs.result import Result
from streampca.jobs.settings import ReconstructKeywords, split, with_keywords
from streampca.location import PathLike
from streampca.sources.annotations import array_name
from streampca.storage import results
from streampca.storage.checkpoints import digest
from streampca.storage.outputs import claim


@with_keywords
def reconstruct(
    scores: Any, model: PathLike, out: PathLike, **keywords: Unpack[ReconstructKeywords]
) -> Result:
    """Write the data that some scores stand for, in its original shape.

    It is in the original units too, unless the model has `preprocess`: those steps are not undone.

    Parameters
    ----------
    scores : path or array
        Scores that this model made.
    model : path
        The model's .npz file.
    out : path
        The Zarr group to write, with the array `reconstruction`, or one for each joint variable.
    {keywords}

    Returns
    -------
    Result

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs
    >>> _ = jobs.fit(np.random.default_rng(0).normal(size=(100, 5)), "model.npz", n_components=2)
    >>> reconstruct(np.eye(2), "model.npz", "patterns.zarr").rows_scored
    2
    """
    given, settings = split("reconstruct", keywords)
    stored = inputs.place(model, scores, settings)
    folder, name = inputs.file_in_folder(inputs.place(out, scores, settings))
    fit = inputs.model_to_apply(stored, given, settings, folder, name)
    rows = open_scores(scores, fit.model, settings.span, settings.storage_options)
    n_rows, features, dtype = rows.shape[0], fit.layout.features, score_dtype(rows.dtype)
    with inputs.machine_for(settings) as machine:
        machine, row_bytes = machine.for_rows(rows), dtype.itemsize * features.size
        scorer = Scorer(fit.model, fit.options, machine.placing).of_components(settings.components)
        partition, chunk = divide_for_output(rows, machine, fit.model.components.shape, row_bytes)
        if settings.dry_run:
            return Result("reconstruct", n_rows, plan=partition.describe())
        with claim(folder, [name], [*inputs.locations(rows), stored]) as outputs:
            listed = record.listed(rows)
            scope = digest(fit.model.id, listed, chunk, settings.components) if listed else None
            group = results.Group(outputs.group(name), fit.model.id, scope)
            targets = []
            for variable, span, grid in grids_of(fit):
                order = None if variable else fit.layout.axis_order(len(rows.samples.shape))
                target = group.array(
                    array_name(variable) if variable else "reconstruction",
                    rows.samples,
                    chunk,
                    grid,
                    dtype,
                    order,
                    attrs=attrs_of(grid, fit),
                )
                targets.append((span, target))
            write = partial(_write, scorer, targets)
            runner = Runner(rows, machine, outputs.checkpoints(scope) if scope else None)
            skipped = runner.reduce(Reduction("reconstruct", write, add, group.attempt), partition)
            inputs.checker_for(machine, outputs).confirmed(rows, record.of(rows))
            group.finish({})
            written = outputs.commit()
    return Result.of(
        "reconstruct",
        n_rows,
        fit,
        rows_scored=n_rows - skipped,
        rows_skipped=skipped,
        absent_chunks=rows.receipt.filled,
        outputs=written,
        plan=partition.describe(),
    )


def _write(
    scorer: Scorer, targets: list[tuple[slice, results.Target]], block: Block, start: int
) -> int:
    """Returns how many rows had no scores."""
    values = to_host(scorer.reconstruct(block))
    for features, target in targets:
        target.write(start, values[:, features])
    return int(np.isnan(to_host(kernels.to_dense(block[:, :1]))).sum())
