"""The summary of some rows, which is all that PCA needs of them, and how two summaries merge."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streampca.core import prepare
from streampca.core.devices import to_host
from streampca.core.filling import Fills, Observed
from streampca.core.form import Form
from streampca.core.options import Options
from streampca.core.pairs import Pairs


@dataclass(frozen=True)
class Summary:
    """Weight, mean and scatter. Vectors have one entry for each selected column."""

    weight: float  # The sum of the rows' weights, after forgetting.
    # The mean is origin + offset. Apart, they keep differences of means exact at an offset of 1e8.
    origin: np.ndarray
    offset: np.ndarray
    diagonal: np.ndarray  # The scatter's.
    form: Form | None  # The scatter. None without any weight.

    # Which rows and features these are.
    n_rows: int  # Rows passed over, used or not: the clock of `half_life`.
    n_used: int  # Rows with values and a positive weight.
    n_samples: float  # The sum of their sample weights, before forgetting.
    first_row: int  # The number of one that was used, to place errors.
    seen: np.ndarray  # False for a feature that was always missing.

    # How far it can be trusted.
    # Entry (i, j) of the scatter may be off by about sqrt(rounding[i] * rounding[j]).
    rounding: np.ndarray
    bias: np.ndarray  # A part of that which does not shrink as pieces are added.
    precision: str = "float64"  # The least precise dtype used for products.
    fits_float32: bool = True  # Whether all input did, which sets the tolerance.
    fills: Fills | None = None  # None unless gaps were filled.

    @classmethod
    def empty(cls, width: int, n_rows: int = 0) -> Summary:
        zeros = np.zeros(width)
        return cls(
            0.0, zeros, zeros, zeros, None, n_rows, 0, 0.0, 0, np.zeros(width, bool), zeros, zeros
        )

    @property
    def width(self) -> int:
        return len(self.seen)

    @property
    def mean(self) -> np.ndarray:
        return self.origin + self.offset

    @property
    def degrees_of_freedom(self) -> float:
        return prepare.degrees_of_freedom(self.weight)

    @property
    def max_components(self) -> int:
        """The most components there can be. A whole-number weight counts as repeated rows."""
        return min(max(self.n_used, int(self.n_samples)), int(self.seen.sum()))

    @property
    def max_rank(self) -> int | None:
        return None if self.form is None else self.form.max_rank

    @property
    def is_truncated(self) -> bool:
        return self.form is not None and self.form.is_truncated

    @property
    def is_pairwise(self) -> bool:
        """Whether there were gaps, so that its mean and scatter are estimates."""
        return isinstance(self.form, Pairs)

    @property
    def missing_share(self) -> float:
        """Of the values of the rows and features in use, those that were gaps."""
        gaps = 0.0 if self.fills is None else self.fills.weight.sum()
        if isinstance(self.form, Pairs):
            gaps += (self.weight - self.form.weights.diagonal()[self.seen]).sum()
        return float(gaps / (self.weight * self.seen.sum() or 1))

    def with_pairs(self, pairs: Pairs) -> Summary:
        """With the weight, the means and the scatter that these come to."""
        return replace(
            self,
            weight=pairs.weight,
            origin=pairs.origin,
            offset=pairs.offsets.diagonal().copy(),
            diagonal=pairs.diagonal,
            form=pairs,
        )

    def scale(self, options: Options) -> np.ndarray:
        return prepare.scale(self.diagonal, self.weight, options)

    def scaling(self, options: Options) -> np.ndarray:
        """The multipliers that take centred features into the space that is fitted."""
        return prepare.scaling(self.diagonal, self.weight, self.seen, options, options.columns)

    def sums_of_squares(self, options: Options) -> np.ndarray:
        """Each feature's, in the space that is fitted."""
        unscaled = self.diagonal if options.center else self.diagonal + self.weight * self.mean**2
        return unscaled * self.scaling(options) ** 2

    def means_with(self, later: Observed, n_later: int, options: Options) -> np.ndarray:
        """The means of all values observed in these rows, and in `n_later` rows that follow."""
        weight, mean = self.weight * self.seen, self.mean
        if self.fills is not None:
            weight = np.maximum(weight - self.fills.weight, 0)
            mean = self.fills.observed_mean(self.weight, mean)
        weight = weight * _decay(n_later, options)
        mean = np.where(self.seen, mean, np.nan)
        earlier = Observed(weight, weight * np.nan_to_num(mean), mean, mean)
        return np.where(later.weight > 0, earlier.merge(later).means(), mean)

    def reordered(self, order: np.ndarray) -> Summary:
        """With column `order[i]` as column i."""
        return replace(
            self,
            origin=self.origin[order],
            offset=self.offset[order],
            diagonal=self.diagonal[order],
            form=None if self.form is None else self.form.reordered(order),
            seen=self.seen[order],
            rounding=self.rounding[order],
            bias=self.bias[order],
            fills=None if self.fills is None else self.fills.reordered(order),
        )

    def as_factor(self) -> Summary:
        if self.form is None:
            return self
        form, rounding = self.form.as_factor()
        return (
            self
            if form is self.form
            else replace(self, form=form, rounding=self.rounding + rounding)
        )

    def compact(self, options: Options) -> Summary:
        if self.form is None:
            return self
        form = self.form.compact(lambda: self.scaling(options), self.diagonal > 0)
        return self if form is self.form else replace(self, form=form)


def merge(
    a: Summary, b: Summary, options: Options, *, same_pass: bool = False, in_turn: bool = False
) -> Summary:
    """The summary of `a`'s rows followed by `b`'s, by the law of Chan, Golub and LeVeque:

        weight  = w_a + w_b
        mean    = mean_a + (w_b / weight) * delta,  where delta = mean_b - mean_a
        scatter = S_a + S_b + (w_a * w_b / weight) * outer(delta, delta)

    With `half_life`, w_a and S_a first decay by the number of `b`'s rows. Summaries of the
    `same_pass` round independently, and have their gaps filled with the same means. Those that a
    stream makes `in_turn` round independently too.
    """
    seen = a.seen | b.seen
    if _merge_by_pairs(a, b, options):
        a, b = _as_pairs(a), _as_pairs(b)
    a, b = _with_features_of(b, a, options), _with_features_of(a, b, options)
    decay = _decay(b.n_rows, options)
    if b.form is None and a.form is not None and decay < 1:
        # Rows without weight still age the others: merge with a weightless copy of the form.
        b = replace(b, origin=a.origin, form=a.form.zero())
    if a.form is None or b.form is None or a.weight * decay == 0:
        return replace(
            a if b.form is None else b,
            n_rows=a.n_rows + b.n_rows,
            n_used=a.n_used + b.n_used,
            n_samples=a.n_samples + b.n_samples,
            seen=seen,
        )
    if type(a.form) is not type(b.form):
        a, b = a.as_factor(), b.as_factor()
    assert a.form is not None and b.form is not None

    weight_a = decay * a.weight
    weight = weight_a + b.weight
    delta = (b.origin - a.origin) + (b.offset - a.offset)
    row = np.sqrt(weight_a * (b.weight / weight)) * delta
    # Moving from the heavier side's mean keeps the offset small.
    if weight_a >= b.weight:
        origin, offset = a.origin, a.offset + b.weight / weight * delta
    else:
        origin, offset = b.origin, b.offset - weight_a / weight * delta
    add_rounding = np.hypot if same_pass or in_turn else np.add
    both = Summary(
        weight=weight,
        origin=origin,
        offset=offset,
        diagonal=decay * a.diagonal + b.diagonal + row**2,
        form=a.form.plus(decay, b.form, row),
        n_rows=a.n_rows + b.n_rows,
        n_used=a.n_used + b.n_used,
        n_samples=a.n_samples + b.n_samples,
        first_row=a.first_row,
        seen=seen,
        rounding=add_rounding(decay * a.rounding, b.rounding),
        bias=decay * a.bias + b.bias,
        precision=min(a.precision, b.precision),
        fits_float32=a.fits_float32 and b.fits_float32,
        fills=_merged_fills(a, b, decay, outdated=not same_pass),
    )
    # Where rows have gaps, each pair of features has a weight of its own, and so its own merge.
    return both.with_pairs(both.form) if isinstance(both.form, Pairs) else both.compact(options)


def _merge_by_pairs(a: Summary, b: Summary, options: Options) -> bool:
    """A feature that only one side has is a gap too. A truncated scatter cannot be by pairs."""
    if a.form is None or b.form is None:
        return False
    has_gaps = options.missing == "estimate" and (a.seen != b.seen).any()
    return (has_gaps or a.is_pairwise or b.is_pairwise) and not (a.is_truncated or b.is_truncated)


def _as_pairs(summary: Summary) -> Summary:
    if summary.form is None or summary.is_pairwise:
        return summary
    mean, scatter = (summary.origin, summary.offset), to_host(summary.form.as_matrix())
    return replace(summary, form=Pairs.of_scatter(summary.weight, *mean, summary.seen, scatter))


def _decay(n_later: int, options: Options) -> float:
    """What `half_life` leaves of a weight after this many later rows."""
    return 0.5 ** (n_later / options.half_life) if options.half_life else 1.0


def _merged_fills(a: Summary, b: Summary, decay: float, outdated: bool) -> Fills | None:
    if a.fills is None and b.fills is None:
        return None
    none = Fills.of(np.zeros(a.width), np.zeros(a.width))
    return (a.fills or none).merge(decay, b.fills or none, outdated)


def _with_features_of(other: Summary, summary: Summary, options: Options) -> Summary:
    """A feature that only the other rows have is a gap in every one of these rows.

    By the rule for gaps they are then all refused, all left out, or all filled.
    """
    lacking = other.seen & ~summary.seen
    if summary.form is None or summary.is_pairwise or not lacking.any():
        return summary
    seen = summary.seen | lacking
    place = (summary.first_row, int(lacking.argmax()))
    gaps_in_a_row = np.array([lacking.sum()])
    [keeps_its_rows] = prepare.rows_to_keep(gaps_in_a_row, seen.sum(), options, lambda _: place)
    if not keeps_its_rows:
        return replace(Summary.empty(summary.width, summary.n_rows), seen=summary.seen)
    # The scatter is 0 in those columns already, as it is for any constant.
    filled = Fills.of(lacking * summary.weight, other.mean)
    return replace(
        summary,
        origin=np.where(lacking, other.origin, summary.origin),
        offset=np.where(lacking, other.offset, summary.offset),
        seen=seen,
        fills=filled if summary.fills is None else summary.fills.merge(1, filled, False),
    )
