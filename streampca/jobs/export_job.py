"""The `export` job."""

from __future__ import annotations

import io
import json
from typing import Unpack

from streampca.errors import InputError, require
from streampca.fitted import patterns
from streampca.fitted.fit import Fit
from streampca.jobs import inputs
from streampca.jobs.result import Result
from streampca.jobs.settings import ExportKeywords, split, with_keywords
from streampca.location import Location, PathLike
from streampca.sources.notes import NOTES
from streampca.storage import results
from streampca.storage.files import replacing
from streampca.storage.outputs import claim


@with_keywords
def export(model: PathLike, out: PathLike, **keywords: Unpack[ExportKeywords]) -> Result:
    """Write a model's patterns with their coordinates and units, as `to_xarray` gives them.

    Parameters
    ----------
    model : path
        The model's .npz file.
    out : path
        The NetCDF file (.nc) or the Zarr group (.zarr) to write.
    {keywords}

    Returns
    -------
    Result

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs
    >>> _ = jobs.fit(np.random.default_rng(0).normal(size=(100, 5)), "model.npz", n_components=2)
    >>> export("model.npz", "patterns.nc").components
    2
    """
    given, settings = split("export", keywords)
    stored = inputs.place(model, model, settings)
    folder, name = inputs.file_in_folder(inputs.place(out, model, settings))
    if not name.endswith((".nc", ".zarr")):
        raise InputError(f"{out} must end in .nc or .zarr, which says how to write it.")
    fit = inputs.model_to_apply(stored, given, settings, folder, name)
    with claim(folder, [name], [stored]) as outputs:
        if name.endswith(".nc"):
            _write_netcdf(fit, outputs.file(name))
        else:
            _write_zarr(fit, results.Group(outputs.group(name), fit.model.id, None))
        written = outputs.commit()
    return Result.of("export", fit.summary.n_used, fit, outputs=written)


def _write_netcdf(fit: Fit, place: Location) -> None:
    require("h5netcdf", "xarray")
    dataset = patterns.as_dataset(fit)
    dataset.attrs[NOTES] = json.dumps(
        {"version": results.FORMAT_VERSION, "members": sorted(dataset.variables)}
    )
    content = io.BytesIO()
    dataset.to_netcdf(content, engine="h5netcdf")
    with replacing(place) as file:
        file.write(content.getbuffer())


def _write_zarr(fit: Fit, group: results.Group) -> None:
    for pattern in patterns.patterns_of(fit):
        first, *others = pattern.axes
        values = pattern.values
        # A map for each component, so that one can be read without the others.
        chunk, step = ((1,), 1) if others else (first.shape, first.size)
        rest = others[0] if others else None
        target = group.array(pattern.name, first, chunk, rest, values.dtype, attrs=pattern.attrs)
        for start in range(0, len(values), step):
            target.write(start, values[start : start + step])
    group.finish({})
