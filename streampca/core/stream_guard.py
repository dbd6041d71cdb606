"""Whether a stream's rounding is harmless for good, whatever rows are yet to come.

Later rows only add to the scatter, so no eigenvalue ever falls. Rounding that is small beside the
least eigenvalue wanted today therefore stays so.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from streampca.core import accuracy, linalg
from streampca.core.devices import Array, PickledOnHost, like, to_host
from streampca.core.options import Options
from streampca.core.scatter import Scatter
from streampca.core.shifting import ROUNDING
from streampca.core.summary import Summary

# Rounding must be this many times smaller than the tolerance allows. Equal eigenvalues spread by
# more than a single one moves, and so more is asked where all of them are wanted.
_MARGIN, _MARGIN_FOR_ALL = 2, 4
# Directions followed beyond those wanted, which speeds their convergence.
_SPARE_DIRECTIONS = 16
# Steps of subspace iteration that one batch may take to raise the bound.
_MOST_STEPS = 3


@dataclass
class Guard(PickledOnHost):
    """It follows the leading directions of one stream, roughly."""

    _directions: Array | None = field(default=None, repr=False)
    _least: float = 0.0  # No more than the least eigenvalue wanted, now and later.

    def allows(self, summary: Summary, options: Options) -> bool:
        """`summary` holds all the rows of any that was shown before."""
        if not isinstance(summary.form, Scatter):
            return summary.form is None
        if options.half_life or options.standardize:  # These can lower an eigenvalue.
            self._least = 0.0
        if options.share is not None:
            # The last component kept and those after it have more than the share that is left.
            total = summary.sums_of_squares(options).sum()
            if _is_small(summary, options, (1 - options.share) * total / summary.width):
                return True
        elif options.count is not None and 2 * (options.count + _SPARE_DIRECTIONS) < summary.width:
            for _ in range(_MOST_STEPS):
                if _is_small(summary, options, self._least):
                    return True
                self._step(summary.form.matrix, summary.scaling(options), options.count)
            if _is_small(summary, options, self._least):
                return True
        return summary.precision == "float64" and is_well_conditioned(summary, options)

    def _step(self, scatter: Array, scaling: np.ndarray, count: int) -> None:
        """The eigenvalues within any subspace are at most the true ones, rank by rank."""
        factors = like(scaling, scatter)
        if self._directions is None:
            shape = (count + _SPARE_DIRECTIONS, len(scaling))
            start = like(np.random.default_rng(0).standard_normal(shape), scatter)
            self._directions = (start * factors) @ scatter * factors
        directions = linalg.orthonormal(like(self._directions, scatter))
        self._directions = (directions * factors) @ scatter * factors
        values = np.linalg.eigvalsh(to_host(self._directions @ directions.T))
        self._least = max(self._least, values[-count] - linalg.EIGEN_ERROR * values[-1])


def _is_small(summary: Summary, options: Options, least: float) -> bool:
    """Whether rounding keeps the tolerance of every eigenvalue from `least` up."""
    tol, _ = options.tolerance(summary.fits_float32)
    noise = accuracy.noise(summary) * summary.scaling(options) ** 2
    squares = summary.sums_of_squares(options)
    in_proportion = (noise[squares > 0] / squares[squares > 0]).max(initial=0)
    return bool(_MARGIN * noise.max() <= (2 * tol - in_proportion) * least)


def is_well_conditioned(summary: Summary, options: Options) -> bool:
    """Whether rounding is small beside the scatter in every direction, at any scaling."""
    assert isinstance(summary.form, Scatter)
    tol, _ = options.tolerance(summary.fits_float32)
    rounding = summary.rounding
    if summary.precision == "float32":  # A factor could not undo what was rounded so before.
        rounding = ROUNDING["float64"] * summary.diagonal
    constant = (summary.diagonal == 0) & (summary.rounding == 0)
    # A constant column gets a 1 on the diagonal, so that it does not count as a lost direction.
    margins = constant - _MARGIN_FOR_ALL * rounding / tol
    return linalg.is_positive_definite(summary.form.matrix, margins)
