"""A model in memory that takes batches: what the estimator holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from streampca.core.missing import BadValue
from streampca.core.options import SHAPING, Options
from streampca.core.scoring import Scorer
from streampca.core.stream import Stream
from streampca.core.summary import Summary, check_extensible
from streampca.core.threads import allowing
from streampca.engine.machine import Machine
from streampca.engine.partition import Needs, divide
from streampca.engine.plan import plan_stream
from streampca.errors import InputError
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit, Layout, merged
from streampca.fitted.record import Record
from streampca.jobs import inputs
from streampca.jobs.learning import Lesson
from streampca.sources import joining
from streampca.sources.binding import options_for
from streampca.sources.opening import as_chunks, open_sources
from streampca.sources.rows import Rows
from streampca.sources.weights import flat_weights, weights_of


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
        if (chunks := as_chunks(data)) is not None:
            state = cls.streamed(chunks, weights, options)
            _ = state.fit  # So that a fit fails now if it is going to.
            return state
        rows, options = inputs.first_rows(open_sources(data), options)
        machine = Machine.current(options.memory)
        fit = Lesson(rows, options, weights=weights_of(weights, rows)).learn(machine)
        return cls.of(Checker(machine).confirmed_fit(fit, rows).checked())

    @classmethod
    def streamed(cls, data: Any, weights: Any, options: Options) -> State:
        """A stream that takes its layout from its first batch."""
        first = data
        if (chunks := as_chunks(data)) is not None:
            data = chain([first := next(chunks)], chunks)
        rows, options = inputs.first_rows(open_sources(first), options)
        empty = Summary.empty(len(options.select(np.empty(rows.shape[1]))))
        state = cls(options, Layout.of(rows), Stream(options, empty))
        state.add(data, weights)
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

    def is_block(self, data: Any) -> bool:
        """Whether this is already what the sources would make of it."""
        return (
            type(data) is np.ndarray
            and data.ndim == 2
            and data.shape[1:] == self.layout.features.shape
            and data.dtype.kind in "fiub"
            and self.layout.sample_axes == (0,)
        )

    def rows_of(self, data: Any, needed: np.ndarray | None) -> Rows:
        """Aligned with the model's features, of which those `needed` must be there."""
        layout = self.layout
        sources = open_sources(data, usual=layout.variable)
        return joining.snapshot_of(
            joining.for_model(
                sources, layout.sample_axes_of, layout.features, needed, "IncrementalPCA"
            )
        )

    def add(self, data: Any, weights: Any) -> None:
        """Take in a batch, or leave everything as it was."""
        if not self.stream.planned:
            self._plan()
        if self.is_block(data):
            _feed(self.stream, data, flat_weights(weights, (len(data),)), 0)
        elif (chunks := as_chunks(data)) is not None:
            grown = self.copy()
            grown._add_chunks(chunks, weights)
            self.stream, self.layout = grown.stream, grown.layout
        else:
            rows, stream = self.rows_of(data, self.options.columns), self.stream.copy()
            self._feed_rows(stream, rows, weights_of(weights, rows))
            self.stream, self.layout = stream, replace(self.layout, features=rows.features)
        self.record = self._fit = self._scorer = None

    def _add_chunks(self, chunks: Iterator[Any], weights: Any) -> None:
        done = 0
        for chunk in chunks:
            rows = self.rows_of(chunk, self.options.columns)
            part = np.ravel(weights)[done : done + rows.shape[0]] if np.ndim(weights) else weights
            self._feed_rows(self.stream, rows, flat_weights(part, rows.shape[:1]))
            self.layout = replace(self.layout, features=rows.features)
            done += rows.shape[0]
        flat_weights(weights, (done,))  # None may be left over.

    def _feed_rows(self, stream: Stream, rows: Rows, weights: np.ndarray | None) -> None:
        if not rows.shape[0]:
            return
        partition = divide(rows, Machine.local(self.options.memory), 0, Needs())
        with rows.placing_errors(), allowing(partition.threads):
            for a, b in pairwise(partition.cuts.tolist()):
                _feed(stream, rows.read(0, a, b), None if weights is None else weights[a:b], a)

    def _plan(self) -> None:
        """Before the first batch: settle whether the stream can be kept exact."""
        stream, options = self.stream, self.options
        check_extensible(summary := stream.folded)
        stream.rank, stream.threads = plan_stream(summary, options, Machine.local(options.memory))
        stream.planned = True

    def with_options(self, options: Options) -> State:
        """The same rows, after set_params."""
        options = options_for(self.layout.features, options, "the training data")
        options = replace(options, tol=options.tol or self.options.tol)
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
        ours, theirs = ((s.options, s.layout, s.summary, s.record) for s in (self, other))
        _, _, summary, record = merged(ours, theirs, ("this estimator", "The other estimator"))
        return State(self.options, self.layout, Stream(self.options, summary), record)


def _feed(stream: Stream, block: Any, weights: np.ndarray | None, start: int) -> None:
    """Add a block that is at row `start` of its batch, and count a bad row within the batch."""
    try:
        stream.add(block, weights)
    except BadValue as error:
        problem, row, _ = error.args
        if (inside := row - stream.rows + start) >= 0:
            raise BadValue(problem, inside, "This batch") from None
        raise InputError(str(BadValue(problem, row, "An earlier batch"))) from None
