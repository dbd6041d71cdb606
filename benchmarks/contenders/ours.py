"""streampca, through the estimator, the jobs and the command line."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import formats, options
from benchmarks.dataset import cuts, generate
from benchmarks.trial import Case, Trial

# Runs the named job on a source, with the job's options as keywords.
Interface = Callable[..., object]


def call_job(job: str, source: object, **settings: Any) -> None:
    """Run a job in this process."""
    from streampca import jobs

    getattr(jobs, job)(source, **settings)


def call_command(job: str, source: object, **settings: Any) -> None:
    """Run a job through the command line, in a new interpreter."""
    command = [sys.executable, "-m", "streampca", job]
    command += map(str, source if isinstance(source, list) else [source])
    for name, value in settings.items():
        flag = "-k" if name == "n_components" else "--" + name.replace("_", "-")
        command += [flag] if value is True else [flag, str(value)]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode:
        raise RuntimeError(child.stderr.strip())


def settings(case: Case) -> dict[str, Any]:
    """The case's options, under the names that the estimator and the jobs share."""
    return {"n_components": case.k, **options.keywords(case.option, case.dataset)}


def estimator(case: Case) -> Any:
    """An unfitted estimator for the case."""
    from streampca import IncrementalPCA

    if case.dataset.layout == "anndata":
        # Loading Numba is an import too, but one that the miniature is too small to trigger.
        from scipy.sparse import csr_array

        counts = csr_array(np.random.default_rng(0).random((6000, 900)) < 0.1, dtype=np.float32)
        for solver in ("covariance", "krylov"):
            IncrementalPCA(40, solver=solver).fit(counts)
    return IncrementalPCA(**settings(case))


def saved_variances(model: Path) -> np.ndarray:
    """The variances in a model file."""
    import streampca

    return streampca.load(model).explained_variance_


def _sample_weight(case: Case, rows: slice = slice(None)) -> np.ndarray | None:
    if case.option != "sample_weight":
        return None
    return options.row_weights(case.option, case.dataset)[rows]


def fit(trial: Trial) -> np.ndarray:
    """The estimator's `fit`."""
    pca, source, weights = estimator(trial.case), trial.source(), _sample_weight(trial.case)
    with trial.timed():
        return pca.fit(source, sample_weight=weights).explained_variance_


def partial_fit(trial: Trial) -> np.ndarray:
    """`partial_fit`, a chunk of rows at a time."""
    pca, dataset = estimator(trial.case), trial.case.dataset
    x, weights = batch_source(trial), _sample_weight(trial.case)
    with trial.timed():
        for rows in cuts(dataset.rows, dataset.chunks[0]):
            pca.partial_fit(x(rows), sample_weight=None if weights is None else weights[rows])
        return pca.explained_variance_


def batch_source(trial: Trial) -> Callable[[slice], np.ndarray]:
    """A function from a slice of rows to their values, which reads only if the case does."""
    if trial.case.container == "numpy":
        return trial.source().__getitem__
    read = formats.reader(trial.case.dataset, trial.path)
    return lambda rows: read((rows, slice(None)))


def fit_job(trial: Trial, interface: Interface = call_job) -> np.ndarray:
    """The `fit` job, with its checkpoints and its model file."""
    model, source = trial.scratch / "model.npz", trial.source()
    with trial.timed():
        interface("fit", source, model=trial.place(model), **settings(trial.case))
    return saved_variances(model)


def run_job(trial: Trial) -> np.ndarray:
    """The `run` job: fit, scores, errors and the report page."""
    out = trial.scratch / "out"
    with trial.timed():
        call_job("run", trial.source(), out=trial.place(out), **settings(trial.case))
    return saved_variances(out / "model.npz")


def update_job(trial: Trial, interface: Interface = call_job) -> np.ndarray:
    """The `update` job, after the store has grown by 1%."""
    import zarr

    dataset = trial.case.dataset
    store, model = trial.scratch / "growing.zarr", trial.scratch / "model.npz"
    array = zarr.open_array(shutil.copytree(trial.path, store))
    old_rows = int(dataset.rows / 1.01)
    new = array[old_rows:]
    array.resize((old_rows, dataset.features))
    call_job("fit", str(store), model=model, **settings(trial.case))
    array.append(new)
    with trial.timed():
        interface("update", str(store), model=model)
    return saved_variances(model)


def fit_on_cluster(trial: Trial, workers: int) -> np.ndarray:
    """The estimator's `fit` on worker processes of one thread each."""
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, Client(cluster):
        # Only a whole fit is sure to reach every worker and pay for its imports.
        estimator(trial.case).fit(trial.source())
        return fit(trial)


def _lazy_array(trial: Trial) -> Any:
    import dask.array as da

    dataset = trial.case.dataset
    return da.ones((dataset.rows, dataset.features), chunks=dataset.chunks, dtype=dataset.dtype)


def transform_graph(trial: Trial) -> None:
    """Building a lazy `transform`, without computing it."""
    dataset = trial.case.dataset
    pca = estimator(trial.case).fit(generate(dataset, (slice(0, 1024), slice(0, dataset.features))))
    x = _lazy_array(trial)
    with trial.timed():
        pca.transform(x)


def plan_fit(trial: Trial) -> None:
    """A dry run of the `fit` job."""
    x, model = _lazy_array(trial), trial.scratch / "model.npz"
    with trial.timed():
        call_job("fit", x, model=model, dry_run=True, **settings(trial.case))
