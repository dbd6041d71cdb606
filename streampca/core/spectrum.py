"""From a summary to its leading eigenpairs, with an estimate of each one's error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from streampca.core import linalg
from streampca.core.accuracy import summary_errors, within_tolerance
from streampca.core.counting import check_solvable, component_count
from streampca.core.forms import Factor, Scatter, Spectrum
from streampca.core.options import Options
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
        found = replace(
            found, errors=found.errors + summary_errors(found, summary, scaling, energy)
        )
    return _with_null_directions(found, live, summary, options)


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
    # The Gram matrix is much faster, but seldom resolves the lower half of a factor's spectrum.
    height, width = rows.shape
    if width < 2 * height and (height < 200 or count(np.ones(height)) > height // 2):
        _, values, right = np.linalg.svd(rows, full_matrices=False)
        k = count(values**2)
        return Spectrum(values**2, right[:k], linalg.singular_error(values**2)[:k])
    squares, left, errors = linalg.row_spectrum(rows, count)
    return Spectrum(squares, linalg.orthonormal(left @ rows), errors[: len(left)])


def _with_null_directions(
    found: Spectrum, live: np.ndarray, summary: Summary, options: Options
) -> Spectrum:
    """Put the vectors back among all columns, and add directions without variance if asked."""
    have = len(found.vectors)
    squares = found.squares[: summary.rank]
    k, truncated = component_count(squares, summary, options), summary.truncated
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
