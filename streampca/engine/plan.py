"""The plan of a fit, from metadata alone: every way to do it within the budget, cheapest first."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from streampca.core import solvers, stream, transposed
from streampca.core.blocks import COLUMNS, ROWS, fits_float32
from streampca.core.options import SOLVERS, Options
from streampca.core.shifting import FLOAT32_TOLERANCE
from streampca.core.solvers import COPY_COST, FLOAT64_BYTES, Attempt, Problem, covariance, svd
from streampca.core.summary import Summary
from streampca.engine.machine import BASE_BYTES, Machine, format_bytes
from streampca.engine.partition import (
    BLOCK_BYTES,
    TASKS_FIRST,
    Partition,
    divide,
    line_bytes,
    too_big_for_device,
)
from streampca.errors import InputError
from streampca.sources.rows import Rows

# A share of variance is planned as this many components.
_COMPONENTS_OF_A_SHARE = 100
# Refilling gaps usually settles after this many fits.
_FITS_TO_REFILL = 5
# float32 products pay only from this many values on.
_FLOAT32_VALUES = 2**22
# Below this many features, nothing beats a direct solver the right way round.
_NARROW = 256
# Of reading and decoding one byte, in the solvers' units.
_READ_COST = 150
# A summary that takes more rows exactly is worth twice the time, and about a second more.
_EXACT_FACTOR, _EXACT_COST = 2, 1e11
# A large source that is read as one block leaves cores idle, in its reading and in its merges.
_LARGE_BLOCK_BYTES, _ONE_BLOCK_FACTOR = 16 * BLOCK_BYTES, 3
# The components are held this many times over while they are assembled, signed and saved. On the
# transposed route, so are the loadings that they come from.
_COPIES_OF_COMPONENTS = 3
# Held at once: two summaries and their sum, or one with its scaled copy and LAPACK's work space.
_COPIES_OF_A_FORM = 8


@dataclass(frozen=True)
class Plan:
    """One way to fit."""

    attempt: Attempt
    problem: Problem = field(repr=False)
    partition: Partition
    passes: int  # Expected, with those that the route adds to the solver's.
    keep: bool  # Whether decoded blocks stay in memory between passes.
    cost: float = field(repr=False)  # Of its work.

    @property
    def rank(self) -> float:
        """Its cost, with a handicap if its summary will not take more rows exactly."""
        is_exact = self.attempt.keeps_all and not self.problem.is_transposed
        return self.cost if is_exact else _EXACT_FACTOR * self.cost + _EXACT_COST

    def describe(self) -> dict[str, Any]:
        return {
            "solver": self.attempt.solver,
            "transposed": self.problem.is_transposed,
            "precision": self.attempt.precision,
            "passes": self.passes,
            "keeps_blocks": self.keep,
            **self.partition.describe(),
        }


def expected_components(options: Options, *shape: int) -> int:
    guess = _COMPONENTS_OF_A_SHARE if options.share else max(shape)
    return min(options.count or guess, *shape)


def plan_fit(rows: Rows, options: Options, machine: Machine, prior: Summary | None) -> list[Plan]:
    """The ways to fit, or to add to `prior`, in the order in which to try them. Refuses if none."""
    if not rows.shape[0]:
        raise InputError(f"{rows.name} has no rows (n_samples=0), so there is nothing to fit.")
    check_device(options, machine)
    plans = [
        _plan(rows, machine, problem, attempt, options)
        for problem in _problems(rows, options, prior, machine)
        for attempt in _attempts(problem)
    ]
    # Whoever names a direct solver wants a summary that is exact, which a transposed one is not.
    is_named = options.solver != "auto"
    plans.sort(key=lambda p: (is_named and p.attempt.keeps_all and p.problem.is_transposed, p.rank))
    fitting = [plan for plan in plans if plan.partition.fits]
    if options.missing == "estimate":
        fitting.sort(key=goes_by_pairs, reverse=True)
    if not fitting:
        partitions = (plan.partition for plan in plans)
        raise min(
            partitions, key=lambda each: each.advised + each.lacking + each.device_peak
        ).refusal(rows)
    return fitting


def check_device(options: Options, machine: Machine) -> None:
    if machine.has_device and options.missing == "estimate":
        raise InputError("`missing='estimate'` runs only on the CPU. Give `device='cpu'`.")


def goes_by_pairs(plan: Plan) -> bool:
    """Whether gaps can be left as they are. With few rows for each feature, refilling is closer."""
    return _goes_by_pairs(plan.attempt, plan.problem)


def _goes_by_pairs(attempt: Attempt, problem: Problem) -> bool:
    is_tall = problem.prior is not None or problem.width <= min(problem.n_rows, svd.WIDE)
    return attempt.solver == "covariance" and (is_tall or problem.options.solver != "auto")


def _problems(
    rows: Rows, options: Options, prior: Summary | None, machine: Machine
) -> list[Problem]:
    """The data as it is, and transposed if that may be cheaper."""
    n_rows = rows.shape[0]
    width = options.n_selected(rows.shape[1])
    tol, _ = options.tolerance(fits_float32(rows.dtype))
    is_dense = rows.density is None
    is_worth_float32 = tol >= FLOAT32_TOLERANCE and n_rows * width >= _FLOAT32_VALUES
    problem = Problem(
        n_rows,
        width,
        expected_components(options, n_rows + (prior.n_used if prior else 0), width),
        options,
        rows.density,
        may_use_float32=is_worth_float32 and not machine.has_device,
        prior=prior,
    )
    can_transpose = is_dense and not (prior or rows.is_reordered or options.n_components == "mle")
    can_transpose &= options.allows_column_blocks and not machine.has_device
    chunks_span_all_rows = len(rows.edges(ROWS)) == 2 and not rows.resident
    if not (can_transpose and width > _NARROW and (n_rows < width or chunks_span_all_rows)):
        return [problem]
    inner = transposed.inner_options(options, rows.shape)
    return [
        problem,
        replace(problem, n_rows=width, width=n_rows, options=inner, is_transposed=True),
    ]


def _attempts(problem: Problem) -> list[Attempt]:
    """Those of the solver that was named, unless it cannot add to the prior; otherwise of all."""
    name = problem.options.solver
    named = [] if name == "auto" else solvers.named(name).attempts(problem)
    return named or [each for name in SOLVERS for each in solvers.named(name).attempts(problem)]


def _plan(
    rows: Rows, machine: Machine, problem: Problem, attempt: Attempt, options: Options
) -> Plan:
    partition = _partition(rows, machine, problem, attempt, options)
    if attempt.passes > 1 and partition.fits:  # An iteration may trade memory for passes.
        spare = machine.budget - partition.needed - TASKS_FIRST * partition.task_bytes
        if machine.device_room is not None:
            spare = min(spare, machine.device_room - partition.device_peak)
        roomy = replace(problem, spare_bytes=max(spare, 0))
        attempts = solvers.named(attempt.solver).attempts(roomy)
        attempt = next(each for each in attempts if each.precision == attempt.precision)
        partition = _partition(rows, machine, problem, attempt, options)

    # One more pass for the components of transposed data, or for the means that fill gaps.
    passes = attempt.passes + (problem.is_transposed or problem.options.missing == "mean")
    if options.missing == "estimate" and not _goes_by_pairs(attempt, problem):
        passes = 1 + _FITS_TO_REFILL * passes
    data_bytes = int(line_bytes(rows, ROWS) * rows.shape[0])
    is_there = rows.resident and rows.device == machine.own_device
    can_keep = machine.shares_memory and not is_there and passes > 2
    if machine.device_room is None:
        keep = can_keep and data_bytes <= (machine.budget - partition.peak) // 2
        partition = replace(partition, peak=partition.peak + keep * data_bytes)
    else:
        keep = can_keep and data_bytes <= machine.device_room - partition.device_peak
        partition = replace(partition, device_peak=partition.device_peak + keep * data_bytes)

    cost = attempt.cost
    if problem.is_transposed:  # Each pass centres and scales, and the last multiplies in float64.
        cost += problem.n_rows * problem.width * (2 * COPY_COST * passes + 4 * problem.n_components)
    if not rows.resident:
        cost += _READ_COST * data_bytes * partition.decodes * (1 if keep else passes)
    if not rows.resident and len(partition.cuts) == 2 and data_bytes > _LARGE_BLOCK_BYTES:
        cost *= _ONE_BLOCK_FACTOR
    return Plan(attempt, problem, partition, passes, keep, cost)


def _partition(
    rows: Rows, machine: Machine, problem: Problem, attempt: Attempt, options: Options
) -> Partition:
    components = _COPIES_OF_COMPONENTS * FLOAT64_BYTES * problem.n_components * rows.shape[1]
    needs = replace(attempt.needs, prepares=bool(options.preprocess or options.missing_values))
    if not problem.is_transposed:
        return divide(rows, machine, ROWS, replace(needs, after=needs.after + components))
    needs = transposed.needs_with(needs, rows.shape, attempt.precision, options)
    needs = replace(needs, after=needs.after + 2 * components)
    return divide(rows, machine, COLUMNS, needs)


def check_components(count: int, width: int, options: Options, machine: Machine) -> None:
    """Refuse a share of the variance that has turned out to take more than the budget holds."""
    needed = BASE_BYTES + (_COPIES_OF_COMPONENTS + 1) * FLOAT64_BYTES * count * width
    if options.share and needed > machine.budget:
        raise InputError(
            f"`n_components={options.share}` takes {count:,} components, more than fit in the "
            f"{format_bytes(machine.budget)} of memory allowed. Give a count, such as "
            f"`n_components=50`, or `memory='{format_bytes(needed)}'`."
        )


def check_solving(
    width: int, form_bytes: int, options: Options, machine: Machine, what: str
) -> None:
    """Refuse to merge or decompose stored summaries, as large as this, beyond the budget."""
    k = expected_components(options, width, form_bytes // FLOAT64_BYTES // width + 1)
    components = _COPIES_OF_COMPONENTS * FLOAT64_BYTES * k * width
    _check_budget(BASE_BYTES + _COPIES_OF_A_FORM * form_bytes + components, machine, what)


def plan_stream(summary: Summary, options: Options, machine: Machine) -> tuple[int | None, int]:
    """The rank to truncate a stream to, or None to keep it exact, and the threads it may use."""
    check_device(options, machine)
    width, rank = summary.width, summary.max_rank
    is_settled = rank is not None or isinstance(summary.form, covariance.Scatter)
    if rank is not None and options.count:  # More components may be wanted than at first.
        rank = max(rank, svd.truncation(options))
    if not is_settled:
        if options.solver not in stream.SOLVERS:
            raise InputError(
                f"`solver={options.solver!r}` cannot follow a stream, which is read only once. "
                "Use `solver='auto'`, or fit an array that can be read again."
            )
        is_affordable = BASE_BYTES + sum(stream.bytes_needed(width, None)) <= machine.budget
        is_exact = (is_affordable and width <= svd.WIDE) or options.solver == "covariance"
        rank = None if is_exact or svd.truncation(options) >= width else svd.truncation(options)
    held, each = stream.bytes_needed(width, rank)
    if not is_settled or rank != summary.max_rank:
        _check_budget(BASE_BYTES + held + each, machine, f"A stream of {width:,} features")
    if machine.device_room is not None and held + each > machine.device_room:
        raise too_big_for_device(
            f"A stream of {width:,} features", held + each, machine.device_room
        )
    if machine.has_device:
        return rank, 1
    affordable_threads = (machine.budget - BASE_BYTES - held) // (each + BLOCK_BYTES)
    return rank, max(min(machine.threads, affordable_threads), 1)


def plan_summary(
    rows: Rows, options: Options, machine: Machine, rank: int | None, wants_factor: bool
) -> Plan:
    """One float64 pass for a summary that will be merged with others, as a stream's would be."""
    n_rows, width = rows.shape[0], options.n_selected(rows.shape[1])
    options = options if options.solver in stream.SOLVERS else replace(options, solver="auto")
    rank = rank or plan_stream(Summary.empty(width), options, machine)[0]
    problem = Problem(n_rows, width, 1, options, rows.density)
    is_factor = rank is not None or n_rows < width or wants_factor or options.solver == "svd"
    attempt = svd.attempt_for(problem, rank) if is_factor else covariance.attempts(problem)[-1]
    plan = _plan(rows, machine, problem, attempt, options)
    if not plan.partition.fits:
        raise plan.partition.refusal(rows)
    return plan


def _check_budget(needed: int, machine: Machine, what: str) -> None:
    if needed > machine.budget:
        raise InputError(
            f"{what} needs more than the {format_bytes(machine.budget)} of memory allowed. "
            f"`memory='{format_bytes(needed)}'` would do; fewer components need less."
        )
