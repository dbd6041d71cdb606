"""Other libraries' PCA, each set up as a user who knows it would."""

from typing import Any

import numpy as np

from benchmarks import formats, options
from benchmarks.contenders.ours import batch_source
from benchmarks.dataset import cuts
from benchmarks.trial import Case, Trial


def as_input(x: np.ndarray, case: Case, dtype: str = "float32") -> np.ndarray:
    """`x` in floating point of at least the precision of `dtype`, with the option applied."""
    x = x.astype(np.result_type(x.dtype, dtype), copy=False)
    return options.preprocess(x, case.option, case.dataset)


def sklearn_pca(case: Case, solver: str = "auto") -> Any:
    """scikit-learn's batch estimator for the case."""
    from sklearn.decomposition import PCA

    return PCA(case.k, svd_solver=solver, whiten=case.option == "whiten", random_state=0)


def sklearn_in_memory(trial: Trial, solver: str = "auto", dtype: str = "float32") -> np.ndarray:
    """Load it all, then scikit-learn's `PCA`."""
    pca = sklearn_pca(trial.case, solver)
    held = trial.source() if trial.case.container == "numpy" else None
    with trial.timed():
        x = as_input(trial.load() if held is None else held, trial.case, dtype)
        return pca.set_params(copy=x is held).fit(x).explained_variance_


def _stream(trial: Trial, pca: Any, dtype: str = "float32", least: int = 1) -> np.ndarray:
    dataset, x = trial.case.dataset, batch_source(trial)
    # The first batch must have a row for each component.
    height = dataset.chunks[0] * -(-max(trial.case.k, least) // dataset.chunks[0])
    with trial.timed():
        for rows in cuts(dataset.rows, height):
            pca.partial_fit(as_input(x(rows), trial.case, dtype))
        return np.ravel(pca.explained_variance_)[: trial.case.k]


def sklearn_incremental(trial: Trial, truncate: bool = True, dtype: str = "float32") -> np.ndarray:
    """scikit-learn's `IncrementalPCA`, a chunk at a time. It is exact only if not truncated."""
    from sklearn.decomposition import IncrementalPCA

    k = trial.case.k if truncate else None
    return _stream(trial, IncrementalPCA(k, copy=trial.case.container == "numpy"), dtype)


def intelex_incremental(trial: Trial, dtype: str = "float32") -> np.ndarray:
    """scikit-learn-intelex's `IncrementalPCA`. Batches are large, as it solves after each."""
    from sklearnex.preview.decomposition import IncrementalPCA

    return _stream(trial, IncrementalPCA(trial.case.k), dtype, 32 * trial.case.dataset.features)


def dask_ml(trial: Trial, **settings: Any) -> np.ndarray:
    """dask-ml's `PCA`."""
    import dask.array as da
    from dask_ml.decomposition import PCA

    with trial.timed():
        pca = PCA(trial.case.k, random_state=0, **settings)
        return pca.fit(da.from_zarr(trial.path)).explained_variance_


def xeofs(trial: Trial, in_memory: bool = False) -> np.ndarray:
    """xeofs's `EOF`, which scans for NaN only where there is a mask to find."""
    import dask.array as da
    import xarray as xr
    from xeofs.single import EOF

    gridded = trial.case.dataset.layout == "grid"
    with trial.timed():
        if gridded:
            x = xr.open_zarr(trial.path, consolidated=False)[formats.VARIABLE]
        else:
            x = xr.DataArray(da.from_zarr(trial.path), dims=("time", "cell"))
            x = x.assign_coords({dim: np.arange(size) for dim, size in x.sizes.items()})
        model = EOF(n_modes=trial.case.k, check_nans=gridded, random_state=0)
        model.fit(x.load() if in_memory else x, dim="time")
        return model.explained_variance().to_numpy()


def scanpy_on_dask(trial: Trial) -> np.ndarray:
    """scanpy's exact PCA of a lazily read sparse matrix. It computes no scores until asked."""
    import anndata
    import scanpy
    import zarr

    with trial.timed():
        stored = zarr.open_group(trial.path, mode="r")["X"]
        x = anndata.experimental.read_elem_lazy(stored, chunks=trial.case.dataset.chunks)
        *_, variances = scanpy.pp.pca(
            x, n_comps=trial.case.k, svd_solver="covariance_eigh", return_info=True
        )
        return variances


def sklearn_sparse(trial: Trial, solver: str) -> np.ndarray:
    """Load the sparse matrix, then scikit-learn's `PCA`."""
    import anndata
    import zarr

    with trial.timed():
        x = anndata.io.read_elem(zarr.open_group(trial.path, mode="r")["X"])
        return sklearn_pca(trial.case, solver).fit(x).explained_variance_
