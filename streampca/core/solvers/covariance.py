"""The `covariance` solver: sum the d x d scatter matrix in one pass, and take its eigenpairs.

It is the fastest for tall data. It squares the spectrum, so it cannot resolve a very steep one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streampca.core import kernels, linalg
from streampca.core.accuracy import within_tolerance
from streampca.core.blocks import GOLDEN, Block, rows_worth_a_piece, tile_rows
from streampca.core.devices import cast, diagonal
from streampca.core.leading import lanczos_pays
from streampca.core.options import Options
from streampca.core.scatter import Scatter
from streampca.core.shifting import BIAS, ROUNDING, Shifted, Sums
from streampca.core.solvers import (
    EIGEN_COST,
    FLOAT64_BYTES,
    Attempt,
    Needs,
    Passes,
    Problem,
    Solution,
)
from streampca.core.spectrum import rough_spectrum
from streampca.core.summary import Summary
from streampca.core.threads import one_blas_thread

# A tile or a block has at least this many rows for each column, so that adding up its d x d
# product costs little beside computing it. Sparse products are faster, and need more.
_ROWS_PER_COLUMN, _SPARSE_ROWS_PER_COLUMN = 4, 16
# Values in a piece, and its fewest rows: enough to repay finding its shift and merging it.
_PIECE_VALUES, _NARROW_PIECE_VALUES, _PIECE_ROWS = 2**23, 2**19, 2**15
_NARROW = 256
# The rows of a sample, for each component, within these limits.
_SAMPLED_PER_COMPONENT, _FEWEST_SAMPLED, _MOST_SAMPLED = 4, 256, 1024
# A sample of the fewest rows costs about as much as a pass over this many values.
_WORTH_SAMPLING = 2**22
# A sample's spectrum is rough, so it is held against this many times the rounding expected.
_CAUTION = 1.5
# A sparse product takes as long as a dense one whose rows have this many times its stored values.
_SPARSE_SLOWDOWN = 6
# Of finding a few eigenpairs, for each unit of the width cubed.
_LANCZOS_COST = 5


def as_scatter(summary: Summary) -> Summary:
    """The same summary in this solver's form, unless part of its scatter is lost."""
    if summary.form is None or summary.form.solver == "covariance":
        return summary
    matrix = summary.form.as_matrix()
    if matrix is None:
        return summary
    rounding = summary.rounding + ROUNDING["float64"] * diagonal(matrix)
    return replace(summary, form=Scatter(matrix), rounding=rounding)


@dataclass(frozen=True)
class Gram:
    """The method: each shifted tile times itself."""

    precision: str = "float64"

    @property
    def rounding(self) -> float:
        return ROUNDING[self.precision]

    def piece_rows(self, block: Block) -> int:
        n_rows, width = block.shape
        if kernels.of(block).is_one_tile(block):
            return n_rows
        return max(_piece_rows(width), rows_worth_a_piece(block))

    def sums(
        self,
        block: Block,
        weights: np.ndarray | None,
        shift: np.ndarray,
        spread: np.ndarray,
        first_row: int,
    ) -> Sums:
        # Repeating data would round the same way in every piece. A shift that varies with the
        # position makes those errors independent, so that they grow as a square root.
        shift = shift + spread * (first_row * GOLDEN % 1 - 0.5) / 4
        rows = Shifted(block, weights, shift, self.precision, _tile_rows(block.shape[1]))
        products = (kernels.of(tile).gram(tile) for tile, _ in rows)
        gram = next(products)
        for product in products:
            gram = cast(gram, np.float64)
            gram += product
        # About the mean, the scatter is less by weight * outer(offset, offset).
        root = rows.offset * np.sqrt(rows.weight)
        form = Scatter(linalg.with_outer(gram, -root, root))
        return Sums(rows.shift, rows.offset, diagonal(gram).astype(np.float64), form)


def _piece_rows(width: int) -> int:
    if width > _NARROW:
        return max(_PIECE_VALUES // width, 2 * _ROWS_PER_COLUMN * width)
    return max(_NARROW_PIECE_VALUES // width, _PIECE_ROWS)


def _tile_rows(width: int) -> int:
    return max(tile_rows(width), _ROWS_PER_COLUMN * width)


def attempts(problem: Problem) -> list[Attempt]:
    prior = problem.prior
    if prior is not None and (prior.form is None or prior.form.solver != "covariance"):
        return []
    n_rows, width = problem.n_rows, problem.width
    scatter = FLOAT64_BYTES * width**2
    per_column = _ROWS_PER_COLUMN if problem.density is None else _SPARSE_ROWS_PER_COLUMN
    # A narrow tile has more rows than are worthwhile, and a wide one as many.
    narrow_tile = FLOAT64_BYTES * width * min(n_rows, tile_rows(width))
    needs = Needs(
        result=scatter,
        scratch=narrow_tile + 3 * scatter,  # A tile's product, the sum of those, and its scatter.
        copied=FLOAT64_BYTES * width * _ROWS_PER_COLUMN // per_column,
        after=6 * scatter,  # The scatter scaled, its tridiagonal form, and the vectors' work space.
        worthwhile_rows=per_column * width,
    )
    if problem.options.missing == "estimate":
        needs = _with_pairs(needs)
    products = n_rows * (width * problem.work_share(_SPARSE_SLOWDOWN)) ** 2
    is_few = problem.options.count and lanczos_pays(width, problem.n_components)
    eigenpairs = (_LANCZOS_COST if is_few else EIGEN_COST) * width**3
    found = [Attempt("covariance", 2 * products + eigenpairs, needs)]
    if problem.may_use_float32 and _is_worth_sampling(problem):
        halved = replace(needs, copied=needs.copied // 2)
        found.insert(0, Attempt("covariance", products + eigenpairs, halved, "float32"))
    return found


def _with_pairs(needs: Needs) -> Needs:
    """Gaps take four matrices for one, and a tile comes with its mask and their weighted copies."""
    return replace(
        needs,
        result=4 * needs.result,
        scratch=5 * needs.scratch,
        copied=5 * needs.copied,
        after=needs.after + 3 * needs.result,
    )


def _sample_rows(options: Options) -> int:
    wanted = _SAMPLED_PER_COMPONENT * (options.count or _MOST_SAMPLED)
    return min(max(wanted, _FEWEST_SAMPLED), _MOST_SAMPLED)


def _is_worth_sampling(problem: Problem) -> bool:
    """For small or sparse data, a pass too many costs less than a sample."""
    rank = min(_sample_rows(problem.options), problem.n_rows, problem.width)
    least = _WORTH_SAMPLING * max(rank / _FEWEST_SAMPLED, 1) ** 2
    return problem.density is None and problem.n_rows * problem.width >= least


def would_miss(passes: Passes, attempt: Attempt, problem: Problem) -> bool:
    """Whether a sample's spectrum, with the rounding of the whole pass, misses the tolerance."""
    if not _is_worth_sampling(problem):
        return False
    options = problem.options
    sample = passes.sample(_sample_rows(options))
    if sample.is_pairwise:
        return False  # So few rows for each pair say little of the least variances.
    if attempt.precision == "float64" and sample.fits_float32:
        return False  # A float64 scatter nearly always reaches float32's floor.
    pieces = max(passes.n_blocks, problem.n_rows / _piece_rows(problem.width))
    rounding = _CAUTION * ROUNDING[attempt.precision] / np.sqrt(pieces) * sample.diagonal
    bias = BIAS * ROUNDING[attempt.precision] * sample.diagonal
    rounded = replace(sample, rounding=rounding, bias=bias, precision=attempt.precision)
    with one_blas_thread:  # Waking more threads takes longer than this work.
        rough = rough_spectrum(rounded, options, options.share or options.count or sample.width)
    return rough is not None and not within_tolerance(rough, rounded, options)


def solve(passes: Passes, attempt: Attempt, options: Options) -> Solution:
    return Solution(passes.summary(Gram(attempt.precision)))
