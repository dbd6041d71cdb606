"""Summarising rows that are seen once, so that the method must be safe before they come."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from streampca.core.blocks import Block, is_sparse, joined
from streampca.core.forms import Scatter
from streampca.core.missing import all_finite
from streampca.core.options import Options
from streampca.core.summarize import summarize
from streampca.core.summary import Summary, merge
from streampca.core.sums import ROUNDING, Recipe
from streampca.core.threads import allowing


@dataclass
class Stream:
    """A summary, and small batches held back until they are worth a product."""

    options: Options
    folded: Summary
    rank: int | None = None  # Truncate to this many directions; None keeps the result exact.
    threads: int = 1  # For a large batch.
    planned: bool = False  # Whether `rank` and `threads` have been settled.
    held: list[tuple[Block, np.ndarray | None]] = field(default_factory=list)
    held_rows: int = 0
    _whole: Summary | None = None

    @property
    def rows(self) -> int:
        return self.folded.rows + self.held_rows

    def add(self, block: Block, weights: np.ndarray | None) -> None:
        """Take in a batch. If it is refused, nothing has changed."""
        height, width = block.shape
        worthwhile = 2 * self.rank if self.rank else min(max(512, 6 * width), 2**22 // width)
        if self.held_rows + height < worthwhile and self._cannot_fail(block):
            if height:
                self.held.append((_copy(block), None if weights is None else weights.copy()))
                self.held_rows, self._whole = self.held_rows + height, None
            return
        self.folded = self._with([*self.held, (block, weights)])
        self.held, self.held_rows, self._whole = [], 0, None

    def _cannot_fail(self, block: Block) -> bool:
        """Whether a batch may wait: its gaps, if any, are exactly the features masked so far."""
        values = self.options.select(block)
        seen = self.folded.seen
        if np.count_nonzero(seen) in (0, len(seen)):
            return _moderate(values.data if is_sparse(values) else values)
        if is_sparse(values):
            return False
        return bool(np.isnan(values[:, ~seen]).all()) and _moderate(values[:, seen])

    def summary(self) -> Summary:
        """All rows so far. Asking does not change how later rows are folded."""
        if self._whole is None:
            self._whole = self._with(self.held)
        return self._whole

    def copy(self) -> Stream:
        return replace(self, held=list(self.held))

    def _with(self, batches: list[tuple[Block, np.ndarray | None]]) -> Summary:
        summary = self.folded
        if len(batches) > 1 and batches[-1][0].shape[0] > self.held_rows:
            summary, batches = self._absorb(summary, *_stacked(batches[:-1])), batches[-1:]
        return self._absorb(summary, *_stacked(batches)) if batches else summary

    def _absorb(self, summary: Summary, block: Block, weights: np.ndarray | None) -> Summary:
        options, solver = self.options, self.options.solver

        def plus(earlier: Summary, recipe: Recipe) -> Summary:
            with allowing(self.threads):
                more = summarize(block, summary.rows, weights, options, recipe)
            return merge(earlier, more, options).compact(options)

        if solver == "covariance":
            return plus(summary.as_scatter(), Recipe())
        exact = self.rank is None and summary.kept_rank is None
        if solver == "auto" and exact and summary.used + block.shape[0] > len(summary.seen):
            trial = plus(summary.as_scatter(), Recipe())
            if _well_conditioned(trial, options):
                return trial
        return plus(summary.as_factor(), Recipe("svd", rank=self.rank))


def _moderate(values: np.ndarray) -> bool:
    """Whether all values are finite, with squares that add up without overflow."""
    if values.dtype.itemsize < 8:
        return all_finite(values)
    return not values.size or float(np.abs(values).max()) < 1e150


def _copy(block: Block) -> Block:
    return block.copy() if is_sparse(block) else block.copy("K")


def _stacked(batches: list[tuple[Block, np.ndarray | None]]) -> tuple[Block, np.ndarray | None]:
    if len(batches) == 1:
        return batches[0]
    block = joined([rows for rows, _ in batches], 0)
    if all(weights is None for _, weights in batches):
        return block, None
    return block, np.concatenate([np.ones(x.shape[0]) if w is None else w for x, w in batches])


def _well_conditioned(summary: Summary, options: Options) -> bool:
    """Whether rounding is small beside the scatter in every direction.

    Later rows only add to the scatter, so what passes now keeps the tolerance for good.
    """
    if not isinstance(summary.form, Scatter):
        return summary.form is None
    tol, _ = options.tolerance(summary.coarse)
    matrix = summary.form.matrix.copy()
    constant = (summary.squares == 0) & (summary.rounding == 0)
    rounding = summary.rounding
    if summary.precision == "float32":  # A factor could not undo what an earlier `fit` rounded.
        rounding = ROUNDING["float64"] * summary.squares
    matrix.flat[:: len(matrix) + 1] += constant - 4 * rounding / tol
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True
