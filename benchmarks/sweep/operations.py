"""streampca's side of each operation. The fit that an operation starts from is not timed."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders import ours
from benchmarks.sweep.cases import Draw
from benchmarks.trial import Contender, Trial


def _fitted(trial: Trial) -> Any:
    pca = ours.estimator(trial.case).fit(trial.load())
    _ = pca.explained_variance_
    return pca


def _method(trial: Trial, name: str) -> None:
    pca, x = _fitted(trial), trial.source()
    if name == "inverse_transform":
        x = pca.transform(trial.load())
    with trial.timed():
        np.asarray(getattr(pca, name)(x))


def _merge(trial: Trial, by_command: bool) -> np.ndarray:
    halves = np.array_split(trial.load(), 2)
    first, second = (ours.estimator(trial.case).partial_fit(half) for half in halves)
    if not by_command:
        with trial.timed():
            return first.merge(second).explained_variance_
    *parts, merged = (trial.scratch / f"{name}.npz" for name in ("first", "second", "merged"))
    first.save(parts[0])
    second.save(parts[1])
    with trial.timed():
        ours.call_command("merge", parts, model=merged)
    return ours.saved_variances(merged)


def _job(trial: Trial, name: str, interface: ours.Interface) -> None:
    source, model = str(trial.path), trial.scratch / "model.npz"
    ours.call_job("fit", source, model=model, **ours.settings(trial.case))
    if name == "reconstruct":
        scores = trial.scratch / "scores.zarr"
        ours.call_job("project", source, model=model, out=scores)
        source = str(scores)
    out = trial.scratch / "out.zarr"
    with trial.timed():
        interface(name, source, model=model, out=out)


def contender(draw: Draw) -> Contender:
    """streampca doing the operation through the interface."""
    by_command = draw.interface == "command line"
    interface = ours.call_command if by_command else ours.call_job
    match draw.operation:
        case "fit" if draw.interface == "estimator":
            return ours.fit
        case "fit":
            return partial(ours.fit_job, interface=interface)
        case "partial_fit":
            return ours.partial_fit
        case "update":
            return partial(ours.update_job, interface=interface)
        case "merge":
            return partial(_merge, by_command=by_command)
        case "project" | "reconstruct":
            return partial(_job, name=draw.operation, interface=interface)
    return partial(_method, name=draw.operation)
