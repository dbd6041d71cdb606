"""What a job returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from streampca.fitted.fit import Fit
from streampca.sources.rows import Rows


@dataclass(frozen=True)
class Result:
    """What a job did. All but `report` is what `--json` prints.

    Attributes
    ----------
    job : str
        Its name.
    rows : int
        Rows in the input.
    rows_fitted, rows_scored : int
        Rows newly added to the model; and newly projected, reconstructed or reported.
    rows_skipped : int
        Rows that were read, and left out as missing or for their gaps.
    absent_chunks : int
        Chunks that are not stored, and were read as the fill value.
    missing_share : float
        Of the values of the rows reported, or else of the model's rows, those that were gaps.
    features, features_used, components, variance_kept, solver, model_id
        Of the model; `variance_kept` is a share of the training data's. None in a dry run.
    mean_error, flagged_rows, failed_gates, report
        From the report, if the job made one. `report` is the content of report.json.
    reasons : tuple of str
        From `monitor`, a line for each failure: what happened, when, and what is to blame.
    notes : tuple of str
        From `monitor`, a line for each thing worth knowing that failed no gate.
    outputs : tuple of str
        The paths written; none if all was up to date.
    plan : dict or None
        The solver, blocks, passes and projected peak memory.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs
    >>> result = jobs.fit(np.eye(4), "model.npz", n_components=2)
    >>> result.rows, result.components, result.passed
    (4, 2, True)
    """

    job: str
    rows: int
    rows_fitted: int = 0
    rows_scored: int = 0
    rows_skipped: int = 0
    absent_chunks: int = 0
    missing_share: float = 0.0
    features: int | None = None
    features_used: int | None = None
    components: int | None = None
    variance_kept: float | None = None
    solver: str | None = None
    model_id: str | None = None
    mean_error: float | None = None
    flagged_rows: int | None = None
    failed_gates: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    plan: dict[str, Any] | None = None
    report: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def passed(self) -> bool:
        """False if a quality gate failed."""
        return not self.failed_gates

    @classmethod
    def of(cls, job: str, rows: int, fit: Fit, report: Any = None, **rest: Any) -> Result:
        rest["missing_share"] = (report or {}).get("missing_share", fit.summary.missing_share)
        if report is not None:
            rest["mean_error"] = report["reconstruction_error"]["mean"]
            rest["flagged_rows"] = report["flagged_rows"]
            rest["failed_gates"] = tuple(report["gates"]["failed"])
            rest["reasons"] = tuple(report["gates"].get("reasons", ()))
        return cls(
            job,
            rows,
            features=fit.layout.features.size,
            features_used=int(fit.model.mask.sum()),
            components=len(fit.model.variances),
            variance_kept=float(fit.model.variance_ratios.sum()),
            solver=fit.solver,
            model_id=fit.model.id,
            report=report,
            **rest,
        )


def counts_of(fit: Fit, earlier: Fit | None, rows: Rows) -> dict[str, int]:
    """For a `Result`: what became of the rows that one fit has beyond an earlier one."""
    read = fit.summary.n_rows - (earlier.summary.n_rows if earlier else 0)
    used = max(fit.summary.n_used - (earlier.summary.n_used if earlier else 0), 0)
    return {"rows_fitted": used, "rows_skipped": read - used, "absent_chunks": rows.receipt.filled}
