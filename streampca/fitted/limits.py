"""Control limits: how large an ordinary row's squared error and T² can be."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core.model import Model

CONFIDENCE = 0.99
#: A row is far out beyond this many times a limit. Ordinary rows often pass it by less.
FAR = 5


@dataclass(frozen=True)
class Limits:
    """Each limit is passed by a share `1 - confidence` of rows like those in training."""

    squared_error: float
    t2: float
    confidence: float
    method: str  # "theory" or "calibrated"; a monitor's are "provisional" or "judged"

    def excess(self, errors: np.ndarray, t2: np.ndarray) -> np.ndarray:
        """Each row's worse statistic over its limit: above 1 if it is flagged, NaN if skipped."""
        with np.errstate(over="ignore"):
            return np.maximum(errors / max(self.squared_error, np.finfo(float).tiny), t2 / self.t2)


def from_theory(model: Model, confidence: float) -> Limits:
    """Limits for Gaussian rows: Box's scaled chi-square for the error, Hotelling's F for T²."""
    from scipy.special import chdtri, fdtri

    n, k = model.weight, max(int((model.inverse_deviations > 0).sum()), 1)
    total, squares = model.residual_variances
    error = squares / total * chdtri(total**2 / squares, 1 - confidence) if squares else 0.0
    t2 = chdtri(k, 1 - confidence)
    if n > k + 1:
        t2 = k * (n - 1) * (n + 1) / (n * (n - k)) * fdtri(k, n - k, confidence)
    return Limits(for_new_rows(error, model), float(t2), confidence, "theory")


def carried_over(limits: Limits, earlier: Model, later: Model) -> Limits:
    """Limits for an updated model, as far above theory as the calibrated ones were."""
    before, after = (from_theory(model, limits.confidence) for model in (earlier, later))
    if not before.squared_error:
        return after
    error = after.squared_error * limits.squared_error / before.squared_error
    return Limits(error, after.t2 * limits.t2 / before.t2, limits.confidence, limits.method)


def for_new_rows(error: float, model: Model) -> float:
    # An error at the level of rounding is no alarm, even if training had none at all.
    return float(max(error * model.error_inflation, model.negligible_error))
