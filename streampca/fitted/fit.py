"""Everything that a fit leaves behind: the model, and what it takes to extend it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.accuracy import allowed_errors
from streampca.core.forms import Scatter, Spectrum
from streampca.core.model import Model, build
from streampca.core.options import SHAPING, Options
from streampca.core.spectrum import decompose
from streampca.core.summary import Summary, check_extensible, merge
from streampca.errors import AccuracyWarning, InputError
from streampca.fitted import limits, record
from streampca.fitted.limits import Limits
from streampca.fitted.record import Record
from streampca.sources.alignment import align
from streampca.sources.axes import Axes
from streampca.sources.rows import Rows


@dataclass(frozen=True)
class Layout:
    """How the training data was arranged, so that later data and results can be too."""

    features: Axes
    sample_axes: tuple[int, ...]  # Their positions among all axes.
    sample_dims: tuple[str, ...]  # Their names, if they had any.
    variable: str | None

    @classmethod
    def of(cls, rows: Rows) -> Layout:
        source, axes = rows.parts[0].source, rows.parts[0].axes[0]
        dims = tuple(source.dims[axis] for axis in axes) if source.dims else ()
        return cls(rows.features, axes, dims, source.variable)

    def sample_axes_of(self, source: Any) -> Any:
        """The axes of new data that correspond to the training data's sample axes."""
        if source.dims and self.features.named and set(self.features.dims) < set(source.dims):
            return [dim for dim in source.dims if dim not in self.features.dims]
        if source.dims and self.sample_dims and set(self.sample_dims) < set(source.dims):
            return list(self.sample_dims)
        count, grid = len(source.shape), len(self.features.shape)
        if count == len(self.sample_axes) + grid:
            return self.sample_axes
        return tuple(range(max(count - grid, 1)))

    def axis_order(self, sample_count: int) -> list[int]:
        """The transposition that takes (samples..., features...) back to the training order."""
        total = sample_count + len(self.features.shape)
        if sample_count != len(self.sample_axes):
            return list(range(total))
        order = [
            *self.sample_axes,
            *(axis for axis in range(total) if axis not in self.sample_axes),
        ]
        return np.argsort(order).tolist()


@dataclass(frozen=True)
class Fit:
    """A model with what it takes to extend it."""

    options: Options  # Bound to the features.
    layout: Layout
    summary: Summary
    solver: str
    model: Model
    limits: Limits | None  # None: from theory at the default confidence.
    record: Record | None  # The rows in the summary; None if some came from memory.
    set_aside: Record = ()  # Rows that `update` was told to pass over.

    @classmethod
    def solve(
        cls,
        options: Options,
        layout: Layout,
        summary: Summary,
        rows: Record | None = None,
        spectrum: Spectrum | None = None,
        solver: str | None = None,
    ) -> Fit:
        spectrum = decompose(summary, options) if spectrum is None else spectrum
        model = build(summary, spectrum, layout.features.size, options)
        solver = solver or ("covariance" if isinstance(summary.form, Scatter) else "svd")
        return cls(options, layout, summary, solver, model, None, rows)

    @property
    def accurate(self) -> bool:
        """Whether every variance is known to be within the tolerance."""
        allowed = allowed_errors(self.model.variances, self.summary, self.options)
        return bool((self.model.variance_errors <= allowed).all())

    def checked(self) -> Fit:
        """This fit, after a warning if it may miss the tolerance."""
        if not self.accurate:
            errors = self.model.variance_errors
            worst = np.max(errors / np.maximum(self.model.variances, errors + np.finfo(float).tiny))
            warnings.warn(
                f"A variance may be off by {worst:.1e} of its value, beyond the tolerance; see "
                "variance_error_. A fit of all the data with `solver='auto'` does best, and more "
                "`memory` or fewer components can help.",
                AccuracyWarning,
                stacklevel=3,
            )
        return self

    def control_limits(self, confidence: float | None = None) -> Limits:
        """The stored limits, or those from theory at another confidence."""
        if self.limits is not None and confidence in (None, self.limits.confidence):
            return self.limits
        return limits.from_theory(self.model, confidence or limits.CONFIDENCE)

    def at_confidence(self, confidence: float | None) -> Fit:
        return self if confidence is None else replace(self, limits=self.control_limits(confidence))

    def recut(self, options: Options) -> Fit:
        """The same rows with another number of components, or other whitening."""
        fit = Fit.solve(options, self.layout, self.summary, self.record, solver=self.solver)
        return replace(fit, model=fit.model.aligned_with(self.model), set_aside=self.set_aside)

    def succeeding(self, earlier: Fit) -> Fit:
        """With the signs of the model that this one updates, and its limits' calibration."""
        carried = earlier.limits and limits.carried_over(earlier.limits, earlier.model, self.model)
        return replace(self, model=self.model.aligned_with(earlier.model), limits=carried)


#: What merging needs of a fit.
Learned = tuple[Options, Layout, Summary, Record | None]


def merged(first: Learned, second: Learned, names: tuple[str, str]) -> Learned:
    """The rows of one fit followed by those of another, with the first one's features."""
    (options, layout, summary, rows), (other, other_layout, more, more_rows) = first, second
    check_extensible(summary)
    check_extensible(more)
    positions = align(other_layout.features, layout.features, names[1], names[0], options.columns)
    if positions is not None:
        other, more = _reordered(other, more, positions, options, names)
    if differing := [option for option in options.differences(other) if option in SHAPING]:
        raise _differing(differing[0], names)
    return options, layout, merge(summary, more, options), record.combined(rows, more_rows)


def _differing(option: str, names: tuple[str, str]) -> InputError:
    return InputError(
        f"{names[1]} and {names[0]} differ in `{option}`, so they cannot be merged. "
        "Fit them with the same options."
    )


def _reordered(
    theirs: Options, summary: Summary, positions: np.ndarray, ours: Options, names: tuple[str, str]
) -> tuple[Options, Summary]:
    """Another fit's options and summary, for our features, which are at `positions` among its."""
    selected = np.arange(len(summary.seen)) if theirs.columns is None else theirs.columns
    wanted = ours.select(positions)
    if not np.array_equal(np.sort(wanted), selected):
        raise _differing("columns", names)
    weights = theirs.feature_weights
    if weights is not None and ours.feature_weights is not None:
        weights = weights[positions]
        if np.array_equal(ours.select(weights), ours.select(ours.feature_weights), equal_nan=True):
            weights = ours.feature_weights
    options = replace(theirs, columns=ours.columns, feature_weights=weights)
    return options, summary.reordered(np.searchsorted(selected, wanted))
