"""What a job returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from streampca.fitted.fit import Fit


@dataclass(frozen=True)
class Result:
    """What a job did. All but `report` is what `--json` prints."""

    job: str
    rows: int  # Rows in the input.
    rows_fitted: int = 0  # Rows newly added to the model.
    rows_scored: int = 0  # Rows newly projected, reconstructed or reported.
    rows_skipped: int = 0  # Rows that were read, and left out as missing or for their gaps.
    absent_chunks: int = 0  # Chunks that are not stored, and were read as the fill value.
    features: int | None = None
    components: int | None = None
    variance_kept: float | None = None  # The share of the training data's variance.
    solver: str | None = None
    model_id: str | None = None
    mean_error: float | None = None
    flagged_rows: int | None = None
    failed_gates: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()  # What was written; nothing if all was up to date.
    plan: dict[str, Any] | None = None
    report: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def passed(self) -> bool:
        """False if a quality gate failed."""
        return not self.failed_gates

    @classmethod
    def of(cls, job: str, rows: int, fit: Fit, report: Any = None, **rest: Any) -> Result:
        if report is not None:
            rest["mean_error"] = report["reconstruction_error"]["mean"]
            rest["flagged_rows"] = report["flagged_rows"]
            rest["failed_gates"] = tuple(report["gates"]["failed"])
        return cls(
            job,
            rows,
            features=fit.layout.features.size,
            components=len(fit.model.variances),
            variance_kept=float(fit.model.variance_ratios.sum()),
            solver=fit.solver,
            model_id=fit.model.id,
            report=report,
            **rest,
        )
