"""Mergeable statistics of the reconstruction error, whose size does not grow with the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core.blocks import GOLDEN, Block
from streampca.core.projection import Scored
from streampca.core.scoring import Scorer
from streampca.report.watching import Watched, Watcher

WORST_ROWS = 20
BLAMED_FEATURES = 5
PROFILE_POINTS = 2500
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
        return cls._counted(np.abs(values).view(np.int64) >> _DROPPED_BITS, None)

    @classmethod
    def _counted(cls, bins: np.ndarray, weights: np.ndarray | None) -> Histogram:
        low = bins.min() if len(bins) else 0
        counts = np.bincount(bins - low, weights)
        filled = np.flatnonzero(counts)
        return cls(filled + low, counts[filled].astype(np.int64))

    def merge(self, other: Histogram) -> Histogram:
        return self._counted(np.append(self.bins, other.bins), np.append(self.counts, other.counts))

    def values(self, within: float = 0.5) -> np.ndarray:
        """A value for each bin: its middle, or with `within=1` its upper end."""
        bits = (self.bins << _DROPPED_BITS) + int(within * 2**_DROPPED_BITS)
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
    profiles: np.ndarray  # (rows, 2, points): row and reconstruction at a few features

    def merge(self, other: Worst) -> Worst:
        joined = [np.concatenate([mine, getattr(other, key)]) for key, mine in vars(self).items()]
        order = np.argsort(-joined[1], kind="stable")[:WORST_ROWS]
        return Worst(*(array[order] for array in joined))


@dataclass(frozen=True)
class Statistics:
    """What the report needs of some scored rows."""

    scored: int
    n_gaps: int
    score_squares: np.ndarray  # (k,) sums of squared scores, not whitened
    feature_errors: np.ndarray
    feature_sums: np.ndarray
    errors: Histogram
    t2: Histogram
    course: np.ndarray  # (2, bins): count and sum of the errors along the rows
    peaks: np.ndarray  # (bins,) their maximum
    sample: np.ndarray  # (rows, 5): row, error, T², first and second score
    worst: Worst
    watched: Watched | None  # For a monitor.

    def merge(self, other: Statistics) -> Statistics:
        return Statistics(
            self.scored + other.scored,
            self.n_gaps + other.n_gaps,
            self.score_squares + other.score_squares,
            self.feature_errors + other.feature_errors,
            self.feature_sums + other.feature_sums,
            self.errors.merge(other.errors),
            self.t2.merge(other.t2),
            self.course + other.course,
            np.maximum(self.peaks, other.peaks),
            np.vstack([self.sample, other.sample]),
            self.worst.merge(other.worst),
            self.watched and other.watched and self.watched.merge(other.watched),
        )


def course_step(total: int) -> int:
    """Rows in each bin of the error's course."""
    return -(-total // COURSE_BINS)


class Gatherer:
    """Takes the statistics of blocks, out of `total` rows. `profile` lists the features at which
    the worst rows are kept."""

    def __init__(
        self, scorer: Scorer, total: int, profile: np.ndarray, watcher: Watcher | None
    ) -> None:
        self.scorer, self.total, self.watcher = scorer, total, watcher
        mask = scorer.model.mask
        self.shown = (np.cumsum(mask) - 1)[profile[mask[profile]]]
        # The largest errors met in this process. A row below them all cannot be among the worst,
        # so it is spared the search for features to blame, and the merged result is the same.
        self._largest: dict[int, float] = {}

    def __call__(
        self, block: Block | dict[int, np.ndarray], scored: Scored, t2: np.ndarray, start: int
    ) -> Statistics:
        """In place of the block, its worst rows will do, by their numbers."""
        watched = self.watcher(block, scored, t2, start) if self.watcher else None
        local = np.flatnonzero(~np.isnan(scored.errors))
        errors, scores, total = scored.errors, scored.scores, self.total
        if len(local) < len(errors):
            errors, scores, t2 = errors[local], scores[local], t2[local]
        rows, step = start + local, course_step(total)
        where, bins = rows // step, -(-total // step)
        course, peaks = np.zeros((2, bins)), np.zeros(bins)
        firsts = np.flatnonzero(np.diff(where, prepend=-1))
        course[0, where[firsts]] = np.diff(firsts, append=len(rows))
        course[1, where[firsts]] = np.add.reduceat(errors, firsts)
        peaks[where[firsts]] = np.maximum.reduceat(errors, firsts)
        turns = rows.astype(np.uint64) * np.uint64(GOLDEN * 2**64)  # Modulo 1, in 64 bits.
        picked = np.flatnonzero(turns <= np.uint64(min(2**64 * SAMPLE_ROWS // total, 2**64 - 1)))
        plane = np.zeros((len(picked), 2))
        plane[:, : scores.shape[1]] = scores[picked, :2]
        if isinstance(block, dict):
            top = np.searchsorted(local, list(block))
            top = top[np.argsort(-errors[top], kind="stable")]
            worst_rows = [block[row][None] for row in local[top]]
        else:
            top = self._candidates(rows, errors)
            worst_rows = [block[row : row + 1, :] for row in local[top].tolist()]
        return Statistics(
            scored=len(local),
            n_gaps=scored.n_gaps,
            score_squares=np.einsum("ij,ij->j", scores, scores, dtype=np.float64),
            feature_errors=scored.feature_errors,
            feature_sums=scored.feature_sums,
            errors=Histogram.of(errors),
            t2=Histogram.of(t2),
            course=course,
            peaks=peaks,
            sample=np.column_stack([rows[picked], errors[picked], t2[picked], plane]),
            worst=Worst(rows[top], errors[top], t2[top], *self._blame(worst_rows, scores[top])),
            watched=watched,
        )

    def _candidates(self, rows: np.ndarray, errors: np.ndarray) -> np.ndarray:
        known = self._largest
        bar = min(known.values()) if len(known) == WORST_ROWS else 0
        if not bar and len(errors) > WORST_ROWS:
            bar = np.partition(errors, -WORST_ROWS)[-WORST_ROWS]
        top = np.flatnonzero(errors >= bar)
        top = top[np.argsort(-errors[top], kind="stable")[:WORST_ROWS]]
        both = known | dict(zip(rows[top].tolist(), errors[top].tolist(), strict=True))
        self._largest = dict(sorted(both.items(), key=lambda item: -item[1])[:WORST_ROWS])
        return top

    def _blame(
        self, rows: list[Block], scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scorer, shown = self.scorer, self.shown
        few = min(BLAMED_FEATURES, len(scorer.mean))
        features, residuals = np.empty((len(rows), few), np.intp), np.empty((len(rows), few))
        profiles = np.empty((len(rows), 2, len(shown)))
        for i, row in enumerate(rows):
            # Row by row, so that the bits do not depend on which rows were candidates.
            [z] = scorer.fitted_space(row)
            fitted = scores[i] @ scorer.exact.components
            profiles[i] = z[shown], fitted[shown]
            sizes = -np.abs(z := z - fitted)
            largest = np.argpartition(sizes, few - 1)[:few]
            features[i] = largest[np.argsort(sizes[largest])]
            residuals[i] = z[features[i]]
        return features, residuals, profiles
