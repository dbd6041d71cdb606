"""From a summary to its leading eigenpairs, with an estimate of each one's error."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from streampca.core import linalg
from streampca.core.forms import Factor, Scatter, Spectrum
from streampca.core.options import Options
from streampca.core.summarize import ROUNDING
from streampca.core.summary import Summary
from streampca.errors import InputError

Count = Callable[[np.ndarray], int]


def decompose(summary: Summary, options: Options) -> Spectrum:
    """The components that `options` asks for, over the summary's columns."""
    check_solvable(summary, options)
    form, energy = summary.form, summary.energy(options)
    # Constant columns are exact null directions. Leaving them out keeps them exact.
    live = energy > 0
    if isinstance(form, Spectrum):
        k = component_count(form.squares, summary, options)
        if k > len(form.vectors) >= min(summary.used, live.sum()):  # The rest are null.
            found = Spectrum(form.squares, form.vectors[:, live], form.errors)
            return _with_null_directions(found, live, summary, options)
        if k > len(form.vectors):
            raise InputError(
                f"This model kept only its {len(form.vectors)} leading components, fewer than "
                f"`n_components={options.n_components!r}` needs. Fit the data again."
            )
        return Spectrum(form.squares, form.vectors[:k], form.errors[:k])

    scaling = summary.scaling(options)
    mean_row = None if options.center else (np.sqrt(summary.weight) * summary.mean * scaling)[live]

    def count(squares: np.ndarray) -> int:
        return min(component_count(squares, summary, options), len(squares))

    if not live.any():
        found = Spectrum(np.zeros(0), np.zeros((0, 0)), np.zeros(0))
    elif isinstance(form, Scatter):
        found = _of_scatter(form, live, scaling[live], mean_row, count)
        if not within_tolerance(found, summary, options):
            # Columns of very different scale defeat the eigensolver, though not the scatter.
            return decompose(summary.as_factor(), options)
    else:
        assert isinstance(form, Factor)
        found = _of_factor(form, live, scaling[live], mean_row, count)

    if live.any():
        noise = summary.rounding + (summary.rounding > 0) * summary.squares * _bias(summary)
        errors = found.errors + _rounding_errors(found, (noise * scaling**2)[live], energy[live])
        if isinstance(form, Factor) and form.dropped.any():
            errors += min((form.dropped * scaling**2).max(), _unexplained(found, energy))
        found = replace(found, errors=errors)
    return _with_null_directions(found, live, summary, options)


def check_solvable(summary: Summary, options: Options) -> None:
    if summary.form is None:
        raise InputError(
            "No rows are left to fit: there were none, or all had zero weight or were missing."
        )
    if summary.used > 1 and summary.count <= 1:
        raise InputError(
            f"`sample_weight` adds up to {summary.count:g}. Weights count repeats of a row and "
            "variances divide by their sum minus 1, so scale them to a mean of 1."
        )
    if options.count is not None and options.count > summary.rank:
        raise too_many(options.count, summary.used, int(summary.seen.sum()))


def too_many(count: int, rows: int, features: int) -> InputError:
    return InputError(
        f"`n_components={count}` is more than the data has: n_samples={rows:,} and "
        f"n_features={features:,} allow at most {min(rows, features):,}."
    )


def component_count(squares: np.ndarray, summary: Summary, options: Options) -> int:
    """How many components to keep. It exceeds `len(squares)` if those do not reach the share."""
    if options.share is not None:
        goal = options.share * summary.energy(options).sum()
        return (
            min(int(np.searchsorted(np.cumsum(squares), goal, "right")) + 1, summary.rank)
            if goal
            else 1
        )
    if options.n_components == "mle":
        return _minka(squares, summary)
    # Repeating rows adds only null components, which are not worth more than a little memory.
    cheap = summary.rank * len(summary.seen) <= 2**20
    return options.count or (summary.rank if cheap else min(summary.rank, summary.used))


def allowed_errors(squares: np.ndarray, summary: Summary, options: Options) -> np.ndarray:
    """The tolerance on singular values, as one on their squares."""
    tol, floor = options.tolerance(summary.coarse)
    values = np.sqrt(squares)
    slack = tol * values + floor * values[0]
    return slack * np.maximum(2 * values - slack, slack)


def within_tolerance(spectrum: Spectrum, summary: Summary, options: Options) -> bool:
    kept = spectrum.squares[: len(spectrum.errors)]
    return bool((spectrum.errors <= allowed_errors(kept, summary, options)).all())


def _of_scatter(
    form: Scatter, live: np.ndarray, scaling: np.ndarray, mean_row: np.ndarray | None, count: Count
) -> Spectrum:
    matrix = form.matrix if live.all() else form.matrix[np.ix_(live, live)]
    if (scaling != 1).any():
        matrix = matrix * scaling
        matrix *= scaling[:, None]
    if mean_row is not None:
        matrix = matrix + np.multiply.outer(mean_row, mean_row)
    squares, vectors = linalg.eigen(matrix, count)
    return Spectrum(squares, vectors, np.full(len(vectors), linalg.EIGEN_ERROR * squares[0]))


def _of_factor(
    form: Factor, live: np.ndarray, scaling: np.ndarray, mean_row: np.ndarray | None, count: Count
) -> Spectrum:
    rows = form.rows if live.all() else form.rows[:, live]
    if (scaling != 1).any():
        rows = rows * scaling
    if mean_row is not None:
        rows = np.vstack([rows, mean_row])
    if rows.shape[1] < 2 * len(rows) and (len(rows) < 200 or count(np.ones(len(rows))) > 100):
        _, values, right = np.linalg.svd(rows, full_matrices=False)
        k = count(values**2)
        return Spectrum(values**2, right[:k], linalg.singular_error(values**2)[:k])
    squares, left, errors = linalg.row_spectrum(rows, count)
    return Spectrum(squares, linalg.orthonormal(left @ rows), errors[: len(left)])


def _bias(summary: Summary) -> float:
    """The share of rounding that does not shrink as pieces are added."""
    return ROUNDING[summary.precision] / 50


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


def _with_null_directions(
    found: Spectrum, live: np.ndarray, summary: Summary, options: Options
) -> Spectrum:
    """Put the vectors back among all columns, and add directions without variance if asked."""
    have = len(found.vectors)
    squares = found.squares[: summary.rank]
    truncated = isinstance(summary.form, Factor) and summary.form.dropped.any()
    k = component_count(squares, summary, options)
    if truncated and k > have:
        if options.n_components is not None:
            raise InputError(
                f"This model was truncated to {have} directions, fewer than "
                f"`n_components={options.n_components!r}` needs. Fit again with that setting as "
                "a count, or with `solver='covariance'`."
            )
        k = have
    if not truncated and len(squares) < summary.rank:
        squares = np.pad(squares, (0, summary.rank - len(squares)))
    # Below the floor a direction is decided by rounding. Choosing it by a rule instead gives the
    # same model for any order or batching of the rows.
    floor = options.tolerance(summary.coarse)[1]
    signal = int((squares[: min(have, k)] > floor**2 * squares[0]).sum())
    if signal == k and live.all():
        return Spectrum(squares, found.vectors[:k], found.errors[:k])
    vectors = np.zeros((k, len(live)))
    vectors[:signal, live] = found.vectors[:signal]
    constant = np.flatnonzero(summary.seen & ~live)[: k - signal]
    vectors[signal + np.arange(len(constant)), constant] = 1
    if (known := signal + len(constant)) < k:
        rest = np.random.default_rng(0).standard_normal((k - known, len(live))) * live
        for _ in range(2):
            rest = linalg.orthonormal(rest - (rest @ vectors[:known].T) @ vectors[:known])
        vectors[known:] = rest * live
    return Spectrum(squares, vectors, np.pad(found.errors[:k], (0, max(k - have, 0))))


def _minka(squares: np.ndarray, summary: Summary) -> int:
    """The rank with the most evidence, by Minka (2000), equation 30."""
    n, d = summary.weight, int(summary.seen.sum())
    if summary.rank < d or (isinstance(summary.form, Factor) and summary.form.dropped.any()):
        raise InputError(
            f"`n_components='mle'` needs the whole spectrum and at least as many rows as features "
            f"({summary.used:,} and {d:,} here). Give a count or a share instead."
        )
    if d == 1 or not squares.any():
        return 1
    # The evidence ranks alike at any scale. Values at rounding level count as equal noise.
    values = np.maximum(np.pad(squares, (0, d - len(squares))) / squares[0], 1e-15)
    rest = np.cumsum(values[::-1])[::-1]
    evidence, prior, pairs = np.full(d, -np.inf), 0.0, 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        for k in range(1, min(d, int((values > 1e-15).sum()) + 1)):
            kept, last, noise = values[:k], values[k - 1], rest[k] / (d - k)
            half = (d - k + 1) / 2
            prior += math.lgamma(half) - half * math.log(math.pi) - math.log(2)
            pairs += np.log(last - values[k:]).sum() + np.log(1 / last - 1 / kept[:-1]).sum()
            free = d * k - k * (k + 1) / 2
            curvature = pairs + (d - k) * np.log(1 / noise - 1 / kept).sum() + free * math.log(n)
            likelihood = -n / 2 * (np.log(kept).sum() + (d - k) * math.log(noise))
            volume = (free + k) / 2 * math.log(2 * math.pi) - curvature / 2 - k / 2 * math.log(n)
            evidence[k] = prior + likelihood + volume
    return max(int(np.argmax(np.where(np.isfinite(evidence), evidence, -np.inf))), 1)
