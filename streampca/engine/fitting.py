"""Carrying out a plan, and refining it until the result passes its own check."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.core import krylov, transposed
from streampca.core.blocks import Block, is_coarse
from streampca.core.forms import Spectrum
from streampca.core.missing import Census
from streampca.core.options import Options
from streampca.core.spectrum import decompose, too_many, within_tolerance
from streampca.core.summarize import ROUNDING, Recipe, summarize
from streampca.core.summary import Summary, merge
from streampca.engine.graph import Runner
from streampca.engine.plan import Plan

log = logging.getLogger("streampca")


@dataclass(frozen=True)
class Fitted:
    summary: Summary
    spectrum: Spectrum
    solver: str
    accurate: bool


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
            if options.missing == "mean" and means is None and not plan.division.side:
                work = partial(_census, weights, options)
                means = runner.fold(
                    plan.division, work, Census.merge, label="means", keep=plan.keep
                ).means()
            try:
                if plan.division.side:
                    fitted = _fit_transposed(runner, plan, options, weights)
                else:
                    blocks = _Blocks(options, weights, means)
                    fitted = _Solver(runner, plan, blocks, options, prior).solve(start)
            except krylov.Outgrown:
                if not plans:
                    raise
            else:
                # Rounding that came with the prior cannot be refined away.
                if fitted.accurate or not plans or (prior and prior.precision == "float32"):
                    return fitted
            log.info("The %s solver is not enough here; trying %s.", plan.solver, plans[0].solver)
            runner.kept.clear()


def _census(weights: np.ndarray | None, options: Options, block: Block, start: int) -> Census:
    return Census.of(options.select(block), _span(weights, start, block))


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
            return summarize(block, start, weights, self.options, replace(recipe, means=self.means))
        assert self.weights is not None
        z, _ = transposed.prepare(block, start, self.weights, self.options, recipe.precision)
        summary = summarize(z.T, start, None, self.inner, recipe)
        return replace(summary, coarse=is_coarse(block.dtype))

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
    prior: Summary | None = None

    def solve(self, start: np.ndarray | None = None) -> Fitted:
        plan, options = self.plan, self.options
        precision, sample = plan.precision, None
        if precision == "float32" or plan.solver == "krylov":
            sample, rough = self._sample()
            if (
                rough is not None
                and plan.solver == "covariance"
                and not self._single_suffices(sample)
            ):
                precision = "float64"
        if plan.solver == "krylov":
            assert sample is not None and plan.rank is not None
            if start is None:
                start = np.zeros((0, len(sample.seen))) if rough is None else rough.vectors
            scaling = np.ones(len(sample.seen)) if rough is None else sample.scaling(options)
            summary = krylov.iterate(self._multiply, start, scaling, precision, plan.rank, options)
            return self._checked(summary)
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
            self.plan.division,
            partial(self.blocks.summarize, recipe),
            partial(merge, options=self.options, independent=True),
            label="fit",
            key=f"fit {recipe.solver} {recipe.precision} {recipe.rank} {digest.hexdigest()}",
            keep=self.plan.keep,
        )

    def _multiply(self, probe: np.ndarray, precision: str) -> Summary:
        return self._pass(Recipe("krylov", precision, probe=probe))

    def _sample(self) -> tuple[Summary, Spectrum | None]:
        """The summary and spectrum of some early rows. Their blocks are kept for the pass."""
        division, count = self.plan.division, self.options.count or 128
        lines = min(max(4 * count, 512), 2048)
        if self.plan.solver == "krylov":
            lines = min(lines, (self.plan.rank or 0) // 2)
        blocks = min(len(division.cuts) - 1, 2)
        sample = self.runner.fold(
            replace(division, cuts=division.cuts[: blocks + 1], tasks=blocks),
            partial(self.blocks.sample, lines // blocks),
            partial(merge, options=self.options),
            keep=True,
        )
        if sample.form is None or sample.count <= 1 or sample.used < 4:
            return sample, None
        return sample, decompose(sample, self._for_sample(sample, krylov.block_size(count)))

    def _for_sample(self, sample: Summary, count: int) -> Options:
        # Past half its rows, a sample's variances say little about the whole.
        return replace(self.options, n_components=min(count, sample.used // 2, sample.rank))

    def _single_suffices(self, sample: Summary) -> bool:
        """Whether the sample's spectrum would pass the check, with room, after float32 products."""
        division, options = self.plan.division, self.options
        width = len(sample.seen)
        pieces = max(len(division.cuts) - 1, division.cuts[-1] / Recipe().piece_rows(width))
        rounding = 1.5 * ROUNDING["float32"] / np.sqrt(pieces) * sample.squares
        sample = replace(sample, rounding=rounding, precision="float32")
        if options.share is None:
            options = self._for_sample(sample, options.count or width)
        return within_tolerance(decompose(sample, options), sample, options)


def _fit_transposed(runner: Runner, plan: Plan, options: Options, weights: Any) -> Fitted:
    rows = runner.rows
    counts = np.ones(rows.shape[0]) if weights is None else weights
    inner = Options(
        options.n_components, center=False, tol=options.tol, random_state=options.random_state
    )
    while True:
        fitted = _Solver(runner, plan, _Blocks(options, counts, inner=inner), inner).solve()
        work = partial(_load, counts, options, fitted.spectrum.vectors)
        columns = runner.fold(
            plan.division, work, transposed.Columns.merge, label="components", keep=plan.keep
        )
        # Which rows have gaps is known only once every column has been seen.
        if not (dropped := transposed.incomplete_rows(columns, counts, options)).any():
            break
        counts = counts * ~dropped
    summary = transposed.assemble(columns, fitted.spectrum, counts, rows.dtype, options)
    if (options.count or 0) > summary.rank:
        raise too_many(options.count or 0, summary.used, int(summary.seen.sum()))
    return replace(fitted, summary=summary, spectrum=decompose(summary, options))


def _load(
    counts: np.ndarray, options: Options, left: np.ndarray, block: Block, start: int
) -> transposed.Columns:
    return transposed.load(block, start, counts, options, left)
