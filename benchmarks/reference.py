"""The float64 answer, found without streampca, and how far a contender is from it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, eigsh

from benchmarks import formats, options
from benchmarks.dataset import Dataset, cuts
from benchmarks.trial import Case

LARGEST_PRODUCT = 5000


def variances(case: Case, cache: Path) -> np.ndarray:
    """The case's leading variances, computed once and kept beside its data."""
    if case.dataset.values == "many gaps":  # What is to be estimated is the complete data's answer.
        case = Case(replace(case.dataset, values="decaying"), case.k)
    path = formats.stored(case.dataset, cache)
    saved = path.with_name(f"reference-{case.k}-{case.option}.npy")
    if not saved.exists():
        np.save(saved, _compute(case, path))
    return np.load(saved)


def _compute(case: Case, path: Path) -> np.ndarray:
    dataset = case.dataset
    if dataset.layout == "anndata":
        import anndata

        x = anndata.read_zarr(path).X.astype(np.float64)
        if case.option == "log-normalise":
            totals = np.repeat(np.ravel(x.sum(axis=1)), np.diff(x.indptr))
            x.data = np.log1p(x.data * options.COUNTS_IN_A_CELL / totals)
            x = x[:, options.variable_genes(dataset)]
        return _by_arpack(x, np.ravel(x.mean(axis=0)), int(case.k)) / (dataset.rows - 1)
    x = formats.load(dataset, path)
    if case.option != options.PLAIN:
        x = options.preprocess(x.astype(np.float64), case.option, dataset)

    weights = options.row_weights(case.option, dataset)
    total = len(x) if weights is None else weights.sum()
    if case.option == "uncentred":
        mean = np.zeros(x.shape[1])
    elif weights is None:
        mean = x.mean(axis=0, dtype=np.float64)
    else:
        x = (x - weights @ x / total) * np.sqrt(weights)[:, None]
        mean = np.zeros(x.shape[1])
    squares = _squared_singular_values(x, mean, case.k)
    return squares * dataset.repeats / (total * dataset.repeats - 1)


def _by_arpack(x: Any, mean: np.ndarray, k: int) -> np.ndarray:
    """The `k` largest squared singular values of `x - mean`, where `x` is float64 or sparse."""

    def product(v: np.ndarray) -> np.ndarray:
        scores = x @ v - mean @ v
        return scores @ x - scores.sum() * mean

    scatter = LinearOperator((x.shape[1],) * 2, product, dtype=np.float64)
    return np.sort(eigsh(scatter, k, tol=1e-12, return_eigenvectors=False))[::-1]


def _squared_singular_values(x: np.ndarray, mean: np.ndarray, k: int | float) -> np.ndarray:
    """The largest of `x - mean`, in float64, by the cheapest route that is accurate."""
    size = min(x.shape)
    if size > LARGEST_PRODUCT and isinstance(k, int):
        return _by_arpack(x - mean, 0 * mean, k)

    product = np.zeros((size, size))
    for cut in cuts(max(x.shape), 8192):
        slab = x[cut] - mean if x.shape[1] == size else (x[:, cut] - mean[cut]).T
        product += slab.T @ slab
    squares = linalg.eigvalsh(product)[::-1]
    if isinstance(k, float):
        k = int(np.searchsorted(np.cumsum(squares), k * squares.sum())) + 1
    squares = squares[:k]
    # A product carries an error of about 1e-16 of its largest eigenvalue.
    if squares[-1] > 1e-6 * squares[0]:
        return squares
    return linalg.svdvals(x - mean, overwrite_a=True)[:k] ** 2


def error(found: np.ndarray, expected: np.ndarray) -> float:
    """The worst relative error of a kept variance."""
    return float(np.max(np.abs(found - expected) / expected))


def within_tolerance(found: np.ndarray, expected: np.ndarray, dataset: Dataset) -> bool:
    """Whether the singular values meet streampca's default tolerance for the data's type."""
    tol, floor = (1e-8, 1e-13) if dataset.dtype == "float64" else (1e-5, 1e-7)
    s, s_ref = np.sqrt(np.maximum(found, 0)), np.sqrt(expected)
    return bool(np.all(np.abs(s - s_ref) <= tol * s_ref + floor * s_ref[0]))
