"""Each of the estimator's options: as streampca takes it, and spelled out in array arithmetic."""

from typing import Any

import numpy as np

from benchmarks.dataset import Dataset

PLAIN = "defaults"
COUNTS_IN_A_CELL = 10_000


def keywords(option: str, dataset: Dataset) -> dict[str, Any]:
    """The estimator's arguments that turn the option on. `sample_weight` goes to `fit` instead."""
    match option:
        case "whiten" | "standardize":
            return {option: True}
        case "uncentred":
            return {"center": False}
        case "columns":
            return {"columns": np.flatnonzero(np.arange(dataset.features) % 3 != 2)}
        case "feature_weights":
            return {"feature_weights": np.linspace(0.5, 1.5, dataset.features)}
        case "half_life":
            return {"half_life": dataset.rows // 2}
        case "drop" | "mean" | "estimate":
            return {"missing": option}
        case "log-normalise":
            steps = [f"total:{COUNTS_IN_A_CELL}", "log1p"]
            return {"preprocess": steps, "columns": variable_genes(dataset)}
        case "memory":
            return {"memory": "1GB"}
    return {}


def variable_genes(dataset: Dataset) -> np.ndarray:
    """A mask of every fifth feature. It stands for the highly variable genes."""
    return np.arange(dataset.features) % 5 == 0


def row_weights(option: str, dataset: Dataset) -> np.ndarray | None:
    """The weight that the option gives each row, or None if all count alike."""
    if option == "sample_weight":
        return 1.0 + np.arange(dataset.rows) % 3
    if option == "half_life":
        return 0.5 ** (np.arange(dataset.rows)[::-1] / keywords(option, dataset)["half_life"])
    return None


def preprocess(x: Any, option: str, dataset: Dataset) -> Any:
    """The NumPy or Dask array whose plain PCA is that of `x` with the option on."""
    match option:
        case "standardize":
            return x / x.std(axis=0, ddof=1)
        case "columns":
            return x[:, keywords(option, dataset)[option]]
        case "feature_weights":
            return x * keywords(option, dataset)[option].astype(x.dtype)
        case "drop":
            return x[np.asarray(~np.isnan(x).any(axis=1))]
        case "mean":
            return np.where(np.isnan(x), np.nanmean(x, axis=0), x)
    return x
