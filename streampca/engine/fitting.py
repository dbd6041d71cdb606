"""Carrying out the plans of a fit in turn, until the result of one passes its own check."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

import numpy as np

from streampca.core import prepare, solvers, transposed
from streampca.core.accuracy import scale_errors, within_tolerance
from streampca.core.blocks import Block, rows_in
from streampca.core.devices import Device
from streampca.core.filling import Filler, Observed
from streampca.core.form import Spectrum
from streampca.core.imputing import Imputer
from streampca.core.model import build
from streampca.core.options import Options
from streampca.core.solvers import Method, Solution, svd
from streampca.core.spectrum import components_foreseen, decompose
from streampca.core.summarize import summarize
from streampca.core.summary import Summary, merge
from streampca.engine.plan import Plan, check_components, goes_by_pairs
from streampca.engine.reduction import Reduction, Runner

log = logging.getLogger("streampca")

# Refilling stops once no variance moves by this share, or after so many fits. More would overfit.
_SETTLED, _MOST_REFILLS = 0.02, 8
# Rows for each component that fills gaps. With fewer, each row is fitted by its own earlier fill.
_ROWS_PER_FILLING_COMPONENT = 8
# A sample is taken from this many blocks, in case the first is unlike the rest.
_SAMPLED_BLOCKS = 2
# The rows of a sample that tells how many components a share takes.
_SAMPLED_FOR_A_SHARE = 1024
# Whoever asks for a share and would get more components than this has seldom meant it.
_MANY_COMPONENTS = 1000


@dataclass(frozen=True)
class Solved:
    solution: Solution
    spectrum: Spectrum  # The components that were asked for.
    solver: str


def fit(
    runner: Runner,
    plans: list[Plan],
    options: Options,
    sample_weights: np.ndarray | None = None,
    prior: Summary | None = None,
    start: np.ndarray | None = None,
) -> Solved:
    """The rows are added to `prior`, if given. `start` holds components to begin iterating from."""
    # An attempt that failed the check would fail it on the transposed data too.
    by_attempt: dict[tuple[str, str], Plan] = {}
    for plan in plans:
        by_attempt.setdefault((plan.attempt.solver, plan.attempt.precision), plan)
    plans = list(by_attempt.values())
    passes = _Passes(runner, plans[0], options, sample_weights, prior, start)
    with runner.rows.placing_errors(), closing(runner):
        if options.missing == "estimate" and not goes_by_pairs(plans[0]):
            solved = _by_refilling(passes, plans)
        else:
            solved = _first_that_passes(passes, plans)
    passes.advise(len(solved.spectrum.vectors))
    return solved


def _first_that_passes(passes: _Passes, plans: list[Plan]) -> Solved:
    # No solver can refine away the flaws that came with the prior.
    prior, options = passes.prior, passes.options
    is_flawed = prior is not None and (prior.precision == "float32" or prior.fills is not None)
    for plan, following in zip_longest(plans, plans[1:]):
        attempt = plan.attempt
        is_last = not following or (is_flawed and attempt.precision == "float64")
        passes = passes.under(plan, None if is_last else following)
        solved = _attempt(passes, is_last)
        if solved is None:
            continue
        if is_last or within_tolerance(solved.spectrum, solved.solution.summary, options):
            break
        log.info("%s in %s is not enough here; trying harder.", attempt.solver, attempt.precision)
    assert solved is not None
    return solved


def _by_refilling(passes: _Passes, plans: list[Plan]) -> Solved:
    """Fit with the gaps at the means, and then a few times with what the last fit expects there."""
    options, width = passes.options, passes.runner.rows.shape[1]
    passes = replace(passes, filler=Filler(passes.observed_means()))
    solved = _first_that_passes(passes, plans)
    for _ in range(_MOST_REFILLS if solved.solution.summary.missing_share else 0):
        summary, earlier = solved.solution.summary, solved.spectrum
        rank = min(max(summary.n_used // _ROWS_PER_FILLING_COMPONENT, 1), len(earlier.vectors))
        imputer = Imputer.of(build(summary, earlier, width, options), options.select, rank)
        passes = replace(passes, filler=imputer, earlier_components=earlier.vectors, _samples={})
        solved = _first_that_passes(passes, plans)
        now = solved.spectrum.eigenvalues[:rank]
        if np.allclose(now, earlier.eigenvalues[: len(now)], rtol=_SETTLED, atol=0):
            break
    return solved


def summary(
    runner: Runner, plan: Plan, options: Options, weights: np.ndarray | None, means: np.ndarray
) -> Summary:
    """The pass of a direct solver alone, with `means` to fill any gaps."""
    is_by_pairs = options.missing == "estimate" and plan.attempt.rank is None
    passes = _Passes(
        runner, plan, options, weights, None, None, None if is_by_pairs else Filler(means)
    )
    with runner.rows.placing_errors():
        return solvers.named(plan.attempt.solver).solve(passes, plan.attempt, options).summary


def _attempt(passes: _Passes, is_last: bool) -> Solved | None:
    """None if it turns out, before the end, that a later plan should take over."""
    plan, options = passes.plan, passes.options
    solver = solvers.named(plan.attempt.solver)
    if min(plan.problem.n_rows, plan.problem.width) > _MANY_COMPONENTS:
        passes.advise(passes.components_foreseen())
    if not is_last and solver.would_miss(passes, plan.attempt, plan.problem):
        return None
    try:
        if plan.problem.is_transposed:
            solution = _solve_transposed(passes, solver)
        else:
            solution = solver.solve(passes, plan.attempt, options)
    except solvers.Outgrown:
        if is_last:
            raise
        return None
    summary, known = solution.summary, solution.spectrum
    if known is not None:
        known = replace(
            known, errors=known.errors + scale_errors(known, summary, options, slice(None))
        )
    return Solved(Solution(summary, known), decompose(summary, options, known), plan.attempt.solver)


@dataclass
class _Passes:
    """The data as one plan offers it to a solver: `solvers.Passes`."""

    runner: Runner
    plan: Plan
    options: Options
    sample_weights: np.ndarray | None
    prior: Summary | None
    earlier_components: np.ndarray | None
    filler: Filler | None = None
    patience: float = math.inf
    _advised: set[int] = field(default_factory=set)
    _foreseen: int | None = None
    _samples: dict[int, Summary] = field(default_factory=dict)

    def under(self, plan: Plan, following: Plan | None) -> _Passes:
        """The same for another plan, with what is known already if it reads the same blocks."""
        patience = math.inf if following is None else following.cost / plan.cost * plan.passes
        if self.plan.partition.has_blocks_of(plan.partition):
            if self.plan.keep and not plan.keep:
                self.runner.close()
            return replace(self, plan=plan, patience=patience)
        self.runner.close()
        return replace(self, plan=plan, patience=patience, _samples={})

    def components_foreseen(self) -> int:
        problem = self.plan.problem
        if problem.options.share is None:
            return problem.n_components
        if self._foreseen is None:
            sample, most = self.sample(_SAMPLED_FOR_A_SHARE), min(problem.n_rows, problem.width)
            self._foreseen = components_foreseen(sample, problem.options, most)
        return self._foreseen

    def advise(self, count: int) -> None:
        """Say once, and as early as it is known, that a share takes very many components."""
        if self.options.share and count > _MANY_COMPONENTS and not self._advised:
            self._advised.add(count)
            log.warning(
                "Keeping %g%% of the variance takes about %s components here, most of them likely "
                "noise. A count, such as `n_components=50`, is far faster.",
                100 * self.options.share,
                f"{round(count, -2):,}",
            )

    @property
    def n_blocks(self) -> int:
        return len(self.plan.partition.cuts) - 1

    @property
    def start(self) -> np.ndarray | None:
        return None if self.plan.problem.is_transposed else self.earlier_components

    @property
    def device(self) -> Device:
        return self.runner.machine.own_device

    @property
    def all_weights(self) -> np.ndarray:
        weights = self.sample_weights
        return np.ones(self.runner.rows.shape[0]) if weights is None else weights

    def summary(self, method: Method) -> Summary:
        options = self.plan.problem.options
        combine = partial(merge, options=options, same_pass=True)
        chunk = self._summarizer(method)
        key = ("fit", method, self.sample_weights, self.filler)
        reduction = Reduction("fit", chunk, combine, key, on_device=True)
        summary = self.runner.reduce(reduction, self.plan.partition, self.plan.keep)
        return summary if self.prior is None else merge(self.prior, summary, options)

    def sample(self, n_rows: int) -> Summary:
        if n_rows not in self._samples:
            partition, n_blocks = self.plan.partition, min(self.n_blocks, _SAMPLED_BLOCKS)
            chunk = partial(
                _head, self._summarizer(svd.Stack()), partition.side, n_rows // n_blocks
            )
            combine = partial(merge, options=self.plan.problem.options, same_pass=True)
            reduction = Reduction(None, chunk, combine, on_device=True)
            self._samples[n_rows] = self.runner.sample(reduction, partition, n_blocks)
        return self._samples[n_rows]

    def _summarizer(self, method: Method) -> Callable[[Block, int], Summary]:
        if self.plan.problem.is_transposed:
            return partial(
                transposed.summarize_columns,
                sample_weights=self.all_weights,
                options=self.options,
                inner=self.plan.problem.options,
                method=method,
                piece_columns=self.plan.attempt.needs.worthwhile_rows,
            )
        return partial(_summarize_rows, self.sample_weights, self.options, method, self._fill())

    def _fill(self) -> Filler | None:
        if self.filler is None and self.options.missing == "mean":
            self.filler = Filler(self.observed_means())
        return self.filler

    def observed_means(self) -> np.ndarray:
        """They take a pass of their own."""
        n_rows = self.runner.rows.shape[0]
        chunk = partial(_observe, self.sample_weights, self.options, n_rows)
        key = ("means", self.sample_weights)
        reduction = Reduction("means", chunk, Observed.merge, key, on_device=True)
        observed = self.runner.reduce(reduction, self.plan.partition, self.plan.keep)
        if self.prior is None:
            return observed.means()
        return self.prior.means_with(observed, n_rows, self.options)


def _head(
    summarizer: Callable[[Block, int], Summary], side: int, length: int, block: Block, start: int
) -> Summary:
    return summarizer(block[:, :length] if side else rows_in(block, slice(length)), start)


def _summarize_rows(
    sample_weights: np.ndarray | None,
    options: Options,
    method: Method,
    filler: Filler | None,
    block: Block,
    start: int,
) -> Summary:
    weights = _weights_of(block, start, sample_weights)
    return summarize(block, start, weights, options, method, filler).compact(options)


def _observe(
    sample_weights: np.ndarray | None, options: Options, n_rows: int, block: Block, start: int
) -> Observed:
    own, n_later = _weights_of(block, start, sample_weights), n_rows - start - block.shape[0]
    weights = prepare.row_weights(block.shape[0], own, options, n_later)
    return Observed.of(prepare.features(block, options, start), weights)


def _weights_of(block: Block, start: int, weights: np.ndarray | None) -> np.ndarray | None:
    return None if weights is None else weights[start : start + block.shape[0]]


def _solve_transposed(passes: _Passes, solver: solvers.Solver) -> Solution:
    plan, options, inner = passes.plan, passes.options, passes.plan.problem.options
    while True:
        weights = passes.all_weights
        solution = solver.solve(passes, plan.attempt, inner)
        left = decompose(solution.summary, inner, solution.spectrum)
        passes.advise(len(left.vectors))
        check_components(len(left.vectors), plan.problem.n_rows, options, passes.runner.machine)
        vectors = transposed.left_vectors(left, inner.tolerance(solution.summary.fits_float32)[0])
        chunk = partial(transposed.load, sample_weights=weights, options=options, left=vectors)
        reduction = Reduction("components", chunk, transposed.Columns.merge, on_device=True)
        columns = passes.runner.reduce(reduction, plan.partition, plan.keep)
        left_out = transposed.rows_left_out(columns, weights, options)
        if not left_out.any():
            return transposed.assemble(columns, left, weights, passes.runner.rows.dtype, options)
        passes = replace(passes, sample_weights=weights * ~left_out, _samples={})
