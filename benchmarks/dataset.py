"""What a data set holds: its shape, its layout and its values, all drawn from a seed."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

Region = tuple[slice, slice]

BLOCK_VALUES = 2**21
DIRECTIONS = 200
SPARSE_DENSITY = 0.067


@dataclass(frozen=True)
class Dataset:
    """A recipe for stored data. Equal recipes give equal bytes."""

    rows: int
    features: int
    chunks: tuple[int, int]
    dtype: str = "float32"
    values: str = "decaying"  # or "steep", "sparse", "gaps" (decaying, with scattered NaN)
    layout: str = "zarr"  # a key of formats.WRITERS
    codec: str = "zstd"  # or "none", "blosc", "shards"
    order: str = "C"
    repeats: int = 1  # the store holds the rows this many times over
    linked: bool = True  # repeats are hard links, which take no disk and no page cache
    seed: int = 0

    @property
    def name(self) -> str:
        """A directory name that changes with any field."""
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:8]
        return f"{self.layout}-{self.rows * self.repeats}x{self.features}-{digest}"

    def resized(self, rows: int, features: int) -> "Dataset":
        """The same recipe at another size, still in several chunks along each axis that was cut."""

        def chunk(length: int, old: int, new: int) -> int:
            return new if length >= old else min(length, max(new // 4, 1))

        height = chunk(self.chunks[0], self.rows, rows)
        width = chunk(self.chunks[1], self.features, features)
        if self.repeats > 1:
            rows -= rows % height
        return replace(self, rows=rows, features=features, chunks=(height, width))

    def scaled(self, scale: float) -> "Dataset":
        """About `scale` times as many values: tall data keeps its width, wide data its aspect."""
        if self.rows >= self.features:
            return self.resized(max(round(self.rows * scale), 128), self.features)
        rows, features = (max(round(n * scale**0.5), 128) for n in (self.rows, self.features))
        return self.resized(rows, features)

    def tiny(self) -> "Dataset":
        """A miniature that is tall or wide like this one, to warm up imports and compilers."""
        rows, features = (1024, 96) if self.rows >= self.features else (128, 512)
        small = replace(self, repeats=1, seed=0)
        return small.resized(min(self.rows, rows), min(self.features, features))

    def regions(self) -> Iterator[Region]:
        """Blocks of whole chunks that cover the data: runs of rows, unless chunks span all rows."""
        height, width = self.chunks
        if height >= self.rows:
            width *= max(BLOCK_VALUES // (self.rows * width), 1)
            return ((slice(0, self.rows), cut) for cut in cuts(self.features, width))
        height *= max(BLOCK_VALUES // (height * self.features), 1)
        return ((cut, slice(0, self.features)) for cut in cuts(self.rows, height))


def cuts(length: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover `length`."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def generate(dataset: Dataset, region: Region) -> np.ndarray:
    """The values of one of the data set's regions."""
    rows, columns = region
    shape = (rows.stop - rows.start, columns.stop - columns.start)
    rng = np.random.default_rng([dataset.seed, 1, rows.start, columns.start])
    if dataset.values == "sparse":
        return _counts(dataset, shape, rng)

    loadings, means = _structure(dataset)
    # Seeded by the rows alone, so that regions side by side share their scores.
    scores = np.random.default_rng([dataset.seed, 2, rows.start]).standard_normal(
        (shape[0], len(loadings)), dtype=loadings.dtype
    )
    block = scores @ loadings[:, columns] + means[columns]
    if dataset.values != "steep":
        block += 0.1 * rng.standard_normal(shape, dtype=block.dtype)
    if dataset.values == "gaps":
        block[rng.random(shape) < 0.02 / dataset.features] = np.nan
    if dataset.dtype == "uint8":
        block = np.clip(np.rint(5 * block + 128), 0, 255)
    return block.astype(dataset.dtype, copy=False)


@lru_cache(maxsize=1)
def _structure(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Orthogonal directions, each scaled by its standard deviation, and the column means."""
    rng = np.random.default_rng([dataset.seed, 0])
    rank = min(DIRECTIONS, dataset.features)
    basis = np.linalg.qr(rng.standard_normal((dataset.features, rank)))[0]
    steep = dataset.values == "steep"
    spread = np.logspace(0, -10, rank) if steep else np.sqrt(100 / np.arange(1, rank + 1))
    dtype = np.result_type(dataset.dtype, np.float32)
    return (basis * spread).T.astype(dtype), rng.normal(0, 5, dataset.features).astype(dtype)


def _counts(dataset: Dataset, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Log counts of cells of 64 kinds, each kind with its own chance of showing each gene."""
    chances = np.random.default_rng([dataset.seed, 0]).gamma(0.7, size=(64, dataset.features))
    chances = (chances * SPARSE_DENSITY / chances.mean()).astype(np.float32)
    shown = rng.random(shape, dtype=np.float32) < chances[rng.integers(64, size=shape[0])]
    block = np.zeros(shape, dataset.dtype)
    block[shown] = np.log1p(rng.geometric(0.4, shown.sum()))
    return block


def grid_shape(dataset: Dataset) -> tuple[int, int]:
    """The largest global grid of latitudes and longitudes that the features fill."""
    latitudes = math.isqrt(dataset.features // 2)
    return latitudes, 2 * latitudes
