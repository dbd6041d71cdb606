"""The plan of a fit: which solver, at what cost in time and memory, from metadata alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from streampca.core.blocks import fits_float32, tile_rows
from streampca.core.forms import Factor, Scatter
from streampca.core.krylov import block_size
from streampca.core.options import Options
from streampca.core.summary import Summary
from streampca.core.sums import Recipe
from streampca.core.transposed import piece_columns
from streampca.engine.machine import BASE_BYTES, Machine, format_bytes
from streampca.engine.partition import Needs, Partition, divide, line_bytes
from streampca.errors import InputError
from streampca.sources.rows import Rows

#: Beyond this width a d x d matrix takes minutes to decompose, so streams are truncated.
WIDE = 8192
#: From this many values on, it pays to choose the precision from a sample.
LARGE = 2**22
# Below this many rows or features, nothing beats a direct solver the right way round.
_NARROW = 256
# Costs are in float32 operations, roughly as measured. They only have to rank the routes.
_BYTE_READ, _VALUE_COPIED, _EIGEN = 150, 200, 25
# Bytes for each value of the Krylov basis: itself, its product, and room to restart.
_BASIS = 20
# Held at once: two summaries and their sum, or one with its scaled copy and LAPACK's work space.
_COPIES_OF_A_FORM = 8
# Held at once while they are assembled, signed and saved.
_COPIES_OF_COMPONENTS = 3


@dataclass(frozen=True)
class Plan:
    """One way to fit."""

    solver: str
    precision: str  # Of the products at first. float32 gives way if the spectrum needs more.
    rank: int | None  # svd: directions kept if truncated. krylov: rows that the basis may hold.
    passes: int  # Expected.
    keep: bool  # Whether decoded blocks stay in memory between passes.
    partition: Partition
    cost: float = field(repr=False)

    def describe(self) -> dict[str, Any]:
        head = {"solver": self.solver, "transposed": bool(self.partition.side)}
        head |= {"precision": self.precision, "passes": self.passes, "keeps_blocks": self.keep}
        return head | self.partition.describe()


def plan_fit(rows: Rows, options: Options, machine: Machine, prior: Summary | None) -> list[Plan]:
    """The ways to fit, or to add to `prior`, within the budget: best first. Refuses if none."""
    n, d = rows.shape[0], rows.shape[1] if options.columns is None else len(options.columns)
    if not n:
        raise InputError(f"{rows.name} has no rows (n_samples=0), so there is nothing to fit.")
    leading = options.count is not None or options.share is not None
    if options.solver == "krylov" and not leading:
        raise InputError("`solver='krylov'` needs `n_components` as a count or a share.")

    def plan(solver: str, side: int = 0, rank: int | None = None) -> Plan:
        return _plan(rows, options, machine, solver, side, rank, d, prior.used if prior else 0)

    if prior is not None and isinstance(prior.form, Factor):
        plans = [plan("svd", rank=prior.form.rank)]
    elif prior is not None and isinstance(prior.form, Scatter):
        plans = [plan("covariance"), *([plan("svd")] if options.solver == "auto" else [])]
    elif options.solver == "svd" and leading:
        # Asking for this solver by name means wanting a model that merges, truncated if need be.
        plans = [plan("svd")] * (min(n, d) <= WIDE) + [plan("svd", rank=truncation(options))]
    else:
        solvers = ["covariance", "svd", *["krylov"] * (leading and min(n, d) > _NARROW)]
        whole_columns = len(rows.edges(0)) == 2 and not rows.resident
        transposable = (
            rows.density is None and options.n_components != "mle" and not rows.is_reordered
        )
        sides = (0, 1) if transposable and d > _NARROW and (n < d or whole_columns) else (0,)
        plans = [
            plan(solver, side)
            for solver in (solvers if options.solver == "auto" else [options.solver])
            for side in sides
        ]
        # Whoever names a direct solver wants a model that merges, which a transposed one does not.
        merging = options.solver in ("covariance", "svd")
        plans.sort(key=lambda plan: (merging and plan.partition.side, plan.cost))
    if fitting := [plan for plan in plans if plan.partition.fits]:
        return fitting
    raise min((plan.partition for plan in plans), key=lambda d: d.advised + d.lacking).refusal(rows)


def check_solving(
    summary: Summary, form_bytes: int, options: Options, machine: Machine, what: str
) -> None:
    """Refuse to merge or decompose stored summaries, as large as this, beyond the budget."""
    width = len(summary.seen)
    k = min(options.count or (100 if options.share else width), width, form_bytes // 8 // width + 1)
    needed = BASE_BYTES + _COPIES_OF_A_FORM * form_bytes + _COPIES_OF_COMPONENTS * 8 * k * width
    if needed > machine.budget:
        raise InputError(
            f"{what} needs more than the {format_bytes(machine.budget)} of memory allowed. "
            f"`memory='{format_bytes(needed)}'` would do; fewer components need less."
        )


def truncation(options: Options) -> int:
    """Directions that a truncated factor keeps: well over k, as the error falls with the rest."""
    return max(2 * options.count, options.count + 100) if options.count else 512


def plan_stream(summary: Summary, options: Options, machine: Machine) -> tuple[int | None, int]:
    """The rank to truncate a stream to, or None to keep it exact, and the threads it may use."""
    width = len(summary.seen)
    fixed, whole = BASE_BYTES + 4 * 8 * min(2**22, 6 * width**2), 8 * 8 * width**2
    if settled := isinstance(summary.form, Scatter) or summary.kept_rank is not None:
        rank = summary.kept_rank
    elif options.solver == "krylov":
        raise InputError(
            "`solver='krylov'` reads the data several times, so it cannot follow a stream. "
            "Use `solver='auto'`, or fit an array that can be read again."
        )
    else:
        rank = truncation(options)
        affordable = width <= WIDE and fixed + whole <= machine.budget
        rank = None if affordable or options.solver == "covariance" or rank >= width else rank
    each = 20 * 8 * rank * width if rank else whole
    if fixed + each > machine.budget and not settled:
        raise InputError(
            f"A stream of {width:,} features needs more than the {format_bytes(machine.budget)} of "
            f"memory allowed. `memory='{format_bytes(fixed + each)}'` would do."
        )
    return rank, max(min(machine.threads, (machine.budget - fixed) // (each + 2**24)), 1)


def _plan(
    rows: Rows,
    options: Options,
    machine: Machine,
    solver: str,
    side: int,
    rank: int | None,
    d: int,
    earlier: int,
) -> Plan:
    n = rows.shape[0]
    lines, width = (d, n) if side else (n, d)
    k = int(min(options.count or (100 if options.share else math.inf), n + earlier, d))
    piece = min(Recipe(solver, rank=rank).piece_rows(width), lines)
    tol, _ = options.tolerance(fits_float32(rows.dtype))
    single = solver != "svd" and tol >= 1e-6 and rows.density is None and n * d >= LARGE
    price = 1 if single else 2
    stored = 1 if rows.density is None else min(1, 20 * rows.density)  # Sparse work is slower.
    passes = 1
    if solver == "covariance":
        state, tile = 8 * width**2, 8 * width * min(piece, max(tile_rows(width), 4 * width))
        needs = Needs(
            state,
            4 * state + tile,
            after=6 * state,
            worthwhile=(4 if rows.density is None else 16) * width,
        )
        cost = price * lines * (width * stored) ** 2 + _EIGEN * width**3
    elif solver == "svd":
        kept = min(width, lines + earlier, 2 * rank if rank else width)
        # Fewer rows than features need no QR: they are their own factor.
        state, folds = 8 * width * kept, lines + earlier > kept
        needs = Needs(state, 3 * state + 4 * 8 * width * piece * folds, after=7 * state)
        cost = (12 if folds else 2) * n * d * kept + 7 * _VALUE_COPIED * n * d + _EIGEN * kept**3
    else:
        size, passes = block_size(k), 5
        rank, state = 3 * size, 8 * width * size
        tile = 8 * width * piece * (rows.density is None)
        basis = _BASIS * width * min(rank, width)
        needs = Needs(state, 2 * state + tile, shared=basis + 4 * state, worthwhile=piece)
        cost = passes * (
            n * d * stored * (5 * size * price + _VALUE_COPIED) + 150 * width * size**2
        )
    # The components are held several times over while they are assembled and saved.
    needs = replace(needs, after=needs.after + 8 * k * rows.shape[1] * (6 if side else 3))
    if side:
        passes += 1
        cost += n * d * (2 * _VALUE_COPIED * passes + 4 * k)
        needs = replace(needs, scratch=needs.scratch + 26 * n * min(piece_columns(n), d))
    elif options.missing == "mean":
        passes += 1

    partition, data = divide(rows, machine, side, needs), int(line_bytes(rows, 0) * n)
    if solver == "krylov" and rank and partition.fits:
        # A larger basis saves passes, so it gets a share of what the least one leaves over.
        more = (machine.budget - partition.needed) // 4 // (_BASIS * width)
        more = max(min(more, (4 * rank if options.count else 4000) - rank, width - rank), 0)
        rank, needs = rank + more, replace(needs, shared=needs.shared + _BASIS * width * more)
        partition = divide(rows, machine, side, needs)
    spare = machine.budget - partition.peak if machine.shares_memory and not rows.resident else 0
    if keep := passes > 2 and data <= spare // 2:
        partition = replace(partition, peak=partition.peak + data)
    if not rows.resident:
        cost += _BYTE_READ * data * partition.decodes * (1 if keep else passes)
    if not side and solver == "svd":
        cost += 1000 * max(needs.state - 2**26, 0)  # A huge factor is copied at every later step.
    if side or solver == "krylov":
        cost = 2 * cost + 1e11  # A model that can be merged and recut is worth some time.
    return Plan(solver, "float32" if single else "float64", rank, passes, keep, partition, cost)
