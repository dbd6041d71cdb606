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

from streampca.core import kernels, linalg, prepare, threads
from streampca.core.blocks import fits_float32
from streampca.core.filling import Fills
from streampca.core.form import Spectrum
from streampca.core.options import Options
from streampca.core.shifting import rough_mean
from streampca.core.solvers import Method, Solution, svd
from streampca.core.summarize import summarize
from streampca.core.summary import Summary, merge

# A block is prepared in pieces of this many values, or of this many columns if that is more.
_PIECE_VALUES, _FEWEST_PIECE_COLUMNS = 2**23, 256
# For each value of a piece: itself masked, filled and centred in float64, and two masks of gaps.
_BYTES_PER_VALUE = 3 * 8 + 2
# float32 holds the squares of deviations between this and its inverse.
_FLOAT32_DEVIATION = 1e9


@dataclass(frozen=True)
class Columns:
    """What is known of some adjacent columns."""

    origin: np.ndarray  # The mean is origin + offset.
    offset: np.ndarray
    diagonal: np.ndarray  # The scatter's.
    observed: np.ndarray  # The weight of the rows that have a value.
    loadings: np.ndarray  # (k, columns): left vectors times the data
    n_gaps: np.ndarray  # (rows,): NaN in columns that have values elsewhere
    first_gap: np.ndarray  # (rows,): the first such column

    @property
    def seen(self) -> np.ndarray:
        return self.observed > 0

    def merge(self, later: Columns) -> Columns:
        names = ("origin", "offset", "diagonal", "observed", "loadings")
        joined = {name: np.hstack([getattr(self, name), getattr(later, name)]) for name in names}
        first_gap = np.where(self.n_gaps > 0, self.first_gap, later.first_gap + len(self.origin))
        return Columns(**joined, n_gaps=self.n_gaps + later.n_gaps, first_gap=first_gap)


def scratch_bytes(n_rows: int, width: int) -> int:
    return _BYTES_PER_VALUE * n_rows * min(_piece_columns(n_rows), width)


def _piece_columns(n_rows: int) -> int:
    return max(_PIECE_VALUES // n_rows, _FEWEST_PIECE_COLUMNS)


def _pieces(block: np.ndarray, start: int) -> Iterator[tuple[np.ndarray, int]]:
    """A block in parts small enough to be copied, each with its first column's number."""
    for span in threads.spans(block.shape[1], _piece_columns(len(block))):
        yield block[:, span], start + span.start


def inner_options(options: Options, shape: tuple[int, int]) -> Options:
    """For the solver, which gets data that is prepared already."""
    wanted = min(options.count, *shape) if options.count else options.n_components
    return Options(
        wanted,
        center=False,
        solver=options.solver,
        tol=options.tol,
        random_state=options.random_state,
    )


def summarize_columns(
    block: np.ndarray,
    start: int,
    sample_weights: np.ndarray,
    options: Options,
    inner: Options,
    method: Method,
) -> Summary:
    """The summary of the block's transpose, whose features are the data's rows."""
    summary = Summary.empty(len(block))
    for piece, first in _pieces(block, start):
        z, _ = _fitted_space(piece, first, sample_weights, options, method.precision)
        summary = merge(summary, summarize(z.T, first, None, inner, method), inner, same_pass=True)
    return replace(summary, fits_float32=fits_float32(block.dtype)).compact(inner)


def _fitted_space(
    block: np.ndarray, start: int, sample_weights: np.ndarray, options: Options, precision: str
) -> tuple[np.ndarray, Columns]:
    """Columns from `start` on, centred, weighted and scaled, with gaps at their mean."""
    numbers = prepare.selected(options, start, block.shape[1])
    block = prepare.features(block, options, start)
    n_rows, width = block.shape
    weights = _weights(sample_weights, options)

    # Find the gaps, and the weight of the values that each column has.
    gaps, observed = None, np.full(width, weights.sum())
    if not prepare.all_finite(block):
        block = np.where(sample_weights[:, None] > 0, block, np.nan)
        gaps = prepare.find_gaps(block, np.arange(n_rows), replace(options, columns=numbers))
        observed = weights @ ~gaps
        # Any of a column's own values will do for the shift; gaps are zeroed after it.
        block = kernels.of(block).fill(block, gaps, np.nan_to_num(np.fmax.reduce(block, axis=0)))
    seen = observed > 0

    # Centre in two steps: by a rough mean, and by the small offset that it leaves.
    origin, spread = rough_mean(block, weights)
    in_range = 1 / _FLOAT32_DEVIATION < spread.max(initial=0) < _FLOAT32_DEVIATION
    if options.standardize or not in_range:
        precision = "float64"
    origin = origin.astype(np.result_type(block.dtype, precision))
    z = np.subtract(block, origin, out=np.empty_like(block, precision))
    if gaps is not None:
        z[gaps] = 0
    offset = weights.astype(precision) @ z / np.where(seen, observed, 1)
    z -= offset.astype(precision)
    n_gaps, first_gap = np.zeros((2, n_rows), np.int64)
    if gaps is not None and width:
        z[gaps] = 0
        gaps &= seen
        n_gaps, first_gap = gaps.sum(axis=1, dtype=np.int32), gaps.argmax(axis=1)
    roots = np.sqrt(weights).astype(precision)[:, None]
    if (roots != 1).any():
        z *= roots
    diagonal = kernels.of(z).column_squares(z)

    # A row with no value here is taken to have none at all, unless its gaps are to be filled.
    # If that proves wrong, `rows_left_out` says so and the fit is done again.
    present = np.ones(n_rows, bool) if prepare.fills_gaps(options) else n_gaps < seen.sum()
    if not options.center:
        z += (origin + offset) * (present[:, None] * roots)
    scaling = prepare.scaling(diagonal, weights[present].sum(), seen, options, numbers)
    if (scaling != 1).any():
        z *= scaling.astype(precision)
    no_loadings = np.zeros((0, width))
    origin = origin.astype(np.float64)
    return z, Columns(origin, offset, diagonal, observed, no_loadings, n_gaps, first_gap)


def _weights(sample_weights: np.ndarray, options: Options) -> np.ndarray:
    weights = prepare.row_weights(len(sample_weights), sample_weights, options)
    assert weights is not None
    return weights


def load(
    block: np.ndarray, start: int, sample_weights: np.ndarray, options: Options, left: np.ndarray
) -> Columns:
    """The last pass over one block of columns."""
    pieces = (
        _fitted_space(*each, sample_weights, options, "float64") for each in _pieces(block, start)
    )
    return reduce(Columns.merge, (replace(known, loadings=left @ z) for z, known in pieces))


def rows_left_out(columns: Columns, sample_weights: np.ndarray, options: Options) -> np.ndarray:
    """The rows that the fit took in, and should not have. That shows only after all columns."""
    n_features = int(columns.seen.sum())
    n_gaps = np.where(sample_weights > 0, columns.n_gaps, n_features)
    keep = prepare.rows_to_keep(n_gaps, n_features, options, lambda i: (i, columns.first_gap[i]))
    left_out = ~keep & (sample_weights > 0)
    # A row without any value lies at the mean, where it adds only to the count and to the mean's
    # own square.
    counts_matter = prepare.fills_gaps(options) and (options.standardize or not options.center)
    return left_out if counts_matter else left_out & (n_gaps < n_features)


def assemble(
    columns: Columns, inner: Spectrum, sample_weights: np.ndarray, dtype: np.dtype, options: Options
) -> Solution:
    """The fit the right way round."""
    seen = columns.seen
    sample_weights = sample_weights * (columns.n_gaps < seen.sum())
    weight = float(_weights(sample_weights, options).sum())
    mean = columns.origin + columns.offset
    has_fills = bool((columns.n_gaps[sample_weights > 0] > 0).any())
    summary = replace(
        Summary.empty(len(seen), len(sample_weights)),
        weight=weight,
        origin=columns.origin,
        offset=columns.offset,
        diagonal=columns.diagonal,
        n_used=int((sample_weights > 0).sum()),
        n_samples=float(sample_weights.sum()),
        seen=seen,
        fits_float32=fits_float32(dtype),
        fills=Fills.of(seen * np.maximum(weight - columns.observed, 0), mean)
        if has_fills
        else None,
    )
    loadings = columns.loadings if seen.all() else columns.loadings[:, seen]
    _, left, _ = linalg.row_spectrum(loadings, len(loadings))
    vectors = np.zeros((len(left), len(seen)))
    vectors[:, seen] = linalg.orthonormal(left @ loadings)
    spectrum = Spectrum(inner.eigenvalues, vectors, inner.errors[: len(vectors)])
    # The loadings are the data seen through orthonormal vectors, so they never overstate it.
    rest = spectrum.eigenvalues[len(vectors) - 1] + spectrum.errors.sum()
    return Solution(svd.with_leading(summary, options, columns.loadings, rest, 0.0), spectrum)
