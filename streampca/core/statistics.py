"""Mergeable statistics of the reconstruction error, whose size does not grow with the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core.blocks import GOLDEN, Block
from streampca.core.scoring import Scored, Scorer

WORST_ROWS = 20
BLAMED_FEATURES = 5
PROFILE_POINTS = 400
COURSE_BINS = 200
SAMPLE_ROWS = 2000
# Bins are float64 values cut to 8 bits of mantissa, so a bin's middle is within 0.2% of its values.
_DROPPED_BITS = 44


@dataclass(frozen=True)
class Histogram:
    """Counts of non-negative values in bins of equal relative width, for quantiles."""

    bins: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Histogram:
        bins = (np.abs(values).view(np.int64) >> _DROPPED_BITS).astype(np.int32)
        return cls(*np.unique(bins, return_counts=True))

    def merge(self, other: Histogram) -> Histogram:
        bins, where = np.unique(np.concatenate([self.bins, other.bins]), return_inverse=True)
        counts = np.bincount(where, np.concatenate([self.counts, other.counts]), len(bins))
        return Histogram(bins, counts.astype(np.int64))

    def values(self, within: float = 0.5) -> np.ndarray:
        """A value for each bin: its middle, or with `within=1` its upper end."""
        bits = (self.bins.astype(np.int64) << _DROPPED_BITS) + int(within * 2**_DROPPED_BITS)
        return np.where(self.bins > 0, bits.view(np.float64), 0.0)

    def quantile(self, share: float, within: float = 0.5) -> float:
        """The least value that `share` of all do not exceed."""
        running = np.cumsum(self.counts)
        return float(self.values(within)[np.searchsorted(running, share * running[-1])])


@dataclass(frozen=True)
class Worst:
    """The rows with the largest errors, worst first."""

    rows: np.ndarray
    errors: np.ndarray
    t2: np.ndarray
    features: np.ndarray  # (rows, few): the features with the largest residuals
    residuals: np.ndarray  # (rows, few): theirs, in the space that was fitted
    profiles: np.ndarray  # (rows, 2, points): row and reconstruction at `profile_features`

    def merge(self, other: Worst) -> Worst:
        joined = [np.concatenate([mine, getattr(other, key)]) for key, mine in vars(self).items()]
        order = np.argsort(-joined[1], kind="stable")[:WORST_ROWS]
        return Worst(*(array[order] for array in joined))


@dataclass(frozen=True)
class Statistics:
    """What the report needs of some scored rows."""

    scored: int
    score_squares: np.ndarray  # (k,) sums of squared scores, not whitened
    feature_errors: np.ndarray
    feature_sums: np.ndarray
    errors: Histogram
    t2: Histogram
    course: np.ndarray  # (2, bins): count and sum of the errors along the rows
    peaks: np.ndarray  # (bins,) their maximum
    sample: np.ndarray  # (rows, 5): row, error, T², first and second score
    worst: Worst

    def merge(self, other: Statistics) -> Statistics:
        return Statistics(
            self.scored + other.scored,
            self.score_squares + other.score_squares,
            self.feature_errors + other.feature_errors,
            self.feature_sums + other.feature_sums,
            self.errors.merge(other.errors),
            self.t2.merge(other.t2),
            self.course + other.course,
            np.maximum(self.peaks, other.peaks),
            np.vstack([self.sample, other.sample]),
            self.worst.merge(other.worst),
        )


def course_step(total: int) -> int:
    """Rows in each bin of the error's course."""
    return -(-total // COURSE_BINS)


def profile_features(width: int) -> np.ndarray:
    """Which of the features in use a row's profile shows."""
    return np.unique(np.linspace(0, width - 1, min(width, PROFILE_POINTS)).round().astype(np.intp))


def gather(
    scorer: Scorer, block: Block, scored: Scored, t2: np.ndarray, start: int, total: int
) -> Statistics:
    """The statistics of one block that starts at row `start` of `total`."""
    local = np.flatnonzero(~np.isnan(scored.errors))
    errors, scores = scored.errors, scored.scores
    if len(local) < len(errors):
        errors, scores, t2 = errors[local], scores[local], t2[local]
    rows, step = start + local, course_step(total)
    where, bins = rows // step, -(-total // step)
    peaks = np.zeros(bins)
    np.maximum.at(peaks, where, errors)
    turns = rows.astype(np.uint64) * np.uint64(GOLDEN * 2**64)  # Modulo 1, in 64 bits.
    picked = turns <= np.uint64(min(2**64 * SAMPLE_ROWS // total, 2**64 - 1))
    plane = np.zeros((int(picked.sum()), 2))
    plane[:, : scores.shape[1]] = scores[picked, :2]

    top = (
        np.argpartition(-errors, min(WORST_ROWS, len(errors) - 1))[:WORST_ROWS]
        if len(local)
        else local
    )
    top = top[np.lexsort((top, -errors[top]))]
    return Statistics(
        scored=len(local),
        score_squares=np.einsum("ij,ij->j", scores, scores, dtype=np.float64),
        feature_errors=scored.feature_errors,
        feature_sums=scored.feature_sums,
        errors=Histogram.of(errors),
        t2=Histogram.of(t2),
        course=np.array([np.bincount(where, weights, bins) for weights in (None, errors)], float),
        peaks=peaks,
        sample=np.column_stack([rows[picked], errors[picked], t2[picked], plane]),
        worst=Worst(
            rows[top], errors[top], t2[top], *_blame(scorer, block[local[top]], scores[top])
        ),
    )


def _blame(
    scorer: Scorer, block: Block, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    z, fitted = scorer.fitted_space(block), scores @ scorer.components
    shown, few = profile_features(z.shape[1]), min(BLAMED_FEATURES, z.shape[1])
    profiles = np.stack([z[:, shown], fitted[:, shown]], axis=1)
    z -= fitted
    features = np.argpartition(-np.abs(z), few - 1, axis=1)[:, :few]
    residuals = np.take_along_axis(z, features, axis=1)
    order = np.argsort(-np.abs(residuals), axis=1)
    return np.take_along_axis(features, order, 1), np.take_along_axis(residuals, order, 1), profiles
