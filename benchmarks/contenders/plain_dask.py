"""PCA as one would write it in a few lines of Dask."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import options
from benchmarks.trial import Trial


@dataclass(frozen=True)
class Model:
    """The mean (features,), components (k, features) and variances (k,)."""

    mean: np.ndarray
    components: np.ndarray
    variances: np.ndarray


def open_rows(trial: Trial, dtype: str = "float32") -> Any:
    """The store as a Dask array of whole rows, in blocks large enough to hide Dask's overhead."""
    import dask.array as da

    dataset = trial.case.dataset
    height = next(dataset.regions())[0].stop
    x = da.from_zarr(trial.path, chunks=(height, dataset.features))
    return options.preprocess(x.astype(np.result_type(x.dtype, dtype)), trial.case.option, dataset)


def compute(*lazy: Any) -> tuple[Any, ...]:
    """Compute on Dask's threads, with one BLAS thread in each so that they do not compete."""
    import dask
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        return dask.compute(*lazy)


def _moments(block: np.ndarray) -> np.ndarray:
    sums = np.ones(len(block), block.dtype) @ block
    return np.vstack([block.T @ block, sums], dtype=np.float64)[None]


def solve(x: Any, k: int, center: bool = True) -> Model:
    """Add up each block's uncentred X'X in float64, and take the mean out afterwards."""
    from scipy.linalg import eigh

    n, d = x.shape
    moments = x.map_blocks(_moments, new_axis=2, chunks=(1, d + 1, d), meta=np.empty((0, 0, 0)))
    (total,) = compute(moments.sum(axis=0))
    mean = total[-1] / n if center else np.zeros(d)
    scatter = total[:-1] - n * np.outer(mean, mean)
    values, vectors = eigh(scatter, subset_by_index=(d - k, d - 1) if 4 * k < d else None)
    components = vectors.T[::-1][:k].astype(x.dtype)
    return Model(mean.astype(x.dtype), components, values[::-1][:k] / (n - 1))


def scores(x: Any, model: Model) -> Any:
    """The lazy scores."""
    return x.map_blocks(
        lambda block: block @ model.components.T - model.mean @ model.components.T,
        chunks=(x.chunks[0], len(model.components)),
        meta=np.empty((0, 0), x.dtype),
    )


def squared_residuals(x: Any, model: Model) -> Any:
    """The lazy squared difference between each value and its reconstruction."""

    def of_block(block: np.ndarray) -> np.ndarray:
        residual = block - model.mean
        residual -= residual @ model.components.T @ model.components
        return np.square(residual, out=residual)

    return x.map_blocks(of_block, meta=np.empty((0, 0), x.dtype))


def write(lazy: Any, trial: Trial, name: str) -> Any:
    """The lazy writing of an array to a Zarr store with the same chunks."""
    import dask.array as da
    import zarr

    lazy = lazy.rechunk(lazy.chunksize)
    target = zarr.create_array(
        trial.scratch / name, shape=lazy.shape, chunks=lazy.chunksize, dtype=lazy.dtype
    )
    return da.store(lazy, target, lock=False, compute=False)


def report(x: Any, model: Model, trial: Trial) -> None:
    """Write the error of each row, and find that of each feature."""
    squares = squared_residuals(x, model)
    compute(write(squares.sum(axis=1), trial, "errors.zarr"), squares.mean(axis=0))


def fit(trial: Trial, dtype: str = "float32") -> np.ndarray:
    """The fit, with products in at least the precision of `dtype`."""
    center = trial.case.option != "uncentred"
    with trial.timed():
        return solve(open_rows(trial, dtype), trial.case.k, center).variances


def run(trial: Trial) -> np.ndarray:
    """Three steps in turn: fit, write the scores, find the errors."""
    with trial.timed():
        x = open_rows(trial)
        model = solve(x, trial.case.k)
        compute(write(scores(x, model), trial, "scores.zarr"))
        report(x, model, trial)
    return model.variances
