"""The peers that could do a drawn operation, and the limit that stands in when none can."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import options
from benchmarks.contenders import limit, peers, plain_dask
from benchmarks.sweep.cases import Draw
from benchmarks.trial import Case, Contender, Trial

# Past this width a d x d matrix loses to a thin SVD at any size that the sweep draws.
WIDEST_SQUARE = 2500
# These need all the rows at once, or an estimator that scikit-learn does not have.
UNSTREAMABLE = ("standardize", "mean", "uncentred")


def _fitted(trial: Trial) -> Any:
    """A scikit-learn model of the right shape. Its accuracy has no bearing on later times."""
    x = peers.as_input(trial.load(), trial.case)
    return peers.sklearn_pca(trial.case).fit(x[: 2 * trial.case.k + 20])


def _sklearn_operation(trial: Trial, operation: str) -> None:
    import zarr

    pca = _fitted(trial)
    held = trial.source() if trial.case.container == "numpy" else None

    def rows() -> np.ndarray:
        return peers.as_input(trial.load() if held is None else held, trial.case)

    def write(name: str, values: np.ndarray) -> Any:
        return zarr.create_array(trial.scratch / name, data=values)

    def squares() -> np.ndarray:
        x = rows()
        return np.square(x - pca.inverse_transform(pca.transform(x)))

    scores = pca.transform(rows())
    stored = write("scores.zarr", scores) if operation == "reconstruct" else None
    work = {
        "transform": lambda: pca.transform(rows()),
        "inverse_transform": lambda: pca.inverse_transform(scores),
        "reconstruction_error": lambda: squares().sum(axis=1),
        "score_samples": lambda: pca.score_samples(rows()),
        "project": lambda: write("out.zarr", pca.transform(rows())),
        "reconstruct": lambda: write("out.zarr", pca.inverse_transform(stored[:])),
    }[operation]
    with trial.timed():
        work()


def _dask_operation(trial: Trial, operation: str) -> None:
    pca = _fitted(trial)
    model = plain_dask.Model(pca.mean_, pca.components_, pca.explained_variance_)
    with trial.timed():
        x = plain_dask.open_rows(trial)
        match operation:
            case "transform":
                plain_dask.compute(plain_dask.scores(x, model))
            case "reconstruction_error":
                plain_dask.compute(plain_dask.squared_residuals(x, model).sum(axis=1))
            case "project":
                plain_dask.compute(plain_dask.write(plain_dask.scores(x, model), trial, "out.zarr"))


def _fitters(case: Case, streaming: bool) -> dict[str, Contender]:
    data = case.dataset
    if options.row_weights(case.option, data) is not None:
        return {}
    square = data.features <= WIDEST_SQUARE
    solvers = ["covariance_eigh"] * square + ["full"] * (data.rows < 10 * data.features)
    if 10 * case.k < min(data.rows, data.features):
        solvers += ["arpack", "randomized"]

    found: dict[str, Contender] = {}
    for dtype in sorted({np.result_type(data.dtype, np.float32).name, "float64"}):
        if square and case.option not in UNSTREAMABLE:
            found[f"scikit-learn-intelex {dtype}"] = partial(peers.intelex_incremental, dtype=dtype)
        if streaming:
            if data.features <= data.chunks[0] and case.option not in UNSTREAMABLE:
                exact = partial(peers.sklearn_incremental, truncate=False, dtype=dtype)
                found[f"scikit-learn IncrementalPCA {dtype}"] = exact
            continue
        if square and case.container != "numpy":
            found[f"plain Dask {dtype}"] = partial(plain_dask.fit, dtype=dtype)
        for solver in solvers if case.option != "uncentred" else []:
            batch = partial(peers.sklearn_in_memory, solver=solver, dtype=dtype)
            found[f"scikit-learn {solver} {dtype}"] = batch
    return found


def candidates(draw: Draw) -> dict[str, Contender]:
    """The peers worth trying. None can add rows to a saved model, so for `update` they refit."""
    operation, case = draw.operation, draw.case
    if operation in ("fit", "update", "partial_fit"):
        return _fitters(case, streaming=operation == "partial_fit")
    too_wide = operation == "score_samples" and case.dataset.features > WIDEST_SQUARE
    if operation == "merge" or too_wide:
        return {}
    found: dict[str, Contender] = {"scikit-learn": partial(_sklearn_operation, operation=operation)}
    blockwise = operation in ("transform", "reconstruction_error", "project")
    if blockwise and case.container != "numpy":
        found["plain Dask"] = partial(_dask_operation, operation=operation)
    return found


def _decomposition(trial: Trial) -> None:
    """The least that a merge must do: one symmetric eigenproblem of the size of the rank."""
    size = min(trial.case.dataset.rows, trial.case.dataset.features)
    matrix = np.random.default_rng(0).standard_normal((size, size))
    with trial.timed():
        np.linalg.eigh(matrix)


def floor(draw: Draw) -> Contender:
    """The limit for the operation."""
    if draw.operation == "merge":
        return _decomposition
    return partial(limit.read_and_product, symmetric=draw.operation != "score_samples")
