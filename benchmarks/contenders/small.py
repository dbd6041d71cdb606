"""Calls so short that overhead is all that they cost. Each reports the seconds of one call."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.dataset import cuts
from benchmarks.trial import Case, Trial

Factory = Callable[[Case], Any]


def sklearn_incremental(case: Case) -> Any:
    """scikit-learn's streaming estimator for the case."""
    from sklearn.decomposition import IncrementalPCA

    return IncrementalPCA(case.k)


def partial_fit(trial: Trial, make: Factory, rows: int) -> np.ndarray:
    """A stream of small batches, with the result read once at its end."""
    x, first = trial.load(), max(rows, trial.case.k)
    # scikit-learn needs a row for each component in its first batch.
    pca, rest = make(trial.case).partial_fit(x[:first]), x[first:]
    batches = [rest[cut] for cut in cuts(len(rest), rows)]
    with trial.timed(len(batches)):
        for batch in batches:
            pca.partial_fit(batch)
        return pca.explained_variance_


def transform_row(trial: Trial, make: Factory) -> None:
    """`transform` of each row alone."""
    x = trial.load()
    pca, rows = make(trial.case).fit(x), list(x[:, None])
    pca.transform(rows[0])
    with trial.timed(len(rows)):
        for row in rows:
            pca.transform(row)


def start_up(trial: Trial, arguments: tuple[str, ...], calls: int = 5) -> None:
    """A new interpreter with these arguments, from start to exit."""
    with trial.timed(calls):
        for _ in range(calls):
            subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
