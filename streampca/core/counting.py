"""How many components there can be, and how many to keep."""

from __future__ import annotations

import math

import numpy as np

from streampca.core.options import Options
from streampca.core.summary import Summary
from streampca.errors import InputError

# Null components are added to a model as long as it stays under this many values, or 8 MB.
_CHEAP_VALUES = 2**20
# Eigenvalues under this share of the largest are rounding.
_ROUNDING_LEVEL = 1e-15


def check_solvable(summary: Summary, options: Options) -> None:
    if summary.form is None:
        raise InputError(
            "No rows are left to fit: there were none, or all had zero weight or were missing."
        )
    if summary.n_used > 1 and summary.n_samples <= 1:
        raise InputError(
            f"`sample_weight` adds up to {summary.n_samples:g}. Weights count repeats of a row and "
            "variances divide by their sum minus 1, so scale them to a mean of 1."
        )
    if options.count is not None and options.count > summary.max_components:
        raise too_many(options.count, summary.n_used, int(summary.seen.sum()))


def too_many(count: int, rows: int, features: int) -> InputError:
    return InputError(
        f"`n_components={count}` is more than the data has: n_samples={rows:,} and "
        f"n_features={features:,} allow at most {min(rows, features):,}."
    )


def component_count(eigenvalues: np.ndarray, summary: Summary, options: Options) -> int:
    """How many components to keep. More than are given, if those do not reach the share."""
    if options.share is not None:
        goal = options.share * summary.sums_of_squares(options).sum()
        reaching = int(np.searchsorted(np.cumsum(eigenvalues), goal, "right")) + 1
        return min(reaching, summary.max_components) if goal else 1
    if options.n_components == "mle":
        return _minka(eigenvalues, summary)
    # Repeating rows adds only null components, which are not worth more than a little memory.
    cheap = summary.max_components * summary.width <= _CHEAP_VALUES
    return options.count or (
        summary.max_components if cheap else min(summary.max_components, summary.n_used)
    )


def _minka(eigenvalues: np.ndarray, summary: Summary) -> int:
    """The rank with the most evidence, by Minka (2000), equation 30."""
    n, d = summary.weight, int(summary.seen.sum())
    if summary.max_components < d or summary.is_truncated:
        raise InputError(
            f"`n_components='mle'` needs the whole spectrum and at least as many rows as features "
            f"({summary.n_used:,} and {d:,} here). Give a count or a share instead."
        )
    if d == 1 or not eigenvalues.any():
        return 1
    # The evidence ranks alike at any scale. Values at rounding level count as equal noise.
    values = np.maximum(
        np.pad(eigenvalues, (0, d - len(eigenvalues))) / eigenvalues[0], _ROUNDING_LEVEL
    )
    rest = np.cumsum(values[::-1])[::-1]
    evidence, prior, pairs = np.full(d, -np.inf), 0.0, 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        for k in range(1, min(d, int((values > _ROUNDING_LEVEL).sum()) + 1)):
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
