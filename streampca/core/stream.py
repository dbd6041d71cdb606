"""Summarising rows that are seen once, so that the method must be safe before they come."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from streampca.core import kernels, prepare
from streampca.core.blocks import Block, fits_float32
from streampca.core.devices import (
    Array,
    PickledOnHost,
    dtype_of,
    is_tensor,
    namespace,
    take,
    to_host,
)
from streampca.core.filling import Filler, Observed
from streampca.core.options import Options
from streampca.core.shifting import BIAS, FLOAT32_TOLERANCE, ROUNDING
from streampca.core.solvers import FLOAT64_BYTES, Method, covariance, svd
from streampca.core.stream_guard import Guard, is_well_conditioned
from streampca.core.summarize import summarize
from streampca.core.summary import Summary, merge
from streampca.core.threads import allowing
from streampca.errors import InputError

#: The choices of `solver` that need neither a second pass nor a look ahead.
SOLVERS = ("auto", "covariance", "svd")
# Batches wait until they are this many rows, in all and for each column, which repays a merge...
_WORTHWHILE_ROWS, _WORTHWHILE_ROWS_PER_COLUMN = 512, 6
# ...or just this many for each column, for a stream's first fold and for a batch on its own...
_PROMPT_ROWS_PER_COLUMN = 1
# ...but hold no more than this many values, or twice those of the scatter if that is more.
_MOST_HELD_VALUES = 2**22
# float32 products pay from this width on, and for as many rows as that, up to the second number.
_FLOAT32_WIDTH, _FLOAT32_ROWS = 256, 1024
# Sums of squares of float64 values below this cannot overflow.
_MODERATE = 1e150

Batch = tuple[Block, np.ndarray | None]


def bytes_needed(width: int, rank: int | None) -> tuple[int, int]:
    """By the batches that wait, and by each thread that folds them in."""
    # As given, copied, stacked and shifted.
    held = 4 * FLOAT64_BYTES * min(_MOST_HELD_VALUES, _WORTHWHILE_ROWS_PER_COLUMN * width**2)
    if rank is None:
        # The scatter before and after, a batch's, and a decomposition's work space. More batches
        # wait only in float32, where they take the place of that work space.
        return held, 8 * FLOAT64_BYTES * width**2
    # A piece of four times the rank, stacked on the factor, scaled, and inside LAPACK.
    return held, 20 * FLOAT64_BYTES * rank * width


@dataclass
class Stream(PickledOnHost):
    """A summary, and small batches that wait until they are worth a product."""

    options: Options
    folded: Summary
    rank: int | None = None  # Truncate to this many directions; None keeps the result exact.
    threads: int = 1  # For a large batch.
    held: list[Batch] = field(default_factory=list)
    held_rows: int = 0
    guard: Guard = field(default_factory=Guard)

    @property
    def n_rows(self) -> int:
        return self.folded.n_rows + self.held_rows

    def add(self, block: Block, weights: np.ndarray | None) -> None:
        """Take in a batch. If it is refused, nothing has changed."""
        n_rows = block.shape[0]
        if self.held_rows + n_rows < self._worthwhile_rows(block) and self._may_wait(block):
            if n_rows:
                copies = kernels.of(block).copy(block), None if weights is None else weights.copy()
                self.held.append(copies)
                self.held_rows += n_rows
            return
        grown = self.copy()
        folded = grown._with([*self.held, (block, weights)])
        if self.options.feature_weights is not None:
            folded.scaling(self.options)  # It refuses values of a feature that has no weight.
        self.folded, self.held, self.held_rows = folded, [], 0
        self.guard = grown.guard

    def summary(self) -> Summary:
        """All rows so far. Asking does not change how later rows are folded."""
        return self.copy()._with(self.held)

    def copy(self) -> Stream:
        return replace(self, held=list(self.held), guard=replace(self.guard))

    def _worthwhile_rows(self, block: Block) -> int:
        if self.rank:
            return 2 * self.rank
        width = block.shape[1]
        # Waiting costs a batch two copies. A first fold is in float64, so it is kept small.
        is_prompt = block.shape[0] > _PROMPT_ROWS_PER_COLUMN * width or not self.folded.n_rows
        per_column = _PROMPT_ROWS_PER_COLUMN if is_prompt else _WORTHWHILE_ROWS_PER_COLUMN
        wanted = max(_WORTHWHILE_ROWS, per_column * width + 1)
        as_scatter = 2 * self.folded.width**2 if fits_float32(dtype_of(block)) else 0
        return min(wanted, max(_MOST_HELD_VALUES, as_scatter) // width)

    def _may_wait(self, block: Block) -> bool:
        """Whether a batch cannot fail later: its NaN are exactly the features masked so far."""
        values, seen = prepare.features(block, self.options, self.n_rows), self.folded.seen
        some_are_masked = 0 < np.count_nonzero(seen) < len(seen)
        if some_are_masked:
            values = kernels.to_dense(values)
            masked = to_host(take(values, ~seen, 1))
            return bool(np.isnan(masked).all()) and _is_moderate(take(values, seen, 1))
        return _is_moderate(kernels.of(values).stored_values(values))

    def _with(self, batches: list[Batch]) -> Summary:
        summary = self.folded
        if len(batches) > 1 and batches[-1][0].shape[0] > self.held_rows:
            # A large batch is not worth copying just to stack it on a few rows.
            summary, batches = self._plus(summary, *_stacked(batches[:-1])), batches[-1:]
        return self._plus(summary, *_stacked(batches)) if batches else summary

    def _plus(self, summary: Summary, block: Block, weights: np.ndarray | None) -> Summary:
        """By the fastest method whose rounding is harmless: float32, float64, or else a factor."""
        options = self.options
        filler = self._filler(summary, block, weights)

        def added(earlier: Summary, method: Method) -> Summary:
            with allowing(self.threads):
                more = summarize(block, summary.n_rows, weights, options, method, filler)
            return merge(earlier, more, options, in_turn=True).compact(options)

        is_exact = self.rank is None and summary.max_rank is None
        is_tall = summary.n_used + block.shape[0] > summary.width
        if summary.is_pairwise:
            return added(summary, covariance.Gram())
        if is_exact and (options.solver == "covariance" or (options.solver == "auto" and is_tall)):
            earlier = covariance.as_scatter(summary)
            if self._may_try_float32(earlier, block):
                trial = added(earlier, covariance.Gram("float32"))
                if self.guard.allows(trial, options):
                    return trial
            trial = added(earlier, covariance.Gram())
            if (
                options.solver == "covariance"
                or trial.is_pairwise
                or self.guard.allows(trial, options)
                or _is_no_worse(trial, options)
            ):
                return trial
        return added(summary.as_factor(), svd.Stack(self.rank))

    def _filler(self, summary: Summary, block: Block, weights: np.ndarray | None) -> Filler | None:
        """The means of all values so far, this batch's included, if it has gaps to fill."""
        options, n_rows = self.options, block.shape[0]
        is_truncated = self.rank is not None or summary.max_rank is not None
        if not (options.missing == "mean" or (options.missing == "estimate" and is_truncated)):
            return None
        block = prepare.features(block, options, summary.n_rows)
        if prepare.all_finite(block):
            return None
        batch = Observed.of(block, prepare.row_weights(n_rows, weights, options))
        means = summary.means_with(batch, n_rows, options)
        if options.missing == "estimate":
            _check_no_gaps(block, means, summary)
        return Filler(means)

    def _may_try_float32(self, summary: Summary, block: Block) -> bool:
        options, n_rows = self.options, block.shape[0]
        if is_tensor(block):
            return False
        tol, _ = options.tolerance(fits_float32(block.dtype) and summary.fits_float32)
        is_large = summary.width >= _FLOAT32_WIDTH and n_rows >= min(summary.width, _FLOAT32_ROWS)
        is_dense = not kernels.of(block).is_one_tile(block)
        # Later rows could change a standardised column's scale, and with it what rounding matters.
        is_allowed = tol >= FLOAT32_TOLERANCE and options.wants_leading and not options.standardize
        if not (is_large and is_dense and is_allowed and summary.n_used):
            return False
        # If the batch is like the rows so far, each of those will bear this much rounding.
        growth = n_rows / summary.n_used
        added = ROUNDING["float32"] * growth * summary.diagonal
        rounding = np.hypot(summary.rounding, added) / (1 + growth)
        bias = (summary.bias + BIAS * added) / (1 + growth)
        expected = replace(summary, rounding=rounding, bias=bias, precision="float32")
        return self.guard.allows(expected, options)


def _is_no_worse(summary: Summary, options: Options) -> bool:
    """Whether float64 products add nothing that matters to what float32 ones have left."""
    return summary.precision == "float32" and is_well_conditioned(summary, options)


def _check_no_gaps(block: Block, means: np.ndarray, summary: Summary) -> None:
    """For a stream that keeps too little of the scatter to estimate it by pairs."""
    seen = ~np.isnan(means)
    n_gaps = np.isnan(kernels.to_dense(block)[:, seen]).sum(axis=1)
    is_new = summary.form is not None and (seen & ~summary.seen).any()
    if is_new or ((n_gaps > 0) & (n_gaps < seen.sum())).any():
        raise InputError(
            f"With {len(seen):,} features, `missing='estimate'` must read the rows several times, "
            "and a stream is read once. Fit an array or a file, or use `missing='mean'`."
        )


def _is_moderate(values: Array) -> bool:
    """Whether all values are finite, with squares that add up without overflow."""
    dtype, xp = dtype_of(values), namespace(values)
    if dtype.itemsize < FLOAT64_BYTES or dtype.kind != "f":
        return prepare.all_finite(values)
    return 0 in values.shape or float(xp.max(xp.abs(values))) < _MODERATE


def _stacked(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    block = kernels.join([rows for rows, _ in batches], 0)
    if all(weights is None for _, weights in batches):
        return block, None
    return block, np.concatenate([np.ones(x.shape[0]) if w is None else w for x, w in batches])
