"""A fit that takes batches: what the estimator holds."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from streampca.core.blocks import ROWS, Block
from streampca.core.devices import to_host
from streampca.core.options import Options
from streampca.core.prepare import BadValue
from streampca.core.scoring import Scorer
from streampca.core.solvers import Needs, svd
from streampca.core.stream import Stream
from streampca.core.summary import Summary
from streampca.core.threads import allowing
from streampca.engine.machine import Machine, Resources
from streampca.engine.partition import divide
from streampca.engine.plan import check_device, plan_stream
from streampca.errors import InputError
from streampca.fitted import inputs
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.fitted.fitting import Fitting
from streampca.fitted.layout import Layout
from streampca.sources.annotations import Roles
from streampca.sources.base import Source
from streampca.sources.binding import options_for
from streampca.sources.opening import as_chunks, open_sources
from streampca.sources.roles import with_roles
from streampca.sources.rows import Rows
from streampca.sources.weights import flat_weights, weights_of


@dataclass
class Streaming:
    """A fit, and the batches that have come since. Results are computed when first asked for."""

    base: Fit
    resources: Resources
    _stream: Stream | None = None  # Of all rows, once there has been a batch.
    _fit: Fit | None = None
    _scorer: Scorer | None = None

    @classmethod
    def fitted_to(
        cls, data: Any, weights: Any, options: Options, resources: Resources
    ) -> Streaming:
        """A solved fit of some data, in as many passes as it needs and allows."""
        chunks = as_chunks(data)
        if chunks is not None:
            streaming = cls.starting_with(chunks, weights, options, resources)
            return cls(streaming.solved, resources)
        rows, options = inputs.first_rows(_weighted(open_sources(data), weights), options)
        machine = resources.machine_for(rows)
        fit = Fitting(rows, options, weights_of(weights, rows)).run(machine)
        return cls(Checker(machine).confirmed_fit(fit, rows).checked(), resources)

    @classmethod
    def starting_with(
        cls, data: Any, weights: Any, options: Options, resources: Resources
    ) -> Streaming:
        """A stream that takes its layout from its first batch."""
        _ = resources.local  # A device that is absent is refused before a chunk is taken.
        first, chunks = data, as_chunks(data)
        if chunks is not None:
            first = next(chunks)
            data = chain([first], chunks)
        rows, options = inputs.first_rows(_weighted(open_sources(first), weights), options)
        width = options.n_selected(rows.shape[1])
        streaming = cls(Fit(options, Layout.of(rows), Summary.empty(width)), resources)
        streaming.add(data, weights)
        return streaming

    def copy(self) -> Streaming:
        return replace(self, _stream=self._stream and self._stream.copy())

    @property
    def fit(self) -> Fit:
        """Of all rows so far. It may not be solved yet."""
        if self._fit is None:
            self._fit = self.base
            if self._stream is not None and self._stream.n_rows > self.base.summary.n_rows:
                grown = self.base.with_rows(self._stream.summary(), record=None)
                # Without a record, only this tells a merge that it holds the base's rows.
                self._fit = replace(grown, merged_from=self.base.fingerprints)
        return self._fit

    @property
    def solved(self) -> Fit:
        if self.fit.solved_model is None:
            self._fit = self.fit.checked()
        return self.fit

    @property
    def scorer(self) -> Scorer:
        if self._scorer is None:
            machine = self.resources.unchecked
            check_device(self.base.options, machine)
            self._scorer = Scorer(self.solved.model, self.solved.options, machine.placing)
        return self._scorer

    def bound(self, options: Options) -> Options:
        """Options as a user gave them, for these features."""
        features = self.base.layout.features
        options = options_for(features, inputs.with_weights_loaded(options), "the training data")
        return replace(options, tol=options.tol or self.base.options.tol)

    def with_options(self, options: Options, resources: Resources) -> Streaming:
        """The same rows, after set_params. The next batch plans the stream again."""
        return Streaming(self.fit.with_options(self.bound(options)), resources)

    def is_block(self, data: Any) -> bool:
        """Whether this is already what the sources would make of it, and needs no warning."""
        layout = self.base.layout
        is_block = (
            type(data) is np.ndarray
            and data.ndim == 2
            and data.shape[1:] == layout.features.shape
            and data.dtype.kind in "fiub"
            and layout.sample_axes == (0,)
        )
        return is_block and not (layout.features.coords and layout.features.names is not None)

    def rows_of(self, data: Any, needed: np.ndarray | None, weights: Any = None) -> Rows:
        """Aligned with the model's features, of which those `needed` must be there."""
        sources = _weighted(open_sources(data, usual=self.base.layout.variable), weights)
        rows = inputs.rows_for(sources, self.base, needed, "IncrementalPCA")
        has_names = all(source.dims for source in sources)
        if not has_names and self.base.layout.features.names is not None:
            warnings.warn(
                "X does not have valid feature names, but IncrementalPCA was fitted with feature "
                "names. Its columns are taken by position.",
                UserWarning,
                stacklevel=4,
            )
        return rows

    def add(self, data: Any, weights: Any) -> None:
        """Take in a batch, or leave everything as it was."""
        if self.is_block(data) and self.resources.device is None:
            _feed(self._stream_on(None), data, flat_weights(weights, (len(data),)), 0)
        else:
            grown, chunks = self.copy(), as_chunks(data)
            if chunks is None:
                rows = grown.rows_of(data, self.base.options.columns, weights)
                grown._add_rows(rows, weights_of(weights, rows))
            else:
                grown._add_chunks(chunks, weights)
            self.base, self._stream = grown.base, grown._stream
        self._fit = self._scorer = None

    def _stream_on(self, machine: Machine | None) -> Stream:
        """It is planned for the machine of its first batch."""
        if self._stream is None:
            summary, options = self.base.summary, self.base.options
            rank, threads = plan_stream(summary, options, machine or self.resources.local)
            self._stream = Stream(options, svd.with_room_for(summary, rank), rank, threads)
        return self._stream

    def _add_chunks(self, chunks: Iterator[Any], weights: Any) -> None:
        done, is_column, weights = 0, isinstance(weights, str), to_host(weights)
        if np.ndim(weights):
            weights = np.ravel(weights)
        for chunk in chunks:
            rows = self.rows_of(chunk, self.base.options.columns, weights)
            part = weights[done : done + rows.shape[0]] if np.ndim(weights) else weights
            self._add_rows(
                rows, rows.weights() if is_column else flat_weights(part, rows.shape[:1])
            )
            done += rows.shape[0]
        if not is_column:
            flat_weights(weights, (done,))  # None may be left over.

    def _add_rows(self, rows: Rows, weights: np.ndarray | None) -> None:
        machine = self.resources.local.for_rows(rows)
        stream = self._stream_on(machine)
        check_device(self.base.options, machine)
        if rows.features is not self.base.layout.features:  # They have brought labels.
            self.base = replace(self.base, layout=replace(self.base.layout, features=rows.features))
        if not rows.shape[0]:
            return
        partition = divide(rows, machine, ROWS, Needs())
        with rows.placing_errors(), allowing(partition.threads):
            spans = list(pairwise(partition.cuts.tolist()))
            for (start, stop), block in zip(spans, rows.blocks(spans, partition.room), strict=True):
                own = None if weights is None else weights[start:stop]
                _feed(
                    stream,
                    block if machine.device is None else machine.device.put(block),
                    own,
                    start,
                )


def _weighted(sources: list[Source], weights: Any) -> list[Source]:
    """`sample_weight` may name a column."""
    return with_roles(sources, Roles.of(None, weights))


def _feed(stream: Stream, block: Block, weights: np.ndarray | None, start: int) -> None:
    """Add a block that is at row `start` of its batch, and count a bad row within the batch."""
    try:
        stream.add(block, weights)
    except BadValue as error:
        problem, row, _ = error.args
        in_batch = row - stream.n_rows + start
        if in_batch >= 0:
            raise BadValue(problem, in_batch, "This batch") from None
        raise InputError(str(BadValue(problem, row, "An earlier batch"))) from None
