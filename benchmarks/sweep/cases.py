"""Draws an operation, an interface and a case."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.dataset import SPECTRA, Dataset
from benchmarks.options import PLAIN
from benchmarks.trial import Case

INTERFACES = {
    "fit": ("estimator", "jobs", "command line"),
    "partial_fit": ("estimator",),
    "merge": ("estimator", "command line"),
    "transform": ("estimator",),
    "inverse_transform": ("estimator",),
    "reconstruction_error": ("estimator",),
    "score_samples": ("estimator",),
    "project": ("jobs", "command line"),
    "reconstruct": ("jobs", "command line"),
    "update": ("jobs", "command line"),
}
MOST_CHUNKS = 500


@dataclass(frozen=True)
class Draw:
    """One line of the sweep."""

    operation: str
    interface: str
    case: Case


def draws(seed: int, count: int, max_bytes: float) -> Iterator[Draw]:
    """Each operation comes up before any comes again; `fit`, with most routes, comes four times."""
    rng = random.Random(seed)
    deck: list[str] = []
    for _ in range(count):
        if not deck:
            deck = [*INTERFACES, "fit", "fit", "fit"]
            rng.shuffle(deck)
        operation = deck.pop()
        interface = rng.choice(INTERFACES[operation])
        option = rng.choice(_options(operation, interface)) if rng.random() < 0.5 else PLAIN
        dataset = _dataset(rng, max_bytes, gaps=option in ("drop", "mean"))
        lazy = interface == "estimator" and operation != "partial_fit"
        containers = ["numpy", "path", "zarr", "dask"] if lazy else ["path"]
        container = rng.choice(["numpy", "path"] if operation == "partial_fit" else containers)
        k = _components(rng, dataset, option, keep_all=operation != "score_samples")
        yield Draw(operation, interface, Case(dataset, k, container, option))


def _options(operation: str, interface: str) -> list[str]:
    """The options that have a meaning for the operation and can be given through the interface."""
    names = ["whiten", "standardize", "memory"]
    if interface != "command line":
        names += ["uncentred", "columns", "feature_weights"]
    if operation in ("fit", "partial_fit"):
        names += ["half_life", "drop"] + ["sample_weight"] * (interface == "estimator")
    return names + ["mean"] * (operation == "fit")


def _log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def _dataset(rng: random.Random, max_bytes: float, gaps: bool) -> Dataset:
    dtype = rng.choice(["float16", "float32", "float64"] + ["uint8"] * (not gaps))
    # Narrow types are counted as the float32 that every contender turns them into.
    values = max_bytes / max(np.dtype(dtype).itemsize, 4)
    features = _log_uniform(rng, 3, min(100_000, values / 100))
    most_rows = min(10_000_000, values / features)
    # The larger of two draws, or most cases would time nothing but overhead.
    rows = max(_log_uniform(rng, 100, most_rows) for _ in range(2))
    chunks = rng.choice(
        [
            (max(10, rows // MOST_CHUNKS), features),
            (max(10, rows // 8), features),
            (rows, features),
            (rows, max(1, features // 8)),
        ]
    )
    return Dataset(
        rows,
        features,
        chunks,
        dtype,
        values="gaps" if gaps else rng.choice(SPECTRA),
        codec=rng.choice(["none", "zstd", "blosc", "shards"]),
        order=rng.choice("CF"),
        seed=rng.randrange(2**31),
    )


def _components(rng: random.Random, dataset: Dataset, option: str, keep_all: bool) -> int:
    features = dataset.features - (option == "columns") * (dataset.features // 3)
    # Dropped, appended or split rows must leave enough for every component to carry signal.
    most = min(features - (not keep_all), dataset.rows // 2 - 10)
    return most if rng.random() < 0.15 else _log_uniform(rng, 1, most)
