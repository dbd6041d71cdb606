"""What a data set holds: its shape, its layout and its values, all drawn from a seed."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

Region = tuple[slice, slice]

BLOCK_VALUES = 2**21
DIRECTIONS = 200
SPIKES = 150
POPULATIONS = 5
PROGRAMS = 30
MISSING_SHARE = 0.3
#: The kinds of dense values that differ in their spectrum alone.
SPECTRA = ("decaying", "flat", "spikes", "deficient", "huge columns")


@dataclass(frozen=True)
class Dataset:
    """A recipe for stored data. Equal recipes give equal bytes."""

    rows: int
    features: int
    chunks: tuple[int, int]
    dtype: str = "float32"
    values: str = "decaying"  # see `generate`
    density: float = 0.067  # of sparse values
    layout: str = "zarr"  # a key of formats.WRITERS
    codec: str = "zstd"  # or "none", "blosc", "shards"
    chunks_in_a_shard: int = 4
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
    """The values of one of the data set's regions.

    decaying      200 directions of variance 100/i, over noise of deviation 0.1
    gaps          the same with scattered NaN
    many gaps     the same with 30% of the values NaN
    normalised    the same with each row centred and scaled, as after a LayerNorm
    huge columns  the same with three columns a thousand times larger
    deficient     directions in a quarter of the features' span, and no noise
    steep         singular values down to 1e-10 of the first, and no noise
    spikes        150 directions over noise that has more than half of the variance
    flat          genotypes of five close populations
    sparse        log counts of cells of 64 distinct kinds
    genes         log counts of cells whose differences fade into the noise
    raw counts    the same before the logarithm
    """
    rows, columns = region
    shape = (rows.stop - rows.start, columns.stop - columns.start)
    rng = np.random.default_rng([dataset.seed, 1, rows.start, columns.start])
    if dataset.values == "sparse":
        return _counts(dataset, shape, rng)
    if dataset.values == "genes":
        return _expression(dataset, shape, rng, np.log1p)
    if dataset.values == "raw counts":
        return _expression(dataset, shape, rng, np.asarray)
    if dataset.values == "flat":
        return _genotypes(dataset, region, rng)

    loadings, means = _structure(dataset)
    # Seeded by the rows alone, so that regions side by side share their scores.
    scores = np.random.default_rng([dataset.seed, 2, rows.start]).standard_normal(
        (shape[0], len(loadings)), dtype=loadings.dtype
    )
    block = scores @ loadings[:, columns] + means[columns]
    noise = {"steep": 0, "deficient": 0, "spikes": 1}.get(dataset.values, 0.1)
    if noise:
        block += noise * rng.standard_normal(shape, dtype=block.dtype)
    if dataset.values == "normalised":
        block = (block - block.mean(axis=1, keepdims=True)) / block.std(axis=1, keepdims=True)
    if dataset.values == "huge columns":
        block[:, np.arange(columns.start, columns.stop) < 3] *= 1000
    if dataset.values == "gaps":
        block[rng.random(shape) < 0.02 / dataset.features] = np.nan
    if dataset.values == "many gaps":
        block[rng.random(shape, dtype=np.float32) < MISSING_SHARE] = np.nan
    if dataset.dtype == "uint8":
        block = np.clip(np.rint(5 * block + 128), 0, 255)
    return block.astype(dataset.dtype, copy=False)


@lru_cache(maxsize=1)
def _structure(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Orthogonal directions, each scaled by its standard deviation, and the column means."""
    rng = np.random.default_rng([dataset.seed, 0])
    ranks = {"spikes": SPIKES, "deficient": min(DIRECTIONS, dataset.features // 4 + 1)}
    rank = min(ranks.get(dataset.values, DIRECTIONS), dataset.features)
    basis = np.linalg.qr(rng.standard_normal((dataset.features, rank)))[0]
    steep = dataset.values == "steep"
    first = 0.14 * dataset.features if dataset.values == "spikes" else 100
    spread = np.logspace(0, -10, rank) if steep else np.sqrt(first / np.arange(1, rank + 1))
    dtype = np.result_type(dataset.dtype, np.float32)
    return (basis * spread).T.astype(dtype), rng.normal(0, 5, dataset.features).astype(dtype)


def _counts(dataset: Dataset, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Log counts of cells of 64 kinds, each kind with its own chance of showing each gene."""
    chances = np.random.default_rng([dataset.seed, 0]).gamma(0.7, size=(64, dataset.features))
    chances = (chances * dataset.density / chances.mean()).astype(np.float32)
    shown = rng.random(shape, dtype=np.float32) < chances[rng.integers(64, size=shape[0])]
    block = np.zeros(shape, dataset.dtype)
    block[shown] = np.log1p(rng.geometric(0.4, shown.sum()))
    return block


def _expression(
    dataset: Dataset, shape: tuple[int, int], rng: np.random.Generator, transform: Callable
) -> np.ndarray:
    """Poisson counts, at rates that depend on the gene, the cell's depth and a few programs."""
    programs, rates = _genes(dataset)
    activity = rng.standard_normal((shape[0], len(programs)), dtype=np.float32)
    rates = rates * np.exp(activity @ programs)
    shown = rng.standard_exponential(shape, dtype=np.float32) < rates
    block = np.zeros(shape, dataset.dtype)
    block[shown] = transform(1 + rng.poisson(np.maximum(rates[shown] - 1, rates[shown] / 2)))
    return block


@lru_cache(maxsize=1)
def _genes(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each program's effect on the log rates, the depth's first; and the genes' usual rates."""
    rng = np.random.default_rng([dataset.seed, 0])
    shape, strengths = (PROGRAMS, dataset.features), 1 / np.sqrt(np.arange(1, PROGRAMS + 1))
    programs = rng.standard_normal(shape) * (rng.random(shape) < 0.1) * strengths[:, None]
    programs[0] = 0.4
    rates = rng.lognormal(0, 1.8, dataset.features)
    changes = np.exp(rng.standard_normal((64, PROGRAMS)) @ programs)
    for _ in range(20):
        rates *= dataset.density / -np.expm1(-rates * changes).mean()
    return programs.astype(np.float32), rates.astype(np.float32)


def _genotypes(dataset: Dataset, region: Region, rng: np.random.Generator) -> np.ndarray:
    """Copies of an allele, whose frequency differs a little from one population to the next."""
    rows, columns = region
    chances = _frequencies(dataset)[np.arange(rows.start, rows.stop) % POPULATIONS, columns]
    copies = rng.random((2, *chances.shape), dtype=np.float32) < chances
    return copies.sum(axis=0, dtype=np.int8).astype(dataset.dtype)


@lru_cache(maxsize=1)
def _frequencies(dataset: Dataset) -> np.ndarray:
    rng = np.random.default_rng([dataset.seed, 0])
    common = rng.uniform(0.05, 0.5, dataset.features)
    drift = np.sqrt(0.002 * common * (1 - common))
    return rng.normal(common, drift, (POPULATIONS, dataset.features)).astype(np.float32)


def grid_shape(dataset: Dataset) -> tuple[int, int]:
    """The largest global grid of latitudes and longitudes that the features fill."""
    latitudes = math.isqrt(dataset.features // 2)
    return latitudes, 2 * latitudes
