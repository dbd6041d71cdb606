"""Scoring from blocks of whole columns, for data that cannot be read a few rows at a time.

Scores and errors are both sums over the features. A first pass adds up the scores, and a second,
which needs those, the squared residuals.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streampca.core import kernels, prepare, threads
from streampca.core.blocks import Block, tile_rows
from streampca.core.projection import Projection
from streampca.core.scoring import Scorer


@dataclass(frozen=True)
class Scores:
    """Each row's sums over some columns, with its gaps at the mean."""

    scores: np.ndarray
    squares: np.ndarray  # Its squared length, which with the scores gives a rough error.
    n_gaps: np.ndarray
    first_gap: np.ndarray  # The number of the feature.

    def merge(self, later: Scores) -> Scores:
        first_gap = np.where(self.n_gaps > 0, self.first_gap, later.first_gap)
        n_gaps = self.n_gaps + later.n_gaps
        return Scores(self.scores + later.scores, self.squares + later.squares, n_gaps, first_gap)

    def rows_to_keep(self, scorer: Scorer) -> np.ndarray:
        options = replace(scorer.options, columns=None)
        return prepare.rows_to_keep(
            self.n_gaps, len(scorer.mean), options, lambda row: (row, self.first_gap[row])
        )


@dataclass(frozen=True)
class Residuals:
    """What some columns add to the errors of the rows that are kept."""

    errors: np.ndarray
    # One for each block: these grow with the columns, so they are joined only at the end.
    feature_errors: tuple[np.ndarray, ...]
    feature_sums: tuple[np.ndarray, ...]
    shown: tuple[np.ndarray, ...]  # A few rows as they were read.

    def merge(self, later: Residuals) -> Residuals:
        return Residuals(*(ours + getattr(later, name) for name, ours in vars(self).items()))


def scores_of(scorer: Scorer, block: Block, start: int) -> Scores:
    """The first pass over the columns from `start` on."""
    n_rows, k = block.shape[0], len(scorer.model.variances)
    n_gaps, first_gap = np.zeros((2, n_rows), np.int64)
    numbers = prepare.selected(scorer.options, start, block.shape[1])
    if not len(numbers):
        return Scores(np.zeros((n_rows, k)), np.zeros(n_rows), n_gaps, first_gap)
    block, projection, gaps = _prepared(scorer, block, start)
    if gaps is not None:
        n_gaps, first_gap = gaps.sum(axis=1, dtype=np.int64), numbers[gaps.argmax(axis=1)]
    kind = kernels.of(block)
    return Scores(
        kind.project(block, projection), kind.row_squares(block, projection), n_gaps, first_gap
    )


def residuals_of(
    scorer: Scorer,
    scores: np.ndarray,
    keep: np.ndarray,
    shown: np.ndarray,
    blurred: np.ndarray,
    block: Block,
    start: int,
) -> Residuals:
    """The second pass. `scores` are those of the rows to `keep`.

    Among those, `blurred` have errors so small that a difference of squared norms would lose them.
    """
    rows = (kernels.to_dense(block[shown]),)
    if not (len(scores) and len(prepare.selected(scorer.options, start, block.shape[1]))):
        return Residuals(np.zeros(len(scores)), (), (), rows)
    block = block if keep.all() else kernels.of(block).take_rows(block, keep)
    block, projection, _ = _prepared(scorer, block, start)
    scored = kernels.of(block).score(block, projection, scores)
    if not scored.is_exact:
        for span in threads.spans(len(blurred), tile_rows(block.shape[1])):
            some = blurred[span]
            tile = kernels.to_dense(block[some])
            scored.errors[some] = kernels.of(tile).score(tile, projection, scores[some]).errors
    return Residuals(scored.errors, (scored.feature_errors,), (scored.feature_sums,), rows)


def _prepared(scorer: Scorer, block: Block, start: int) -> tuple[Block, Projection, Block | None]:
    """The columns in use with their gaps filled, the model's part for them, and the gaps."""
    model, span = scorer.model, slice(start, start + block.shape[1])
    part = replace(
        model,
        components=model.components[:, span],
        mean=model.mean[span],
        scaling=model.scaling[span],
    )
    projection = Projection(part, np.float64)
    projection.is_complete = scorer.exact.is_complete
    numbers = prepare.selected(scorer.options, start, block.shape[1])
    block = prepare.features(block, scorer.options, first_column=start)
    if prepare.all_finite(block):
        return block, projection, None
    options = replace(scorer.options, columns=numbers)
    gaps = prepare.find_gaps(block, np.arange(block.shape[0]), options)
    return kernels.of(block).fill(block, gaps, model.mean[numbers]), projection, gaps
