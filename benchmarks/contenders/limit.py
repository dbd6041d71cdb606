"""The least that any fit must do: decode the data once and multiply it once, each timed alone."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import formats
from benchmarks.dataset import cuts
from benchmarks.trial import Trial

TILE_ROWS = 4096
WIDEST_SCATTER = 4096


def on_every_core(trial: Trial, work: Callable[[Any], object], items: Iterable[Any]) -> None:
    """Time the work on all the items."""
    from threadpoolctl import threadpool_limits

    def discard(item: Any) -> None:
        work(item)

    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool, trial.timed():
        list(pool.map(discard, items))


def read(trial: Trial) -> None:
    """Decode every chunk through the format's own library, and keep none."""
    dataset = trial.case.dataset
    if trial.case.container == "dask":
        x = trial.source()
        with trial.timed():
            x.map_blocks(lambda block: block[:1, :1].copy(), chunks=(1, 1), dtype=x.dtype).compute()
    elif trial.case.container != "numpy":
        on_every_core(
            trial, formats.reader(dataset, trial.path), list(dataset.regions()) * dataset.repeats
        )


def product(trial: Trial, symmetric: bool = True) -> None:
    """X'X; or, where that is too wide or not needed, a product with k vectors and back."""
    dataset = trial.case.dataset
    height = min(TILE_ROWS, dataset.rows, max(2**24 // dataset.features, 1))
    tile = np.ones((height, dataset.features), np.result_type(dataset.dtype, np.float32))
    vectors = np.ones((dataset.features, trial.case.k), tile.dtype)

    def multiply(rows: slice) -> np.ndarray:
        y = tile[: rows.stop - rows.start]
        return y.T @ (y if symmetric and dataset.features <= WIDEST_SCATTER else y @ vectors)

    on_every_core(trial, multiply, cuts(dataset.rows, height) * dataset.repeats)


def read_and_product(trial: Trial, symmetric: bool = True) -> None:
    """The two, one after the other."""
    read(trial)
    product(trial, symmetric)
