"""Applying a model in memory to any data, with results of the same kind as the data."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from streampca.core import devices, kernels
from streampca.core.devices import is_tensor, namespace, to_host
from streampca.core.scoring import Scorer
from streampca.core.threads import allowing
from streampca.engine.mapping import PerRow, map_dask, map_rows, mean_of_rows
from streampca.errors import InputError, require
from streampca.fitted.fit import Fit
from streampca.fitted.inputs import open_scores
from streampca.fitted.patterns import as_data_array, attrs_of, grids_of
from streampca.fitted.streaming import Streaming
from streampca.sources.axes import Axes
from streampca.sources.formats.arrays import from_array
from streampca.sources.formats.frames import pandas_values
from streampca.sources.opening import as_chunks
from streampca.sources.rows import Rows

# Plain arrays up to this many values skip planning, which would take longer than their work.
_SMALL = 2**18


def apply(state: Streaming, data: Any, method: PerRow) -> Any:
    """`method` on every row, shaped and labelled as the data's sample axes."""
    if type(data) is np.ndarray and data.size <= _SMALL and state.is_block(data):
        return method(state.scorer, data, 0)
    chunks = as_chunks(data)
    if chunks is not None:
        return _joined(apply(state, chunk, method) for chunk in chunks)
    function, width = partial(method, state.scorer), state.base.layout.features.size
    if _is_uncounted(data):  # Counting its rows would compute it.
        data = _in_order(state, data)
        return map_dask(data, function, function(np.empty((0, width), data.dtype), 0))
    rows = state.rows_of(data, state.solved.model.used)
    result = map_rows(rows, state.scorer, method, state.resources.machine_for(rows, wait=False))
    if not _is_xarray(data):
        return _like_input(result, rows)
    source, axes = rows.parts[0].source, rows.parts[0].axes[0]
    dims = [source.dims[axis] for axis in axes] if source.dims else []
    labelled_as = data
    if dims and dims[0] not in data.dims:  # It is one sample, and its labels get that axis.
        own = [name for name, labels in rows.samples.coords.items() if labels.dims]
        labels = {name: (dims[0], data[name].values[None]) for name in own}
        labelled_as = data.drop_vars(own).expand_dims(dims[0]).assign_coords(labels)
    return _labelled(
        result, labelled_as, dims, *[_components(result.shape[-1])] * (result.ndim - len(dims))
    )


def mean(state: Streaming, data: Any, method: PerRow) -> float:
    """The mean of `method` over the rows that are not missing."""
    if type(data) is np.ndarray or as_chunks(data) is not None or _is_uncounted(data):
        return float(np.nanmean(to_host(apply(state, data, method))))
    rows = state.rows_of(data, state.solved.model.used)
    return mean_of_rows(rows, state.scorer, method, state.resources.machine_for(rows))


def reconstruct(state: Streaming, scores: Any, components: Any = None) -> Any:
    """The data that scores stand for, with the training data's axes."""
    chunks = as_chunks(scores)
    if chunks is not None:
        return _joined(reconstruct(state, chunk, components) for chunk in chunks)
    fit, scorer = state.solved, state.scorer.of_components(components)
    model, features, function = fit.model, fit.layout.features, scorer.reconstruct
    k = len(model.variances)
    if _is_xarray(scores):
        scores = scores["scores"] if hasattr(scores, "data_vars") and "scores" in scores else scores
        scores = scores.transpose(..., "component") if "component" in scores.dims else scores
        scores = scores.sortby("component") if "component" in scores.indexes else scores
    if hasattr(scores, "iloc") and set(getattr(scores, "columns", ())) == set(_names(k)):
        scores = scores[_names(k)]
    plain = type(scores) is np.ndarray and scores.shape[1:] == (k,) and scores.dtype.kind == "f"
    if plain and state.resources.device is None:
        small = len(scores) * features.size <= _SMALL
        with allowing(1 if small else state.resources.local.threads):
            flat = function(scores)
    elif _is_uncounted(scores) and scores.shape[1] == k:
        return map_dask(scores, function, function(np.empty((0, k), scores.dtype)))
    else:
        rows = open_scores(scores, model, slice(None))
        machine = state.resources.machine_for(rows, wait=False)
        flat = _like_input(map_rows(rows, scorer, Scorer.reconstruct, machine), rows)

    labelled_as = scores if _is_xarray(scores) else None
    if labelled_as is not None:
        dims = labelled_as.dims[:-1]
    elif len(fit.layout.sample_dims) == flat.ndim - 1:
        dims = fit.layout.sample_dims
    else:
        dims = [f"row_{axis}" if axis else "row" for axis in range(flat.ndim - 1)]
    if features.members:
        return _on_grids(to_host(flat), labelled_as, dims, fit, with_attrs=True)
    order = fit.layout.axis_order(flat.ndim - 1)
    if labelled_as is None:
        xp = namespace(flat) if is_tensor(flat) else np
        return xp.permute_dims(xp.reshape(flat, (*flat.shape[:-1], *features.shape)), tuple(order))
    labelled = _on_grids(flat, labelled_as, dims, fit, with_attrs=True)
    return labelled.transpose(*(labelled.dims[axis] for axis in order))


def _on_grids(flat: Any, labelled_as: Any, dims: Any, fit: Fit, with_attrs: bool) -> Any:
    """Flat features as a DataArray, or for joint variables as a Dataset."""
    arrays = {}
    for name, span, grid in grids_of(fit):
        values = flat[..., span].reshape(*flat.shape[:-1], *grid.shape)
        arrays[name] = _labelled(values, labelled_as, dims, grid)
        arrays[name].attrs = attrs_of(grid, fit) if with_attrs else {}
    return arrays[None] if None in arrays else require("xarray", "xarray").Dataset(arrays)


def _names(n_components: int) -> list[str]:
    """Those of `get_feature_names_out`."""
    return [f"incrementalpca{i}" for i in range(n_components)]


def components_on_grid(state: Streaming) -> Any:
    model = state.solved.model
    values = np.where(model.mask, model.shown.components, np.nan)
    return _on_grids(values, None, ["component"], state.solved, with_attrs=False)


def _in_order(state: Streaming, uncounted: Any) -> Any:
    """A Dask frame or array as an array of the model's features, aligned by a copy without rows."""
    labels = {}
    if hasattr(uncounted, "columns"):
        usual = state.base.layout.variable
        variable = usual if isinstance(usual, str) and usual in uncounted.columns else None
        uncounted, table = pandas_values(uncounted, variable)
        labels = {"coords": table.labels(), **table.facts()}
    empty = from_array(np.empty((0, uncounted.shape[1])), **labels)
    positions = state.rows_of(empty, state.solved.model.used).parts[0].positions
    return uncounted if positions is None else uncounted[:, positions]


def _joined(results: Iterator[Any]) -> Any:
    arrays = [result if is_tensor(result) else np.asarray(result) for result in results]
    if len({tuple(array.shape[1:]) for array in arrays}) > 1:
        raise InputError("The chunks differ in shape past their first axis. Give one at a time.")
    return kernels.join(arrays, 0)


def _like_input(result: Any, rows: Rows) -> Any:
    """A tensor in gives a tensor out, also where NumPy has worked in its memory."""
    given = getattr(rows.parts[0].source, "array", None)
    return devices.like(result, given) if rows.resident else result


def _is_xarray(data: Any) -> bool:
    return type(data).__module__.startswith("xarray") and hasattr(data, "coords")


def _is_uncounted(data: Any) -> bool:
    """A Dask frame, or a 2-D Dask array with an unknown number of rows."""
    if not hasattr(data, "_meta") or not hasattr(data, "__dask_graph__"):
        return False
    return hasattr(data, "columns") or np.isnan(data.shape).tolist() == [True, False]


def _components(count: int) -> Axes:
    return Axes((count,), ("component",), {}, True)


def _labelled(values: Any, labelled_as: Any, dims: Any, *more: Axes) -> Any:
    """A DataArray with the coordinates of `labelled_as` along `dims`, and then some more axes."""
    result = as_data_array(values, Axes(values.shape[: len(dims)], tuple(dims), {}, True), *more)
    if labelled_as is None:
        return result
    others = [
        name for name, labels in labelled_as.coords.items() if not set(labels.dims) <= set(dims)
    ]
    return result.assign_coords(labelled_as.drop_vars(others).coords)
