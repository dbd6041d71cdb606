"""What a monitor notes of new rows while they are scored: each row's verdict, and each feature's
signs of life in each batch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core import kernels, prepare, threads
from streampca.core.blocks import Block, tile_rows
from streampca.core.projection import Scored
from streampca.core.scoring import Scorer
from streampca.fitted.limits import FAR, Limits

#: Features that are named for each flagged row.
SUSPECTS = 3


@dataclass(frozen=True)
class Tally:
    """Sums over some rows, for each feature in use."""

    present: np.ndarray  # Values.
    pairs: np.ndarray  # Values that follow another...
    changes: np.ndarray  # ...and differ from it.
    sums: np.ndarray  # Of the rows that are not far out, in the input's units, gaps at the mean.
    blame: np.ndarray  # Its share in each flagged row.

    def merge(self, other: Tally) -> Tally:
        return Tally(*(ours + getattr(other, name) for name, ours in vars(self).items()))


@dataclass(frozen=True)
class Watched:
    """The arrays of rows are one for each tile, and are joined only at the end."""

    errors: tuple[np.ndarray, ...]
    t2: tuple[np.ndarray, ...]
    suspects: tuple[np.ndarray, ...]  # For each flagged row, the features most to blame.
    tallies: dict[str, Tally]  # By the batch's number.

    def merge(self, later: Watched) -> Watched:
        tallies = self.tallies | later.tallies
        for batch in self.tallies.keys() & later.tallies.keys():
            tallies[batch] = self.tallies[batch].merge(later.tallies[batch])
        return Watched(
            self.errors + later.errors, self.t2 + later.t2, self.suspects + later.suspects, tallies
        )


@dataclass(frozen=True)
class Watcher:
    scorer: Scorer
    limits: Limits
    edges: list[int]  # The rows at which batches meet.

    def of_block(self, block: Block, start: int) -> Watched:
        scored = self.scorer.score(block, start)
        return self(block, scored, self.scorer.t2_of(scored.scores), start)

    def __call__(self, block: Block, scored: Scored, t2: np.ndarray, start: int) -> Watched:
        n_rows, width = block.shape
        tiles = [span.start for span in threads.spans(n_rows, tile_rows(width))]
        seams = [edge - start for edge in self.edges if 0 < edge - start < n_rows]
        cuts = sorted({*tiles, *seams, n_rows})
        excess = self.limits.excess(scored.errors, t2)
        watched = Watched((scored.errors,), (t2,), (), {})
        for span in map(slice, cuts, cuts[1:]):
            batch = int(np.searchsorted(self.edges, start + span.start, "right")) - 1
            tally, suspects = self._of_tile(block[span], excess[span])
            watched = watched.merge(Watched((), (), (suspects,), {str(batch): tally}))
        return watched

    def _of_tile(self, tile: Block, excess: np.ndarray) -> tuple[Tally, np.ndarray]:
        values = kernels.to_dense(prepare.features(tile, self.scorer.options))
        is_there = ~np.isnan(values)
        are_both = is_there[1:] & is_there[:-1]
        differ = are_both & (values[1:] != values[:-1])
        sound = values[excess <= FAR] - self.scorer.mean
        sums = np.nansum(sound, axis=0) + len(sound) * self.scorer.mean
        suspects, shares = self._suspects(tile[excess > 1])
        blame = np.bincount(suspects.ravel(), shares.ravel(), values.shape[1]).astype(float)
        counts = (
            each.sum(axis=0, dtype=np.int32).astype(int) for each in (is_there, are_both, differ)
        )
        present, pairs, changes = counts
        return Tally(present, pairs, changes, sums, blame), suspects

    def _suspects(self, rows: Block) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the features most to blame, and each one's share in the row's excess.

        A fault in one feature also leaves residuals in those that move with it, sometimes larger
        ones. So the first suspect is the feature whose correction alone would help most, and the
        next is sought after that correction. This is the reconstruction-based contribution to
        z'Mz, the sum of the error and T², each over its limit.
        """
        model, limits = self.scorer.model, self.limits
        components = model.in_use(model.components)
        k, width = components.shape
        # M = of_error * I + components' diag(of_scores) components
        of_error = 1 / limits.squared_error if limits.squared_error and k < width else 0.0
        of_scores = model.inverse_deviations**2 / limits.t2 - of_error
        diagonal = of_error + of_scores @ components**2
        inverse = np.divide(1, diagonal, out=np.zeros(width), where=diagonal > 0)

        z, each = self.scorer.fitted_space(rows), np.arange(rows.shape[0])
        suspects = np.zeros((len(z), min(SUSPECTS, width)), np.int32)
        gains = np.zeros(suspects.shape)
        for rank in range(suspects.shape[1]):
            slopes = of_error * z + (z @ components.T * of_scores) @ components
            gain = slopes**2 * inverse
            gain[each[:, None], suspects[:, :rank]] = -1
            best = gain.argmax(axis=1)
            suspects[:, rank], gains[:, rank] = best, gain[each, best]
            z[each, best] -= slopes[each, best] * inverse[best]
        return suspects, gains / np.maximum(gains.sum(axis=1, keepdims=True), np.finfo(float).tiny)
