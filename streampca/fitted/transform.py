"""Applying a model in memory to any data, with results of the same kind as the data."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from streampca.core.scoring import Scorer
from streampca.core.threads import allowing
from streampca.engine.machine import Machine
from streampca.engine.mapping import PerRow, map_dask, map_rows, mean_of_rows
from streampca.errors import InputError, require
from streampca.fitted.inputs import open_scores
from streampca.fitted.streaming import Streaming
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
    result = _map(state, rows, method)
    if not _is_xarray(data):
        return result
    source, axes = rows.parts[0].source, rows.parts[0].axes[0]
    dims = [source.dims[axis] for axis in axes] if source.dims else []
    return _labelled(result, data, dims, ["component"] * (result.ndim - len(dims)), {})


def mean(state: Streaming, data: Any, method: PerRow) -> float:
    """The mean of `method` over the rows that are not missing."""
    if type(data) is np.ndarray or as_chunks(data) is not None or _is_uncounted(data):
        return float(np.nanmean(apply(state, data, method)))
    rows = state.rows_of(data, state.solved.model.used)
    return mean_of_rows(rows, state.scorer, method, Machine.current(state.memory))


def reconstruct(state: Streaming, scores: Any) -> Any:
    """The data that scores stand for, with the training data's axes."""
    chunks = as_chunks(scores)
    if chunks is not None:
        return _joined(reconstruct(state, chunk) for chunk in chunks)
    model, features, function = (
        state.solved.model,
        state.base.layout.features,
        state.scorer.reconstruct,
    )
    k = len(model.variances)
    if _is_xarray(scores):
        scores = scores["scores"] if hasattr(scores, "data_vars") and "scores" in scores else scores
        scores = scores.transpose(..., "component") if "component" in scores.dims else scores
        scores = scores.sortby("component") if "component" in scores.indexes else scores
    if hasattr(scores, "iloc") and set(getattr(scores, "columns", ())) == set(_names(k)):
        scores = scores[_names(k)]
    plain = type(scores) is np.ndarray and scores.shape[1:] == (k,) and scores.dtype.kind == "f"
    if plain:
        small = len(scores) * features.size <= _SMALL
        with allowing(1 if small else Machine.local(state.memory).threads):
            flat = function(scores)
    elif _is_uncounted(scores) and scores.shape[1] == k:
        return map_dask(scores, function, function(np.empty((0, k), scores.dtype)))
    else:
        flat = _map(state, open_scores(scores, model, slice(None)), Scorer.reconstruct)
    result = flat.reshape(*flat.shape[:-1], *features.shape)
    order = state.base.layout.axis_order(flat.ndim - 1)
    if not _is_xarray(scores):
        return result.transpose(order)
    labelled = _labelled(result, scores, scores.dims[:-1], features.dims, features.coords)
    labelled.attrs = dict(features.attrs)
    return labelled.transpose(*(labelled.dims[axis] for axis in order))


def _names(n_components: int) -> list[str]:
    """Those of `get_feature_names_out`."""
    return [f"incrementalpca{i}" for i in range(n_components)]


def components_on_grid(state: Streaming) -> Any:
    model, features = state.solved.model, state.base.layout.features
    values = np.where(model.mask, model.components, np.nan).reshape(-1, *features.shape)
    return _labelled(values, None, ["component"], features.dims, features.coords)


def _in_order(state: Streaming, uncounted: Any) -> Any:
    """A Dask frame or array as an array of the model's features, aligned by a copy without rows."""
    labels = {}
    if hasattr(uncounted, "columns"):
        variable = (
            state.base.layout.variable if state.base.layout.variable in uncounted.columns else None
        )
        uncounted, table = pandas_values(uncounted, variable)
        labels = {"coords": table.labels(), **table.facts()}
    empty = from_array(np.empty((0, uncounted.shape[1])), **labels)
    positions = state.rows_of(empty, state.solved.model.used).parts[0].positions
    return uncounted if positions is None else uncounted[:, positions]


def _map(state: Streaming, rows: Rows, method: PerRow) -> Any:
    memory = state.memory
    machine = Machine.local(memory) if rows.resident else Machine.current(memory, wait=False)
    return map_rows(rows, state.scorer, method, machine)


def _joined(results: Iterator[Any]) -> np.ndarray:
    arrays = [np.asarray(result) for result in results]
    if len({array.shape[1:] for array in arrays}) > 1:
        raise InputError("The chunks differ in shape past their first axis. Give one at a time.")
    return np.concatenate(arrays)


def _is_xarray(data: Any) -> bool:
    return type(data).__module__.startswith("xarray") and hasattr(data, "coords")


def _is_uncounted(data: Any) -> bool:
    """A Dask frame, or a 2-D Dask array with an unknown number of rows."""
    if not hasattr(data, "_meta") or not hasattr(data, "__dask_graph__"):
        return False
    return hasattr(data, "columns") or np.isnan(data.shape).tolist() == [True, False]


def _labelled(values: Any, like: Any, dims: Any, more_dims: Any, more_coords: Any) -> Any:
    """A DataArray with `like`'s coordinates along `dims`, and stored ones along `more_dims`."""
    result = require("xarray", "xarray").DataArray(
        values,
        dims=[*dims, *more_dims],
        coords={name: labels.to_xarray() for name, labels in more_coords.items()},
    )
    if like is None:
        return result
    others = [name for name, labels in like.coords.items() if not set(labels.dims) <= set(dims)]
    return result.assign_coords(like.drop_vars(others).coords)
