"""The mergeable summary of some rows: weight, mean and centred scatter."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streampca.core.forms import Factor, Form, Product, Scatter, Spectrum
from streampca.core.missing import gap_error
from streampca.core.options import Options
from streampca.errors import InputError


@dataclass(frozen=True)
class Summary:
    """All that PCA needs of some rows. Vectors have one entry for each selected column."""

    rows: int  # Rows passed over, used or not: the clock of `half_life`.
    first: int  # The number of a row that was used, to place errors.
    used: int  # Rows with values and a positive weight.
    count: float  # The sum of their sample weights.
    weight: float  # The same after forgetting.
    # The mean is origin + offset. Apart, they keep differences of means exact at an offset of 1e8.
    origin: np.ndarray
    offset: np.ndarray
    squares: np.ndarray  # The scatter's diagonal.
    seen: np.ndarray  # False for a feature that was always missing.
    # Entry (i, j) of the scatter may be off by about sqrt(rounding[i] * rounding[j]).
    rounding: np.ndarray
    precision: str  # The least precise dtype used for products.
    coarse: bool  # Whether all input fitted float32, which sets the tolerance.
    imputed: bool  # Whether gaps were filled with means, which later rows would change.
    form: Form | None  # None without any weight.

    @classmethod
    def empty(cls, width: int, rows: int = 0) -> Summary:
        zeros, unseen = np.zeros(width), np.zeros(width, bool)
        return cls(
            rows, 0, 0, 0.0, 0.0, zeros, zeros, zeros, unseen, zeros, "float64", True, False, None
        )

    @property
    def mean(self) -> np.ndarray:
        return self.origin + self.offset

    @property
    def freedom(self) -> float:
        """The divisor of variances: n - 1, or 1 for a single row."""
        return self.weight - 1 if self.weight > 1 else 1.0

    @property
    def rank(self) -> int:
        """The most components there can be. A whole-number weight counts as repeated rows."""
        return min(max(self.used, int(self.count)), int(self.seen.sum()))

    @property
    def kept_rank(self) -> int | None:
        """The directions that the form is truncated to as it grows; None if it keeps all."""
        return self.form.rank if isinstance(self.form, Factor) else None

    @property
    def truncated(self) -> bool:
        return isinstance(self.form, Factor) and bool(self.form.dropped.any())

    @property
    def extensible(self) -> bool:
        """Whether rows can be added exactly."""
        return not (isinstance(self.form, Spectrum) or self.imputed)

    def scale(self, options: Options) -> np.ndarray:
        """What `standardize` divides by; 1 for a constant column."""
        if not options.standardize:
            return np.ones(len(self.squares))
        return np.where(self.squares > 0, np.sqrt(self.squares / self.freedom), 1.0)

    def scaling(self, options: Options) -> np.ndarray:
        """The multipliers that take centred features into the space that is fitted."""
        return options.weights_at(options.columns, self.seen) / self.scale(options)

    def energy(self, options: Options) -> np.ndarray:
        """Each feature's sum of squares in the space that is fitted."""
        squares = self.squares if options.center else self.squares + self.weight * self.mean**2
        return squares * self.scaling(options) ** 2

    def reordered(self, order: np.ndarray) -> Summary:
        """With column `order[i]` as column i."""
        assert self.form is None or isinstance(self.form, Scatter | Factor)
        return replace(
            self,
            origin=self.origin[order],
            offset=self.offset[order],
            squares=self.squares[order],
            seen=self.seen[order],
            rounding=self.rounding[order],
            form=self.form and self.form.reordered(order),
        )

    def as_factor(self) -> Summary:
        if not isinstance(self.form, Scatter):
            return self
        form, rounding = self.form.as_factor()
        return replace(self, form=form, rounding=self.rounding + rounding)

    def as_scatter(self) -> Summary:
        if not isinstance(self.form, Factor) or self.truncated:
            return self
        form, rounding = self.form.as_scatter()
        return replace(self, form=form, rounding=self.rounding + rounding)

    def compact(self, options: Options) -> Summary:
        if not isinstance(self.form, Factor):
            return self
        return replace(self, form=self.form.compact(self.scaling(options), self.squares > 0))


def check_extensible(summary: Summary) -> None:
    """Refuse a summary to which rows cannot be added exactly."""
    if summary.extensible:
        return
    if isinstance(summary.form, Spectrum):
        raise InputError(
            "This model kept only its leading components, as a fit of wide data does, so rows "
            "cannot be added to it. Fit all the data again, or fit the parts with `solver='svd'` "
            "or, given the `memory` for it, `solver='covariance'`."
        )
    raise InputError(
        "This model's gaps were filled with means that more rows would change. "
        "Fit all the data again, or fit the parts with `missing='drop'`."
    )


def merge(a: Summary, b: Summary, options: Options, *, independent: bool = False) -> Summary:
    """The summary of `a`'s rows followed by `b`'s.

    Rounding errors add up in full, unless the caller knows them to be `independent`.
    """
    seen = a.seen | b.seen
    a, b = _complete(a, seen, options), _complete(b, seen, options)
    decay = 0.5 ** (b.rows / options.half_life) if options.half_life else 1.0
    both = {"rows": a.rows + b.rows, "used": a.used + b.used, "count": a.count + b.count}
    if b.form is None and a.form is not None and decay < 1:
        # Rows without weight still age the others: merge with a weightless copy of the form.
        b = replace(b, origin=a.origin, form=_zero(a.form))
    if a.form is None or b.form is None or a.weight * decay == 0:
        return replace(a if b.form is None else b, seen=seen, **both)  # type: ignore[arg-type]
    if type(a.form) is not type(b.form):
        a, b = a.as_factor(), b.as_factor()

    earlier = decay * a.weight
    weight = earlier + b.weight
    delta = (b.origin - a.origin) + (b.offset - a.offset)
    row = np.sqrt(earlier * (b.weight / weight)) * delta
    heavier, share = (a, b.weight / weight) if earlier >= b.weight else (b, -earlier / weight)
    return Summary(
        **both,  # type: ignore[arg-type]
        first=a.first,
        weight=weight,
        origin=heavier.origin,
        offset=heavier.offset + share * delta,
        squares=decay * a.squares + b.squares + row**2,
        seen=seen,
        rounding=(np.hypot if independent else np.add)(decay * a.rounding, b.rounding),
        precision=min(a.precision, b.precision),
        coarse=a.coarse and b.coarse,
        imputed=a.imputed or b.imputed,
        form=a.form.plus(decay, b.form, row),  # type: ignore[union-attr, arg-type]
    ).compact(options)


def _complete(summary: Summary, seen: np.ndarray, options: Options) -> Summary:
    """A feature that only other rows have is a gap in every one of these rows."""
    if summary.form is None or (summary.seen == seen).all():
        return summary
    if options.missing != "drop":
        raise gap_error(summary.first, int((summary.seen != seen).argmax()), options)
    return Summary.empty(len(seen), summary.rows)


def _zero(form: Form) -> Form:
    if isinstance(form, Scatter):
        return Scatter(np.zeros_like(form.matrix))
    if isinstance(form, Product):
        return Product(form.probe, np.zeros_like(form.values))
    assert isinstance(form, Factor)
    return Factor(form.rows[:0], form.rank, np.zeros_like(form.dropped))
