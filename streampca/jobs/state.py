"""A model in memory that takes batches and applies itself: what the estimator holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from streampca.core.blocks import Block
from streampca.core.forms import Factor, Scatter
from streampca.core.missing import BadValue
from streampca.core.options import SHAPING, Options, check_weights
from streampca.core.scoring import Scorer
from streampca.core.stream import Stream
from streampca.core.summary import Summary, check_extensible
from streampca.engine.division import Needs, divide
from streampca.engine.machine import Machine
from streampca.engine.mapping import map_dask, map_rows
from streampca.engine.plan import plan_stream
from streampca.errors import InputError, require
from streampca.jobs import inputs
from streampca.jobs.learning import Lesson
from streampca.jobs.scoring import open_scores
from streampca.sources.opening import open_sources
from streampca.sources.rows import Rows
from streampca.sources.tables import frame_values
from streampca.storage import model_file
from streampca.storage.model_file import Fit, Layout
from streampca.storage.record import Record

Method = Callable[[Scorer, Block, int], np.ndarray]

# Plain arrays up to this many values skip planning, which would take longer than their work.
_SMALL = 2**18


@dataclass
class State:
    """The rows seen so far. The model is solved when it is first needed after a change."""

    options: Options
    layout: Layout
    stream: Stream
    record: Record | None = None
    _fit: Fit | None = None
    _scorer: Scorer | None = None

    @classmethod
    def of(cls, fit: Fit) -> State:
        return cls(fit.options, fit.layout, Stream(fit.options, fit.summary), fit.record, fit)

    @classmethod
    def fitted(cls, data: Any, weights: Any, options: Options) -> State:
        if isinstance(data, Iterator):
            state = cls.streamed(data, weights, options)
            _ = state.fit  # So that a fit fails now if it is going to.
            return state
        rows = Rows.of(open_sources(data), options.sample_axes)
        lesson, weights = (
            Lesson(rows, inputs.bound(rows, options)),
            _weights(weights, rows.shape[0]),
        )
        return cls.of(lesson.learn(Machine.current(options.memory), weights=weights).checked())

    @classmethod
    def streamed(cls, batches: Iterable[Any], weights: Any, options: Options) -> State:
        state, done = None, 0
        for batch in _flattened(batches):
            if state is None:
                rows = Rows.of(open_sources(batch), options.sample_axes)
                bound = inputs.bound(rows, options)
                empty = Summary.empty(len(bound.select(np.empty(rows.shape[1]))))
                state = cls(bound, Layout.of(rows), Stream(bound, empty))
            else:
                rows = state._rows(batch)
            stop = done + rows.shape[0]
            state._add_rows(rows, None if weights is None else np.ravel(weights)[done:stop])
            done = stop
        if state is None:
            raise InputError("The iterator gave no chunks. If it was read before, make a new one.")
        _weights(weights, done)
        return state

    def copy(self) -> State:
        return replace(self, stream=self.stream.copy())

    @property
    def summary(self) -> Summary:
        return self.stream.summary()

    @property
    def fit(self) -> Fit:
        if self._fit is None:
            self._fit = Fit.solve(self.options, self.layout, self.summary, self.record).checked()
        return self._fit

    @property
    def scorer(self) -> Scorer:
        if self._scorer is None:
            self._scorer = Scorer(self.fit.model)
        return self._scorer

    def add(self, data: Any, weights: Any) -> None:
        """Take in a batch, or leave everything as it was."""
        if self._is_plain(data):
            self._prepare(self.stream)
            try:
                self.stream.add(data, _weights(weights, len(data)))
            except BadValue as error:
                raise _in_batch(error, self.stream.rows) from None
            self.record = self._fit = self._scorer = None
        elif isinstance(data, Iterator):
            if weights is not None:
                raise InputError(
                    "`sample_weight` needs one batch at a time. Call partial_fit on each."
                )
            trial = self.copy()
            for batch in data:
                trial.add(batch, None)
            vars(self).update(vars(trial))
        else:
            self._add_rows(self._rows(data), weights)

    def _add_rows(self, rows: Rows, weights: Any) -> None:
        weights, stream = _weights(weights, rows.shape[0]), self.stream.copy()
        self._prepare(stream)
        cuts: Any = (
            divide(rows, Machine.current(self.options.memory), 0, Needs()).cuts
            if rows.shape[0]
            else []
        )
        before = stream.rows
        with rows.placing_errors():
            try:
                for a, b in pairwise(map(int, cuts)):
                    stream.add(rows.read(0, a, b), None if weights is None else weights[a:b])
            except BadValue as error:
                raise _in_batch(error, before) from None
        self.stream, self.record, self._fit, self._scorer = stream, None, None, None

    def _prepare(self, stream: Stream) -> None:
        """Before the first batch: settle whether the stream can be kept exact."""
        if stream.planned:
            return
        summary, options = stream.folded, self.options
        check_extensible(summary)
        if isinstance(summary.form, Factor) and summary.form.rank:
            stream.rank = summary.form.rank
        elif not isinstance(summary.form, Scatter):
            stream.rank = plan_stream(len(summary.seen), options, Machine.current(options.memory))
        stream.planned = True

    def with_options(self, options: Options) -> State:
        """The same rows, after set_params."""
        names = self.layout.features.names
        if isinstance(options.feature_weights, str):
            options = replace(options, feature_weights=self.options.feature_weights)
        options = options.bind(
            self.layout.features.shape, None if names is None else names.tolist()
        )
        if changed := [name for name in options.differences(self.options) if name in SHAPING]:
            raise InputError(
                f"`{changed[0]}` cannot change between batches. Call fit to start afresh."
            )
        return State(
            options, self.layout, replace(self.stream.copy(), options=options), self.record
        )

    def recut(self, options: Options) -> State:
        if self._fit is not None:
            return State.of(self._fit.recut(options).checked())
        return State.of(Fit.solve(options, self.layout, self.summary, self.record).checked())

    def merged(self, other: State) -> State:
        parts = [
            (state.options, state.layout, state.summary, state.record) for state in (self, other)
        ]
        summary, record = model_file.merged(parts, ["this estimator", "The other estimator"])
        return State(self.options, self.layout, Stream(self.options, summary), record)

    def _is_plain(self, data: Any) -> bool:
        """Whether this is already a block, as the sources would have made of it."""
        return (
            type(data) is np.ndarray
            and data.shape[1:] == self.layout.features.shape
            and data.ndim == 2
            and data.dtype.kind in "fiub"
            and self.layout.sample_axes == (0,)
        )

    def _rows(self, data: Any) -> Rows:
        sources = open_sources(data, usual=self.layout.variable)
        rows = Rows.of(sources, self.layout.sample_axes_of)
        return inputs.matching(rows, self.layout, self.options, "IncrementalPCA")

    def apply(self, data: Any, method: Method) -> Any:
        """`method` on every row, shaped and labelled as the data's sample axes."""
        if self._is_plain(data) and data.size <= _SMALL:
            return method(self.scorer, data, 0)
        if isinstance(data, Iterator):
            return np.concatenate([self.apply(batch, method) for batch in data])
        function, width = partial(method, self.scorer), self.layout.features.size
        if _is_uncounted(data):  # Counting its rows would compute it.
            self._rows(data._meta if hasattr(data, "columns") else np.empty((0, data.shape[1])))
            data = frame_values(data)[0] if hasattr(data, "columns") else data
            return map_dask(data, function, function(np.empty((0, width), data.dtype), 0))
        rows = self._rows(data)
        result = self._map(rows, function, width)
        if not _is_xarray(data):
            return result
        source, axes = rows.parts[0].source, rows.parts[0].axes[0]
        dims = [source.dims[axis] for axis in axes] if source.dims else []
        return _labelled(result, data, dims, ["component"] * (result.ndim - len(dims)), {})

    def reconstruct(self, scores: Any) -> Any:
        model, features = self.fit.model, self.layout.features
        k = len(model.variances)
        if _is_xarray(scores) and "component" in scores.dims:
            scores = scores.transpose(..., "component")
        if (
            type(scores) is np.ndarray
            and scores.shape[1:] == (k,)
            and scores.dtype.kind == "f"
            and len(scores) * features.size <= _SMALL
        ):
            flat = self.scorer.reconstruct(scores)
        elif _is_uncounted(scores) and scores.shape[1] == k:
            return map_dask(
                scores, self.scorer.reconstruct, self.scorer.reconstruct(scores._meta.reshape(0, k))
            )
        else:
            flat = self._map(open_scores(scores, model, slice(None)), self.scorer.reconstruct, k)
        result, order = (
            flat.reshape(*flat.shape[:-1], *features.shape),
            self.layout.axis_order(flat.ndim - 1),
        )
        if not _is_xarray(scores):
            return result.transpose(order)
        dims = [dim for dim in (scores["scores"] if hasattr(scores, "data_vars") else scores).dims][
            :-1
        ]
        labelled = _labelled(result, scores, dims, features.dims, features.coords)
        return labelled.transpose(*(labelled.dims[axis] for axis in order))

    def components_on_grid(self) -> Any:
        model, features = self.fit.model, self.layout.features
        values = np.where(model.mask, model.components, np.nan).reshape(-1, *features.shape)
        return _labelled(values, None, ["component"], features.dims, features.coords)

    def _map(self, rows: Rows, function: Any, width: int) -> Any:
        empty = function(np.empty((0, width), rows.dtype), 0)
        machine = Machine.current(self.options.memory)
        return map_rows(rows, function, empty, machine, self.fit.model.components.nbytes)


def _flattened(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        yield from batch if isinstance(batch, Iterator) else [batch]


def _in_batch(error: BadValue, before: int) -> InputError:
    """A bad value's row counted within the batch, unless it is in an earlier one."""
    problem, row, _ = error.args
    if row >= before:
        return BadValue(problem, row - before, "This batch")
    return InputError(str(BadValue(problem, row, "An earlier batch")))


def _weights(weights: Any, rows: int) -> np.ndarray | None:
    if weights is None:
        return None
    values = np.asarray(weights, dtype=np.float64)
    values = np.full(rows, values) if values.ndim == 0 else values
    if values.size != rows:
        raise InputError(f"`sample_weight` has shape {values.shape}, but there are {rows:,} rows.")
    check_weights(values.ravel(), "sample_weight")
    return values.ravel()


def _is_xarray(data: Any) -> bool:
    return type(data).__module__.startswith("xarray") and hasattr(data, "coords")


def _is_uncounted(data: Any) -> bool:
    """A Dask frame, or a 2-D Dask array with an unknown number of rows."""
    if not hasattr(data, "_meta") or not hasattr(data, "__dask_graph__"):
        return False
    return hasattr(data, "columns") or (
        data.ndim == 2 and np.isnan(data.shape).tolist() == [True, False]
    )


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
