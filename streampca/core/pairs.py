"""For `missing="estimate"`: each correlation, from the rows that have both of its features.

Times the deviations of all that was observed, those estimate the covariance. In pandas that is
`frame.corr() * outer(frame.std(), frame.std())`. It takes one pass, and its summaries merge, so
that streams and updates give what one fit would.

Pairwise covariances would take one product less. But where gaps come in large patches, each pair
then sees other variances, and the mismatch shows up as components.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core import kernels, linalg, threads
from streampca.core.blocks import Block, tile_rows
from streampca.core.form import Form, Spectrum, Wanted
from streampca.core.scatter import Scatter

# Rows whose median gives the shift.
_SAMPLED = 32
# Rows of a tile for each column, so that adding up its product costs little beside computing it.
_ROWS_PER_COLUMN = 4
# A correlation is a guess if it is from fewer rows than this, and under this share of all rows.
_ENOUGH_ROWS, _ENOUGH_SHARE = 30, 0.05
# In rows where a feature has under this share of its usual variance, a correlation is rounding.
_AS_GOOD_AS_CONSTANT = 1e-3


@dataclass(frozen=True)
class Pairs(Form):
    """Entry (i, j) of each matrix is of the rows in which features i and j both have values."""

    weight: float  # Of all rows.
    origin: np.ndarray  # (d,) near to each feature's mean
    weights: np.ndarray
    offsets: np.ndarray  # The mean of feature i in those rows, less its origin.
    squares: np.ndarray  # Its sum of squares about that mean.
    products: np.ndarray  # The sum of the two features' products, about their means.
    solver = "covariance"

    @classmethod
    def of_rows(cls, block: Block, weights: np.ndarray | None, precision: str) -> Pairs:
        """With 0 in the gaps of `z`, and a mask that is 1 elsewhere, each sum is a product."""
        n_rows, width = block.shape
        origin = _rough_median(block).astype(np.result_type(block.dtype, precision))
        shared, sums, squares, products = np.zeros((4, width, width))
        for span in threads.spans(n_rows, max(tile_rows(3 * width), _ROWS_PER_COLUMN * width)):
            z, mask = _shifted_with_mask(kernels.to_dense(block[span]), origin, precision)
            weighted_z, weighted_mask = z, mask
            if weights is not None:
                column = weights[span, None].astype(precision)
                weighted_z, weighted_mask = z * column, mask * column
            shared += mask.T @ weighted_mask
            sums += z.T @ weighted_mask
            products += z.T @ weighted_z
            squares += np.square(z, out=z).T @ weighted_mask

        offsets = _ratio(sums, shared)
        return cls(
            weight=float(n_rows if weights is None else weights.sum()),
            origin=origin.astype(np.float64),
            weights=shared.copy(),
            offsets=offsets,
            squares=squares - offsets * sums,
            products=products - offsets * sums.T,
        )

    @classmethod
    def of_scatter(
        cls, weight: float, origin: np.ndarray, offset: np.ndarray, seen: np.ndarray, scatter: Block
    ) -> Pairs:
        """Of rows that have all the features that were `seen`."""
        both = np.outer(seen, seen)
        squares = scatter.diagonal()[:, None] * both
        return cls(weight, origin, weight * both, offset[:, None] * both, squares, scatter)

    def plus(self, decay: float, later: Pairs, row: np.ndarray) -> Pairs:
        """By the same law as summaries, for each pair alone. So `row` is not needed."""
        is_heavier = decay * self.weights.diagonal() >= later.weights.diagonal()
        origin = np.where(is_heavier, self.origin, later.origin)
        offsets = self._offsets_from(origin)
        delta = later._offsets_from(origin) - offsets

        earlier = decay * self.weights
        weights = earlier + later.weights
        step = _ratio(later.weights, weights) * delta
        return Pairs(
            weight=decay * self.weight + later.weight,
            origin=origin,
            weights=weights,
            offsets=offsets + step,
            squares=decay * self.squares + later.squares + earlier * step * delta,
            products=decay * self.products + later.products + earlier * step * delta.T,
        )

    def _offsets_from(self, origin: np.ndarray) -> np.ndarray:
        return (self.offsets + (self.origin - origin)[:, None]) * (self.weights > 0)

    def zero(self) -> Pairs:
        return Pairs(0.0, self.origin, *np.zeros((4, *self.weights.shape)))

    @property
    def diagonal(self) -> np.ndarray:
        """Each feature's sum of squares, as it would be without gaps."""
        weights, squares = self.weights.diagonal(), np.maximum(self.squares.diagonal(), 0)
        return squares * _ratio(_divisor(np.array(self.weight)), _divisor(weights))

    def as_matrix(self) -> np.ndarray:
        """The scatter that all the rows would have without gaps; 0 for a pair never seen."""
        usual = _ratio(self.squares.diagonal(), self.weights.diagonal())[:, None] * self.weights
        squares = np.maximum(self.squares, _AS_GOOD_AS_CONSTANT * usual)
        factors = np.sqrt(_ratio(self.diagonal[:, None], squares))
        return self.products * factors * factors.T

    def seldom_together(self) -> np.ndarray:
        """The pairs of features that have values, but hardly ever in the same row; rarest first."""
        seen, enough = self.weights.diagonal() > 0, min(_ENOUGH_ROWS, _ENOUGH_SHARE * self.weight)
        pairs = np.argwhere(np.triu((self.weights < enough) & np.outer(seen, seen), 1))
        return pairs[np.argsort(self.weights[tuple(pairs.T)], kind="stable")]

    def eigenpairs(
        self, live: np.ndarray, scaling: np.ndarray, mean_row: np.ndarray | None, wanted: Wanted
    ) -> Spectrum:
        matrix = linalg.scaled(self.as_matrix()[np.ix_(live, live)], scaling, scaling)
        if mean_row is not None:
            matrix += np.outer(mean_row, mean_row)
        trace = matrix.trace()
        values, vectors = linalg.eigen(matrix, lambda raw: wanted.count(_adding_up_to(trace, raw)))
        # No true eigenvalue is negative, so the least shows how rough the estimate is.
        roughness = max(-np.linalg.eigvalsh(matrix)[0], linalg.EIGEN_ERROR * values[0])
        return Spectrum(_adding_up_to(trace, values), vectors, np.full(len(vectors), roughness))

    def reordered(self, order: np.ndarray) -> Pairs:
        matrices = (self.weights, self.offsets, self.squares, self.products)
        return Pairs(self.weight, self.origin[order], *(m[np.ix_(order, order)] for m in matrices))

    def as_factor(self) -> tuple[Form, np.ndarray]:
        return Scatter(self.as_matrix()).as_factor()


def _rough_median(block: Block) -> np.ndarray:
    """Of a few rows. It is exact for a constant column, and 0 for one without values."""
    step = max(block.shape[0] // _SAMPLED, 1)
    sample = np.sort(kernels.to_dense(block[::step]).astype(np.float64), axis=0)  # NaN goes last.
    counts = np.count_nonzero(~np.isnan(sample), axis=0)
    median = sample[counts // 2, np.arange(len(counts))]
    missed = np.flatnonzero(counts == 0)
    if len(missed):
        columns = kernels.to_dense(kernels.of(block).take_columns(block, missed))
        median[missed] = np.fmax.reduce(columns, axis=0)
    return np.where(np.isnan(median), 0, median)


def _shifted_with_mask(
    tile: np.ndarray, origin: np.ndarray, precision: str
) -> tuple[np.ndarray, np.ndarray]:
    z, zeros = (tile - origin).astype(precision, copy=False), np.zeros(len(origin), precision)
    mask = (z == z).astype(precision)
    # These pass over NaN without a branch, several times faster than a masked copy.
    positive = np.fmax(z, zeros)
    return np.add(np.fmin(z, zeros, out=z), positive, out=z), mask


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(whole.shape), where=whole > 0)


def _divisor(weight: np.ndarray) -> np.ndarray:
    """n - 1, but well above 0 for the fractions of a row that forgetting leaves."""
    return np.maximum(weight - 1, weight / 2)


def _adding_up_to(trace: float, eigenvalues: np.ndarray) -> np.ndarray:
    """Correlations of different rows need not fit together, which shows as negative eigenvalues.

    With those at 0 the others exceed the total variance. The least, which are mostly the same
    noise, give the excess back.
    """
    excess = eigenvalues.sum() - trace
    if excess <= 0:
        return eigenvalues
    from_here_on = np.cumsum(eigenvalues[::-1])[::-1]
    first = max(int(np.count_nonzero(from_here_on >= 2 * excess)) - 1, 0)
    return np.append(eigenvalues[:first], eigenvalues[first:] * (1 - excess / from_here_on[first]))
