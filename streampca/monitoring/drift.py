"""The gate on drift: a mean that has moved from a fixed baseline, and stays away.

The model itself follows a slow drift, so that no row looks odd to it. The baseline does not. Each
batch's mean is measured along the baseline's components, and in what they leave of each feature.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streampca.fitted.fit import Fit
from streampca.fitted.limits import FAR
from streampca.monitoring.gates import Evidence, Failure, Gates
from streampca.monitoring.ledger import Baseline, Norm

# Batches in a row that must be off in the same way. One or two may be an event that passes,
# and fail only if they are far out.
_SUSTAINED = 3
# Means that are kept, to know how they vary from one batch to the next.
_MEANS_KEPT = 20
# A mean counts as off only beyond this many times that variation, whatever the gate allows.
_NOISE_FACTOR = 5
# No residual deviation counts as less than this share of their root mean square.
_LEAST_DEVIATION = 0.3
# Of a normal variable's deviation to the median size of its successive differences.
_DEVIATION_PER_STEP = 1.048


def baseline_of(fit: Fit) -> Baseline:
    model, summary = fit.model, fit.summary
    total = summary.sums_of_squares(fit.options)[summary.seen] / summary.degrees_of_freedom
    residual = np.maximum(total - model.variances @ model.in_use(model.components) ** 2, 0)
    least = _LEAST_DEVIATION**2 * residual.mean() + model.negligible_error + np.finfo(float).tiny
    return Baseline(model, np.sqrt(model.error_inflation * np.maximum(residual, least)))


@dataclass(frozen=True)
class Drift:
    failures: list[Failure]
    notes: dict[int, str]  # For each batch that is off, but not yet for long.
    means: tuple[np.ndarray, ...]  # The norm's, with those of these batches.
    shift: float | None  # The last batch's largest.


def measure(evidence: Evidence, norm: Norm, gates: Gates) -> Drift:
    failures, notes, means, largest = [], {}, norm.means, None
    for batch, is_late in enumerate(evidence.arrivals.are_late):
        mean = None if is_late else evidence.mean(batch)
        if mean is None:
            continue
        means = (*means, mean)[-_MEANS_KEPT:]
        if norm.baseline is None or len(means) < _SUSTAINED:
            continue
        shifts = _shifts(norm.baseline, means)
        shift, latest = shifts[-1], shifts[-_SUSTAINED:]
        largest = float(np.abs(shift).max())
        bound = _bound(shifts, len(norm.baseline.model.variances), gates.max_drift)
        is_sustained = (latest > bound).all(axis=0) | (latest < -bound).all(axis=0)
        fails, is_off = is_sustained | (np.abs(shift) > FAR * bound), np.abs(shift) > bound
        if fails.any():
            reason = _in_words(evidence, batch, norm.baseline, shift * fails, gates)
            failures.append(Failure(batch, "max_drift", reason))
        elif is_off.any():
            words = _in_words(evidence, batch, norm.baseline, shift * is_off, gates)
            notes[batch] = f"{words} It fails if it stays so for {_SUSTAINED} batches."
    return Drift(failures, notes, means, largest)


def _shifts(baseline: Baseline, means: Sequence[np.ndarray]) -> np.ndarray:
    """For each mean, its scores and then its residuals, in the baseline's deviations."""
    model = baseline.model
    components = model.in_use(model.components)
    moved = (np.array(means) - model.in_use(model.mean)) * model.in_use(model.scaling)
    scores = moved @ components.T
    residuals = (moved - scores @ components) / baseline.residual_deviations
    return np.hstack([scores * model.inverse_deviations, residuals])


def _bound(shifts: np.ndarray, n_scores: int, allowed: float) -> np.ndarray:
    """The largest shift that is not off, for each score and each residual."""
    # Steps from one batch to the next show the noise of a mean, and hardly any of a slow drift.
    noise = _DEVIATION_PER_STEP * np.median(np.abs(np.diff(shifts, axis=0)), axis=0)
    for kind in (noise[:n_scores], noise[n_scores:]):  # A few steps may be small by chance.
        np.maximum(kind, np.median(kind), out=kind)
    return np.maximum(allowed, _NOISE_FACTOR * noise)


def _in_words(
    evidence: Evidence, batch: int, baseline: Baseline, shift: np.ndarray, gates: Gates
) -> str:
    model, k = baseline.model, len(baseline.model.variances)
    blame = shift[:k] ** 2 @ model.in_use(model.components) ** 2 + shift[k:] ** 2
    return (
        f"The mean has drifted from the baseline by {np.abs(shift).max():.1f} standard deviations, "
        f"over the {gates.max_drift:g} allowed, {evidence.during(batch)}. "
        + evidence.to_blame(blame)
    )
