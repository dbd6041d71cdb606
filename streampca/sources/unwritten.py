"""Chunks that are not stored.

Zarr and HDF5 leave out a chunk that was never written, and Zarr one that holds only the fill
value. So beside stored chunks of the same rows, an absent chunk is the fill value. Rows with no
stored chunk at all may as well be lost files, and `unwritten` says what to do with them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.sources.axes import boxes
from streampca.sources.base import Box, Source
from streampca.sources.snapshot import cells_in, grid_of

# Chunks to look at in one go, so that memory stays flat however large an array claims to be.
_CHUNKS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Unwritten:
    """The absent chunks of a source that has these sample axes."""

    source: Source
    sample_axes: tuple[int, ...]

    @property
    def _chunk(self) -> list[int]:
        return [int(length) for length in self.source.chunks or ()]

    def _along_rows(self, values: Sequence[Any]) -> list[Any]:
        return [values[axis] for axis in self.sample_axes]

    def check(self, start: int, stop: int) -> None:
        """Refuse flat rows of which some have no chunk, before any of them is read."""
        for box, empty in self._empty_among(start, stop):
            raise self._error(box, empty)

    def any_between(self, start: int, stop: int) -> bool:
        return any(self._empty_among(start, stop))

    def seen_in(self, box: Box, first_row: int = 0) -> tuple[np.ndarray | None, int]:
        """For a box that was read: a mask of the rows to skip, and how many chunks were filled.

        A chunk counts in the box that holds its corner, or holds the `first_row` to be read.
        """
        stored = self.source.stored(box)
        if stored is None or stored.all():
            return None, 0
        filled, skipped = ~stored, None
        empty = None if self.source.unwritten == "fill" else self._empty(box)
        if empty is not None:
            if self.source.unwritten == "error":
                raise self._error(box, empty)
            filled &= ~empty
            cells = [
                np.arange(span.start, span.stop) // size - span.start // size
                for span, size in zip(*map(self._along_rows, (box, self._chunk)), strict=True)
            ]
            skipped = empty.reshape(self._along_rows(empty.shape))[np.ix_(*cells)].ravel()
        # Leave out the chunks that an earlier box along some axis has counted.
        own = []
        for axis, (span, size) in enumerate(zip(box, self._chunk, strict=True)):
            is_first = axis == self.sample_axes[0] and span.start == first_row
            own.append(slice(0 if is_first or span.start % size == 0 else 1, None))
        return skipped, int(filled[tuple(own)].sum())

    def _empty(self, box: Box) -> np.ndarray | None:
        """True for each chunk of the box's rows that has none stored at any feature."""
        shape, rows = self.source.shape, self.sample_axes
        band = tuple(span if a in rows else slice(0, shape[a]) for a, span in enumerate(box))
        stored = self.source.stored(band)
        if stored is None:
            return None
        features = tuple(axis for axis in range(len(shape)) if axis not in rows)
        empty = ~stored.any(axis=features, keepdims=True)
        return np.asarray(empty) if empty.any() else None

    def _empty_among(self, start: int, stop: int) -> Iterator[tuple[Box, np.ndarray]]:
        shape, lead = self.source.shape, self.sample_axes[0]
        if self.source.density is not None or self.source.lazy is not None:
            return  # Their chunks are not those of rows, and they apply the rule as they read.
        grid = grid_of(shape, self._chunk)
        beside = math.prod(grid) // max(grid[lead], 1)
        step = self._chunk[lead] * max(_CHUNKS_AT_ONCE // max(beside, 1), 1)
        for band in boxes(self._along_rows(shape), start, stop):
            spans = dict(zip(self.sample_axes, band, strict=True))
            for first in range(band[0].start, band[0].stop, step):
                spans[lead] = slice(first, min(first + step, band[0].stop))
                box = tuple(spans.get(axis, slice(0, n)) for axis, n in enumerate(shape))
                empty = self._empty(box)
                if empty is not None:
                    yield box, empty

    def _error(self, box: Box, empty: np.ndarray) -> InputError:
        first = np.argwhere(empty)[0]
        counts = np.ones(len(first), int)
        if len(self.sample_axes) == 1:  # Name the whole run of absent chunks.
            counts[:] = np.append(empty.ravel()[first.max() :], False).argmin()
        cells, spans = cells_in(box, self._chunk), []
        for axis in self.sample_axes:
            start = cells[axis][first[axis]] * self._chunk[axis]
            stop = min(start + counts[axis] * self._chunk[axis], self.source.shape[axis])
            spans.append(f"{start:,} to {stop - 1:,}")
        return InputError(
            f"{self.source.name} has no chunk stored for rows {' x '.join(spans)}. If files were "
            "lost, restore them or write them again. Otherwise `unwritten='skip'` leaves such "
            "rows out of a fit, and `unwritten='fill'` reads them as the fill value; the "
            "estimator takes it through streampca.open_source."
        )
