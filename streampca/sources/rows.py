"""One or more sources as a single matrix of rows by features."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca.core.blocks import Block, is_coarse, joined
from streampca.core.missing import BadValue
from streampca.core.options import Options, listed
from streampca.errors import InputError
from streampca.sources.axes import Axes, concatenated
from streampca.sources.base import Grid, Source, distinct
from streampca.sources.part import Part
from streampca.sources.weights import latitude_weights, on_grid


class Rows:
    """The rows of `parts`, one after another. Shapes and listings are fixed on opening, so rows
    appended while a job runs wait for the next."""

    def __init__(self, parts: Sequence[Part], stamps: dict[int, Grid | None] | None = None) -> None:
        self.parts = tuple(parts)
        self._stamps = {} if stamps is None else stamps
        self._edges: dict[int, np.ndarray] = {}
        self.starts = np.cumsum([0, *(part.stop - part.start for part in parts)])
        self.shape = (int(self.starts[-1]), math.prod(parts[0].shape(1)))
        self.dtype = np.result_type(*{part.dtype for part in parts})
        sources = [part.source for part in parts]
        self.resident = all(source.resident for source in sources)
        # Whether what is read is a block already, with nothing to join, flatten or decode.
        self.is_plain = len(parts) == 1 and len(sources[0].shape) == 2 and not sources[0].packing
        self.is_lazy = all(source.lazy is not None for source in sources)
        self.chunk_bytes = max(source.chunk_bytes for source in sources)
        densities = [source.density for source in sources if source.density is not None]
        self.density = max(densities) if len(densities) == len(sources) else None
        others = len({id(source) for source in sources}) - 1
        self.name = sources[0].name + (f" and {others:,} more" if others else "")

    @classmethod
    def of(cls, sources: Sequence[Source], sample_axes: Any, span: slice = slice(None)) -> Rows:
        """Join sources whose features agree, and keep the rows in `span`.

        `sample_axes` may be a function that gives them for each source.
        """
        parts: list[Part] = []
        for source in sources:
            axes = sample_axes(source) if callable(sample_axes) else sample_axes
            offset = parts[-1].offset + parts[-1].stop if parts else 0
            parts.append(replace(Part.of(source, axes), offset=offset))
        whole = cls(parts)
        seen: set[str | None] = set()
        for part in whole.parts:
            if part is not whole.parts[0]:
                whole.features.check_same(part.labels(1), part.source.name, sources[0].name)
            if (identity := part.source.identity) in seen - {None}:
                raise InputError(
                    f"{part.source.name} is given twice, so its rows would count twice."
                )
            seen.add(identity)
        if not whole.shape[1]:
            raise InputError(
                f"{whole.name} has 0 feature(s) (shape={sources[0].shape}) while a minimum of 1 "
                "is required."
            )
        if span != slice(None):
            start, stop, _ = span.indices(total := whole.shape[0])
            if start >= stop:
                raise InputError(f"`rows` selects no rows of the {total:,} that {whole.name} has.")
            whole = whole.take([(start, stop)])
        if all(source.unwritten == "fill" for source in sources):
            return whole
        return cls([part.checked(whole.stamps(part)) for part in whole.parts], whole._stamps)

    def __getstate__(self) -> dict[str, Any]:
        """Workers need neither the listings nor the labels."""
        state = {key: value for key, value in vars(self).items() if not isinstance(value, Axes)}
        return state | {"_stamps": {}, "_edges": {}}

    def take(self, spans: Sequence[tuple[int, int]]) -> Rows:
        """Only these ranges of rows."""
        parts = [
            replace(part, start=part.start + inside.start, stop=part.start + inside.stop)
            for start, stop in spans
            for part, inside in self._overlaps(start, stop)
        ]
        return Rows(parts or [replace(self.parts[0], stop=self.parts[0].start)], self._stamps)

    def stamps(self, part: Part) -> Grid | None:
        if id(part.source) not in self._stamps:
            self._stamps[id(part.source)] = part.source.stamps()
        return self._stamps[id(part.source)]

    @cached_property
    def features(self) -> Axes:
        return self.parts[0].labels(1)

    @cached_property
    def samples(self) -> Axes:
        pieces = [part.labels(0) for part in self.parts]
        return pieces[0] if len(pieces) == 1 else concatenated(pieces)

    @cached_property
    def sample_shape(self) -> tuple[int, ...]:
        """`samples.shape`, without reading any labels."""
        tails = {part.shape(0)[1:] for part in self.parts}
        unit = math.prod(tail := tails.pop())
        if tails or not unit or any(part.start % unit or part.stop % unit for part in self.parts):
            return (self.shape[0],)
        return (self.shape[0] // unit, *tail)

    def edges(self, side: int) -> np.ndarray:
        """Where blocks of rows (side 0) or of features (side 1) can start between chunks."""
        if side not in self._edges:
            self._edges[side] = self._find_edges(side)
        return self._edges[side]

    def _find_edges(self, side: int) -> np.ndarray:
        if side or len(self.parts) == 1:
            return self.parts[0].edges(side)
        shifted = [
            part.edges(0) + start for part, start in zip(self.parts, self.starts, strict=False)
        ]
        return distinct(np.concatenate(shifted))

    def read(self, side: int, start: int, stop: int) -> Block:
        """Some whole rows (side 0) or some whole columns (side 1)."""
        features = slice(start, stop) if side else slice(0, self.shape[1])
        overlaps = self._overlaps(*((0, self.shape[0]) if side else (start, stop)))
        blocks = [part.read(inside, features) for part, inside in overlaps]
        if not blocks:
            return np.empty((0, self.shape[1]), self.dtype)
        return joined(blocks, 0).astype(self.dtype, copy=False)

    def lazy(self, side: int, cuts: np.ndarray) -> Any:
        """The same blocks as a 2-D Dask array, for sources that are Dask arrays."""
        import dask.array as da

        if len(self.parts) == 1:
            return self.parts[0].lazy(side, cuts)
        joint = da.concatenate([part.lazy(side, part.edges(side)) for part in self.parts])
        return joint.rechunk({side: tuple(np.diff(cuts).tolist()), 1 - side: -1})

    def locate(self, row: int) -> tuple[Part, int]:
        """The part that holds a row, and the row's number in that part's source."""
        [(part, inside)] = self._overlaps(row, row + 1)
        return part, part.start + inside.start

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Part, slice]]:
        for index in range(int(np.searchsorted(self.starts, start, "right")) - 1, len(self.parts)):
            first, last = int(self.starts[index]), int(self.starts[index + 1])
            if first >= stop:
                break
            if min(stop, last) > max(start, first):
                yield self.parts[index], slice(max(start, first) - first, min(stop, last) - first)

    @contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Restate a bad value's row as a row of the source that has it."""
        try:
            yield
        except BadValue as error:
            problem, row, _ = error.args
            part, row = self.locate(row)
            raise BadValue(problem, row, part.source.name) from None

    def bind(self, options: Options) -> Options:
        """Resolve the options that refer to features."""
        if options.feature_weights is not None or options.columns is not None:
            options = options_for(self.features, options, self.name)
        self.check_usable(options.columns)
        stored = (part.source.dtype for part in self.parts)
        if options.tol is None and not is_coarse(self.dtype) and all(map(is_coarse, stored)):
            # Packed integers decode to float64, but are no more precise for it.
            options = replace(options, tol=options.tolerance(coarse=True)[0])
        return options

    def check_usable(self, columns: np.ndarray | None) -> None:
        """Refuse columns in use that are not numbers. None is dropped silently."""
        for part in self.parts:
            source = part.source
            if bad := [i for i in source.unusable if columns is None or i in columns]:
                names = part.labels(1).names
                label = np.arange(self.shape[1]) if names is None else names
                good = dict.fromkeys(
                    str(label[i]).partition("[")[0]
                    for i in range(len(label))
                    if i not in source.unusable
                )
                way_out = f"Choose among the others, as in `columns={list(good)[:8]!r}`."
                raise InputError(
                    f"{source.name} has columns that are not numbers: {listed(label[bad])} "
                    f"({source.unusable[bad[0]]}). {way_out if good else 'Convert them first.'}"
                )


def options_for(features: Axes, options: Options, name: str) -> Options:
    """The options with `columns` as indices, and `feature_weights` as one number a feature."""
    weights, columns = options.feature_weights, options.columns
    names = None if features.names is None else features.names.tolist()
    if isinstance(weights, str) and weights == "latitude":
        weights = latitude_weights(features, name)
    elif hasattr(weights, "dims") and features.named:
        weights = on_grid(weights, features, "feature_weights")
    elif hasattr(weights, "reindex") and names and set(names) <= set(getattr(weights, "index", ())):
        weights = weights.reindex(names)  # A pandas Series goes by name.
    if names and columns is not None and np.asarray(columns).dtype.kind in "OUT":
        # The name of a column of vectors stands for all its entries.
        known, given, columns = set(names), np.ravel(columns).tolist(), []
        for column in given:
            is_vector = column not in known and f"{column}[0]" in known
            columns += [n for n in names if n.startswith(f"{column}[")] if is_vector else [column]
    return replace(options, feature_weights=weights, columns=columns).bind(features.shape, names)
