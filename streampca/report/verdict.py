"""The report in words: how alarming it is, and why."""

from __future__ import annotations

from typing import Any

import numpy as np

from streampca.fitted.limits import FAR

# A concern needs a change that matters, plus room for the noise of sampling. That room is given
# for one row, and shrinks with the square root of the rows scored.
_FLAGGED_FACTOR = 2  # Times the share flagged by chance, since the limits are only estimates.
_FLAGGED_NOISE = 3  # Standard errors of that share.
_ERROR_FACTOR = 1.25  # Times the error expected of new rows; a smaller rise is seldom worth a look.
_ERROR_NOISE = 4  # About 3 standard errors: a squared error's deviation is up to 1.4 of its mean.
_MEAN_SHIFT = 0.2  # Training spreads: what is conventionally called a small effect.
_MEAN_NOISE = 3  # Standard errors of the mean.


def number(value: float | None) -> str:
    """Three significant digits, or all the whole digits where that avoids an exponent."""
    if value is None:
        return "–"
    if isinstance(value, int) or 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def percent(share: float | None) -> str:
    """One decimal, or two near the ends, where one would suggest all or none."""
    if share is None:
        return "–"
    if 0.999 < share < 0.99995 or 0 < share < 0.001:
        return f"{share:.2%}"
    return f"{share:.1%}"


def verdict(report: dict[str, Any]) -> tuple[str, list[str]]:
    """How alarming the report is, and the reasons in plain words, the gravest first."""
    failures = _failed_gates(report["gates"])
    concerns = _concerns(report) if report["skipped_rows"] < report["rows"] else []
    concerns = report.get("notes", []) + concerns  # A monitor's.
    if failures:
        return "bad", failures + concerns
    if concerns:
        return "warn", concerns
    if report["training"]:
        return "good", ["No row stands far out."]
    return "good", ["The data looks like the training data."]


def _failed_gates(gates: dict[str, Any]) -> list[str]:
    messages = {
        "max_error": f"The mean error is above the gate of {number(gates['max_error'])}.",
        "max_flagged": f"More rows are flagged than the {percent(gates['max_flagged'])} allowed.",
    }
    return gates.get("reasons") or [messages[gate] for gate in gates["failed"]]


def _concerns(report: dict[str, Any]) -> list[str]:
    scored = report["rows"] - report["skipped_rows"]
    concerns = [_many_flagged(report, scored)]
    if not report["training"]:
        concerns.append(_error_rose(report["drift"], scored))
        concerns.append(_mean_moved(report["drift"], scored))
    concerns.append(_far_rows(report, scored))
    concerns.append(_extreme_t2(report))
    if not report["model"]["within_tolerance"]:
        concerns.append("The model's variances may be less accurate than the tolerance.")
    return [concern for concern in concerns if concern is not None]


def _many_flagged(report: dict[str, Any], scored: int) -> str | None:
    share = report["flagged"]["share"]
    chance = 1 - report["limits"]["confidence"] ** 2  # Either of two limits can flag a row.
    if share > _FLAGGED_FACTOR * chance + _FLAGGED_NOISE * np.sqrt(chance / scored):
        return (
            f"{percent(share)} of the rows are flagged, where {percent(chance)} would be by chance."
        )
    return None


def _error_rose(drift: dict[str, Any], scored: int) -> str | None:
    ratio = drift["error_ratio"]
    usual = drift["expected_error_ratio"] * (_ERROR_FACTOR + _ERROR_NOISE / np.sqrt(scored))
    if ratio is not None and ratio > usual:
        return f"The error is {number(ratio)} times what it was in training."
    return None


def _mean_moved(drift: dict[str, Any], scored: int) -> str | None:
    shift = drift["mean_shift"]
    if shift is not None and shift > _MEAN_SHIFT + _MEAN_NOISE / np.sqrt(scored):
        return f"The mean has moved by {number(shift)} times the training data's spread."
    return None


def _far_rows(report: dict[str, Any], scored: int) -> str | None:
    listed = report["worst_rows"]
    threshold = FAR * report["limits"]["squared_error"]
    far = [row for row in listed if row["squared_error"] > threshold]
    if not far:
        return None
    may_be_more = len(far) == len(listed) and len(listed) < scored
    count = f"At least {len(far)}" if may_be_more else str(len(far))
    rows_fit = "rows fit" if len(far) > 1 else "row fits"
    return (
        f"{count} {rows_fit} very badly, at over five times the error limit. "
        f"The worst is row {far[0]['row']:,}."
    )


def _extreme_t2(report: dict[str, Any]) -> str | None:
    largest = report["t2"]["max"]
    limit = report["limits"]["t2"]
    if largest > FAR * limit:
        return (
            f"The most extreme row has a T² of {number(largest)}, "
            f"where the limit is {number(limit)}."
        )
    return None
