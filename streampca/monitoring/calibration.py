"""Limits from rows that were judged before they were learned, as tomorrow's will be."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np

from streampca.core.model import Model
from streampca.fitted.limits import Limits
from streampca.monitoring.ledger import Norm
from streampca.report.statistics import Histogram

# Limits stay provisional until so many runs have passed, with so many rows expected beyond a limit.
_FEWEST_RUNS, _FEWEST_BEYOND = 3, 5
# Older runs are let go once the others are this many, with this many rows beyond a limit. They
# were judged by a poorer model, but one unusual night must not move the limits.
_RUNS_WANTED, _BEYOND_WANTED, _MOST_RUNS = 20, 200, 200


def with_judged(norm: Norm, errors: np.ndarray, t2: np.ndarray, confidence: float) -> Norm:
    """With one more run's sound rows."""
    if not len(errors):
        return norm
    judged = (*norm.judged, (Histogram.of(errors), Histogram.of(t2)))[-_MOST_RUNS:]
    while len(judged) > _RUNS_WANTED and _beyond(judged[1:], confidence) >= _BEYOND_WANTED:
        judged = judged[1:]
    return replace(norm, judged=judged)


def _beyond(judged: tuple[tuple[Histogram, Histogram], ...], confidence: float) -> float:
    return sum(int(errors.counts.sum()) for errors, _ in judged) * (1 - confidence)


def judged_limits(norm: Norm, model: Model, confidence: float) -> Limits | None:
    """None until there are enough rows."""
    later = norm.judged[1:]  # The first run's rows were only held out of a fit of their own.
    if len(later) < _FEWEST_RUNS or _beyond(later, confidence) < _FEWEST_BEYOND:
        return None
    errors, t2 = (
        reduce(Histogram.merge, each).quantile(confidence, 1)
        for each in zip(*norm.judged, strict=True)
    )
    return Limits(max(errors, model.negligible_error), t2, confidence, "judged")
