"""From the files that a field has to the results that it wants, by streampca and by its own tools.

With `copies`, streampca's input is that many copies of the data, one after another.
"""

import os
import shutil

import numpy as np

from benchmarks import formats, options
from benchmarks.contenders import ours, peers
from benchmarks.trial import Trial


def _sources(trial: Trial, copies: int) -> list[str]:
    """The copies are hard links, which take no disk and no page cache."""
    places = [trial.scratch / f"{number}-{trial.path.name}" for number in range(1, copies)]
    for place in places:
        shutil.copytree(trial.path, place, copy_function=os.link)
    return [str(each) for each in (trial.path, *places)]


def _fit_and_project(trial: Trial, copies: int, out: str, **settings: object) -> np.ndarray | None:
    sources, model = _sources(trial, copies), trial.scratch / "model.npz"
    with trial.timed():
        ours.call_job("fit", sources, model=model, **settings, **ours.settings(trial.case))
        ours.call_job("project", sources, model=model, out=trial.scratch / out)
    # The reference is of one copy.
    return ours.saved_variances(model) if copies == 1 else None


def counts(trial: Trial, copies: int = 1) -> np.ndarray | None:
    """Raw counts to stored scores, by the `fit` and `project` jobs."""
    ours.estimator(trial.case)  # This loads Numba, and imports are not timed.
    return _fit_and_project(trial, copies, "scores.zarr")


def counts_by_scanpy(trial: Trial) -> np.ndarray:
    """scanpy's steps on a lazily read matrix. Its scores stay in memory."""
    import anndata
    import scanpy
    import zarr

    dataset = trial.case.dataset
    with trial.timed():
        stored = zarr.open_group(trial.path, mode="r")["X"]
        cells = anndata.AnnData(anndata.experimental.read_elem_lazy(stored, chunks=dataset.chunks))
        scanpy.pp.normalize_total(cells, target_sum=options.COUNTS_IN_A_CELL)
        scanpy.pp.log1p(cells)
        genes = options.variable_genes(dataset)
        scanpy.pp.pca(cells, n_comps=trial.case.k, mask_var=genes, svd_solver="covariance_eigh")
        cells.obsm["X_pca"].compute()
        return cells.uns["pca"]["variance"]


def joint_eofs(trial: Trial, copies: int = 1) -> np.ndarray | None:
    """The EOFs of two variables, on their grids."""
    from streampca import open_source

    pca, paths = ours.estimator(trial.case), _sources(trial, copies)
    with trial.timed():
        pca.fit([open_source(path, formats.JOINT_VARIABLES) for path in paths])
        pca.components_on_grid()
    return pca.explained_variance_ if copies == 1 else None


def joint_eofs_by_xeofs(trial: Trial, in_memory: bool = False) -> np.ndarray:
    """xeofs's `EOF` of a Dataset."""
    import xarray as xr
    from xeofs.single import EOF

    with trial.timed():
        data = xr.open_zarr(trial.path, consolidated=False)
        model = EOF(n_modes=trial.case.k, random_state=0)
        model.fit(data.load() if in_memory else data, dim="time").components()
        return model.explained_variance().to_numpy()


def gaps(trial: Trial, copies: int = 1) -> np.ndarray | None:
    """Data with gaps to stored scores."""
    return _fit_and_project(trial, copies, "scores.zarr")


def parquet(trial: Trial, copies: int = 1) -> np.ndarray | None:
    """A folder of ids and vectors to a file of ids and scores."""
    columns = {"variable": formats.VARIABLE, "index": formats.ID}
    return _fit_and_project(trial, copies, "scores.parquet", **columns)


def parquet_by_sklearn(trial: Trial) -> np.ndarray:
    """Read it all once, fit and transform in memory, and write the scores without compression."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    pca = peers.sklearn_pca(trial.case, "covariance_eigh")
    with trial.timed():
        table = pq.read_table(trial.path)
        values = table[formats.VARIABLE].combine_chunks().flatten()
        scores = pca.fit_transform(values.to_numpy().reshape(len(table), -1))
        vectors = pa.FixedSizeListArray.from_arrays(scores.ravel(), scores.shape[1])
        pq.write_table(
            pa.table({formats.ID: table[formats.ID], "scores": vectors}),
            trial.scratch / "scores.parquet",
            compression={formats.ID: "snappy"},
            use_dictionary=False,
            write_statistics=[formats.ID],
        )
    return pca.explained_variance_
