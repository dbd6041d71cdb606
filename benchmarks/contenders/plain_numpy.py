"""PCA as one would write it in a few lines of NumPy."""

import numpy as np

from benchmarks.dataset import cuts
from benchmarks.trial import Trial


def _leading(matrix: np.ndarray, k: int | float) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues for a count or a share, descending, and their vectors as rows."""
    from scipy.linalg import eigh

    if isinstance(k, int):
        values, vectors = eigh(matrix, subset_by_index=(len(matrix) - k, len(matrix) - 1))
    else:
        values, vectors = np.linalg.eigh(matrix)
        k = int(np.searchsorted(np.cumsum(values[::-1]), k * values.sum())) + 1
    return values[::-1][:k], np.ascontiguousarray(vectors.T[::-1][:k])


def gram(trial: Trial) -> np.ndarray:
    """Load it all, decompose the float32 Gram matrix of the rows, and find the components."""
    with trial.timed():
        x = trial.load().astype(np.float32, copy=False)
        x -= x.mean(axis=0)
        values, left = _leading((x @ x.T).astype(np.float64), trial.case.k)
        components = left.astype(np.float32) @ x
        components /= np.sqrt(values, dtype=np.float32)[:, None]
    return values / (len(x) - 1)


def float32_loop(trial: Trial) -> np.ndarray:
    """Add up each batch's shifted float32 product in float64, and then decompose."""
    x, dataset = trial.source(), trial.case.dataset
    with trial.timed():
        shift = x[: dataset.chunks[0]].mean(axis=0)
        scatter, total = np.zeros((dataset.features,) * 2), np.zeros(dataset.features)
        for rows in cuts(dataset.rows, dataset.chunks[0]):
            y = x[rows] - shift
            scatter += y.T @ y
            total += y.sum(axis=0)
        scatter -= np.outer(total, total / len(x))
        return _leading(scatter, trial.case.k)[0] / (len(x) - 1)
