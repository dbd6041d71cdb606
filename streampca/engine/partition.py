"""Cutting one pass over the data into blocks and tasks that fit the memory budget.

Nothing that affects the result depends on the number of workers.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from streampca.core.blocks import COLUMNS, DEVICE_TILE_VALUES, ROWS
from streampca.core.kernels.dense import SCORING_TILE_VALUES
from streampca.core.solvers import FLOAT64_BYTES, Needs
from streampca.engine.machine import BASE_BYTES, Machine, format_bytes
from streampca.errors import InputError
from streampca.sources.base import distinct
from streampca.sources.rows import Rows

#: A block of this size repays a task's overhead many times over, and is still cheap to hold.
BLOCK_BYTES = 2**24
#: More tasks would burden a scheduler, and gain nothing on a thousand cores.
MAX_TASKS = 4096
#: Room for this many tasks at once comes before any that only saves merges or passes. It is not
#: the number of cores, on which no result may depend.
TASKS_FIRST = 4
_FEW_LEVELS = 3
# Blocks may be this many times larger to hold a chunk or repay a merge, and half as many times
# smaller so that small data still makes this many of them.
_BLOCK_RANGE = 16
_FEWEST_LINES = 64
# A chunk may be read in this many slices, of at least the second number of lines. Thinner ones
# would decode it too many times to ever finish.
_MOST_SLICES, _THINNEST_SLICE = 64, 16
# For each line of a block: its weight, its number, its errors and their statistics.
_BYTES_PER_LINE = 150
# A result for the output is held as computed, as joined, and as encoded.
_COPIES_OF_OUTPUT = 3
# Each stored value of a sparse block has an index, and each row a start.
_INDEX_BYTES = 8
# Another thread in a task pays from this many bytes of a block on.
_BYTES_PER_THREAD = 2**20
# What a core can work through while a reply of several megabytes is on its way.
_AHEAD_BYTES_PER_THREAD = 2**27
# A budget that decodes each chunk only once is advised if it is within this many times the least.
_ADVISED_WITHIN = 3
# The mergeable statistics of a report, apart from two sums for each feature.
_STATISTICS_BYTES = 2**20
# Rows of a block that repay reading the model, for each component and at most.
_ROWS_PER_COMPONENT, _WORTHWHILE_ROWS = 2, 512
# Scoring by columns takes two passes, so it pays once rows would decode each chunk more often.
_COLUMN_PASSES = 2
# Whole rows that a report keeps.
_ROWS_SHOWN = 20
# Rows that the only chunk of an output has room for, so that appending does not rechunk it.
_ROOM_TO_APPEND = 1024


class TooBig(InputError):
    """Work that cannot fit the budget."""

    advised = 0


@dataclass(frozen=True)
class Partition:
    """How one pass is divided. A line is a row on side 0, and a column on side 1."""

    side: int
    cuts: np.ndarray = field(repr=False)  # Where blocks meet.
    tasks: int
    workers: int  # Tasks that run at once.
    threads: int  # For each task: above 1 if there are too few tasks to keep the cores busy.
    decodes: int  # How often each chunk is decoded: above 1 if all its lines do not fit.
    in_graph: bool  # Whether the blocks are those of a Dask array's own graph, and not read.
    room: (
        int  # Bytes on their way from an object store, and to one: here, or in each worker's task.
    )
    task_bytes: int
    peak: int  # Projected bytes in this process.
    budget: int
    needed: int  # The least budget that would do.
    advised: int  # One that would also decode each chunk only once, unless that needs far more.
    lacking: int  # Bytes that each task lacks, if tasks run in other processes.
    device_peak: int = 0  # Projected bytes on a device that has memory of its own...
    device_room: int = 0  # ...and what it has free.

    @property
    def fits(self) -> bool:
        on_device = self.device_peak <= self.device_room
        return self.needed <= self.budget and self.lacking <= 0 and on_device

    def has_blocks_of(self, other: Partition) -> bool:
        return self.side == other.side and np.array_equal(self.cuts, other.cuts)

    def cuts_of(self, first: int, last: int) -> list[list[int]]:
        """Those of each of some tasks."""
        bounds = [i * (len(self.cuts) - 1) // self.tasks for i in range(first, last + 1)]
        return [self.cuts[low : high + 1].tolist() for low, high in pairwise(bounds)]

    def refusal(self, rows: Rows) -> InputError:
        if self.device_peak > self.device_room:
            return too_big_for_device(rows.name, self.device_peak, self.device_room)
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
        } | ({"device_peak": self.device_peak} if self.device_peak else {})


def too_big_for_device(what: str, needed: int, room: int) -> InputError:
    return InputError(
        f"{what} needs {format_bytes(needed)} on the device, which has {format_bytes(room)} to "
        "spare. Free some of its memory, ask for fewer components, or give `device='cpu'`."
    )


def line_bytes(rows: Rows, side: int) -> float:
    if rows.density is None:
        return rows.shape[1 - side] * rows.dtype.itemsize
    return _INDEX_BYTES + rows.shape[1 - side] * rows.density * (rows.dtype.itemsize + _INDEX_BYTES)


@dataclass(frozen=True)
class _TaskMemory:
    """A task peaks either while it decodes, or while it works. Each is a sum of buffers."""

    rows: Rows
    side: int
    needs: Needs

    def _phases(self) -> list[tuple[float, float]]:
        """For each phase, its fixed bytes and those for each line of a block."""
        rows, needs, line = self.rows, self.needs, line_bytes(self.rows, self.side)
        # The block, a copy with features selected or gaps filled, and one to flatten or join it.
        copies = 2 if rows.is_plain else 3
        masks_of_gaps = 2 * line / rows.dtype.itemsize
        working = copies * line + masks_of_gaps + _COPIES_OF_OUTPUT * needs.output + _BYTES_PER_LINE
        working += needs.prepares * line * max(4 / rows.dtype.itemsize, 1)
        own, replies = needs.result + needs.scratch, line * rows.is_remote
        return [
            (own + rows.chunk_bytes, line + replies),
            (own + rows.chunk_bytes // 2, working + replies),
        ]

    def bytes_for(self, lines: int) -> int:
        copied = self.needs.copied * min(lines, self.needs.worthwhile_rows)
        return int(copied + max(fixed + lines * each for fixed, each in self._phases()))

    def lines_in(self, size: int) -> int:
        n_lines = self.rows.shape[self.side]
        most = TASKS_FIRST * max(n_lines, _ROOM_TO_APPEND)  # To know of more changes no plan.
        if self.bytes_for(most) <= size:
            return most
        return bisect_right(range(1, most), size, key=self.bytes_for)


@dataclass(frozen=True)
class _DeviceMemory:
    """The same on a device with `room` bytes of its own. Without such a device it sets no limit."""

    rows: Rows
    needs: Needs
    room: int | None

    def _task(self, lines: int) -> int:
        """Its block, and in float64 a tile or an output with one temporary."""
        rows, needs = self.rows, self.needs
        line = rows.shape[1] * (rows.dtype.itemsize + 2 * FLOAT64_BYTES) + 2 * needs.output
        return needs.result + needs.scratch + lines * line

    def _held(self, levels: int) -> int:
        """Between tasks: two results that wait for their merge, and more for a deeper tree."""
        return self.needs.shared + (1 + max(levels, 1)) * self.needs.result

    def lines_within(self, most: int) -> int:
        if self.room is None:
            return most
        return bisect_right(range(1, most + 1), self.room - self._held(_FEW_LEVELS), key=self._task)

    def levels_within(self, most: int, lines: int) -> int:
        if self.room is None:
            return most
        spare = self.room - self._held(0) - TASKS_FIRST * self._task(lines)
        return min(most, max(spare // max(self.needs.result, 1), _FEW_LEVELS))

    def workers_within(self, most: int, lines: int, levels: int) -> int:
        if self.room is None:
            return most
        return max(min(most, (self.room - self._held(levels)) // self._task(lines)), 1)

    def peak(self, workers: int, lines: int, levels: int) -> int:
        if self.room is None:
            return 0
        return self._held(levels) + max(workers * self._task(lines), self.needs.after)


def divide(rows: Rows, machine: Machine, side: int, needs: Needs) -> Partition:
    edges, task = rows.edges(side), _TaskMemory(rows, side, needs)
    device = _DeviceMemory(rows, needs, machine.device_room)
    n_lines, chunk_lines = int(edges[-1]), int((edges[1:] - edges[:-1]).max())
    held = BASE_BYTES + needs.shared + 2 * needs.result  # Two results wait for their merge.
    is_here = machine.shares_memory
    free = (
        machine.budget - held
        if machine.task_budget is None
        else machine.task_budget - 2 * needs.result
    )

    # How many lines a block may have. On a cluster, a Dask array's chunks cannot be computed again
    # from within a task, so there they are not sliced.
    fewest = max(min(chunk_lines, _THINNEST_SLICE), chunk_lines // _MOST_SLICES)
    if rows.is_lazy and not is_here:
        fewest = chunk_lines
    most = max(device.lines_within(task.lines_in(free)), fewest)
    in_graph = rows.is_lazy and chunk_lines <= most
    most = min(most, max(_BLOCK_RANGE * BLOCK_BYTES // max(needs.output, 1), 1))

    # How many it should have. Products widen the values to float32 at least.
    line = line_bytes(rows, side)
    widened = max(line, needs.output, 4 * line / rows.dtype.itemsize)
    block_bytes = min(max(n_lines * widened, 2 * BLOCK_BYTES) / _BLOCK_RANGE, BLOCK_BYTES)
    worthwhile = min(needs.worthwhile_rows, _BLOCK_RANGE * BLOCK_BYTES / line)
    if machine.has_device:  # Larger blocks, as long as there are some for each thread to decode.
        share = n_lines if rows.resident else n_lines / _BLOCK_RANGE
        worthwhile = max(worthwhile, min(DEVICE_TILE_VALUES / rows.shape[1], share))
    target = min(max(block_bytes / widened, worthwhile, _FEWEST_LINES), most / TASKS_FIRST)
    # Joining chunks must not cost the room for other tasks.
    cuts = _cuts(edges, max(int(target), 1), min(max(most // TASKS_FIRST, chunk_lines), most))
    longest, n_blocks = int((cuts[1:] - cuts[:-1]).max()), len(cuts) - 1
    each = task.bytes_for(longest)

    # Merging in a tree holds one more result for each level, so large results get fewer tasks.
    # Beyond a few levels, room for several tasks at once comes first.
    alone, shared = ((free - count * each) / 2 / max(needs.result, 1) for count in (1, TASKS_FIRST))
    levels = int(min(max(min(alone, _FEW_LEVELS), shared, 1), math.log2(MAX_TASKS)))
    levels = device.levels_within(levels, longest)
    tasks = n_blocks if in_graph else min(n_blocks, 2**levels)
    levels = min(levels, math.ceil(math.log2(tasks)))
    tree = needs.result * max(levels - 1, 0)

    # How many run at once, and how many threads each gets of those that would be idle.
    workers, threads, running = min(machine.threads, tasks), 1, 0
    if is_here:
        workers = max(min(workers, (free - tree) // each), 1)
        workers = device.workers_within(workers, longest, levels)
        per_thread = 2 * needs.result + needs.scratch + rows.chunk_bytes + 4 * BLOCK_BYTES
        affordable = max((free - tree) // workers - each, 0) // per_thread
        useful = int(longest * widened) // _BYTES_PER_THREAD
        threads = min(machine.threads // workers, 1 + affordable, 1 + useful)
        threads = 1 if device.room is not None else threads
        running = workers * (each + (threads - 1) * per_thread)

    # Of what is left, half may wait to be decoded. As much may wait to be written.
    spare = max(free - tree - (running if is_here else each), 0)
    ahead = min(spare // 2, _AHEAD_BYTES_PER_THREAD * (workers * threads if is_here else 1))
    own_replies = int(longest * line + rows.chunk_bytes // 2) * (workers if is_here else 1)
    running += ahead if rows.is_remote and is_here else 0

    def budget_for(lines: int) -> int:
        return held + max(needs.after, task.bytes_for(lines) if is_here else 0)

    needed, decoding_once = budget_for(fewest), budget_for(chunk_lines)
    return Partition(
        side=side,
        cuts=cuts,
        tasks=tasks,
        workers=workers,
        threads=threads,
        decodes=math.ceil(chunk_lines / most),
        in_graph=in_graph,
        room=own_replies + ahead,
        task_bytes=each,
        peak=held + max(tree + running, needs.after),
        budget=machine.budget,
        needed=needed,
        advised=decoding_once if decoding_once <= _ADVISED_WITHIN * needed else needed,
        lacking=0 if is_here else task.bytes_for(fewest) - free,
        device_peak=device.peak(workers if is_here else 1, longest, levels),
        device_room=machine.device_room or 0,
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
    long = np.flatnonzero(np.diff(cuts) > most)
    if long.size:  # Cut those at every edge, and what is still too long into equal slices.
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
    by_columns: bool = False,
) -> tuple[Partition, tuple[int, ...]]:
    """A pass that writes `output_bytes` for each row, and the shape of its output's chunks.

    Each block is exactly one output chunk, so no chunk can have two writers. `step` asks for the
    chunks of an output that exists, if memory allows them. If `by_columns` is allowed and decodes
    less, the blocks are of columns instead, and all the output is held in memory.
    """
    if not rows.shape[0]:
        raise InputError(f"{rows.name} has no rows (n_samples=0), so there is nothing to score.")
    width, shape, (k, features) = rows.shape[1], rows.sample_shape, model_shape
    model_bytes = FLOAT64_BYTES * (k + 2) * features  # The components, the mean and the scaling.
    # Threads that score dense rows share the model. Other tasks make copies of it.
    copies = 0 if machine.shares_memory and rows.density is None and width == features else 3
    tile = FLOAT64_BYTES * min(SCORING_TILE_VALUES, width * rows.shape[0])
    needs = Needs(
        result=_STATISTICS_BYTES + 2 * FLOAT64_BYTES * width,
        scratch=2 * tile + copies * model_bytes,  # A tile, and its reconstruction.
        output=output_bytes,
        shared=4 * model_bytes,  # As fitted, over the features in use, scaled, and in float32.
        worthwhile_rows=min(_ROWS_PER_COMPONENT * k, _WORTHWHILE_ROWS),
    )
    partition = divide(rows, machine, ROWS, needs)
    by_columns = by_columns and not machine.has_device
    columns = _columns_for_scoring(rows, machine, model_shape, partition) if by_columns else None
    if columns is not None:
        return columns, _chunk(shape, step or min(BLOCK_BYTES // output_bytes + 1, rows.shape[0]))
    if not partition.fits:
        raise partition.refusal(rows)
    sizes, counts = np.unique(np.diff(partition.cuts), return_counts=True)
    modest = int(BLOCK_BYTES / max(line_bytes(rows, ROWS), output_bytes))
    if step is None or step > max(sizes[-1], modest):
        step = int(sizes[(sizes * counts).argmax()])  # The size that most rows are read in.
        if len(partition.cuts) == 2 and len(shape) == 1:
            step = max(step, min(_ROOM_TO_APPEND, modest))
    chunk = _chunk(shape, step)
    cuts = output_cuts(shape, chunk)
    tasks = len(cuts) - 1 if partition.in_graph else min(len(cuts) - 1, MAX_TASKS)
    return replace(partition, cuts=cuts, tasks=tasks, workers=min(partition.workers, tasks)), chunk


def _columns_for_scoring(
    rows: Rows, machine: Machine, model_shape: tuple[int, ...], by_rows: Partition
) -> Partition | None:
    """None unless it does better than blocks of rows."""
    is_fine = by_rows.fits and by_rows.decodes <= _COLUMN_PASSES
    if is_fine or rows.resident or rows.is_reordered or len(rows.edges(COLUMNS)) == 2:
        return None
    (n_rows, width), (k, features) = rows.shape, model_shape
    scores = FLOAT64_BYTES * n_rows * (k + 3)  # With each row's squares and gaps.
    model_bytes = FLOAT64_BYTES * (k + 2) * features
    needs = Needs(
        result=scores,
        scratch=2 * FLOAT64_BYTES * SCORING_TILE_VALUES + 2 * scores,
        output=FLOAT64_BYTES * k,  # A block's part of the components.
        # The model and its summary, the scores, and the rows shown as read and as joined.
        shared=3 * model_bytes + 2 * scores + _ROWS_SHOWN * 2 * rows.dtype.itemsize * width,
        after=2 * scores + _BYTES_PER_LINE * n_rows,
    )
    columns = divide(rows, machine, COLUMNS, needs)
    decodes_less = not by_rows.fits or _COLUMN_PASSES * columns.decodes < by_rows.decodes
    return columns if columns.fits and decodes_less else None


def _chunk(shape: tuple[int, ...], step: int) -> tuple[int, ...]:
    """A box of about `step` rows: whole trailing axes, part of one, one position of the others."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= step)
    return (1,) * axis + (step // math.prod(shape[axis + 1 :]), *shape[axis + 1 :])


def output_cuts(shape: tuple[int, ...], chunk: tuple[int, ...]) -> np.ndarray:
    """The flat rows at which such boxes meet."""
    axis = next(i for i in range(len(shape)) if chunk[i + 1 :] == shape[i + 1 :])
    unit = math.prod(shape[axis + 1 :])
    before = np.arange(math.prod(shape[:axis])) * shape[axis]
    starts = unit * np.add.outer(before, np.arange(0, shape[axis], chunk[axis]))
    return np.append(starts, math.prod(shape))
