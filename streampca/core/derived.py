"""Quantities that follow from a summary or a model, and are not stored."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from streampca.core.devices import to_host
from streampca.core.model import Model, spread
from streampca.core.options import Options
from streampca.core.summary import Summary

# The covariance of more features is over 2 GB, too much to compute for a look at an attribute.
_WIDEST = 2**14


def mean(summary: Summary, options: Options) -> np.ndarray:
    return summary.mean if options.center else np.zeros(summary.width)


def variance(summary: Summary, options: Options) -> np.ndarray:
    return summary.diagonal / (summary.weight or 1)


def fitted_variance(summary: Summary, options: Options) -> np.ndarray:
    """In the space that was fitted, where they add up to the model's total."""
    return summary.sums_of_squares(options) / summary.degrees_of_freedom


def per_feature(
    quantity: Callable[[Summary, Options], np.ndarray],
    summary: Summary,
    options: Options,
    width: int,
    rest: float,
) -> np.ndarray:
    """A quantity for all features, with `rest` at those that are not in use."""
    return spread(np.where(summary.seen, quantity(summary, options), rest), width, options, rest)


def sample_covariance(summary: Summary, options: Options, width: int) -> np.ndarray:
    matrix = None
    if summary.form is not None and (
        summary.width <= _WIDEST or summary.form.solver == "covariance"
    ):
        matrix = to_host(summary.form.as_matrix())
    if matrix is None:
        raise AttributeError(
            "This model kept only part of the covariance. Fit with solver='covariance' to have "
            "all of it, or use get_covariance() for the model's."
        )
    rows = spread(matrix / summary.degrees_of_freedom, width, options, 0)
    return spread(rows.T, width, options, 0)


def sampling_errors(variances: np.ndarray, model: Model) -> np.ndarray:
    """North et al. (1982): how far each would move in another sample of independent rows."""
    return variances * np.sqrt(2 / model.weight)


def model_covariance(model: Model, noise: float, power: int) -> np.ndarray:
    """The covariance of probabilistic PCA (power 1) or its pseudo-inverse (power -1)."""
    values = np.append(np.maximum(model.variances, noise), noise)
    values = np.power(values, power, out=np.zeros_like(values), where=values > 0)
    kept = model.components.T * (values[:-1] - values[-1]) @ model.components
    return kept + np.diag(values[-1] * model.mask)
