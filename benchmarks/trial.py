"""The terms of one timed run: the case, what a contender is handed, and what it is."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import far_store, formats, options
from benchmarks.dataset import Dataset


@dataclass(frozen=True)
class Case:
    """A PCA to compute."""

    dataset: Dataset
    k: int | float  # a count, or a share of the variance
    container: str = "path"  # how the caller holds the data; or "zarr", "dask", "numpy", "s3"
    option: str = options.PLAIN

    def tiny(self) -> "Case":
        """The miniature that warms up a contender."""
        return replace(self, dataset=self.dataset.tiny(), k=min(self.k, 8))


@dataclass
class Trial:
    """A case with its stored data, an empty directory for outputs, and a stopwatch."""

    case: Case
    path: Path
    scratch: Path
    seconds: float = 0.0

    @contextmanager
    def timed(self, calls: int = 1) -> Iterator[None]:
        """Add the time spent inside, divided by `calls`. Whatever is outside is free."""
        os.sync()  # Or the first to flush a file would wait for the data that was just generated.
        start = time.perf_counter()
        yield
        self.seconds += (time.perf_counter() - start) / calls

    def place(self, path: Path) -> str:
        """A path in the cache, or its URL if the case is in the object store."""
        if self.case.container != "s3":
            return str(path)
        return f"s3://{far_store.BUCKET}/{path.relative_to(self.scratch.parent)}"

    def source(self) -> Any:
        """The data in the case's container."""
        if self.case.container in ("path", "s3"):
            return self.place(self.path)
        if self.case.container == "numpy":
            return np.asarray(self.load(), order=self.case.dataset.order)

        import dask.array as da
        import zarr

        array = zarr.open_array(self.path, mode="r")
        return da.from_zarr(array) if self.case.container == "dask" else array

    def load(self) -> np.ndarray:
        """The data in memory."""
        return formats.load(self.case.dataset, self.path)


# Does its work under `trial.timed()`, and returns the kept variances if it finds any.
Contender = Callable[[Trial], np.ndarray | None]


def attempt(contender: Contender, case: Case, cache: Path) -> tuple[float, np.ndarray | None]:
    """Run a contender once in this process, and return its seconds and variances."""
    path = formats.stored(case.dataset, cache)
    with tempfile.TemporaryDirectory(dir=cache, prefix="scratch-") as scratch:
        trial = Trial(case, path, Path(scratch))
        variances = contender(trial)
    return trial.seconds, None if variances is None else np.asarray(variances, np.float64)
