"""Applying a function to every block of rows: at once in memory, or as a lazy Dask array."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import add
from typing import Any

import numpy as np

from streampca.core import kernels, threads
from streampca.core.blocks import COLUMNS, Block
from streampca.core.devices import to_host
from streampca.core.scoring import Scorer, in_pieces
from streampca.engine.by_columns import ColumnScorer
from streampca.engine.machine import Machine
from streampca.engine.partition import Partition, divide_for_output
from streampca.engine.plan import check_device
from streampca.engine.reduction import Reduction, Runner, report_progress
from streampca.sources.formats.arrays import as_block
from streampca.sources.rows import Rows

# The results of a run of blocks: enough that workers seldom wait for each other at its end.
_RUN_BYTES = 2**25

RowFunction = Callable[[Block, int], np.ndarray]
#: A method of the scorer that gives something for each row of a block.
PerRow = Callable[[Scorer, Block, int], np.ndarray]


def map_rows(rows: Rows, scorer: Scorer, method: PerRow, machine: Machine) -> Any:
    """`method` for all rows, shaped as the sample axes and then as it shapes a row's result."""
    function, model_shape = partial(method, scorer), scorer.model.components.shape
    machine = machine.for_rows(rows)
    check_device(scorer.options, machine)
    empty = function(np.empty((0, rows.shape[1]), rows.dtype), 0)
    tail, shape = empty.shape[1:], rows.sample_shape
    if not rows.shape[0]:
        return rows.device.put(empty.reshape(*shape, *tail))
    by_columns = method is not Scorer.reconstruct and scorer.options.allows_column_blocks
    partition, chunk = divide_for_output(
        rows, machine, model_shape, 8 * int(np.prod(tail)), by_columns=by_columns
    )
    if rows.resident:
        device, xp = rows.device, rows.device.xp
        dtype = device.put(empty).dtype
        result = xp.empty((rows.shape[0], *tail), dtype=dtype, device=device.handle)

        def write(span: tuple[int, int]) -> None:
            result[slice(*span), ...] = device.put(function(rows.read(0, *span), span[0]))

        # In memory, a graph would often take longer than the work.
        with rows.placing_errors(), threads.allowing(partition.workers):
            threads.each(write, list(pairwise(partition.cuts.tolist())))
        return xp.reshape(result, (*shape, *tail))

    import dask
    import dask.array as da

    if partition.side == COLUMNS:  # One task, whose passes use the cores of its machine.
        task = partial(_by_columns, rows, scorer, method, machine.here, partition)
        whole = dask.delayed(task, name=_name(), traverse=False)(dask_key_name=_name())
        return da.from_delayed(whole, (rows.shape[0], *tail), empty.dtype).reshape(*shape, *tail)
    function = partial(_piecewise, function, model_shape)
    if partition.in_graph:
        flat = map_dask(rows.lazy(0, partition.cuts), function, empty)
        return flat.reshape(*shape, *tail)
    chunks = da.core.normalize_chunks((*chunk, *tail), (*shape, *tail))
    work = partial(_read_and_apply, function, chunk, partition.threads, partition.room)
    # As a node of its own, the snapshot goes once to each worker, and not with each task.
    shared = dask.delayed(rows, name=_name(), traverse=False)
    meta = np.empty((0,) * len(chunks), empty.dtype)
    return da.map_blocks(work, shared, chunks=chunks, meta=meta, name=_name())


def _by_columns(
    rows: Rows, scorer: Scorer, method: PerRow, machine: Machine, partition: Partition
) -> np.ndarray:
    with rows.placing_errors():
        of_all_rows = ColumnScorer(scorer, Runner(rows, machine, is_checked=False), partition)
        return method(of_all_rows, np.empty((0, 0), rows.dtype), 0)


def _piecewise(
    function: RowFunction, model_shape: tuple[int, ...], block: Block, start: int
) -> np.ndarray:
    return kernels.join(in_pieces(function, model_shape, block, start), 0)


def in_turn(
    rows: Rows, scorer: Scorer, method: PerRow, machine: Machine
) -> Iterator[tuple[Rows, np.ndarray]]:
    """Successive runs of the rows, each with its results. Only one run's are in memory."""
    machine, model_shape = machine.for_rows(rows), scorer.model.components.shape
    row_bytes, by_columns = 8 * model_shape[0], scorer.options.allows_column_blocks
    partition, _ = divide_for_output(rows, machine, model_shape, row_bytes, None, by_columns)
    if partition.side == COLUMNS:
        with rows.placing_errors():
            of_all_rows = ColumnScorer(scorer, Runner(rows, machine), partition)
            yield rows, method(of_all_rows, np.empty((0, 0), rows.dtype), 0)
        return

    function = partial(_piecewise, partial(method, scorer), model_shape)
    reduction = Reduction(None, partial(_listed, function), add)
    cuts, workers = partition.cuts, partition.workers
    n_blocks = workers * max(_RUN_BYTES // (workers * row_bytes * int(np.diff(cuts).max())), 1)
    for first in range(0, len(cuts) - 1, n_blocks):
        report_progress("score", first, len(cuts) - 1)
        own = cuts[first : first + n_blocks + 1]
        run = rows.take([(int(own[0]), int(own[-1]))])
        of_run = replace(partition, cuts=own - own[0], tasks=len(own) - 1)
        with run.placing_errors():
            results = Runner(run, machine).reduce(reduction, of_run)
        yield run, np.concatenate(results)
    report_progress("score", len(cuts) - 1, len(cuts) - 1)


def _listed(function: RowFunction, block: Block, start: int) -> list[np.ndarray]:
    return [to_host(function(block, start))]


def mean_of_rows(rows: Rows, scorer: Scorer, method: PerRow, machine: Machine) -> float:
    """The mean of `method`'s values that are not NaN, within the budget."""
    machine = machine.for_rows(rows)
    model_shape, by_columns = scorer.model.components.shape, scorer.options.allows_column_blocks
    partition, _ = divide_for_output(rows, machine, model_shape, 8, None, by_columns)
    if partition.side == COLUMNS:
        return float(np.nanmean(_by_columns(rows, scorer, method, machine, partition)))
    with rows.placing_errors():
        total, count = Runner(rows, machine).reduce(
            Reduction(None, partial(_sum, partial(method, scorer)), np.add), partition
        )
    return float(total / count) if count else np.nan


def _sum(function: RowFunction, block: Block, start: int) -> np.ndarray:
    values = function(block, start)
    return np.array([np.nansum(values), np.count_nonzero(~np.isnan(values))])


def map_dask(array: Any, function: RowFunction, empty: np.ndarray) -> Any:
    """The same for a 2-D Dask array, whose number of rows may be unknown."""
    array = array if array.numblocks[1] == 1 else array.rechunk({1: -1})
    starts = np.nan_to_num(np.cumsum([0, *array.chunks[0]])).astype(np.int64)
    return array.map_blocks(
        partial(_apply, function, starts),
        chunks=(array.chunks[0], *empty.shape[1:]),
        drop_axis=[] if empty.ndim == 2 else 1,
        meta=empty,
        name=_name(),
    )


def _name() -> str:
    # Naming the layer spares Dask from hashing the model and the source.
    return f"streampca-{uuid.uuid4().hex}"


def _apply(
    function: RowFunction, starts: np.ndarray, block: Any, block_id: Any = None
) -> np.ndarray:
    with threads.one_blas_thread:
        return function(as_block(block), int(starts[block_id[0]]))


def _read_and_apply(
    function: RowFunction,
    chunk: tuple[int, ...],
    allowed: int,
    room: int,
    rows: Rows,
    block_id: Any = None,
) -> np.ndarray:
    shape = rows.sample_shape
    corner = [index * size for index, size in zip(block_id, chunk, strict=False)]
    box = [min(size, length - at) for size, length, at in zip(chunk, shape, corner, strict=True)]
    start = int(np.ravel_multi_index(corner, shape))
    with threads.one_blas_thread, threads.allowing(allowed), rows.placing_errors():
        [block] = rows.blocks([(start, start + int(np.prod(box)))], room)
        result = function(block, start)
    return result.reshape(*box, *result.shape[1:])
