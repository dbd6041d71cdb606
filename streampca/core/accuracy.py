"""How far a spectrum may be off, and how far the tolerance allows."""

from __future__ import annotations

import numpy as np

from streampca.core import linalg
from streampca.core.form import Spectrum
from streampca.core.options import Options
from streampca.core.shifting import BIAS, ROUNDING
from streampca.core.summary import Summary


def allowed_errors(eigenvalues: np.ndarray, summary: Summary, options: Options) -> np.ndarray:
    """The tolerance on singular values, as one on their squares."""
    tol, floor = options.tolerance(summary.fits_float32)
    if summary.is_pairwise:  # The promise is about values that are known, and this is an estimate.
        return np.full(len(eigenvalues), np.inf)
    singular_values = np.sqrt(eigenvalues)
    slack = tol * singular_values + floor * singular_values[0]
    return slack * np.maximum(2 * singular_values - slack, slack)


def within_tolerance(spectrum: Spectrum, summary: Summary, options: Options) -> bool:
    kept = spectrum.eigenvalues[: len(spectrum.errors)]
    return bool((spectrum.errors <= allowed_errors(kept, summary, options)).all())


def summary_errors(found: Spectrum, summary: Summary, options: Options) -> np.ndarray:
    """What the summary's own flaws add to the errors of a spectrum of its varying columns."""
    assert summary.form is not None
    scaling, squares = summary.scaling(options), summary.sums_of_squares(options)
    live = squares > 0
    errors = _rounding_errors(found, (noise(summary) * scaling**2)[live], squares[live])
    errors += _mean_errors(found, (summary.bias * scaling**2)[live], summary.precision)
    errors += scale_errors(found, summary, options, live)
    if summary.is_truncated:
        total = squares.sum()
        unexplained = max(total - found.eigenvalues.sum(), 0) + linalg.SINGULAR_ERROR * total
        errors += summary.form.truncation_error(scaling, unexplained)
    return errors + _filling_errors(found, summary, options)


def noise(summary: Summary) -> np.ndarray:
    """How far each entry of the scatter's diagonal may be off."""
    return summary.rounding + summary.bias


def _rounding_errors(found: Spectrum, noise: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """How far the rounding of the products may have moved each eigenvalue."""
    eigenvalues, k = found.eigenvalues, len(found.vectors)
    if not noise.any():
        return np.zeros(k)
    shares = found.vectors**2
    # Entries round independently, so to first order a vector v moves by sum(v**2 * noise)...
    first_order = np.empty(len(eigenvalues))
    first_order[:k] = shares @ noise
    # ...a direction that was not computed by at most the noise that the others leave...
    first_order[k:] = min(noise.max(), noise @ np.maximum(1 - shares.sum(axis=0), 0))
    # ...m nearly equal eigenvalues spread by sqrt(m) times that...
    reach = np.sqrt(len(eigenvalues)) * first_order
    above = np.searchsorted(-eigenvalues, -(eigenvalues + reach))
    below = np.searchsorted(-eigenvalues, -(eigenvalues - reach), "right")
    errors = first_order * np.sqrt(np.maximum(below - above, 1))
    # ...and duplicated columns round alike, which moves their eigenvalue in proportion.
    errors[:k] += eigenvalues[:k] * (shares @ (noise / squares))
    return linalg.sorted_errors(eigenvalues, errors)[:k]


def _mean_errors(found: Spectrum, bias: np.ndarray, precision: str) -> np.ndarray:
    """A piece's mean is rounded too. That moves its rows, which shows if later ones lie far off."""
    moved = found.vectors**2 @ (BIAS * ROUNDING[precision] * bias)
    return 2 * np.sqrt(found.eigenvalues[: len(moved)] * moved)


def scale_errors(
    found: Spectrum, summary: Summary, options: Options, columns: np.ndarray | slice
) -> np.ndarray:
    """Standardising divides by rounded deviations. That cancels only if the data is centred."""
    k = len(found.vectors)
    if options.center or not options.standardize:
        return np.zeros(k)
    relative = _share(noise(summary), summary.diagonal)[columns]
    return found.eigenvalues[:k] * (found.vectors**2 @ relative)


def _filling_errors(found: Spectrum, summary: Summary, options: Options) -> np.ndarray:
    """Gaps were filled with means that have moved since.

    By Weyl's inequality, no singular value moves further than the data would if filled again.
    """
    eigenvalues = found.eigenvalues[: len(found.vectors)]
    if summary.fills is None or not summary.fills.outdated:
        return np.zeros(len(eigenvalues))
    moved = summary.fills.squared_distance(summary.weight, summary.mean)
    distance = np.sqrt(moved @ summary.scaling(options) ** 2)
    errors = distance * (2 * np.sqrt(eigenvalues) + distance)
    if options.standardize:  # Each column's scatter would also shrink, by up to `moved`.
        remaining = np.maximum(summary.diagonal - moved, linalg.EPS * summary.diagonal)
        errors += (eigenvalues + errors) * _share(moved, remaining).max()
    return errors


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(len(part)), where=whole > 0)
