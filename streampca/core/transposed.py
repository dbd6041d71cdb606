"""The route for blocks of whole columns: fit the transposed data, then map the result back.

A block of columns holds all there is to know of its features, so it can be centred and scaled on
the spot. Its transpose is then an ordinary block for the ordinary solvers, which find the left
singular vectors. One more pass multiplies those by the data to get the components.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streampca.core import kernels, linalg, prepare, threads
from streampca.core.blocks import fits_float32
from streampca.core.filling import Fills
from streampca.core.form import Spectrum
from streampca.core.options import Options
from streampca.core.shifting import ROUNDING, rough_mean
from streampca.core.solvers import Method, Needs, Solution, svd
from streampca.core.summarize import summarize
from streampca.core.summary import Summary, merge

# A block is prepared in tiles of this many values, or of this many columns if that is more.
_TILE_VALUES, _FEWEST_TILE_COLUMNS = 2**20, 128
# For each value of a tile: itself masked, filled and centred in float64, and two masks of gaps.
_BYTES_PER_VALUE = 3 * 8 + 2
# Beyond this many components, making them orthonormal again costs as much as all the rest.
_MANY_COMPONENTS = 500
_FLOAT32_EPS = float(np.finfo(np.float32).eps)
# float32 holds the squares of deviations between this and its inverse.
_FLOAT32_DEVIATION = 1e9


@dataclass(frozen=True)
class Columns:
    """What is known of some adjacent columns."""

    origin: np.ndarray  # The mean is origin + offset.
    offset: np.ndarray
    diagonal: np.ndarray  # The scatter's.
    observed: np.ndarray  # The weight of the rows that have a value.
    loadings: tuple[np.ndarray, ...]  # Each (k, some columns): left vectors times the data
    n_gaps: np.ndarray  # (rows,): NaN in columns that have values elsewhere
    first_gap: np.ndarray  # (rows,): the first such column

    @property
    def seen(self) -> np.ndarray:
        return self.observed > 0

    @classmethod
    def joined(cls, parts: Sequence[Columns]) -> Columns:
        names = ("origin", "offset", "diagonal", "observed")
        joined = {name: np.hstack([getattr(part, name) for part in parts]) for name in names}
        n_gaps, first_gap, width = parts[0].n_gaps, parts[0].first_gap, len(parts[0].origin)
        for part in parts[1:]:
            first_gap = np.where(n_gaps > 0, first_gap, part.first_gap + width)
            n_gaps, width = n_gaps + part.n_gaps, width + len(part.origin)
        loadings = tuple(each for part in parts for each in part.loadings)
        return cls(**joined, loadings=loadings, n_gaps=n_gaps, first_gap=first_gap)

    def merge(self, later: Columns) -> Columns:
        return Columns.joined([self, later])


def needs_with(needs: Needs, shape: tuple[int, int], precision: str, options: Options) -> Needs:
    """A solver's needs, with a tile that is being prepared and the piece that those make up."""
    n_rows, width = shape
    tile = _BYTES_PER_VALUE * n_rows * min(_tile_columns(n_rows), width)
    piece = n_rows * np.dtype("float64" if options.standardize else precision).itemsize
    # Its tiles are let go before the solver copies it.
    return replace(needs, scratch=needs.scratch + tile, copied=piece + max(needs.copied, piece))


def _tile_columns(n_rows: int) -> int:
    return max(_TILE_VALUES // n_rows, _FEWEST_TILE_COLUMNS)


def _cut(block: np.ndarray, start: int, most: int) -> list[tuple[np.ndarray, int]]:
    """A block in runs of columns, each with its first column's number."""
    return [(block[:, span], start + span.start) for span in threads.spans(block.shape[1], most)]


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
    piece_columns: int,
) -> Summary:
    """The summary of the block's transpose, whose features are the data's rows."""

    def prepared(tile: tuple[np.ndarray, int]) -> np.ndarray:
        return _fitted_space(*tile, sample_weights, options, method.precision)[0]

    def of_piece(piece: tuple[np.ndarray, int]) -> Summary:
        z = kernels.join(threads.each(prepared, _cut(*piece, _tile_columns(len(block)))), 1)
        return summarize(z.T, piece[1], None, inner, method)

    pieces = _cut(block, start, max(piece_columns, _tile_columns(len(block))))
    summary = threads.fold(of_piece, pieces, partial(merge, options=inner, same_pass=True))
    return replace(summary, fits_float32=fits_float32(block.dtype)).compact(inner)


def _fitted_space(
    block: np.ndarray, start: int, sample_weights: np.ndarray, options: Options, precision: str
) -> tuple[np.ndarray, Columns]:
    """Columns from `start` on, centred, weighted and scaled, with gaps at their mean."""
    numbers = prepare.selected(options, start, block.shape[1])
    block = prepare.features(block, options, first_column=start)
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
    origin = origin.astype(np.float64)
    return z, Columns(origin, offset, diagonal, observed, (), n_gaps, first_gap)


def _weights(sample_weights: np.ndarray, options: Options) -> np.ndarray:
    weights = prepare.row_weights(len(sample_weights), sample_weights, options)
    assert weights is not None
    return weights


def load(
    block: np.ndarray, start: int, sample_weights: np.ndarray, options: Options, left: np.ndarray
) -> Columns:
    """The last pass over one block of columns."""

    def of_tile(tile: tuple[np.ndarray, int]) -> Columns:
        z, known = _fitted_space(*tile, sample_weights, options, left.dtype.name)
        return replace(known, loadings=(left @ z,))

    # Each tile reads all the left vectors, which takes some columns to repay.
    most = max(_tile_columns(len(block)), min(len(left), _MANY_COMPONENTS))
    return Columns.joined(threads.each(of_tile, _cut(block, start, most)))


def left_vectors(left: Spectrum, tol: float) -> np.ndarray:
    """For `load`. Many are worth float32, unless its rounding of the first would drown the last."""
    k = len(left.vectors)
    is_gentle = np.sqrt(left.eigenvalues[k - 1]) * tol > _FLOAT32_EPS * np.sqrt(left.eigenvalues[0])
    return left.vectors.astype(np.float32 if k > _MANY_COMPONENTS and is_gentle else np.float64)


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
    loadings = np.hstack(columns.loadings, dtype=np.float64)
    tol, _ = options.tolerance(summary.fits_float32)
    vectors = _components(loadings if seen.all() else loadings[:, seen], tol)
    if not seen.all():
        vectors, of_seen = np.zeros((len(vectors), len(seen))), vectors
        vectors[:, seen] = of_seen
    spectrum = replace(inner, vectors=vectors, errors=inner.errors[: len(vectors)])
    # The loadings are the data seen through orthonormal vectors, so they never overstate it.
    rest = spectrum.eigenvalues[len(vectors) - 1] + spectrum.errors.sum()
    is_rounded = any(part.dtype == np.float32 for part in columns.loadings)
    uncertain = is_rounded * ROUNDING["float32"] * spectrum.eigenvalues[0]
    return Solution(svd.with_leading(summary, options, loadings, rest, uncertain), spectrum)


def _components(loadings: np.ndarray, tol: float) -> np.ndarray:
    """The loadings' right singular vectors, which the loadings nearly are already."""
    norms = np.sqrt(np.einsum("ij,ij->i", loadings, loadings))
    if len(loadings) > _MANY_COMPONENTS and norms.all():
        vectors = loadings / norms[:, None]
        mixes = np.random.default_rng(0).standard_normal((4, len(vectors)))
        if np.abs(mixes @ vectors @ vectors.T - mixes).max() < tol:
            return vectors
    _, left, _ = linalg.row_spectrum(loadings, len(loadings))
    return linalg.orthonormal(left @ loadings)
