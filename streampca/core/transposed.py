"""The route for blocks of whole columns: fit the transposed data, then map the result back.

A block of columns holds all there is to know of its features, so it can be centred and scaled on
the spot. Its transpose is then an ordinary block for the ordinary solvers, which find the left
singular vectors. One more pass multiplies those by the data to get the components.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from streampca.core import linalg, missing
from streampca.core.blocks import fits_float32, rough_mean
from streampca.core.forms import Spectrum
from streampca.core.options import Options
from streampca.core.summary import Summary


@dataclass(frozen=True)
class Columns:
    """What the last pass learns of some adjacent columns."""

    moments: np.ndarray  # (4, columns): origin, offset, squares, and 1 where there are values
    loadings: np.ndarray  # (k, columns): left vectors times the data
    gaps: np.ndarray  # (rows,): NaN in columns that have values elsewhere
    first_gap: np.ndarray  # (rows,): the first such column

    def merge(self, other: Columns) -> Columns:
        later = other.first_gap + self.moments.shape[1]
        return Columns(
            np.hstack([self.moments, other.moments]),
            np.hstack([self.loadings, other.loadings]),
            self.gaps + other.gaps,
            np.where(self.gaps > 0, self.first_gap, later),
        )


def piece_columns(rows: int) -> int:
    return max(2**23 // rows, 256)


def pieces(block: np.ndarray, start: int) -> Iterator[tuple[np.ndarray, int]]:
    """A block in parts small enough to be copied, each with its first column's number."""
    count = -(-block.shape[1] // piece_columns(len(block)))
    step = -(-block.shape[1] // count)
    for first in range(0, block.shape[1], step):
        yield block[:, first : first + step], start + first


def prepare(
    block: np.ndarray, start: int, counts: np.ndarray, options: Options, precision: str
) -> tuple[np.ndarray, Columns]:
    """Columns from `start` on in the space that is fitted, with 0 for every gap."""
    features = np.arange(start, start + block.shape[1])
    if options.columns is not None:
        features = features[np.isin(features, options.columns)]
        block = block.take(features - start, axis=1)
    height, width = block.shape
    weights = counts * options.decay(height)
    gaps, totals = None, np.full(width, weights.sum())
    if not missing.all_finite(block):
        block = np.where(counts[:, None] > 0, block, np.nan)
        gaps = missing.find_gaps(block, np.arange(height), replace(options, columns=features))
        totals = weights @ ~gaps
        # Any of a column's own values will do for the shift; gaps are zeroed after it.
        block = missing.filled(block, gaps, np.nan_to_num(np.fmax.reduce(block, axis=0)))
    seen = totals > 0

    origin, spread = rough_mean(block, weights)
    if precision == "float32" and (options.standardize or not 1e-9 < spread.max(initial=0) < 1e9):
        precision = "float64"
    origin = origin.astype(np.result_type(block.dtype, precision))
    z = np.subtract(block, origin, out=np.empty_like(block, precision))
    if gaps is not None:
        z[gaps] = 0
    offset = weights.astype(precision) @ z / np.where(seen, totals, 1)
    z -= offset.astype(precision)
    if gaps is not None:
        z[gaps] = 0
    roots = None if (weights == 1).all() else np.sqrt(weights).astype(precision)[:, None]
    if roots is not None:
        z *= roots
    squares = np.einsum("ij,ij->j", z, z).astype(np.float64)

    per_row, first = np.zeros((2, height), np.int64)
    if gaps is not None and width:
        gaps &= seen
        per_row, first = missing.per_row(gaps), gaps.argmax(axis=1)
    if not options.center:
        present = (per_row < seen.sum())[:, None]
        z += (origin + offset) * (present if roots is None else present * roots)
    scaling = options.weights_at(features, seen)
    if options.standardize:
        # Rows that are wholly missing do not count; they have a gap in every column.
        weight = weights[per_row < seen.sum()].sum() if options.missing != "mean" else weights.sum()
        scaling /= np.where(squares > 0, np.sqrt(squares / (weight - 1 if weight > 1 else 1)), 1)
    if (scaling != 1).any():
        z *= scaling.astype(precision)
    return z, Columns(
        np.array([origin, offset, squares, seen]), np.zeros((0, width)), per_row, first
    )


def load(
    block: np.ndarray, start: int, counts: np.ndarray, options: Options, left: np.ndarray
) -> Columns:
    """The last pass over one block of columns."""
    prepared = (prepare(*piece, counts, options, "float64") for piece in pieces(block, start))
    return reduce(Columns.merge, (replace(part, loadings=left @ z) for z, part in prepared))


def incomplete_rows(columns: Columns, counts: np.ndarray, options: Options) -> np.ndarray:
    """The rows that `missing` leaves out, if the fit took them in."""
    width = columns.moments[3].sum()
    partial = (columns.gaps > 0) & (columns.gaps < width) & (counts > 0)
    if options.missing == "error" and partial.any():
        row = int(partial.argmax())
        raise missing.gap_error(row, int(columns.first_gap[row]), options)
    if options.missing == "mean":
        # Only now is it known which rows are wholly missing, and their number affects the scale.
        return (columns.gaps == width) & (counts > 0) & options.standardize
    return partial


def assemble(
    columns: Columns, inner: Spectrum, counts: np.ndarray, dtype: np.dtype, options: Options
) -> Summary:
    """The summary of the data the right way round."""
    origin, offset, squares, seen = columns.moments
    present = seen > 0
    counts = counts * (columns.gaps < present.sum())
    loadings = columns.loadings if present.all() else columns.loadings[:, present]
    _, left, _ = linalg.row_spectrum(loadings, len(loadings))
    vectors = np.zeros((len(left), len(seen)))
    vectors[:, present] = linalg.orthonormal(left @ loadings)
    return replace(
        Summary.empty(len(seen), len(counts)),
        used=int((counts > 0).sum()),
        count=float(counts.sum()),
        weight=float(counts @ options.decay(len(counts))),
        origin=origin,
        offset=offset,
        squares=squares,
        seen=present,
        coarse=fits_float32(dtype),
        form=Spectrum(inner.squares, vectors, inner.errors[: len(vectors)]),
    )
