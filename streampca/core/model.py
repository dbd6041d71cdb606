"""The frozen model: what a summary comes to, over all of the input's features."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streampca.core.devices import Array, dtype_of, like
from streampca.core.form import Spectrum
from streampca.core.options import Options
from streampca.core.rotation import Directions, varimax
from streampca.core.summary import Summary

# A component is flipped only if it points against an earlier one by more than this cosine.
_OPPOSED = -0.1
# Loadings within this share of each other count as equally large.
_TIE = 1e-6
# A regression with more parameters than this share of its rows is taken to have that many.
_MOST_PARAMETERS = 0.95


@dataclass(frozen=True)
class Model:
    """A fitted PCA. Features that were masked or not selected are NaN in `mean`, else 0."""

    components: np.ndarray  # (k, features), orthonormal rows
    variances: np.ndarray  # (k,)
    variance_errors: np.ndarray  # (k,) how far each variance may be off
    mean: np.ndarray  # (features,) subtracted if `center`; it fills gaps in any case
    scaling: np.ndarray  # (features,) multiplies the centred features
    weight: float  # rows, or the sum of their weights
    total_variance: float
    residual_variances: tuple[float, float]  # the discarded variances' sum, and sum of squares
    error_inflation: float  # how much larger a new row's error is than a training row's
    floor: float  # singular values below this share of the first carry no signal
    center: bool
    whiten: bool
    rotation: np.ndarray | None = None  # (k, k) orthogonal, applied to the whitened scores

    def __post_init__(self) -> None:
        # Scorers keep copies in other layouts, which an edit in place would leave behind.
        for array in (self.components, self.variances, self.variance_errors, self.mean):
            array.flags.writeable = False

    @cached_property
    def mask(self) -> np.ndarray:
        """True for the features in use."""
        return ~np.isnan(self.mean)

    @cached_property
    def used(self) -> np.ndarray | None:
        """The numbers of the features in use; None if all are."""
        return None if self.mask.all() else np.flatnonzero(self.mask)

    def in_use(self, values: np.ndarray) -> np.ndarray:
        return values if self.used is None else values.take(self.used, axis=-1)

    @property
    def subtracted(self) -> np.ndarray:
        """What is subtracted from each row; NaN at features that are not in use."""
        return self.mean if self.center else 0 * self.mean

    @cached_property
    def inverse_deviations(self) -> np.ndarray:
        """What whitens the scores: 0 for a component without signal, not amplified noise."""
        signal = self.variances > np.maximum(
            self.floor**2 * self.variances[0], self.variance_errors
        )
        return np.divide(1, np.sqrt(self.variances), out=np.zeros(len(signal)), where=signal)

    @cached_property
    def shown(self) -> Directions:
        """The components and variances that users see: the principal ones, unless rotated."""
        principal = Directions(self.components, self.variances)
        return principal if self.rotation is None else principal.rotated(self.rotation)

    def rotated(self, method: str | None) -> Model:
        """Components without signal stay as they are."""
        if method is None:
            return replace(self, rotation=None)
        rotation, signal = np.eye(len(self.variances)), self.inverse_deviations > 0
        if signal.any():
            rotation[np.ix_(signal, signal)] = varimax(
                Directions(self.components[signal], self.variances[signal]).loadings
            )
        return replace(self, rotation=rotation)

    def to_shown(self, scores: Array) -> Array:
        """From the principal scores to those that users get."""
        if self.rotation is not None:
            factors = 1 if self.whiten else np.sqrt(self.shown.variances)
            return scores @ like(self.inverse_deviations[:, None] * self.rotation * factors, scores)
        if self.whiten:
            return scores * like(self.inverse_deviations.astype(dtype_of(scores)), scores)
        return scores

    @property
    def shown_axes(self) -> np.ndarray:
        """What a score of 1 stands for, in the space that was fitted."""
        return self.shown.loadings if self.whiten else self.shown.components

    @property
    def negligible_error(self) -> float:
        """A squared error that rounding alone could cause."""
        return (10 * self.floor) ** 2 * self.total_variance

    @property
    def variance_ratios(self) -> np.ndarray:
        return self.variances / (self.total_variance or 1.0)

    @cached_property
    def id(self) -> str:
        """A digest of what decides a complete row's scores. It ties outputs to their model."""
        digest = hashlib.sha256(repr((self.center, self.whiten)).encode())
        for array in (self.components, self.variances, self.mean, self.scaling):
            digest.update(np.ascontiguousarray(array).data)
        if self.rotation is not None:
            digest.update(np.ascontiguousarray(self.rotation).data)
        return digest.hexdigest()[:16]

    def aligned_with(self, earlier: Model) -> Model:
        """Flip the components that point against their counterparts in an earlier model."""
        overlap = self.components @ earlier.components.T
        nearest = overlap[np.arange(len(overlap)), np.abs(overlap).argmax(axis=1)]
        signs = np.where(nearest < _OPPOSED, -1.0, 1.0)
        rotation = None if self.rotation is None else signs[:, None] * self.rotation
        return replace(self, components=signs[:, None] * self.components, rotation=rotation)


def build(summary: Summary, spectrum: Spectrum, width: int, options: Options) -> Model:
    """The model over `width` features."""
    k, divisor = len(spectrum.vectors), summary.degrees_of_freedom
    variances, errors = spectrum.eigenvalues / divisor, spectrum.errors / divisor
    total = float(summary.sums_of_squares(options).sum() / divisor)
    rest, unknown = variances[k : summary.max_components], summary.max_components - len(variances)
    # Variances that were not computed are taken to be equal, unless more is known of them.
    remainder = max(total - variances.sum(), 0.0) if unknown > 0 else 0.0
    remainder_squares = remainder**2 / max(unknown, 1)
    if spectrum.rest_norm is not None:
        remainder_squares = (spectrum.rest_norm / divisor) ** 2
    return Model(
        components=spread(_signed(spectrum.vectors), width, options, 0.0),
        variances=variances[:k],
        variance_errors=errors,
        mean=spread(np.where(summary.seen, summary.mean, np.nan), width, options, np.nan),
        scaling=spread(summary.scaling(options), width, options, 0.0),
        weight=summary.weight,
        total_variance=total,
        residual_variances=(
            float(rest.sum() + remainder),
            float(rest @ rest + remainder_squares),
        ),
        error_inflation=_error_inflation(variances[:k], rest, remainder, unknown, summary.weight),
        floor=options.tolerance(summary.fits_float32)[1],
        center=bool(options.center),
        whiten=bool(options.whiten),
    ).rotated(options.rotation)


def _error_inflation(
    kept: np.ndarray, rest: np.ndarray, remainder: float, unknown: int, n_samples: float
) -> float:
    """As for a regression, whose parameters are here the mean and the components.

    By first-order perturbation, a component counts for more the nearer it is to a discarded one,
    since chance then helps to choose between them.
    """
    values, sums = np.append(rest, remainder / max(unknown, 1)), np.append(rest, remainder)
    if not sums.any():
        return 1.0
    gaps = kept[:, None] * (1 + n_samples**-0.5) - values
    parameters = 1 + (kept[:, None] / gaps).sum(axis=0) @ sums / sums.sum()
    parameters = min(parameters, _MOST_PARAMETERS * n_samples)
    as_in_regression = (n_samples + parameters) / (n_samples - parameters)
    # A new row cannot lose more than all of its variance.
    all_variance = (1 + 2 / n_samples) * (1 + kept.sum() / sums.sum())
    return float(min(as_in_regression, all_variance))


def spread(values: np.ndarray, width: int, options: Options, rest: float) -> np.ndarray:
    """Values of the selected columns, put among all features."""
    if options.columns is None:
        return values
    full = np.full((*values.shape[:-1], width), rest, np.float64)
    full[..., options.columns] = values
    return full


def _signed(vectors: np.ndarray) -> np.ndarray:
    """Make the largest loading positive; among those equal to within rounding, the first."""
    sizes = np.abs(vectors)
    largest = (sizes >= (1 - _TIE) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    signs = np.sign(vectors[np.arange(len(vectors)), largest])
    return np.multiply(vectors, signs[:, None], out=sizes)
