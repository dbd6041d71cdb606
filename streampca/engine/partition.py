"""Cutting one pass over the data into blocks and tasks that fit the memory budget.

Nothing that affects the result depends on the number of workers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streampca.core.products import TILE_VALUES
from streampca.engine.machine import BASE_BYTES, Machine, format_bytes
from streampca.errors import InputError
from streampca.sources.base import distinct
from streampca.sources.rows import Rows

BLOCK_BYTES = 2**24
MAX_TASKS = 4096


class TooBig(InputError):
    """Work that cannot fit the budget."""

    advised = 0


@dataclass(frozen=True)
class Needs:
    """The bytes that some work needs besides the blocks themselves."""

    state: int = 0  # One task's result.
    scratch: int = 0  # What a task uses to get it.
    output: int = 0  # What a task writes for each line of a block.
    shared: int = 0  # What the caller holds during the pass...
    after: int = 0  # ...and afterwards.
    worthwhile: int = 0  # Not bytes: a block of fewer lines would spend its time merging.


@dataclass(frozen=True)
class Partition:
    """How one pass is divided. A line is a row on side 0, and a column on side 1."""

    side: int
    cuts: np.ndarray = field(repr=False)  # Where blocks meet.
    tasks: int
    workers: int  # Tasks that run at once.
    threads: int  # For each task: above 1 if there are too few tasks to keep the cores busy.
    decodes: int  # How often each chunk is decoded: above 1 if its band of lines does not fit.
    in_graph: bool  # Whether the blocks are those of a Dask array's own graph, and not read.
    peak: int  # Projected bytes in this process.
    budget: int
    needed: int  # The least budget that would do.
    advised: int  # One that would also decode each chunk only once, unless that needs far more.
    lacking: int  # Bytes that each task lacks, if tasks run in other processes.

    @property
    def fits(self) -> bool:
        return self.needed <= self.budget and self.lacking <= 0

    def refusal(self, rows: Rows) -> InputError:
        if self.needed <= self.budget:
            return InputError(
                f"{rows.name} needs {format_bytes(2 * self.lacking)} more memory for each thread "
                "of each worker. Raise the workers' memory limit, or give each fewer threads."
            )
        error = TooBig(
            f"{rows.name} ({rows.shape[0]:,} x {rows.shape[1]:,}) needs more than the "
            f"{format_bytes(self.budget)} of memory allowed. "
            f"`memory='{format_bytes(self.advised)}'` would do; fewer components or smaller "
            "chunks need less."
        )
        error.advised = self.advised
        return error

    def describe(self) -> dict[str, Any]:
        return {
            "block_columns" if self.side else "block_rows": int(np.diff(self.cuts).max()),
            "blocks": len(self.cuts) - 1,
            "tasks": self.tasks,
            "workers": self.workers * self.threads,
            "decodes_per_pass": self.decodes,
            "projected_peak": self.peak,
            "memory": self.budget,
        }


def line_bytes(rows: Rows, side: int) -> float:
    if rows.density is None:
        return rows.shape[1 - side] * rows.dtype.itemsize
    return 8 + rows.shape[1 - side] * rows.density * (rows.dtype.itemsize + 8)


def divide(rows: Rows, machine: Machine, side: int, needs: Needs) -> Partition:
    edges, line, state = rows.edges(side), line_bytes(rows, side), needs.state
    total, grain = int(edges[-1]), int((edges[1:] - edges[:-1]).max())

    # A task peaks either while it decodes, or while it selects, flattens and fills gaps, which
    # copy the block. Each is a fixed amount plus an amount for each line.
    copies = 2 if rows.is_plain else 3
    decoding = (state + needs.scratch + rows.chunk_bytes, line)
    working = (
        state + needs.scratch + rows.chunk_bytes // 2,
        line * (copies + 2 / rows.dtype.itemsize) + 3 * needs.output + 150,
    )

    def task_bytes(lines: int) -> int:
        return int(max(fixed + lines * each for fixed, each in (decoding, working)))

    held = BASE_BYTES + needs.shared + 2 * state
    free = machine.budget - held if machine.task_budget is None else machine.task_budget - 2 * state
    # Thinner slices than this would decode each chunk too many times to ever finish.
    # On a cluster, a Dask array's chunks cannot be computed again from within a task.
    least = (
        grain if rows.is_lazy and not machine.shares_memory else max(min(grain, 16), grain // 64)
    )
    most = max(int(min((free - fixed) / each for fixed, each in (decoding, working))), least)
    in_graph = rows.is_lazy and grain <= most
    most = min(most, max(16 * BLOCK_BYTES // max(needs.output, 1), 1))  # Usable output chunks.

    # Small data is cut smaller, so that it still keeps several threads busy.
    size = max(line, needs.output, 4 * line / rows.dtype.itemsize)  # Products widen the values.
    target = min(max(total * size / 16, BLOCK_BYTES / 8), BLOCK_BYTES) / size
    target = max(target, min(needs.worthwhile, 16 * BLOCK_BYTES / line), 64)
    cuts = _cuts(edges, max(int(min(target, most / 4)), 1), most)
    longest, blocks = int((cuts[1:] - cuts[:-1]).max()), len(cuts) - 1
    each = task_bytes(longest)

    # Merging in a tree holds one more state for each level, so large states get fewer tasks.
    levels = int(min(max((free - each) / 2 / max(state, 1), 1), math.log2(MAX_TASKS)))
    tasks = blocks if in_graph else min(blocks, 2**levels)
    tree = state * max(min(levels, math.ceil(math.log2(tasks))) - 1, 0)
    workers, threads, here = min(machine.threads, tasks), 1, 0
    if machine.shares_memory:
        workers = max(min(workers, (free - tree) // each), 1)
        helper = 2 * state + needs.scratch + rows.chunk_bytes + 4 * BLOCK_BYTES
        spare = max((free - tree) // workers - each, 0) // helper
        threads = min(machine.threads // workers, 1 + spare, 1 + int(longest * size) // 2**20)
        here = workers * (each + (threads - 1) * helper)
    needed, once = (held + max(needs.after, task_bytes(n) if here else 0) for n in (least, grain))
    return Partition(
        side=side,
        cuts=cuts,
        tasks=tasks,
        workers=workers,
        threads=threads,
        decodes=math.ceil(grain / most),
        in_graph=in_graph,
        peak=held + max(tree + here, needs.after),
        budget=machine.budget,
        needed=needed,
        advised=once if once <= 3 * needed else needed,
        lacking=0 if here else task_bytes(least) - free,
    )


def _cuts(edges: np.ndarray, target: int, most: int) -> np.ndarray:
    """Join small chunks up to about `target` lines, and split those beyond `most`."""
    total = edges[-1]
    if total <= min(1.5 * target, most):
        return edges[[0, -1]]
    # An even number of equal blocks, so that the last does not leave a thread working alone.
    count = min(2 * math.ceil(total / target / 2), len(edges))
    marks = np.linspace(0, total, count, endpoint=False).astype(np.int64)
    cuts = distinct(np.append(edges[np.searchsorted(edges, marks)], total))
    if (long := np.flatnonzero(np.diff(cuts) > most)).size:
        cuts = np.union1d(cuts, edges[np.isin(np.searchsorted(cuts, edges, "right") - 1, long)])
        counts = -(-np.diff(cuts) // most)
        inner = [
            np.linspace(cuts[i], cuts[i + 1], counts[i], False) for i in np.flatnonzero(counts > 1)
        ]
        cuts = np.union1d(cuts, np.concatenate([[0], *inner]).astype(np.int64))
    return cuts


def divide_for_output(
    rows: Rows,
    machine: Machine,
    model_shape: tuple[int, ...],
    output_bytes: int,
    step: int | None = None,
) -> tuple[Partition, tuple[int, ...]]:
    """A pass that writes `output_bytes` for each row, and the shape of its output's chunks.

    Each block is exactly one output chunk, so no chunk can have two writers. `step` asks for the
    chunks of an output that exists, if memory allows them.
    """
    if not rows.shape[0]:
        raise InputError(f"{rows.name} has no rows (n_samples=0), so there is nothing to score.")
    width, shape, (k, features) = rows.shape[1], rows.sample_shape, model_shape
    model_bytes = 8 * (k + 2) * features
    # Threads that score dense rows share the model. Other tasks make copies of it.
    copies = 0 if machine.shares_memory and rows.density is None and width == features else 3
    needs = Needs(
        state=2**20 + 16 * width,
        scratch=16 * min(TILE_VALUES, width * rows.shape[0]) + copies * model_bytes,
        output=output_bytes,
        shared=4 * model_bytes,
        worthwhile=min(2 * k, 512),
    )
    if not (partition := divide(rows, machine, 0, needs)).fits:
        raise partition.refusal(rows)
    sizes, counts = np.unique(np.diff(partition.cuts), return_counts=True)
    modest = int(BLOCK_BYTES / max(line_bytes(rows, 0), output_bytes))
    if step is None or step > max(sizes[-1], modest):
        step = int(sizes[(sizes * counts).argmax()])  # The size that most rows are read in.
        if len(partition.cuts) == 2 and len(shape) == 1:
            step = max(step, min(1024, modest))  # Room to append.

    # A chunk is a box: whole trailing axes, part of one axis, and one position of those before.
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= step)
    unit = math.prod(shape[axis + 1 :])
    chunk = (1,) * axis + (step // unit, *shape[axis + 1 :])
    before = np.arange(math.prod(shape[:axis])) * shape[axis]
    cuts = np.append(
        unit * np.add.outer(before, np.arange(0, shape[axis], chunk[axis])), rows.shape[0]
    )
    tasks = len(cuts) - 1 if partition.in_graph else min(len(cuts) - 1, MAX_TASKS)
    return replace(partition, cuts=cuts, tasks=tasks, workers=min(partition.workers, tasks)), chunk
