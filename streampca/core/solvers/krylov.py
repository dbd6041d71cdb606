"""The `krylov` solver: the leading components of wide data, by block Krylov iteration.

Each pass multiplies a few probe rows by the scatter, without ever forming it.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from streampca.core import devices, kernels, linalg
from streampca.core.accuracy import allowed_errors
from streampca.core.blocks import Block, rows_in, rows_worth_a_piece
from streampca.core.counting import check_solvable, component_count
from streampca.core.devices import (
    Array,
    cast,
    device_of,
    dtype_of,
    is_tensor,
    like,
    namespace,
    to_host,
    together,
)
from streampca.core.factor import Factor
from streampca.core.form import Form, Spectrum
from streampca.core.options import Options
from streampca.core.shifting import ROUNDING, Shifted, Sums
from streampca.core.solvers import (
    COPY_COST,
    FLOAT64_BYTES,
    Attempt,
    Needs,
    Outgrown,
    Passes,
    Problem,
    Solution,
    svd,
)
from streampca.core.solvers.krylov_basis import Basis, Ritz
from streampca.core.spectrum import rough_spectrum
from streampca.core.summary import Summary
from streampca.errors import InputError

log = logging.getLogger("streampca")

MAX_PASSES = 100
# A direction that the start lacks needs this many products to show itself.
_MIN_PASSES = 3
# An easy spectrum takes 4 passes and a flat one 20. Planning for their geometric mean loses least.
_EXPECTED_PASSES = 9
# An attempt that has already cost this many times the next one gives way, whatever it expects.
_OVERRUN = 2
# A residual may stall for a pass while a direction emerges. Over several, it shrinks at least so.
_SLOWEST_RATE = 0.8
# Below this many rows or features, nothing beats a direct solver.
_NARROW = 256
# Probe rows beyond k, at least. They widen the gap that convergence feeds on.
_SPARE_PROBES = 20
# BLAS is fastest when the probe rows are a multiple of this.
_BLAS_MULTIPLE = 16
# Probe rows that start at random, to reach whatever the rough components miss.
_RANDOM_PROBES = 8
# The rows of the sample that gives the start: for each probe row, and at least.
_SAMPLED_PER_PROBE, _FEWEST_SAMPLED = 6, 256
# Rows of the basis: in probes, the least and the most; and the most for a share of variance.
_FEWEST_PROBES_HELD, _MOST_PROBES_HELD, _MOST_ROWS_FOR_A_SHARE = 3, 12, 4000
# Bytes for each value of the basis: itself, its product, and room to restart.
_BASIS_BYTES = 20
# Rows of a piece: 8 MB of float32 and at least 256 rows, but within 8,192 rows and the 32 MB above
# which each allocation is mapped and zeroed anew.
_PIECE_VALUES, _PIECE_ROWS, _MOST_PIECE_VALUES, _MOST_PIECE_ROWS = 2**21, 256, 8_000_000, 8192
_FEWEST_PIECE_ROWS = 32
# Costs in a pass: for each value and probe row, and for each value of the basis and probe row.
_PRODUCT_COST, _BASIS_COST = 5, 150
# A stored value of a sparse block costs this many times one of a dense block.
_SPARSE_SLOWDOWN = 3
# Merges whose rows a product holds. So few float32 sums also add no rounding that matters, and
# cannot overflow if each term is this many times smaller than the largest float32.
_ROWS_HELD = 16
# The scaling of a pass counts as the expected one if it is within this share.
_SAME_SCALING = 1e-4
# A Ritz value this many times its rounding has two good digits, enough to divide by its root.
_TRUSTED_ABOVE_ROUNDING = 100


@dataclass(frozen=True)
class Product(Form):
    """`probe @ S`, as `values + probe @ rows.T @ rows`. It lasts for one pass.

    Each merge adds a row. To multiply them out one by one would take as long as the products.
    """

    probe: Array
    values: Array
    rows: tuple[np.ndarray, ...] = ()

    def plus(self, decay: float, other: Product, row: np.ndarray) -> Product:
        (values, more), rows = together(self.values, other.values), self.rows
        if decay != 1:
            values, rows = float(decay) * values, tuple(np.sqrt(decay) * each for each in rows)
        both = Product(self.probe, values + more, (*rows, *other.rows, row))
        return both if len(both.rows) < _ROWS_HELD else Product(self.probe, both.whole())

    def whole(self) -> Array:
        """In float64."""
        rows = np.reshape(self.rows, (-1, self.values.shape[1]))
        probe, values, rows = together(self.probe, self.values, rows)
        product = cast(probe @ cast(rows.T, dtype_of(probe)), np.float64) @ rows
        product += values
        return product

    def zero(self) -> Product:
        return Product(self.probe, namespace(self.values).zeros_like(self.values))


@dataclass(frozen=True)
class Probe:
    """The method: `(tile @ probe.T).T @ tile`, which never forms anything d x d."""

    probe: Array
    precision: str = "float64"

    @property
    def rounding(self) -> float:
        return ROUNDING[self.precision]

    def piece_rows(self, block: Block) -> int:
        if kernels.of(block).is_one_tile(block):
            return _MOST_PIECE_ROWS
        return max(_piece_rows(block.shape[1]), rows_worth_a_piece(block))

    def sums(
        self,
        block: Block,
        weights: np.ndarray | None,
        shift: np.ndarray,
        spread: np.ndarray,
        first_row: int,
    ) -> Sums:
        rows = Shifted(block, weights, shift, self.precision, block.shape[0])
        [(tile, roots)] = rows
        kind = kernels.of(tile)
        scores = kind.times(tile, cast(like(self.probe, tile).T, dtype_of(tile)))
        column = like(roots[:, None], scores)
        # Centring the narrow middle factor centres the whole. A sparse tile is not shifted, so
        # what rounding leaves of its mean is taken out too.
        for _ in range(2 if kind.is_one_tile(tile) else 1):
            scores -= column * (column.T @ scores / (rows.weight or 1))
        squares = kind.column_squares(tile)
        # No entry of the product exceeds the sum of the squares, so this tells if it overflows.
        if not squares.sum() < np.finfo(dtype_of(tile)).max / _ROWS_HELD:
            squares = squares * np.inf
        product = Product(self.probe, kind.times_from_left(tile, scores))
        return Sums(rows.shift, rows.offset, squares, product)


def _piece_rows(width: int) -> int:
    wanted = max(_PIECE_VALUES // width, _PIECE_ROWS)
    affordable = max(_MOST_PIECE_VALUES // width, _FEWEST_PIECE_ROWS)
    return min(wanted, affordable, _MOST_PIECE_ROWS)


def probe_count(n_components: int) -> int:
    wanted = n_components + max(n_components // 2, _SPARE_PROBES)
    return -(-wanted // _BLAS_MULTIPLE) * _BLAS_MULTIPLE


def attempts(problem: Problem) -> list[Attempt]:
    options, n_rows, width = problem.options, problem.n_rows, problem.width
    is_named = options.solver == "krylov"
    if problem.prior is not None:
        return []
    if is_named and not options.wants_leading:
        raise InputError("`solver='krylov'` needs `n_components` as a count or a share.")
    if not is_named and (not options.wants_leading or min(n_rows, width) <= _NARROW):
        return []
    probes = probe_count(problem.n_components)
    # A larger basis saves passes, so it gets a quarter of the memory that is to spare.
    fewest = _FEWEST_PROBES_HELD * probes
    most = min(_MOST_PROBES_HELD * probes if options.count else _MOST_ROWS_FOR_A_SHARE, width)
    capacity = max(min(fewest + problem.spare_bytes // 4 // (_BASIS_BYTES * width), most), fewest)

    product = FLOAT64_BYTES * width * probes
    piece_rows = min(
        n_rows, _piece_rows(width) if problem.density is None else _MOST_PIECE_ROWS // 2
    )
    tile = FLOAT64_BYTES * width * piece_rows if problem.density is None else 0
    needs = Needs(
        result=product,
        scratch=tile + 2 * product,  # A piece's product, and a merge's.
        # The probe as computed and as sent, its product, and the residuals.
        shared=_BASIS_BYTES * width * min(capacity, width) + 4 * product,
        worthwhile_rows=piece_rows,
    )
    precision, price = ("float32", 1) if problem.may_use_float32 else ("float64", 2)
    values = n_rows * width * problem.work_share(_SPARSE_SLOWDOWN)
    products = values * (_PRODUCT_COST * probes * price + COPY_COST)
    cost = _EXPECTED_PASSES * (products + _BASIS_COST * width * probes**2)
    return [Attempt("krylov", cost, needs, precision, _EXPECTED_PASSES, capacity, keeps_all=False)]


def would_miss(passes: Passes, attempt: Attempt, problem: Problem) -> bool:
    """A share that takes many components would crawl through an ever larger basis."""
    growth = probe_count(passes.components_foreseen()) / probe_count(problem.n_components)
    return growth > 1 and growth * _EXPECTED_PASSES > passes.patience


def solve(passes: Passes, attempt: Attempt, options: Options) -> Solution:
    capacity, probes = attempt.rank or 0, probe_count(passes.components_foreseen())
    probes = min(probes, max(capacity // _FEWEST_PROBES_HELD, 1))
    sample = passes.sample(min(max(_SAMPLED_PER_PROBE * probes, _FEWEST_SAMPLED), capacity))
    start = passes.start
    if start is None:
        rough = rough_spectrum(sample, options, probes)
        start = np.zeros((0, sample.width)) if rough is None else rough.vectors
    scaling = sample.scaling(options) if sample.n_used > 1 else np.ones(sample.width)
    return iterate(
        passes.summary,
        passes.device.put(start),
        scaling,
        attempt.precision,
        capacity,
        options,
        passes.patience,
    )


def iterate(
    multiply: Callable[[Probe], Summary],
    start: Array,
    scaling: np.ndarray,
    precision: str,
    capacity: int,
    options: Options,
    patience: float = math.inf,
) -> Solution:
    """Iterate until the tolerance or the pass limit is reached.

    `multiply` makes one pass over the data. `start` holds rough components, `scaling` is a guess
    at the summary's, and the basis never exceeds `capacity` rows. It gives up as soon as it
    expects to need more passes than its `patience`, or has made twice as many.
    The basis is kept on the device that `start` is on.
    """
    random, width = np.random.default_rng(options.random_state or 0), len(scaling)
    probes = probe_count(options.count or max(start.shape[0], 1))
    start = rows_in(start, slice(probes - _RANDOM_PROBES))
    directions = kernels.join([start, random.standard_normal((probes - start.shape[0], width))], 0)
    basis = Basis(min(capacity, width), width, random, device_of(start))
    distances: list[float] = []  # After each pass, how far the worst residual is from its goal.
    for number in range(1, MAX_PASSES + 1):
        directions = basis.new_directions(directions, scaling > 0)
        summary, images = _product(multiply, directions, scaling, precision, options)
        actual = summary.scaling(options)
        if not np.allclose(scaling, actual, rtol=_SAME_SCALING, atol=0):
            # Every product must be of one matrix. This pass still served as a power step.
            directions, scaling = images * like(actual, images), actual
            basis.clear()
            continue
        if not scaling.any():
            return _of_constant_data(summary, options)
        basis.extend(directions, images * like(scaling, images))

        n_live = int((scaling > 0).sum())
        is_cramped = capacity < n_live  # Otherwise the basis can span the whole space.
        ritz = basis.ritz_pairs(precision, options.count or probes)
        k = min(component_count(ritz.values[:probes], summary, options), n_live)
        probes = min(max(probes, probe_count(min(k, 2 * probes))), n_live)  # For a share, k grows.
        if is_cramped and 2 * probes > capacity:
            raise Outgrown(
                f"`n_components={options.n_components!r}` needs over {min(k, len(ritz.values))} "
                "components, more than fit in `memory`. Give a count, a lower share or more memory."
            )
        ritz = ritz.leading(probes)
        k = min(component_count(ritz.values, summary, options), n_live)
        directions = basis.residuals(ritz)  # They are what the basis lacks most.
        norms = np.sqrt(devices.sums_of_squares(directions, axis=1))
        errors, allowed = ritz.errors(norms), allowed_errors(ritz.values, summary, options)[:k]
        goals = _residual_goals(ritz.values, summary, options)[:k]
        converged = (norms[:k] <= goals) & (errors[:k] <= allowed)
        log.info("After pass %d, %d of %d components have converged.", number, converged.sum(), k)
        done = k <= len(ritz.values) and converged.all()
        is_full = len(basis) >= n_live
        if (done and (number >= _MIN_PASSES or is_full)) or number == MAX_PASSES:
            break
        distances.append(float(np.max(norms[:k] / np.maximum(goals, np.finfo(float).tiny))))
        if max(_passes_left(distances), number / _OVERRUN) > patience:
            raise Outgrown("The spectrum is too flat for `solver='krylov'` to be the fastest.")
        if number >= _MIN_PASSES:
            directions = _without_converged(directions, converged)
        if (ritz.rounding[: len(allowed)] > allowed / 2).any() or is_full:
            # Rounding is in the way. Products of the separated components round far less.
            directions, precision = basis.vectors(ritz), "float64"
            basis.clear()
            distances.clear()
        elif is_cramped and len(basis) + probes > capacity:
            basis.restart(max(probes, (capacity - probes) // 2))

    # A standardised fit ran under the first pass's scaling, which rounding sets apart a little.
    drift = 2 * np.abs(np.divide(actual, scaling, out=np.ones(width), where=scaling > 0) - 1).max()
    errors = errors + drift * ritz.values
    k = min(k, len(ritz.values))
    spectrum = Spectrum(
        ritz.values[: summary.max_components], to_host(basis.vectors(ritz.leading(k))), errors[:k]
    )
    return Solution(_with_factor(summary, options, basis, ritz, errors, k, drift), spectrum)


def _product(
    multiply: Callable[[Probe], Summary],
    directions: Array,
    scaling: np.ndarray,
    precision: str,
    options: Options,
) -> tuple[Summary, Array]:
    """One pass: its summary, and `(directions * scaling) @ scatter`."""
    # Scaled to at most 1, so that a standardised tiny column cannot overflow float32.
    unit = float(scaling.max()) or 1.0
    probe = directions * like(scaling / unit, directions)
    if not is_tensor(probe):  # BLAS is faster with the probe's columns side by side.
        probe = probe.astype(precision, order="F")
    summary = multiply(Probe(probe, precision))
    check_solvable(summary, options)
    assert isinstance(summary.form, Product)
    values = like(summary.form.whole(), probe)
    if not options.center:
        along = to_host(probe @ like(summary.mean, probe))
        values = linalg.with_outer(values, summary.weight * along, summary.mean)
    return summary, unit * values


def _residual_goals(values: np.ndarray, summary: Summary, options: Options) -> np.ndarray:
    """For `|S v - λ v|`: `sqrt(tol) * λ / 2`, or the floor."""
    tol, floor = options.tolerance(summary.fits_float32)
    at_floor = floor * np.sqrt(values[0] * values) + floor**2 * values[0]
    return np.sqrt(tol) * values / 2 + at_floor


def _passes_left(distances: list[float]) -> float:
    """At the rate of the last pass. The first says nothing, since its start was rough."""
    if len(distances) < _MIN_PASSES or distances[-1] <= 1:
        return 0
    rate = min(distances[-1] / distances[-2], _SLOWEST_RATE)
    return math.log(distances[-1]) / -math.log(rate)


def _without_converged(residuals: Array, converged: np.ndarray) -> Array:
    """Leading vectors that are done need no more products, which makes later passes cheaper."""
    n_done = int(np.logical_and.accumulate(converged).sum())
    return rows_in(residuals, slice(n_done - n_done % _BLAS_MULTIPLE, None))


def _of_constant_data(summary: Summary, options: Options) -> Solution:
    nothing = Spectrum(np.zeros(0), np.zeros((0, summary.width)), np.zeros(0))
    return Solution(
        replace(summary, form=Factor.of(nothing.vectors, svd.truncation(options))), nothing
    )


def _with_factor(
    summary: Summary,
    options: Options,
    basis: Basis,
    ritz: Ritz,
    errors: np.ndarray,
    k: int,
    drift: float,
) -> Summary:
    """The Nyström form S V (V'SV)^-1 V'S of the Ritz vectors V, which never overstates S."""
    values = ritz.values
    # A product's rounding is divided by the root of its value, so the least ones are left out.
    trusted = int(
        (np.minimum.accumulate(values - _TRUSTED_ABOVE_ROUNDING * ritz.rounding) > 0).sum()
    )
    rows = to_host(basis.images(ritz.leading(trusted))) / np.sqrt(values[:trusted])[:, None]
    # With j vectors kept, the rest is below the next eigenvalue plus the errors of those j. An
    # estimate that has not converged is doubled; the k-th, which has, is above all later ones.
    earlier_errors = np.cumsum(errors) - errors
    rest_if_cut_at = np.where(np.arange(len(values)) < k, 1, 2) * (values + errors) + earlier_errors
    rest = float(rest_if_cut_at[: trusted + 1].min())
    uncertain = float(ritz.rounding.max() + drift * values[0])
    return svd.with_leading(summary, options, rows, rest, uncertain)
