"""How far a spectrum may be off, and how far the tolerance allows."""

from __future__ import annotations

import numpy as np

from streampca.core import linalg
from streampca.core.forms import Factor, Spectrum
from streampca.core.options import Options
from streampca.core.summary import Summary
from streampca.core.sums import ROUNDING


def allowed_errors(squares: np.ndarray, summary: Summary, options: Options) -> np.ndarray:
    """The tolerance on singular values, as one on their squares."""
    tol, floor = options.tolerance(summary.coarse)
    values = np.sqrt(squares)
    slack = tol * values + floor * values[0]
    return slack * np.maximum(2 * values - slack, slack)


def within_tolerance(spectrum: Spectrum, summary: Summary, options: Options) -> bool:
    kept = spectrum.squares[: len(spectrum.errors)]
    return bool((spectrum.errors <= allowed_errors(kept, summary, options)).all())


def summary_errors(
    found: Spectrum, summary: Summary, scaling: np.ndarray, energy: np.ndarray
) -> np.ndarray:
    """What the summary's rounding and truncation add to the errors of a spectrum found in it."""
    bias = ROUNDING[summary.precision] / 50  # The share that does not shrink as pieces are added.
    noise, live = summary.rounding + (summary.rounding > 0) * summary.squares * bias, energy > 0
    errors = _rounding_errors(found, (noise * scaling**2)[live], energy[live])
    if isinstance(summary.form, Factor) and summary.truncated:
        errors += min((summary.form.dropped * scaling**2).max(), _unexplained(found, energy))
    return errors


def _rounding_errors(found: Spectrum, noise: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """How far the rounding of the products may have moved each eigenvalue."""
    squares, k = found.squares, len(found.vectors)
    if not noise.any():
        return np.zeros(k)
    weights = found.vectors**2
    # Entries round independently, so to first order a vector v feels sum(v**2 * noise)...
    felt = np.full(len(squares), max(noise.max(), 0) if k < len(squares) else 0.0)
    felt[:k] = weights @ noise
    # ...a direction not computed feels at most the noise that the others leave...
    felt[k:] = np.minimum(felt[k:], noise @ np.maximum(1 - weights.sum(axis=0), 0))
    # ...m nearly equal eigenvalues spread by sqrt(m) times that...
    reach = np.sqrt(len(squares)) * felt
    cluster = np.searchsorted(-squares, reach - squares, "right") - np.searchsorted(
        -squares, -reach - squares
    )
    errors = felt * np.sqrt(np.maximum(cluster, 1))
    # ...and duplicated columns round alike, which moves their eigenvalue in proportion.
    errors[:k] += squares[:k] * (weights @ (noise / energy))
    return linalg.sorted_errors(squares, errors)[:k]


def _unexplained(found: Spectrum, energy: np.ndarray) -> float:
    """All that truncation lost. No single eigenvalue can have lost more."""
    total = energy.sum()
    return float(max(total - found.squares.sum(), 0) + linalg.SINGULAR_ERROR * total)
