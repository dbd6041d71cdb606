"""streampca, its peers and the hardware's limits on a GPU, through PyTorch.

BENCHMARK_DEVICE=torch:cpu tries them out without one.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from benchmarks import formats
from benchmarks.contenders import limit, ours
from benchmarks.trial import Trial

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cuda")
_TORCHS = DEVICE.removeprefix("torch:")


@contextmanager
def _timed(trial: Trial) -> Iterator[None]:
    """A GPU works behind the program, so the clock must wait for it."""
    import torch

    wait = torch.get_device_module(_TORCHS).synchronize
    wait()
    with trial.timed():
        yield
        wait()


def _batches(trial: Trial) -> list[Any]:
    import torch

    return list(torch.from_numpy(trial.load()).to(_TORCHS).split(trial.case.dataset.chunks[0]))


def fit(trial: Trial) -> np.ndarray:
    """The estimator's `fit`, from the store."""
    pca = ours.estimator(trial.case).set_params(device=DEVICE)
    with _timed(trial):
        return pca.fit(trial.source()).explained_variance_


def stream(trial: Trial) -> np.ndarray:
    """`partial_fit` of batches that are on the device."""
    pca, batches = ours.estimator(trial.case).set_params(device=DEVICE), _batches(trial)
    with _timed(trial):
        for batch in batches:
            pca.partial_fit(batch)
        return pca.explained_variance_


def torchdr_incremental(trial: Trial) -> np.ndarray:
    """An SVD for each batch."""
    from torchdr import IncrementalPCA

    pca, batches = IncrementalPCA(trial.case.k, device=_TORCHS), _batches(trial)
    with _timed(trial):
        for batch in batches:
            pca.partial_fit(batch)
        return pca.explained_variance_.cpu().numpy()


def torchdr_exact(trial: Trial) -> np.ndarray:
    """Two passes, in float32."""
    from torchdr import ExactIncrementalPCA

    pca, batches = ExactIncrementalPCA(trial.case.k, device=_TORCHS), _batches(trial)
    with _timed(trial):
        return pca.fit(batches).explained_variance_.cpu().numpy()


def pca_lowrank(trial: Trial) -> np.ndarray:
    """Decode on all cores, copy, and take torch's randomised PCA with 10 spare directions."""
    import torch

    dataset, k = trial.case.dataset, trial.case.k
    read = formats.reader(dataset, trial.path)
    x = torch.empty((dataset.rows, dataset.features), device=_TORCHS)

    def load(region: Any) -> None:
        x[region] = torch.from_numpy(read(region))

    limit.on_every_core(trial, load, dataset.regions())
    with _timed(trial):
        values = torch.pca_lowrank(x, q=k + 10)[1][:k]
        return (values**2 / (dataset.rows - 1)).cpu().numpy()


def decode_and_copy(trial: Trial) -> None:
    """The least that a fit from the store must do."""
    import torch

    dataset = trial.case.dataset
    read = formats.reader(dataset, trial.path)

    def load(region: Any) -> None:
        torch.from_numpy(read(region)).to(_TORCHS)

    limit.on_every_core(trial, load, list(dataset.regions()) * dataset.repeats)


def products(trial: Trial) -> None:
    """The least that a stream must do in float64."""
    batches = _batches(trial)
    with _timed(trial):
        for batch in batches:
            wide = batch.double()
            wide.T @ wide
