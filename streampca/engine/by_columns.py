"""The passes that score all rows at once, from blocks of columns."""

from __future__ import annotations

from functools import partial

import numpy as np

from streampca.core.blocks import Block
from streampca.core.column_scoring import Residuals, Scores, residuals_of, scores_of
from streampca.core.projection import Scored
from streampca.core.scoring import RESOLVED, Scorer, among
from streampca.engine.partition import Partition
from streampca.engine.reduction import Reduction, Runner


class ColumnScorer(Scorer):
    """A scorer for whom the only block is all of a runner's rows.

    Being a `Scorer`, it gets whitening, T² and the likelihood from the same code as any block. Of
    the block that it is given, only the dtype counts.
    """

    def __init__(
        self, like: Scorer, runner: Runner, partition: Partition, n_shown: int = 0
    ) -> None:
        super().__init__(like.model, like.options)
        self._plain, self._runner, self._n_shown = like, runner, n_shown
        self._partition = partition
        #: After `score`: the `n_shown` rows with the largest errors, by their numbers.
        self.shown: dict[int, np.ndarray] = {}

    def _scores(self, block: Block, start: int) -> np.ndarray:
        first, keep = self._first_pass()
        return among(first.scores[keep], keep)

    def score(self, block: Block, start: int = 0) -> Scored:
        first, keep = self._first_pass()
        scores = first.scores[keep]
        rough_errors = first.squares[keep] - np.einsum("ij,ij->i", scores, scores)
        shown = np.flatnonzero(keep)[np.argsort(-rough_errors, kind="stable")[: self._n_shown]]
        blurred = np.flatnonzero(rough_errors < RESOLVED * first.squares[keep])
        chunk = partial(residuals_of, self._plain, scores, keep, shown, blurred)
        reduction = Reduction("errors", chunk, Residuals.merge, "errors by columns")
        second = self._runner.reduce(reduction, self._partition)
        self.shown = dict(zip(shown.tolist(), np.hstack(second.shown), strict=True))
        nothing = (np.zeros(len(self.mean)),)
        return Scored(
            among(scores, keep),
            among(np.maximum(second.errors, 0), keep),
            np.concatenate(second.feature_errors or nothing),
            np.concatenate(second.feature_sums or nothing),
            is_exact=True,
            n_gaps=int(first.n_gaps[keep].sum()),
        )

    def _first_pass(self) -> tuple[Scores, np.ndarray]:
        chunk = partial(scores_of, self._plain)
        reduction = Reduction("score", chunk, Scores.merge, "scores by columns")
        first = self._runner.reduce(reduction, self._partition)
        return first, first.rows_to_keep(self)
