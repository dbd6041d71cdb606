"""The fitted value: all that is known of some rows. It takes more rows, and is recut."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np

from streampca.core.accuracy import allowed_errors
from streampca.core.form import Spectrum
from streampca.core.model import Model, build
from streampca.core.options import SHAPING, Options
from streampca.core.spectrum import decompose
from streampca.core.summary import Summary
from streampca.errors import AccuracyWarning, InputError
from streampca.fitted import limits
from streampca.fitted.doubts import doubts_about_gaps
from streampca.fitted.layout import Layout
from streampca.fitted.limits import Limits
from streampca.fitted.record import Record
from streampca.sources.snapshot import stamp


@dataclass(frozen=True)
class Fit:
    """A summary and where its rows came from, with the model that it comes to."""

    options: Options  # Bound to the features.
    layout: Layout
    summary: Summary
    solver: str = "svd"
    # What the passes of a wide fit found. It holds until more rows come.
    spectrum: Spectrum | None = None
    solved_model: Model | None = None  # None until `solved` is called, since that takes time.
    limits: Limits | None = None  # None: from theory at the default confidence.

    record: Record | None = None  # The rows in the summary; None if some came from memory.
    set_aside: Record = ()  # Rows that `update` was told to pass over.
    is_weighted: bool = False  # Whether any of the rows had a sample weight.
    sample_weights: np.ndarray | None = None  # In the record's order, if an update `rereads`.
    merged_from: tuple[str, ...] = ()  # Fingerprints of earlier fits that are part of this one.

    @property
    def model(self) -> Model:
        return self.solved_model or self.solved().model

    def solved(self, spectrum: Spectrum | None = None) -> Fit:
        """With its model, from the `spectrum` that was asked for if that is known already."""
        if self.solved_model is not None:
            return self
        spectrum = spectrum or decompose(self.summary, self.options, self.spectrum)
        model = build(self.summary, spectrum, self.layout.features.size, self.options)
        return replace(self, solved_model=model)

    def with_rows(self, summary: Summary, record: Record | None) -> Fit:
        """The fit of a `summary` that holds this one's rows and more, which are in `record`."""
        return replace(
            self,
            summary=summary,
            solver=self.solver if summary.form is None else summary.form.solver,
            spectrum=None,
            solved_model=None,
            limits=None,
            record=record,
            sample_weights=None,
        )

    def with_options(self, options: Options) -> Fit:
        """The same rows under other options, which must not change what the summary is of."""
        differing = options.differences(self.options)
        if shaping := [name for name in differing if name in SHAPING]:
            raise InputError(
                f"`{shaping[0]}` differs from what the model was fitted with, and cannot change "
                "now. Set it back, or fit the data again."
            )
        model = self.solved_model
        if model is not None and {"n_components", "tol"}.isdisjoint(differing):
            model = model.rotated(options.rotation) if "rotation" in differing else model
            return replace(
                self, options=options, solved_model=replace(model, whiten=options.whiten)
            )
        return replace(self, options=options, solved_model=None, limits=None)

    def succeeding(self, earlier: Fit) -> Fit:
        """Solved, with the signs of the model that it replaces, and its limits' calibration."""
        fit, before = self.solved(), earlier.solved_model
        if before is None:
            return fit
        carried = earlier.limits and limits.carried_over(earlier.limits, before, fit.model)
        return replace(fit, solved_model=fit.model.aligned_with(before), limits=carried)

    def recut(self, options: Options) -> Fit:
        """With another number of components, or other whitening. No data is read."""
        return self.with_options(options).succeeding(self)

    @property
    def fingerprints(self) -> tuple[str, ...]:
        """Its own and those of its parts. Constant rows may well repeat, so they have none."""
        summary = self.summary
        if not summary.diagonal.any():
            return self.merged_from
        own = stamp((summary.n_rows, summary.mean.tobytes(), summary.diagonal.tobytes()))
        return (*self.merged_from, f"{own:x}")

    @property
    def rereads(self) -> bool:
        """Whether more rows can be added exactly only by reading the old ones again."""
        # Whoever names the svd solver has chosen one pass, with its bound.
        is_wide = self.spectrum is not None or self.summary.is_truncated
        if self.options.missing == "estimate" and self.solver != "covariance":
            return True
        return (is_wide and self.options.solver != "svd") or self.options.missing == "mean"

    @property
    def accurate(self) -> bool:
        """Whether every variance is known to be within the tolerance."""
        model = self.model
        allowed = allowed_errors(model.variances, self.summary, self.options)
        return bool((model.variance_errors <= allowed).all())

    def checked(self) -> Fit:
        """Solved, and after a warning if it may miss the tolerance."""
        fit = self.solved()
        if not fit.accurate:
            errors = fit.model.variance_errors
            worst = np.max(errors / np.maximum(fit.model.variances, errors + np.finfo(float).tiny))
            warnings.warn(
                f"A variance may be off by {worst:.1e} of its value, beyond the tolerance; see "
                "variance_error_. A fit of all the data with `solver='auto'` does best, and more "
                "`memory` or fewer components can help.",
                AccuracyWarning,
                stacklevel=3,
            )
        for doubt in doubts_about_gaps(fit.summary, fit.model, fit.options, fit.layout.features):
            warnings.warn(doubt, AccuracyWarning, stacklevel=3)
        return fit

    def control_limits(self, confidence: float | None = None) -> Limits:
        """The stored limits, or those from theory at another confidence."""
        if self.limits is not None and confidence in (None, self.limits.confidence):
            return self.limits
        return limits.from_theory(self.model, confidence or limits.CONFIDENCE)

    def at_confidence(self, confidence: float | None) -> Fit:
        return self if confidence is None else replace(self, limits=self.control_limits(confidence))

    def weights_to_reread(self) -> np.ndarray | None:
        """One for each row in the record. None if there were weights, and they were not kept."""
        return self.sample_weights if self.is_weighted else np.ones(self.summary.n_rows)
