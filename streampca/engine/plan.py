"""The plan: solver, blocks, concurrency and memory, worked out from metadata alone.

Nothing that affects the result depends on the number of workers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streampca.core.blocks import is_coarse, tile_rows
from streampca.core.krylov import block_size
from streampca.core.options import Options
from streampca.core.spectrum import too_many
from streampca.core.summarize import Recipe
from streampca.core.transposed import piece_columns
from streampca.engine.machine import BASE_BYTES, Machine, format_bytes
from streampca.errors import InputError
from streampca.sources.base import distinct
from streampca.sources.rows import Rows

BLOCK_BYTES = 2**24
MAX_TASKS = 4096
#: Beyond this width a d x d matrix takes minutes to decompose, so streams are truncated.
WIDE = 8192
# What reading one byte costs, in float32 operations. It only has to rank the solvers.
_READ_COST = 150


@dataclass(frozen=True)
class Pass:
    """How one pass over the data is divided."""

    side: int  # 0: blocks of rows; 1: blocks of columns
    cuts: np.ndarray = field(repr=False)  # Where blocks meet.
    tasks: int
    workers: int
    decodes: float  # How often each chunk is decoded: above 1 if a chunk's band does not fit.
    peak: int  # Projected bytes.
    budget: int
    needed: int  # The least budget that would do.
    lacking: int  # Bytes that each task lacks, if tasks run in other processes.

    @property
    def fits(self) -> bool:
        return self.needed <= self.budget and self.lacking <= 0

    def describe(self) -> dict[str, Any]:
        return {
            "block_columns" if self.side else "block_rows": int(np.diff(self.cuts).max()),
            "blocks": len(self.cuts) - 1,
            "tasks": self.tasks,
            "workers": self.workers,
            "decodes_per_pass": round(self.decodes, 1),
            "projected_peak": self.peak,
            "memory": self.budget,
        }


@dataclass(frozen=True)
class Plan:
    """One way to fit."""

    solver: str
    precision: str  # Of the products at first. float32 gives way if the spectrum needs more.
    rank: int | None  # svd: directions kept if truncated. krylov: rows that the basis may hold.
    passes: int  # Expected.
    keep: bool  # Whether decoded blocks stay in memory between passes.
    division: Pass
    cost: float = field(repr=False)

    def describe(self) -> dict[str, Any]:
        head = {"solver": self.solver, "transposed": bool(self.division.side)}
        head |= {"precision": self.precision, "passes": self.passes, "keeps_blocks": self.keep}
        return head | self.division.describe()


def plan_fit(rows: Rows, options: Options, machine: Machine, extending: bool = False) -> list[Plan]:
    """The ways to fit within the budget, cheapest first. Refuses if there is none.

    When `extending` a model, only the solvers whose summaries merge will do.
    """
    n, d = rows.shape[0], rows.shape[1] if options.columns is None else len(options.columns)
    if not n:
        raise InputError(f"{rows.name} has no rows (n_samples=0), so there is nothing to fit.")
    if not extending and (options.count or 0) > min(n, d):
        raise too_many(options.count or 0, n, d)
    partial = options.count is not None or options.share is not None
    if options.solver == "krylov" and not partial:
        raise InputError("`solver='krylov'` needs `n_components` as a count or a share.")

    routes = [("covariance", 0), ("svd", 0)]
    if not extending and (options.solver == "krylov" or min(n, d) > 256) and partial:
        routes.append(("krylov", 0))
    whole_columns = len(rows.edges(0)) == 2 and not rows.resident
    if not extending and rows.density is None and d > 256 and (n < d or whole_columns):
        routes += [(solver, 1) for solver, _ in routes if options.n_components != "mle"]
    plans = [
        _plan(rows, options, machine, solver, side, d, None)
        for solver, side in routes
        if options.solver in ("auto", solver)
    ]
    if options.solver == "svd" and partial:
        # Asking for this solver by name means wanting a model that merges, truncated if need be.
        if not plans[0].division.fits or (d if extending else min(n, d)) > WIDE:
            plans[0] = _plan(rows, options, machine, "svd", 0, d, truncation(options))
        plans[0] = replace(plans[0], cost=0)
    if not (fitting := [plan for plan in plans if plan.division.fits]):
        raise refusal(
            rows, min((plan.division for plan in plans), key=lambda p: p.needed + p.lacking)
        )
    return sorted(fitting, key=lambda plan: plan.cost)


def refusal(rows: Rows, division: Pass) -> InputError:
    if division.needed <= division.budget:
        return InputError(
            f"{rows.name} needs {format_bytes(2 * division.lacking)} more memory for each thread "
            "of each worker. Raise the workers' memory limit, or give each fewer threads."
        )
    return InputError(
        f"{rows.name} ({rows.shape[0]:,} x {rows.shape[1]:,}) needs more than the "
        f"{format_bytes(division.budget)} of memory allowed. "
        f"`memory='{format_bytes(division.needed)}'` would do; fewer components or smaller "
        "chunks need less."
    )


def truncation(options: Options) -> int:
    """Directions that a truncated factor keeps: well over k, as the error falls with the rest."""
    return max(2 * options.count, options.count + 100) if options.count else 512


def plan_stream(width: int, options: Options, machine: Machine) -> int | None:
    """The rank to truncate a stream to, or None if it can be kept exact."""
    free, exact = machine.budget - BASE_BYTES, 8 * 8 * width**2 + 2**26
    if options.solver == "krylov":
        raise InputError(
            "`solver='krylov'` reads the data several times, so it cannot follow a stream. "
            "Use `solver='auto'`, or fit an array that can be read again."
        )
    rank = truncation(options)
    if options.solver == "covariance" or rank >= width or (width <= WIDE and exact <= free):
        needed, chosen = exact, None
    else:
        needed, chosen = 8 * 20 * rank * width + 2**26, rank
    if needed > free:
        raise InputError(
            f"A stream of {width:,} features needs more than the {format_bytes(machine.budget)} of "
            f"memory allowed. `memory='{format_bytes(needed + BASE_BYTES)}'` would do."
        )
    return chosen


def _plan(
    rows: Rows, options: Options, machine: Machine, solver: str, side: int, d: int, rank: int | None
) -> Plan:
    n = rows.shape[0]
    lines, width = (d, n) if side else (n, d)
    k = min(options.count or (100 if options.share else math.inf), n, d)
    tol, _ = options.tolerance(is_coarse(rows.dtype))
    piece = min(Recipe(solver, rank=rank).piece_rows(width), lines)
    single = solver != "svd" and tol >= 1e-6 and rows.density is None and n * d >= 2**22
    price = 1 if single else 2
    sparsity = 1 if rows.density is None else min(1, 20 * rows.density)
    passes, shared = 1, 0
    if solver == "covariance":
        state = 8 * width**2
        scratch, solve = (
            4 * state + 8 * width * min(piece, max(tile_rows(width), 4 * width)),
            6 * state,
        )
        cost = price * lines * width**2 * sparsity**2 + 25 * width**3
    elif solver == "svd":
        kept = min(width, lines, 2 * rank if rank else width)
        state = 8 * width * kept
        scratch, solve = 3 * state + 32 * width * piece * (lines > kept), 7 * state
        # Fewer rows than features need no QR: they are their own factor.
        cost = (2 if lines <= kept else 12) * lines * width * kept + 1500 * n * d + 24 * kept**3
    else:
        size, passes = block_size(int(k)), 5
        state = 8 * width * size
        scratch, solve = 2 * state + 8 * width * piece * (rows.density is None), 0
        free = machine.budget - BASE_BYTES
        rank = max(3 * size, min(free // 4 // (20 * width), 10 * size if options.count else 4000))
        shared = 20 * width * min(rank, width) + 4 * state
        cost = passes * (n * d * sparsity * (5 * size * price + 200) + 150 * width * size**2)
    # The components are held several times over while they are assembled and saved.
    solve += int(8 * k * rows.shape[1] * (6 if side else 3))
    if side:
        passes, cost = passes + 1, cost + n * d * (400 * (passes + 1) + 4 * k)
        scratch += 26 * n * min(piece_columns(n), d)

    passes += options.missing == "mean" and not side
    division = divide(
        rows, machine, side, state, scratch, shared, solve, 4 * width * (solver == "covariance")
    )
    data = _line_bytes(rows, 0) * n
    keep = (
        passes > 2
        and machine.shares_memory
        and not rows.resident
        and data <= (machine.budget - division.peak) // 2
    )
    if keep:
        division = replace(division, peak=int(division.peak + data))
    cost += 0 if rows.resident else _READ_COST * data * division.decodes * (1 if keep else passes)
    if side or solver == "krylov":
        cost = 2 * cost + 1e11  # A model that can be merged and recut is worth some time.
    return Plan(solver, "float32" if single else "float64", rank, passes, keep, division, cost)


def _line_bytes(rows: Rows, side: int) -> float:
    """Bytes in one row (side 0) or one column (side 1) of a block."""
    if rows.density is None:
        return rows.shape[1 - side] * rows.dtype.itemsize
    return 8 + rows.shape[1 - side] * rows.density * (rows.dtype.itemsize + 8)


def divide(
    rows: Rows,
    machine: Machine,
    side: int,
    state: int,
    scratch: int,
    shared: int = 0,
    solve: int = 0,
    worthwhile: int = 0,
    extra: int = 0,
) -> Pass:
    """Cut a pass into blocks and tasks.

    Each task yields `state` bytes and needs `scratch` more, plus `extra` for each line of a block.
    The caller holds `shared` throughout, and `solve` afterwards. Blocks of fewer than `worthwhile`
    lines would spend their time merging.
    """
    line = _line_bytes(rows, side)
    values = line / rows.dtype.itemsize
    # Decoding, flattening, selecting and filling gaps each copy a block, though not all at once.
    simple = all(len(part.source.shape) == 2 and not part.source.packing for part in rows.parts)
    per_line = line * (2 if simple and len(rows.parts) == 1 else 3) + 2 * values + extra + 48
    fixed = scratch + state + rows.chunk_bytes // 2
    edges = rows.edges(side)
    total, grain = int(edges[-1]), int(np.diff(edges).max())

    def task_bytes(lines: int) -> int:
        return int(max(fixed + lines * per_line, state + scratch + rows.chunk_bytes + lines * line))

    held = BASE_BYTES + shared + 2 * state
    free = machine.budget - held if machine.task_budget is None else machine.task_budget - 2 * state
    # Thinner slices than this would decode each chunk too many times to ever finish.
    least = grain if rows.is_lazy else max(min(grain, 16), grain // 64)
    lacking = 0 if machine.shares_memory else task_bytes(least) - free
    needed = held + max(solve, task_bytes(least) * machine.shares_memory)
    most = max(
        int(min((free - fixed) / per_line, (free - state - scratch - rows.chunk_bytes) / line)),
        least,
    )

    most = max(min(most, 48 * BLOCK_BYTES // max(extra, 1)), 1)  # Keeps output chunks usable.
    size = max(line, extra / 3)
    target = min(max(total * size / 16, BLOCK_BYTES / 8), BLOCK_BYTES) / size
    target = max(target, min(worthwhile, 16 * BLOCK_BYTES / line), 64)
    cuts = _cuts(edges, max(int(min(target, most / 4)), 1), most)
    each = task_bytes(int(np.diff(cuts).max()))
    # Merging in a tree holds one state for each level.
    levels = int(min(max((free - each) / 2 / max(state, 1), 1), math.log2(MAX_TASKS)))
    tasks = len(cuts) - 1 if rows.is_lazy else min(len(cuts) - 1, 2**levels)
    tree = state * max(min(levels, math.ceil(math.log2(tasks))) - 1, 0)
    workers = min(machine.threads, tasks)
    if machine.task_budget is None:
        workers = max(min(workers, (free - tree) // each), 1)
    peak = held + max(tree + (workers if machine.task_budget is None else 1) * each, solve)
    decodes = max(1.0, math.ceil(grain / most))
    return Pass(
        side, cuts, tasks, int(workers), decodes, int(peak), machine.budget, int(needed), lacking
    )


def _cuts(edges: np.ndarray, target: int, most: int) -> np.ndarray:
    """Join small chunks up to about `target` lines, and split those beyond `most`."""
    total = edges[-1]
    if total <= min(1.5 * target, most):
        return edges[[0, -1]]
    marks = np.arange(0, total, max(target, total // len(edges)))
    cuts = distinct(np.append(edges[np.searchsorted(edges, marks)], total))
    if np.diff(cuts).max() > most:
        long = np.flatnonzero(np.diff(cuts) > most)
        cuts = np.union1d(cuts, edges[np.isin(np.searchsorted(cuts, edges, "right") - 1, long)])
        pieces = -(-np.diff(cuts) // most)
        extra = [
            np.linspace(cuts[i], cuts[i + 1], pieces[i], False) for i in np.flatnonzero(pieces > 1)
        ]
        cuts = np.union1d(cuts, np.concatenate([[0], *extra]).astype(np.int64))
    return cuts


def plan_rows(
    rows: Rows,
    machine: Machine,
    model_bytes: int,
    output_bytes: int,
    step: int | None = None,
) -> tuple[Pass, tuple[int, ...]]:
    """A pass that writes `output_bytes` for each row, and the shape of its output's chunks.

    Each block is exactly one output chunk, so no chunk can have two writers. `step` asks for the
    chunks of an output that exists, if memory allows them.
    """
    if not rows.shape[0]:
        raise InputError(f"{rows.name} has no rows (n_samples=0), so there is nothing to score.")
    width, shape = rows.shape[1], rows.sample_shape
    scratch = 8 * width * tile_rows(width) + 4 * model_bytes
    division = divide(
        rows, machine, 0, 2**20 + 16 * width, scratch, 3 * model_bytes, extra=3 * output_bytes + 100
    )
    if not division.fits:
        raise refusal(rows, division)
    sizes, counts = np.unique(np.diff(division.cuts), return_counts=True)
    modest = int(BLOCK_BYTES / max(_line_bytes(rows, 0), output_bytes))
    if step is None or step > max(sizes[-1], modest):
        step = int(sizes[(sizes * counts).argmax()])
        if len(division.cuts) == 2 and len(shape) == 1:
            step = max(step, min(1024, modest))  # Room to append.
    # A chunk is a box: whole trailing axes, part of one axis, and one position of those before.
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= step)
    unit = math.prod(shape[axis + 1 :])
    chunk = (1,) * axis + (step // unit, *shape[axis + 1 :])
    starts = np.add.outer(
        np.arange(math.prod(shape[:axis])) * shape[axis], np.arange(0, shape[axis], chunk[axis])
    )
    cuts = np.append(starts * unit, rows.shape[0])
    tasks = len(cuts) - 1 if rows.is_lazy else min(len(cuts) - 1, MAX_TASKS)
    return replace(division, cuts=cuts, tasks=tasks, workers=min(division.workers, tasks)), chunk
