"""Reducing all blocks to one result, as a Dask graph whose results merge in a fixed tree.

The tree depends on the number of tasks alone, so results are the same to the bit however many
workers run it. It is run in rounds of a few seconds. Between rounds, what is done is a handful of
whole subtrees, which is all that a checkpoint has to hold.
"""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise, zip_longest
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from streampca.core.blocks import ROWS, Block
from streampca.core.devices import Device
from streampca.core.threads import allowing, one_blas_thread
from streampca.engine import heap
from streampca.engine.machine import Machine
from streampca.engine.partition import Partition
from streampca.sources.receipt import Receipt
from streampca.sources.rows import Rows
from streampca.transfers import Transfers

log = logging.getLogger("streampca")

#: Long enough that workers seldom wait at the end of a round, and short enough to lose in a kill.
ROUND_SECONDS = 1.5
# The most of a job's time that saving checkpoints may take.
_CHECKPOINT_SHARE = 0.02
# Tasks for each worker in a round, at least, so that the last of them leaves the others idle only
# for a small share of it.
_TASKS_PER_WORKER = 8
# Each trip to a remote scheduler idles a worker, so there up to this many tasks go as one, as long
# as each worker still gets the second number.
_MOST_FUSED, _FUSED_PER_WORKER = 8, 3

Result = TypeVar("Result")
#: The first and the last task of a subtree, as in a slice.
Span = tuple[int, int]
#: Blocks that stay in memory between passes, by their side, start and stop.
Kept = dict[tuple[int, int, int], tuple[Block, Receipt]]


@dataclass(frozen=True)
class Reduction(Generic[Result]):
    """`combine` of `chunk(block, start)` over all blocks, in order."""

    name: str | None  # In progress reports; None for work too short to report.
    chunk: Callable[[Block, int], Result]
    combine: Callable[[Result, Result], Result]
    # Names its checkpoints, and must differ whenever its result may. None: it saves none.
    key: Any = None
    on_device: bool = False  # Whether it gets its blocks on the machine's device.


class Checkpoints(Protocol):
    def load(self, key: Any) -> Any: ...
    def save(self, key: Any, state: Any) -> None: ...


@dataclass(frozen=True)
class _Work:
    """What the tasks of a pass do. Each result travels with the receipt of its reads."""

    reduction: Reduction[Any]
    rows: Rows | None  # None if Dask gives the blocks.
    side: int
    threads: int
    tolerant: bool
    kept: Kept
    keep: bool
    room: int
    placing: Callable[[], Device] | None
    transfers: Transfers | None = None  # Of the whole pass, if its tasks run in this process.

    def subtree(self, tasks: list[list[int]], given: Block = None) -> tuple[Any, Receipt]:
        """Some tasks, each given by its cuts, merged just as separate ones would have been."""
        if self.transfers is None:
            with closing(self.transfers_for(tasks, 1)) as transfers:
                result = replace(self, transfers=transfers).subtree(tasks, given)
                transfers.finish_writes()
            return result
        with one_blas_thread:
            if len(tasks) == 1:
                return self.task(tasks[0], given)
            middle = _middle(0, len(tasks))
            return self._combine(self.subtree(tasks[:middle]), self.subtree(tasks[middle:]))

    def transfers_for(self, tasks: list[list[int]], workers: int) -> Transfers:
        """For the blocks of some tasks, in the order in which so many workers come to them."""
        if self.rows is None or not self.rows.is_remote:
            return Transfers((), lambda _: [], self.room)
        blocks = [
            block
            for first in range(0, len(tasks), workers)
            for side_by_side in zip_longest(*map(pairwise, tasks[first : first + workers]))
            for block in side_by_side
            if block and (self.side, *block) not in self.kept
        ]
        rows, side = self.rows, self.side
        return Transfers(blocks, lambda block: rows.requests(side, *block), self.room)

    def task(self, cuts: list[int], given: Block = None) -> tuple[Any, Receipt]:
        assert self.transfers is not None
        with allowing(self.threads), self.transfers.writing():
            results = (self._chunk(start, stop, given) for start, stop in pairwise(cuts))
            return reduce(self._combine, results)

    def merge(self, left: Any, right: Any) -> tuple[Any, Receipt]:
        with one_blas_thread:
            return self._combine(left, right)

    def _combine(self, left: Any, right: Any) -> tuple[Any, Receipt]:
        return self.reduction.combine(left[0], right[0]), left[1].merge(right[1])

    def _chunk(self, start: int, stop: int, block: Block) -> tuple[Any, Receipt]:
        key, receipt = (self.side, start, stop), Receipt(self.tolerant)
        if block is None and key in self.kept:
            block, receipt = self.kept.pop(key)
        elif block is None:
            assert self.rows is not None and self.transfers is not None
            with self.transfers.reading((start, stop)):
                block = self.rows.read(self.side, start, stop, receipt)
        if self.placing is not None:
            block = self.placing().put(block)
        if self.keep:
            self.kept[key] = block, receipt
        return self.reduction.chunk(block, start), receipt


@dataclass
class Runner:
    """Runs the passes of one job over one set of rows."""

    rows: Rows
    machine: Machine
    checkpoints: Checkpoints | None = None
    is_checked: bool = True  # Whether the rows' record will be checked before a commit.
    kept: Kept = field(default_factory=dict)
    # What a sample has asked for ahead, for the pass over this partition that is likely to follow.
    # That pass takes it over, or else `close` calls it off.
    _begun: tuple[Partition, Transfers] | None = None
    _saving_seconds: float = 0.0  # What a checkpoint is expected to take.

    def reduce(
        self, reduction: Reduction[Result], partition: Partition, keep: bool = False
    ) -> Result:
        """One pass. `keep` leaves the blocks in memory for the next."""
        checkpoints = None if reduction.key is None else self.checkpoints
        key = (reduction.key, partition.side, partition.tasks, partition.cuts)
        began = time.monotonic()
        saved = checkpoints.load(key) if checkpoints else None
        # In an object store even a look takes a while, and saving will take no less.
        self._saving_seconds = max(self._saving_seconds, 0 if saved else time.monotonic() - began)
        done: dict[Span, Any] = {(first, last): value for first, last, value in saved or ()}
        work = self._work(reduction, partition, keep, _reached(done))

        def save(done: dict[Span, Any]) -> None:
            if work.transfers is not None:
                work.transfers.finish_writes()
            assert checkpoints is not None
            checkpoints.save(key, [(*span, value) for span, value in done.items()])

        try:
            result, receipt = self._run(work, partition, done, save if checkpoints else None)
            if work.transfers is not None:
                work.transfers.finish_writes()
        finally:
            if work.transfers is not None:
                work.transfers.close()
        self.rows.receipt.absorb(receipt, self.rows.name)
        return result

    def sample(self, reduction: Reduction[Result], partition: Partition, n_blocks: int) -> Result:
        """Of the first blocks alone. They are kept, so that none is read twice."""
        work = self._work(reduction, partition, True, 0)
        first_blocks = replace(partition, cuts=partition.cuts[: n_blocks + 1], tasks=n_blocks)
        self._begun = None if work.transfers is None else (partition, work.transfers)
        return self._run(work, first_blocks, {}, None)[0]

    def close(self) -> None:
        """Let go of the blocks that were kept, and of the replies that wait."""
        self.kept.clear()
        self._forget_replies()

    def _forget_replies(self) -> None:
        if self._begun is not None:
            self._begun[1].close()
        self._begun = None

    def _work(
        self, reduction: Reduction[Any], partition: Partition, keep: bool, first_task: int
    ) -> _Work:
        rows, is_here = self.rows, self.machine.shares_memory
        work = _Work(
            reduction,
            rows=None if partition.in_graph else rows,
            side=partition.side,
            threads=partition.threads,
            tolerant=self.is_checked and rows.is_trackable,
            kept=self.kept,
            keep=keep and is_here,
            room=partition.room,
            placing=self.machine.placing if reduction.on_device else None,
        )
        if not is_here:
            return work
        if self._begun and self._begun[0].has_blocks_of(partition) and not first_task:
            transfers, self._begun = self._begun[1], None
            return replace(work, transfers=transfers)
        self._forget_replies()
        tasks = partition.cuts_of(first_task, partition.tasks) if rows.is_remote else []
        return replace(work, transfers=work.transfers_for(tasks, partition.workers))

    def _run(
        self,
        work: _Work,
        partition: Partition,
        done: dict[Span, Any],
        save: Callable[[dict[Span, Any]], None] | None,
    ) -> tuple[Any, Receipt]:
        name, n_tasks, reached = work.reduction.name, partition.tasks, _reached(done)
        if n_tasks == 1 and self.machine.shares_memory and not partition.in_graph:
            return work.task(partition.cuts.tolist())  # A graph would take longer.
        if reached:
            log.info("%s: resuming from %d%%", name, 100 * reached // n_tasks)
        # Rounds would compute again whatever the blocks of a Dask array have in common.
        fewest = n_tasks if partition.in_graph else _TASKS_PER_WORKER * partition.workers
        size, unsaved_seconds = fewest, 0.0
        while reached < n_tasks:
            report_progress(name, reached, n_tasks)
            goal = reached + size if n_tasks - reached - size >= fewest else n_tasks
            began = time.monotonic()
            done = self._round(work, partition, done, goal)
            seconds = max(time.monotonic() - began, 1e-3)
            size = max(fewest, int((goal - reached) * ROUND_SECONDS / seconds))
            reached, unsaved_seconds = goal, unsaved_seconds + seconds
            if seconds > ROUND_SECONDS / 3:  # Then it costs next to nothing.
                heap.trim()
            is_due = unsaved_seconds > max(
                ROUND_SECONDS / 3, self._saving_seconds / _CHECKPOINT_SHARE
            )
            if save and is_due:
                began = time.monotonic()
                save(done)
                unsaved_seconds, self._saving_seconds = 0.0, time.monotonic() - began
        report_progress(name, n_tasks, n_tasks)
        return done[0, n_tasks]

    def _round(
        self, work: _Work, partition: Partition, done: dict[Span, Any], goal: int
    ) -> dict[Span, Any]:
        """Extend the finished subtrees to cover the first `goal` tasks."""
        name = f"streampca-{uuid.uuid4().hex}"
        graph: dict[Any, Any] = {}
        given = self._add_lazy_blocks(partition, graph) if partition.in_graph else {}
        reached, fused = _reached(done), 1
        if not (self.machine.shares_memory or partition.in_graph):
            per_worker = (goal - reached) // partition.workers
            fused = min(max(per_worker // _FUSED_PER_WORKER, 1), _MOST_FUSED)
            if self.rows.is_remote:  # A worker reads ahead only within what it gets as one.
                fused = max(per_worker, 1)
        merge = replace(work, rows=None, kept={}, transfers=None).merge

        def add(first: int, last: int) -> tuple[Any, ...]:
            if (first, last) in done:
                node: tuple[Any, ...] = (partial(_constant, done[first, last]),)
            elif last - first <= fused and first >= reached:
                task = self._subtree(work, partition, first, last)
                node = (task, given[first]) if first in given else (task,)
            else:
                middle = _middle(first, last)
                node = (partial(merge), add(first, middle), add(middle, last))
            graph[name, first, last] = node
            return name, first, last

        spans = list(_subtrees(0, partition.tasks, goal))
        fresh = [span for span in spans if span not in done]
        roots = [add(*span) for span in fresh]
        self.machine.own_device.wait()  # The caller and the threads may use other CUDA streams.
        results = self.machine.compute(graph, roots, partition.workers, not partition.in_graph)
        self.machine.own_device.wait()
        graph.clear()  # `add` refers to itself, so it would hold the results until a collection.
        values = done | dict(zip(fresh, results, strict=True))
        return {span: values[span] for span in spans}

    def _subtree(self, work: _Work, partition: Partition, first: int, last: int) -> Any:
        """Each task carries its work, which as a node of its own would draw all to one worker."""
        tasks = partition.cuts_of(first, last)
        if work.rows is not None and partition.side == ROWS and not self.machine.shares_memory:
            work = replace(work, rows=work.rows.narrowed(tasks[0][0], tasks[-1][-1]))
        return partial(work.subtree, tasks)

    def _add_lazy_blocks(self, partition: Partition, graph: dict[Any, Any]) -> dict[int, Any]:
        """Add a Dask array's own graph, and return the key of each block not kept in memory."""
        side, cuts = partition.side, partition.cuts.tolist()
        whole = np.union1d(cuts, [self.rows.shape[side]])
        blocks = self.rows.lazy(side, whole).to_delayed().ravel()
        graph.update(blocks[0].__dask_graph__())
        spans = enumerate(pairwise(cuts))
        return {i: blocks[i].key for i, (a, b) in spans if (side, a, b) not in self.kept}


def _reached(done: dict[Span, Any]) -> int:
    return max((last for _, last in done), default=0)


def _constant(value: Any) -> Any:
    return value


def _middle(first: int, last: int) -> int:
    """The left subtree is the largest power of two that leaves something for the right."""
    return first + 2 ** ((last - first - 1).bit_length() - 1)


def _subtrees(first: int, last: int, goal: int) -> Iterator[Span]:
    """The largest subtrees of `first:last` that lie within the first `goal` tasks."""
    if last <= goal:
        yield first, last
    elif first < goal:
        middle = _middle(first, last)
        yield from _subtrees(first, middle, goal)
        yield from _subtrees(middle, last, goal)


def report_progress(name: str | None, done: int, total: int) -> None:
    if name:
        log.info("%s: %d%%", name, 100 * done // total, extra={"progress": (name, done, total)})
