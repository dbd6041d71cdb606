"""From a summary to the eigenpairs that were asked for, with an estimate of each one's error."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from streampca.core import linalg
from streampca.core.accuracy import summary_errors, within_tolerance
from streampca.core.counting import check_solvable, component_count
from streampca.core.form import Spectrum, Wanted
from streampca.core.options import Options
from streampca.core.summary import Summary
from streampca.errors import InputError

_FEWEST_ROWS_OF_A_SAMPLE = 4
_IN_THE_NOISE = 2 / 3


def decompose(summary: Summary, options: Options, known: Spectrum | None = None) -> Spectrum:
    """The components that `options` asks for, over the summary's columns.

    `known` is what the passes of a wide fit found, which is more accurate than its summary.
    """
    check_solvable(summary, options)
    assert summary.form is not None
    # Constant columns are exact null directions. Leaving them out keeps them exact.
    live = summary.sums_of_squares(options) > 0
    if known is not None:
        return _cut(known, live, summary, options)
    if not live.any():
        nothing = Spectrum(np.zeros(0), np.zeros((0, 0)), np.zeros(0))
        return _with_null_directions(nothing, live, summary, options)

    scaling = summary.scaling(options)
    mean_row = None if options.center else (np.sqrt(summary.weight) * summary.mean * scaling)[live]

    def count(eigenvalues: np.ndarray) -> int:
        return min(component_count(eigenvalues, summary, options), len(eigenvalues))

    found = summary.form.eigenpairs(live, scaling[live], mean_row, Wanted(count, options.count))
    if not within_tolerance(found, summary, options):
        # Columns of very different scale can defeat an eigensolver, though not the summary.
        as_factor = summary.as_factor()
        if as_factor is not summary:
            return decompose(as_factor, options)
    found = replace(found, errors=found.errors + summary_errors(found, summary, options))
    if summary.is_truncated and options.n_components is not None:
        _check_enough(found, summary, options)
    is_whole = not summary.is_truncated and found.rest_norm is None
    return _with_null_directions(found, live, summary, options, is_whole)


def rough_spectrum(sample: Summary, options: Options, wanted: float) -> Spectrum | None:
    """What a sample can show of a count or a share of the components. None if it is too small."""
    if sample.form is None or sample.n_samples <= 1 or sample.n_used < _FEWEST_ROWS_OF_A_SAMPLE:
        return None
    # Past half its rows, a sample's variances say little about the whole.
    wanted = min(wanted, sample.n_used // 2, sample.max_components)
    return decompose(sample, replace(options, n_components=wanted))


def components_foreseen(sample: Summary, options: Options, most: int) -> int:
    """Roughly how many of the `most` that there can be a share of the variance will take."""
    rough = rough_spectrum(sample, options, 1)
    if rough is None:
        return 1
    count = component_count(rough.eigenvalues, sample, options)
    # A count that is near to all that the sample has is in the noise, and grows with the data.
    return count if count < _IN_THE_NOISE * sample.n_used else count * most // sample.n_used


def _cut(known: Spectrum, live: np.ndarray, summary: Summary, options: Options) -> Spectrum:
    k = component_count(known.eigenvalues, summary, options)
    if k > len(known.vectors) >= min(summary.n_used, live.sum()):  # The rest are null.
        return _with_null_directions(
            replace(known, vectors=known.vectors[:, live]), live, summary, options
        )
    _check_enough(known, summary, options)
    return replace(known, vectors=known.vectors[:k], errors=known.errors[:k])


def _check_enough(found: Spectrum, summary: Summary, options: Options) -> None:
    if component_count(found.eigenvalues[: summary.max_components], summary, options) > len(
        found.vectors
    ):
        raise InputError(
            f"This model kept only its {len(found.vectors)} leading directions, fewer than "
            f"`n_components={options.n_components!r}` needs. Fit the data again, with that "
            "setting as a count or with `solver='covariance'`."
        )


def _with_null_directions(
    found: Spectrum, live: np.ndarray, summary: Summary, options: Options, is_whole: bool = True
) -> Spectrum:
    """Put the vectors back among all columns. If the spectrum `is_whole`, the rest of it is 0."""
    n_found, eigenvalues = len(found.vectors), found.eigenvalues[: summary.max_components]
    k = component_count(eigenvalues, summary, options)
    if is_whole:
        eigenvalues = np.pad(eigenvalues, (0, summary.max_components - len(eigenvalues)))
    else:
        k = min(k, n_found)
    # Below the floor a direction is decided by rounding. Choosing it by a rule instead gives the
    # same model for any order or batching of the rows.
    floor = options.tolerance(summary.fits_float32)[1]
    n_signal = int((eigenvalues[: min(n_found, k)] > floor**2 * eigenvalues[0]).sum())
    if n_signal == k and live.all():
        return Spectrum(eigenvalues, found.vectors[:k], found.errors[:k], found.rest_norm)
    vectors = np.zeros((k, len(live)))
    vectors[:n_signal, live] = found.vectors[:n_signal]
    constant = np.flatnonzero(summary.seen & ~live)[: k - n_signal]
    vectors[n_signal + np.arange(len(constant)), constant] = 1
    n_known = n_signal + len(constant)
    if n_known < k:
        rest, known = (
            np.random.default_rng(0).standard_normal((k - n_known, len(live))),
            vectors[:n_known],
        )
        rest *= live
        for _ in range(2):  # Once more removes what rounding left of the known directions.
            rest = linalg.orthonormal(rest - (rest @ known.T) @ known)
        vectors[n_known:] = rest * live
    errors = np.pad(found.errors[:k], (0, max(k - n_found, 0)))
    return Spectrum(eigenvalues, vectors, errors, found.rest_norm)
