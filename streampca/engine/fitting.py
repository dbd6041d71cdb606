"""Carrying out a plan, and refining it until the result passes its own check."""

from __future__ import annotations

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.core import krylov, transposed
from streampca.core.accuracy import within_tolerance
from streampca.core.blocks import Block, fits_float32
from streampca.core.forms import Spectrum
from streampca.core.missing import Census
from streampca.core.options import Options
from streampca.core.spectrum import decompose
from streampca.core.summarize import summarize
from streampca.core.summary import Summary, merge
from streampca.core.sums import ROUNDING, Recipe
from streampca.core.threads import one_blas_thread
from streampca.engine.plan import LARGE, Plan
from streampca.engine.reduction import Runner

log = logging.getLogger("streampca")


@dataclass(frozen=True)
class Fitted:
    summary: Summary
    spectrum: Spectrum
    solver: str
    accurate: bool


class _TooSteep(Exception):
    """A sample shows that a scatter matrix will not resolve the spectrum."""


def fit(
    runner: Runner,
    plans: list[Plan],
    options: Options,
    weights: np.ndarray | None = None,
    prior: Summary | None = None,
    start: np.ndarray | None = None,
) -> Fitted:
    """Try the plans in turn until one keeps the tolerance.

    The rows are added to `prior`, if given. `start` holds components to begin iterating from.
    """
    means = None
    with runner.rows.placing_errors():
        while True:
            plan = plans[0]
            # A solver that failed the check would fail it on the transposed data too.
            plans = [other for other in plans if other.solver != plan.solver]
            if options.missing == "mean" and means is None and not plan.partition.side:
                work = partial(_census, weights, options, runner.rows.shape[0])
                means = runner.fold(
                    plan.partition, work, Census.merge, label="means", keep=plan.keep
                ).means()
            try:
                if plan.partition.side:
                    fitted = _fit_transposed(runner, plan, options, weights, not plans)
                else:
                    blocks = _Blocks(options, weights, means)
                    fitted = _Solver(runner, plan, blocks, options, not plans, prior).solve(start)
            except (krylov.Outgrown, _TooSteep):
                if not plans:
                    raise
            else:
                # Rounding that came with the prior cannot be refined away.
                if fitted.accurate or not plans or (prior and prior.precision == "float32"):
                    runner.kept.clear()
                    return fitted
            log.info("The %s solver is not enough here; trying %s.", plan.solver, plans[0].solver)
            if not np.array_equal(plan.partition.cuts, plans[0].partition.cuts) or plan.keep:
                runner.kept.clear()


def _census(weights: Any, options: Options, total: int, block: Block, start: int) -> Census:
    height, counts = block.shape[0], _span(weights, start, block)
    decay = options.decay(height, later=total - start - height)
    return Census.of(options.select(block), decay if counts is None else counts * decay)


def _span(weights: np.ndarray | None, start: int, block: Block) -> np.ndarray | None:
    return None if weights is None else weights[start : start + block.shape[0]]


@dataclass(frozen=True)
class _Blocks:
    """How a block of the data becomes a summary. Tasks carry this to the workers."""

    options: Options
    weights: np.ndarray | None
    means: np.ndarray | None = None
    inner: Options | None = None  # Given for blocks of columns, which are transposed.

    def summarize(self, recipe: Recipe, block: Block, start: int) -> Summary:
        if self.inner is None:
            weights = _span(self.weights, start, block)
            recipe = replace(recipe, means=self.means)
            return summarize(block, start, weights, self.options, recipe).compact(self.options)
        assert self.weights is not None
        summary = Summary.empty(len(block))
        for piece, first in transposed.pieces(block, start):
            z, _ = transposed.prepare(piece, first, self.weights, self.options, recipe.precision)
            more = summarize(z.T, first, None, self.inner, recipe)
            summary = merge(summary, more, self.inner, independent=True)
        return replace(summary, coarse=fits_float32(block.dtype)).compact(self.inner)

    def sample(self, lines: int, block: Block, start: int) -> Summary:
        """A block's first lines, as they are."""
        head = block[:lines] if self.inner is None else block[:, :lines]
        return self.summarize(Recipe("svd"), head, start)


@dataclass(frozen=True)
class _Solver:
    """One plan at work."""

    runner: Runner
    plan: Plan
    blocks: _Blocks
    options: Options  # As the summaries see them.
    last_resort: bool  # Whether no other plan is left to try.
    prior: Summary | None = None

    def solve(self, start: np.ndarray | None = None) -> Fitted:
        plan = self.plan
        if plan.solver == "krylov":
            return self._checked(self._iterate(start))
        precision = self._precision() if plan.solver == "covariance" else "float64"
        fitted = self._checked(self._pass(Recipe(plan.solver, precision, plan.rank)))
        if not fitted.accurate and precision == "float32":
            log.info("float32 products are not accurate enough here; reading again.")
            fitted = self._checked(self._pass(Recipe(plan.solver)))
        return fitted

    def _checked(self, summary: Summary) -> Fitted:
        if self.prior is not None:
            summary = merge(self.prior, summary, self.options)
        spectrum = decompose(summary, self.options)
        return Fitted(
            summary, spectrum, self.plan.solver, within_tolerance(spectrum, summary, self.options)
        )

    def _pass(self, recipe: Recipe) -> Summary:
        digest = hashlib.sha256()
        for array in (recipe.probe, self.blocks.weights) if self.runner.checkpoints else ():
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        return self.runner.fold(
            self.plan.partition,
            partial(self.blocks.summarize, recipe),
            partial(merge, options=self.options, independent=True),
            label="fit",
            key=f"fit {recipe.solver} {recipe.precision} {recipe.rank} {digest.hexdigest()}",
            keep=self.plan.keep,
        )

    def _iterate(self, start: np.ndarray | None) -> Summary:
        options, capacity = self.options, self.plan.rank or 0
        size = krylov.block_size(options.count or 64)
        sample = self._sample(min(max(8 * size, 512), capacity))
        width = len(sample.seen)
        if start is None:
            rough = self._rough(sample, size)
            start = np.zeros((0, width)) if rough is None else rough.vectors
        scaling = sample.scaling(options) if sample.used > 1 else np.ones(width)
        return krylov.iterate(
            self._multiply, start, scaling, self.plan.precision, capacity, options
        )

    def _multiply(self, probe: np.ndarray, precision: str) -> Summary:
        return self._pass(Recipe("krylov", precision, probe=probe))

    def _precision(self) -> str:
        """The least precision with which an early sample's spectrum would pass the check."""
        cuts, options, rows = self.plan.partition.cuts, self.options, self.runner.rows
        lines = min(max(4 * (options.count or 256), 256), 1024)
        # For small or sparse data a pass too many costs less than a sample.
        least = LARGE * min(lines, *rows.shape) ** 2 // 256**2
        if math.prod(rows.shape) < max(least, LARGE) or rows.density is not None:
            return "float64"
        sample = self._sample(lines)
        width = len(sample.seen)
        pieces = max(len(cuts) - 1, cuts[-1] / Recipe().piece_rows(width))
        for precision in sorted({self.plan.precision, "float64"}):
            if precision == "float64" and (self.last_resort or sample.coarse):
                return precision  # A float64 scatter nearly always reaches float32's floor.
            rounding = 1.5 * ROUNDING[precision] / np.sqrt(pieces) * sample.squares
            rounded = replace(sample, rounding=rounding, precision=precision)
            with one_blas_thread:  # Waking more threads takes longer than this work.
                rough = self._rough(rounded, options.share or options.count or width)
            if rough is None or within_tolerance(rough, rounded, options):
                return precision
        raise _TooSteep

    def _sample(self, lines: int) -> Summary:
        """The summary of some early rows. Their blocks are kept, so that none is read twice."""
        partition = self.plan.partition
        blocks = min(len(partition.cuts) - 1, 2)
        return self.runner.fold(
            replace(partition, cuts=partition.cuts[: blocks + 1], tasks=blocks),
            partial(self.blocks.sample, lines // blocks),
            partial(merge, options=self.options),
            keep=True,
        )

    def _rough(self, sample: Summary, wanted: float) -> Spectrum | None:
        if sample.form is None or sample.count <= 1 or sample.used < 4:
            return None
        # Past half its rows, a sample's variances say little about the whole.
        wanted = min(wanted, sample.used // 2, sample.rank)
        return decompose(sample, replace(self.options, n_components=wanted))


def _fit_transposed(
    runner: Runner, plan: Plan, options: Options, weights: Any, last_resort: bool
) -> Fitted:
    rows = runner.rows
    counts = np.ones(rows.shape[0]) if weights is None else weights
    wanted = min(options.count, *rows.shape) if options.count else options.n_components
    inner = Options(wanted, center=False, tol=options.tol, random_state=options.random_state)
    while True:
        fitted = _Solver(
            runner, plan, _Blocks(options, counts, inner=inner), inner, last_resort
        ).solve()
        work = partial(_load, counts, options, fitted.spectrum.vectors)
        columns = runner.fold(
            plan.partition, work, transposed.Columns.merge, label="components", keep=plan.keep
        )
        # Which rows have gaps is known only once every column has been seen.
        if not (dropped := transposed.incomplete_rows(columns, counts, options)).any():
            break
        counts = counts * ~dropped
    summary = transposed.assemble(columns, fitted.spectrum, counts, rows.dtype, options)
    return replace(fitted, summary=summary, spectrum=decompose(summary, options))


def _load(
    counts: np.ndarray, options: Options, left: np.ndarray, block: Block, start: int
) -> transposed.Columns:
    return transposed.load(block, start, counts, options, left)
