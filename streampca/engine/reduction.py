"""One pass over the data as a Dask graph: tasks fold blocks, and results merge in a fixed tree.

The tree depends on the number of tasks alone, so results are the same to the bit however many
workers run it. It is run in rounds of a few seconds. Between rounds, what is done is a handful of
whole subtrees, which is all that a checkpoint has to hold.
"""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from streampca.core.blocks import Block
from streampca.core.threads import allowing, one_blas_thread
from streampca.engine.machine import Machine
from streampca.engine.partition import Partition
from streampca.sources.receipt import Receipt
from streampca.sources.rows import Rows

log = logging.getLogger("streampca")

ROUND_SECONDS = 1.5
# The most of a job's time that saving checkpoints may take.
_CHECKPOINT_SHARE = 0.02

Work = Callable[[Block, int], Any]
Merge = Callable[[Any, Any], Any]
Span = tuple[int, int]
#: Blocks that stay in memory between passes, by their side, start and stop.
Kept = dict[tuple[int, int, int], tuple[Block, Receipt]]


class Checkpoints(Protocol):
    def load(self, key: str) -> Any: ...
    def save(self, key: str, state: Any) -> None: ...


@dataclass
class _Job:
    """What every task of a pass shares. Each result travels with the receipt of its reads."""

    rows: Rows | None  # None if Dask gives the blocks.
    side: int
    threads: int
    work: Work
    merge: Merge
    kept: Kept
    keep: bool
    tolerant: bool

    def fold(self, cuts: list[int], given: Block = None) -> tuple[Any, Receipt]:
        with allowing(self.threads):
            results = (self._block(a, b, given) for a, b in pairwise(cuts))
            return reduce(partial(_merge_both, self.merge), results)

    def _block(self, start: int, stop: int, block: Block) -> tuple[Any, Receipt]:
        key, receipt = (self.side, start, stop), Receipt(self.tolerant)
        if block is None and key in self.kept:
            block, receipt = self.kept.pop(key)
        elif block is None:
            assert self.rows is not None
            block = self.rows.read(self.side, start, stop, receipt)
        if self.keep:
            self.kept[key] = block, receipt
        return self.work(block, start), receipt


def _task(leaves: list[list[int]], job: _Job, given: Block = None) -> Any:
    """A subtree, merged just as separate tasks would have merged it."""
    with one_blas_thread:
        if len(leaves) == 1:
            return job.fold(leaves[0], given)
        middle = _middle(0, len(leaves))
        return _merge_both(job.merge, _task(leaves[:middle], job), _task(leaves[middle:], job))


def _merge(merge: Merge, left: Any, right: Any) -> Any:
    with one_blas_thread:
        return _merge_both(merge, left, right)


def _merge_both(merge: Merge, left: Any, right: Any) -> tuple[Any, Receipt]:
    return merge(left[0], right[0]), left[1].merge(right[1])


def _constant(value: Any) -> Any:
    return value


@dataclass
class Runner:
    """Runs the passes of one job over one set of rows."""

    rows: Rows
    machine: Machine
    checkpoints: Checkpoints | None = None
    kept: Kept = field(default_factory=dict)

    def fold(
        self,
        partition: Partition,
        work: Work,
        merge: Merge,
        *,
        label: str | None = None,
        key: str | None = None,
        keep: bool = False,
    ) -> Any:
        """`merge` of `work(block, start)` over all blocks, in order.

        `label` names the pass in progress reports. `key` names its result in checkpoints, and must
        differ whenever the result may. `keep` leaves the blocks in memory for the next pass.
        """
        result, receipt = self._fold(partition, work, merge, label, key, keep)
        if (
            partition.cuts[-1] == self.rows.shape[partition.side]
        ):  # Not a sample of the first blocks.
            self.rows.receipt.absorb(receipt, self.rows.name)
        return result

    def _fold(
        self,
        partition: Partition,
        work: Work,
        merge: Merge,
        label: str | None,
        key: str | None,
        keep: bool,
    ) -> Any:
        rows, shared = self.rows, self.machine.shares_memory
        job = _Job(
            rows=None if partition.in_graph else rows,
            side=partition.side,
            threads=partition.threads,
            work=work,
            merge=merge,
            kept=self.kept,
            keep=keep and shared,
            tolerant=rows.is_trackable,  # Their record will be checked before the commit.
        )
        if partition.tasks == 1 and not partition.in_graph and (shared or rows.resident):
            return job.fold(partition.cuts.tolist())  # A graph would take longer than the work.

        checkpoints, name, saved = self.checkpoints if key else None, "", None
        if checkpoints:
            name = f"{key} {partition.side} {partition.tasks} {np.diff(partition.cuts).tolist()}"
            saved = checkpoints.load(name)
        done: dict[Span, Any] = {(a, b): value for a, b, value in saved or ()}
        total, reached = partition.tasks, max((b for _, b in done), default=0)
        if reached:
            log.info("%s: resuming from %d%%", label, 100 * reached // total)
        # Rounds would compute again whatever a lazy array's blocks have in common.
        in_rounds = not partition.in_graph and (checkpoints or log.isEnabledFor(logging.INFO))
        least = 8 * partition.workers
        size, unsaved, save_cost = least if in_rounds else total, 0.0, 0.0
        while reached < total:
            _progress(label, reached, total)
            began, goal = time.monotonic(), reached + size
            goal = total if total - goal < least else goal
            done = self._round(partition, job, done, goal)
            took = time.monotonic() - began
            size = max(least, int((goal - reached) * ROUND_SECONDS / max(took, 1e-3)))
            reached, unsaved = goal, unsaved + took
            if checkpoints and unsaved > max(ROUND_SECONDS / 3, save_cost / _CHECKPOINT_SHARE):
                began = time.monotonic()
                checkpoints.save(name, [(*span, value) for span, value in done.items()])
                unsaved, save_cost = 0.0, time.monotonic() - began
        _progress(label, total, total)
        return done[0, total]

    def _round(
        self, partition: Partition, job: _Job, done: dict[Span, Any], goal: int
    ) -> dict[Span, Any]:
        """Extend the finished subtrees to cover the first `goal` tasks."""
        name, cuts = f"streampca-{uuid.uuid4().hex}", partition.cuts
        # Each task carries the job. As a node of its own it would draw all tasks to one worker.
        graph: dict[Any, Any] = {}
        lazy = self._lazy_blocks(partition, graph) if partition.in_graph else {}

        def task(first: int, last: int) -> tuple[Any, ...]:
            bounds = [i * (len(cuts) - 1) // partition.tasks for i in range(first, last + 1)]
            leaves = [cuts[low : high + 1].tolist() for low, high in pairwise(bounds)]
            own = job
            if job.rows is not None and not partition.side and not self.machine.shares_memory:
                own = replace(job, rows=job.rows.narrowed(leaves[0][0], leaves[-1][-1]))
            return partial(_task, leaves, own), *([lazy[first]] if first in lazy else [])

        # Each trip to a remote scheduler idles a worker, so there one task takes several leaves.
        reached, fused = max((last for _, last in done), default=0), 1
        if not (self.machine.shares_memory or partition.in_graph):
            fused = min(max((goal - reached) // (3 * partition.workers), 1), 8)
        spans = list(_subtrees(0, partition.tasks, goal))
        fresh = [span for span in spans if span not in done]
        keys, pending = [(name, *span) for span in fresh], list(fresh)
        while pending:
            first, last = span = pending.pop()
            if span in done:
                graph[name, *span] = (partial(_constant, done[span]),)
            elif last - first <= fused and first >= reached:
                graph[name, *span] = task(first, last)
            else:
                pending += (halves := [(first, middle := _middle(first, last)), (middle, last)])
                graph[name, *span] = (
                    partial(_merge, job.merge),
                    *((name, *half) for half in halves),
                )
        values = done | dict(zip(fresh, self._compute(graph, keys, partition.workers), strict=True))
        return {span: values[span] for span in spans}

    def _lazy_blocks(self, partition: Partition, graph: dict[Any, Any]) -> dict[int, Any]:
        """Add a Dask array's own graph, and return the key of each block not kept in memory."""
        side, cuts = partition.side, partition.cuts.tolist()
        whole = np.union1d(cuts, [self.rows.shape[side]])
        blocks = self.rows.lazy(side, whole).to_delayed().ravel()
        graph.update(blocks[0].__dask_graph__())
        spans = enumerate(pairwise(cuts))
        return {i: blocks[i].key for i, (a, b) in spans if (side, a, b) not in self.kept}

    def _compute(self, graph: dict[Any, Any], keys: list[Any], workers: int) -> Any:
        if self.machine.get is not None:
            return self.machine.get(graph, keys)
        import dask.threaded

        # With a pool of our own, no task is still writing once a failure is reported.
        with one_blas_thread, ThreadPoolExecutor(workers) as pool:
            return dask.threaded.get(graph, keys, pool=pool)


def _middle(first: int, last: int) -> int:
    return first + 2 ** ((last - first - 1).bit_length() - 1)


def _subtrees(first: int, last: int, goal: int) -> Iterator[Span]:
    """The largest subtrees of `first:last` that lie within the first `goal` tasks."""
    if last <= goal:
        yield first, last
    elif first < goal:
        yield from _subtrees(first, middle := _middle(first, last), goal)
        yield from _subtrees(middle, last, goal)


def _progress(label: str | None, done: int, total: int) -> None:
    if label:
        log.info("%s: %d%%", label, 100 * done // total, extra={"progress": (label, done, total)})
