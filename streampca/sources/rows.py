"""One or more sources as a single matrix of rows by features."""

from __future__ import annotations

import copy
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca import transfers
from streampca.core import kernels
from streampca.core.blocks import Block
from streampca.core.devices import HOST, cast, dtype_of
from streampca.core.options import listed
from streampca.core.prepare import BadValue
from streampca.errors import InputError
from streampca.sources.axes import Axes, concatenated
from streampca.sources.base import distinct
from streampca.sources.part import Part
from streampca.sources.receipt import Receipt, changed

# In a suggestion that can be pasted.
_MOST_NAMED = 12


class Rows:
    """The rows of `parts`, one after another, each in the order of `features`.

    Shapes and listings are fixed on opening, so rows appended while a job runs wait for the next.
    """

    def __init__(
        self, parts: Sequence[Part], features: Axes | None = None, receipt: Receipt | None = None
    ) -> None:
        self.parts = tuple(parts)
        self._features = features
        self._edges: dict[int, np.ndarray] = {}
        #: Of all the whole passes so far, over these rows and over any taken from them.
        self.receipt = Receipt() if receipt is None else receipt
        self.starts = np.cumsum([0, *(part.stop - part.start for part in parts)])
        self.shape = (int(self.starts[-1]), parts[0].width)
        self.dtype = np.result_type(*{part.dtype for part in parts})
        sources = [part.source for part in parts]
        self.resident = all(source.resident for source in sources)
        self.device = next((each.device for each in sources if each.device != HOST), HOST)
        self.is_remote = any(source.is_remote for source in sources)
        self.is_reordered = any(part.positions is not None for part in parts)
        # Whether what is read is a block already, with nothing to join, flatten or decode.
        is_one_array = len(parts) == len(sources[0].members) == 1
        self.is_plain = is_one_array and len(sources[0].shape) == 2 and not sources[0].packing
        self.is_lazy = all(source.lazy is not None for source in sources)
        self.chunk_bytes = max(source.chunk_bytes for source in sources)
        densities = [source.density for source in sources if source.density is not None]
        self.density = max(densities) if len(densities) == len(sources) else None
        others = len({id(source) for source in sources}) - 1
        self.name = sources[0].name + (f" and {others:,} more" if others else "")

    def __getstate__(self) -> dict[str, Any]:
        """Workers need neither the labels nor what other workers have read."""
        state = {key: value for key, value in vars(self).items() if not isinstance(value, Axes)}
        return state | {"_features": None, "_edges": {}, "receipt": Receipt()}

    def take(self, spans: Sequence[tuple[int, int]]) -> Rows:
        """Only these ranges of rows."""
        parts = [
            replace(part, start=part.start + inside.start, stop=part.start + inside.stop)
            for start, stop in spans
            for part, inside in self._overlaps(start, stop)
        ]
        nothing = replace(self.parts[0], stop=self.parts[0].start)
        return Rows(parts or [nothing], self._features, self.receipt)

    def narrowed(self, start: int, stop: int) -> Rows:
        """What to send to a worker that will read only these rows, under the same numbers."""
        first = int(np.searchsorted(self.starts, start, "right")) - 1
        last = int(np.searchsorted(self.starts, stop))
        parts = []
        for part, at in zip(self.parts[first:last], self.starts[first:last].tolist(), strict=True):
            span = (part.start + max(start - at, 0), min(part.start + stop - at, part.stop))
            parts.append(replace(part, source=part.source.narrowed(*part.along_lead(*span))))
        few = copy.copy(self)
        few.parts, few.starts = tuple(parts), self.starts[first : last + 1]
        return few

    def reopened(self) -> Rows:
        """The same rows, of the sources as they are now."""
        old = {id(part.source): part for part in self.parts}
        with warnings.catch_warnings():  # Openers change the filters, and threads may not undo it.
            new = transfers.each(Part.reopened, old.values(), self.is_remote)
        fresh = dict(zip(old, new, strict=True))
        parts = [replace(fresh[id(p.source)], start=p.start, stop=p.stop) for p in self.parts]
        rows = Rows(parts, self._features)
        # Values read under a new time stamp belong with the labels of that time.
        labelled = self.receipt.restamped and "samples" in vars(self)
        if labelled and not rows.samples.is_copy_of(self.samples):
            raise changed(self.name, "has been given other labels")
        return rows

    @cached_property
    def is_trackable(self) -> bool:
        """False if some source has no lasting identity, as with an array in memory."""
        sources = (part.source for part in self.parts)
        return all(each.location is not None and each.snapshot is not None for each in sources)

    @cached_property
    def features(self) -> Axes:
        return self._features or self.parts[0].labels(1)

    @cached_property
    def samples(self) -> Axes:
        if len(self.sample_shape) != len(self.parts[0].axes[0]) or not self._are_alike:
            return Axes.plain("row", self.shape[0])
        pieces = transfers.each(lambda part: part.labels(0), self.parts, self.is_remote)
        return pieces[0] if len(pieces) == 1 else concatenated(pieces)

    def weights(self) -> np.ndarray | None:
        """From the sources' column of weights, if they were opened with one."""
        columns = [(part, part.weights) for part in self.parts]
        found = [each[part.start : part.stop] for part, each in columns if each is not None]
        if not found:
            return None
        for part, weights in columns:
            if weights is None:
                raise InputError(f"{part.source.name} lacks the others' column of weights. Add it.")
        return np.concatenate(found)

    @cached_property
    def sample_shape(self) -> tuple[int, ...]:
        """`samples.shape`, without reading any labels."""
        tail = self.parts[0].shape(0)[1:]
        unit = math.prod(tail)
        if not unit or not self._are_alike:
            return (self.shape[0],)
        if any(part.start % unit or part.stop % unit for part in self.parts):
            return (self.shape[0],)
        return (self.shape[0] // unit, *tail)

    @property
    def _are_alike(self) -> bool:
        """Whether the parts' sample axes can be joined along the first."""
        dims = {part.dims(0) for part in self.parts}
        transposed = len({frozenset(each) for each in dims}) < len(dims)
        return len({part.shape(0)[1:] for part in self.parts}) == 1 and not transposed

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

    def read(self, side: int, start: int, stop: int, receipt: Receipt | None = None) -> Block:
        """Some whole rows (side 0), or unless `is_reordered` some whole columns (side 1)."""
        receipt = Receipt() if receipt is None else receipt
        blocks = [part.read(*spans, receipt) for part, spans in self._of_block(side, start, stop)]
        if not blocks:
            return np.empty((0, self.shape[1]), self.dtype)
        block = kernels.join(blocks, 0)
        return block if dtype_of(block) == self.dtype else cast(block, self.dtype)

    def requests(self, side: int, start: int, stop: int) -> list[transfers.Request]:
        """Those to an object store that `read` will make."""
        parts = self._of_block(side, start, stop) if self.is_remote else []
        return [request for part, spans in parts for request in part.requests(*spans)]

    def blocks(self, spans: Sequence[tuple[int, int]], room: int) -> Iterator[Block]:
        """Those of some ranges of rows in turn, with `room` bytes to read ahead in."""
        with closing(
            transfers.Transfers(spans, lambda span: self.requests(0, *span), room)
        ) as ahead:
            for span in spans:
                with ahead.reading(span):
                    block = self.read(0, *span)
                yield block

    def _of_block(self, side: int, start: int, stop: int) -> list[tuple[Part, tuple[slice, slice]]]:
        """The parts that hold a block, each with its rows and its features."""
        features = slice(start, stop) if side else slice(0, self.shape[1])
        overlaps = self._overlaps(*((0, self.shape[0]) if side else (start, stop)))
        return [(part, (inside, features)) for part, inside in overlaps]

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

    def check_usable(self, columns: np.ndarray | None) -> None:
        """Refuse columns in use that are not numbers. None is dropped silently."""
        for part in self.parts:
            unusable = part.source.unusable
            if not unusable:
                continue
            own = np.arange(self.shape[1]) if part.positions is None else part.positions
            is_bad = np.isin(own, list(unusable))
            bad = np.flatnonzero(is_bad) if columns is None else columns[is_bad[columns]]
            if len(bad):
                raise InputError(
                    f"{part.source.name} has columns that are not numbers: "
                    f"{listed(self._columns(bad))} ({unusable[own[bad[0]]]}). "
                    + self._ways_out(bad)
                )

    def check_meant(self, columns: np.ndarray | None) -> None:
        """For a new model: ask about columns that may label the rows rather than measure them.

        `columns` are those in use, of which the user has named none.
        """
        source = self.parts[0].source
        doubtful = np.array(source.doubtful, np.intp)
        doubtful = doubtful if columns is None else np.intersect1d(doubtful, columns)
        if len(doubtful):
            raise InputError(
                f"{source.name} has columns that may not be meant as features: "
                f"{listed(self._columns(doubtful))}. {self._ways_out(doubtful)} To fit them too, "
                "name all the features with `columns`."
            )

    def check_no_labels_in_totals(self, columns: np.ndarray | None) -> None:
        """A column that is not in use still counts in its row's total, which an id must not."""
        source = self.parts[0].source
        unused = np.setdiff1d(source.doubtful, source.doubtful if columns is None else columns)
        if len(unused):
            names = self._columns(unused.astype(np.intp))
            raise InputError(
                f"`preprocess` scales whole rows, so {listed(names)} of {source.name} would count "
                f"in them even if unused. Give `index={[*source.roles.index, *names]!r}` instead."
            )

    def _columns(self, features: np.ndarray) -> list[Any]:
        """The columns of a table that hold these features, as `columns` takes them."""
        if self.features.names is None:
            return features.tolist()
        return list(
            dict.fromkeys(re.sub(r"\[\d+\]$", "", n) for n in self.features.names[features])
        )

    def _ways_out(self, features: np.ndarray) -> str:
        """For these features, and any others that would be refused next."""
        first = self.parts[0]
        if first.positions is None:
            features = np.union1d(features, [*first.source.doubtful, *first.source.unusable])
        unwanted = self._columns(features.astype(np.intp))
        others = self._columns(np.setdiff1d(np.arange(self.shape[1]), features))
        if not others or len(unwanted) > _MOST_NAMED:
            return "Convert them, or choose among the others with `columns`."
        index = [*first.source.roles.index, *unwanted]
        choice = f", or choose `columns={others!r}`" if len(others) <= _MOST_NAMED else ""
        return (
            f"Carry them into the outputs as labels with `index={index!r}`, which the estimator "
            f"takes through streampca.open_source. Or give `exclude={unwanted!r}`{choice}."
        )
