"""The `svd` solver: keep rows B with B'B = scatter, fold them by QR, and take their SVD.

It never squares the spectrum, so it resolves the steepest. Cut to a rank, it is the form in which
wide models take more rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streampca.core import kernels, linalg
from streampca.core.blocks import Block
from streampca.core.devices import cast, like
from streampca.core.factor import Factor, unscaled
from streampca.core.form import Spectrum
from streampca.core.options import Options
from streampca.core.shifting import Sums
from streampca.core.solvers import (
    COPY_COST,
    EIGEN_COST,
    FLOAT64_BYTES,
    Attempt,
    Needs,
    Passes,
    Problem,
    Solution,
)
from streampca.core.summary import Summary

#: Beyond this width a d x d matrix takes minutes to decompose, so a factor is truncated.
WIDE = 8192
# The directions that a truncated factor keeps beyond k, and in all if k is not a count.
_SPARE_DIRECTIONS, _DIRECTIONS = 100, 512
# A piece has four times the rows of the factor that it is folded to, within these many values.
_ROWS_PER_KEPT, _FEWEST_PIECE_VALUES, _MOST_PIECE_VALUES = 4, 2**18, 2**24
# Costs for each value of the data and row of the factor: with QR folds, and without.
_FOLDING_COST, _STACKING_COST = 12, 2
# A factor of over 64 MB is copied at every later step; this is the cost of each byte of it.
_LARGE_FACTOR_BYTES, _LARGE_FACTOR_COST = 2**26, 1000


def truncation(options: Options) -> int:
    """Directions that a truncated factor keeps: well over k, as the error falls with the rest."""
    k = options.count
    return max(2 * k, k + _SPARE_DIRECTIONS) if k else _DIRECTIONS


def with_room_for(summary: Summary, rank: int | None) -> Summary:
    """A truncated factor that keeps this many directions from now on. What it lost stays lost."""
    if rank is None or not isinstance(summary.form, Factor) or summary.form.rank is None:
        return summary
    return replace(summary, form=replace(summary.form, rank=rank))


def with_leading(
    summary: Summary, options: Options, rows: np.ndarray, rest: float, uncertain: float
) -> Summary:
    """The summary of a wide fit, which knows only its leading directions, as a truncated factor.

    In the space that is fitted, the scatter is `rows.T @ rows` plus something whose eigenvalues
    are between 0 and `rest`, give or take `uncertain`.
    """
    scaling = summary.scaling(options)
    if not options.center:
        rows, more = _centred(rows, np.sqrt(summary.weight) * summary.mean * scaling)
        uncertain += more
    if (scaling != 1).any():
        rows = rows / np.where(scaling > 0, scaling, np.inf)
    varying = summary.sums_of_squares(options) > 0
    bounds = (unscaled(each, scaling, varying) for each in (rest, uncertain))
    rank = max(truncation(options), len(rows))
    return replace(summary, form=Factor(rows, rank, *bounds))


def _centred(rows: np.ndarray, mean_row: np.ndarray) -> tuple[np.ndarray, float]:
    """Rows whose Gram matrix is less by `outer(mean_row, mean_row)`, and how far that is off.

    They can lose only the part of the mean that lies in their span: `mix @ rows`.
    """
    mix = np.linalg.lstsq(rows.T, mean_row)[0]
    length = float(np.linalg.norm(mix))
    if not length:
        return rows, float(mean_row @ mean_row)
    direction, length = mix / length, min(length, 1.0)
    along = direction @ rows
    inside, outside = length * np.linalg.norm(along), np.linalg.norm(mean_row - length * along)
    rows = rows - np.outer(direction, (1 - np.sqrt(1 - length**2)) * along)
    rounding = linalg.SINGULAR_ERROR * (along @ along)
    return rows, float(2 * inside * outside + outside**2 + rounding)


def from_spectrum(summary: Summary, options: Options, found: Spectrum, residual: float) -> Summary:
    """As `with_leading`, from eigenpairs for which `|S v - λ v|` is at most `residual` times λ."""
    k = len(found.vectors)
    eigenvalues, error = found.eigenvalues[:k], float(found.errors.sum())
    unexplained = max(summary.sums_of_squares(options).sum() - eigenvalues.sum(), 0) + error
    rest = min(eigenvalues[-1] + error, unexplained) if k else 0.0
    # A residual couples a vector with what was dropped, so it is small if either of them is.
    coupling = np.minimum(residual * eigenvalues, np.sqrt(eigenvalues * rest))
    uncertain = float(np.linalg.norm(coupling) + found.errors.max(initial=0))
    return with_leading(
        summary, options, np.sqrt(eigenvalues)[:, None] * found.vectors, rest, uncertain
    )


@dataclass(frozen=True)
class Stack:
    """The method: the centred rows are their own factor."""

    rank: int | None = None
    precision: str = "float64"
    rounding: float = 0.0  # Nothing is multiplied.

    def piece_rows(self, block: Block) -> int:
        return _piece_rows(block.shape[1], self.rank)

    def sums(
        self,
        block: Block,
        weights: np.ndarray | None,
        shift: np.ndarray,
        spread: np.ndarray,
        first_row: int,
    ) -> Sums:
        rows = cast(kernels.to_dense(block), np.float64, copy=True)
        rows -= like(shift, rows)
        kind, each = kernels.of(rows), np.ones(rows.shape[0]) if weights is None else weights
        offset = kind.column_sums(rows, each) / (each.sum() or 1)
        rows -= like(offset, rows)
        if weights is not None:
            kind.scale_rows(rows, np.sqrt(weights))
        squares = kind.column_squares(rows) + each.sum() * offset**2
        return Sums(shift, offset, squares, Factor.of(rows, self.rank))


def _piece_rows(width: int, rank: int | None) -> int:
    if rank:
        return _ROWS_PER_KEPT * rank
    wanted = min(_ROWS_PER_KEPT * width, _MOST_PIECE_VALUES // width)
    return max(_FEWEST_PIECE_VALUES // width, wanted, 1)


def attempts(problem: Problem) -> list[Attempt]:
    options = problem.options
    if problem.prior is not None:
        return [attempt_for(problem, problem.prior.max_rank)]
    if options.solver != "svd" or not options.wants_leading or problem.is_transposed:
        return [attempt_for(problem, None)]
    # Whoever names this solver wants one pass, with truncation if need be.
    truncated = attempt_for(problem, truncation(options))
    if min(problem.n_rows, problem.width) > WIDE:
        return [truncated]
    exact = attempt_for(problem, None)
    return [exact, replace(truncated, cost=max(truncated.cost, exact.cost))]


def attempt_for(problem: Problem, rank: int | None) -> Attempt:
    n_rows, width = problem.n_rows, problem.width
    all_rows = n_rows + (problem.prior.n_used if problem.prior else 0)
    kept = min(width, all_rows, 2 * rank if rank else width)
    folds = all_rows > kept  # Fewer rows than that need no QR: they are their own factor.
    factor = FLOAT64_BYTES * width * kept
    piece = FLOAT64_BYTES * width * min(n_rows, _piece_rows(width, rank)) if folds else 0
    needs = Needs(
        result=factor,
        scratch=3 * factor + 4 * piece,  # Each centred, stacked on the factor, and inside LAPACK.
        after=7 * factor,  # The factor scaled, and an SVD's copy, vectors and work space.
    )
    per_value = (_FOLDING_COST if folds else _STACKING_COST) * kept + 7 * COPY_COST
    cost = per_value * n_rows * width + EIGEN_COST * kept**3
    if not problem.is_transposed:
        cost += _LARGE_FACTOR_COST * max(factor - _LARGE_FACTOR_BYTES, 0)
    return Attempt("svd", cost, needs, rank=rank)


def would_miss(passes: Passes, attempt: Attempt, problem: Problem) -> bool:
    return False


def solve(passes: Passes, attempt: Attempt, options: Options) -> Solution:
    return Solution(passes.summary(Stack(attempt.rank)))
