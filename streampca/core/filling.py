"""For `missing="mean"`: the means of the observed values, and what was filled in with them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core import kernels, threads
from streampca.core.blocks import Block, rows_in, rows_worth_a_piece, tile_rows
from streampca.core.devices import Array, cast, like, namespace, to_host


@dataclass(frozen=True)
class Filler:
    """What fills gaps. This one takes each feature's mean, which is NaN if it is masked."""

    means: np.ndarray

    def fill(self, block: Block, gaps: Block) -> Block:
        return kernels.of(block).fill(block, gaps, np.nan_to_num(self.means))


@dataclass(frozen=True)
class Observed:
    """Mergeable sums over each feature's values that are not NaN."""

    weight: np.ndarray
    total: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, block: Block, weights: np.ndarray | None) -> Observed:
        n_rows, width = block.shape
        weights = np.ones(n_rows) if weights is None else weights
        observed = cls(*np.zeros((2, width)), *np.full((2, width), np.nan))
        for span in threads.spans(n_rows, max(tile_rows(width), rows_worth_a_piece(block))):
            is_used = weights[span] > 0
            if is_used.any():
                tile = kernels.to_dense(rows_in(block, span))
                tile = cast(kernels.of(tile).take_rows(tile, is_used), np.float64)
                observed = observed.merge(cls._of_tile(tile, weights[span][is_used]))
        return observed

    @classmethod
    def _of_tile(cls, tile: Array, weights: np.ndarray) -> Observed:
        xp, w = namespace(tile), like(weights, tile)
        there = xp.isfinite(tile)
        weight, total = w @ cast(there, np.float64), w @ xp.where(there, tile, 0.0)
        low = xp.min(xp.where(there, tile, np.inf), axis=0)
        high = xp.max(xp.where(there, tile, -np.inf), axis=0)
        ends = (np.where(np.isinf(end), np.nan, end) for end in map(to_host, (low, high)))
        return cls(to_host(weight), to_host(total), *ends)

    def merge(self, other: Observed) -> Observed:
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return Observed(self.weight + other.weight, self.total + other.total, low, high)

    def means(self) -> np.ndarray:
        """NaN for a feature without values. The clip keeps a constant feature exactly constant."""
        with np.errstate(invalid="ignore"):
            return np.clip(self.total / self.weight, self.low, self.high)


@dataclass(frozen=True)
class Fills:
    """For each feature, the weight, mean and scatter of the values that were put in its gaps.

    Later rows move the means, but not what was filled in. These say how far that is out of date.
    """

    weight: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray
    outdated: bool = False  # Whether rows have come that the means did not know of.

    @classmethod
    def of(cls, weight: np.ndarray, means: np.ndarray) -> Fills:
        return cls(weight, np.nan_to_num(means), np.zeros(len(weight)))

    def merge(self, decay: float, later: Fills, outdated: bool) -> Fills:
        """By the same law as summaries, for each feature alone."""
        earlier = decay * self.weight
        weight = earlier + later.weight
        share = np.divide(later.weight, weight, out=np.zeros(len(weight)), where=weight > 0)
        delta = later.mean - self.mean
        scatter = decay * self.scatter + later.scatter + earlier * share * delta**2
        outdated = outdated or self.outdated or later.outdated
        return Fills(weight, self.mean + share * delta, scatter, outdated)

    def reordered(self, order: np.ndarray) -> Fills:
        return Fills(self.weight[order], self.mean[order], self.scatter[order], self.outdated)

    def observed_mean(self, weight: float, mean: np.ndarray) -> np.ndarray:
        """From the weight and the mean of all values, those filled in included."""
        observed = weight - self.weight
        pull = np.divide(self.weight, observed, out=np.zeros(len(mean)), where=observed > 0)
        return mean + pull * (mean - self.mean)

    def squared_distance(self, weight: float, mean: np.ndarray) -> np.ndarray:
        """For each feature, from its values as filled to the same filled with today's mean."""
        return self.scatter + self.weight * (self.mean - self.observed_mean(weight, mean)) ** 2
