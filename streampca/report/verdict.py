"""The report in words: how alarming it is, and why."""

from __future__ import annotations

from typing import Any

import numpy as np


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if isinstance(value, int) or 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(share: float | None) -> str:
    if share is None:
        return "–"
    return f"{share:.2%}" if 0.999 < share < 0.99995 or 0 < share < 0.001 else f"{share:.1%}"


def verdict(report: dict[str, Any]) -> tuple[str, list[str]]:
    """How alarming the report is, and the reasons in plain words, the gravest first."""
    drift, limits, gates, flagged = (report[key] for key in ("drift", "limits", "gates", "flagged"))
    scored, chance = report["rows"] - report["skipped_rows"], 1 - limits["confidence"] ** 2
    failures = {
        "max_error": f"The mean error is above the gate of {number(gates['max_error'])}.",
        "max_flagged": f"More rows are flagged than the {percent(gates['max_flagged'])} allowed.",
    }
    concerns = []
    if flagged["share"] > 2 * chance + 3 * np.sqrt(chance / scored):
        concerns.append(
            f"{percent(flagged['share'])} of the rows are flagged, "
            f"where {percent(chance)} would be by chance."
        )
    if not report["training"]:
        usual = drift["expected_error_ratio"] * (1.25 + 4 / np.sqrt(scored))
        if (drift["error_ratio"] or 0) > usual:
            concerns.append(
                f"The error is {number(drift['error_ratio'])} times what it was in training."
            )
        if (drift["mean_shift"] or 0) > 0.2 + 3 / np.sqrt(scored):
            concerns.append(
                f"The mean has moved by {number(drift['mean_shift'])} times "
                "the training data's spread."
            )
    far = [
        row for row in report["worst_rows"] if row["squared_error"] > 5 * limits["squared_error"]
    ]
    if far:
        count = (
            f"At least {len(far)}" if len(far) == len(report["worst_rows"]) < scored else len(far)
        )
        concerns.append(
            f"{count} {'rows fit' if len(far) > 1 else 'row fits'} very badly, at over five "
            f"times the error limit. The worst is row {far[0]['row']:,}."
        )
    if report["t2"]["max"] > 5 * limits["t2"]:
        concerns.append(
            f"The most extreme row has a T² of {number(report['t2']['max'])}, where the limit is "
            f"{number(limits['t2'])}."
        )
    if not report["model"]["within_tolerance"]:
        concerns.append("The model's variances may be less accurate than the tolerance.")
    if gates["failed"]:
        return "bad", [failures[gate] for gate in gates["failed"]] + concerns
    if concerns:
        return "warn", concerns
    return "good", [
        "No row stands far out." if report["training"] else "The data looks like the training data."
    ]
