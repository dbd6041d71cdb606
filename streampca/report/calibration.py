"""Control limits from the training rows themselves, which hold for skewed data too."""

from __future__ import annotations

from streampca.core.model import Model
from streampca.fitted.limits import Limits, for_new_rows, from_theory
from streampca.report.statistics import Statistics


def calibrated(model: Model, training: Statistics, confidence: float) -> Limits:
    """Limits from the training rows' own quantiles, if they are many enough to show them."""
    if training.scored * (1 - confidence) < 2:
        return from_theory(model, confidence)
    error, t2 = (sketch.quantile(confidence, 1) for sketch in (training.errors, training.t2))
    n, k = model.weight, len(model.variances)
    if n > k + 1:
        # A training row helped to set the variances, so its T² follows a narrower law: a beta.
        from scipy.special import betaincinv

        inside = (n - 1) ** 2 / n * betaincinv(k / 2, (n - k - 1) / 2, confidence)
        t2 *= max(from_theory(model, confidence).t2 / inside, 1)
    return Limits(for_new_rows(error, model), float(t2), confidence, "calibrated")
