"""report.html: one page that needs nothing else."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from streampca.reporting import figures
from streampca.storage.model_file import Fit

_SHOWN = 3
# Text stays text, so that the browser's fonts show names in any script.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "streampca",
    "font.size": 9,
    "axes.edgecolor": "#8a94a0",
    "xtick.color": "#4a5460",
    "ytick.color": "#4a5460",
    "axes.labelcolor": "#4a5460",
    "axes.unicode_minus": False,
    "path.simplify_threshold": 0.5,
}


def render(report: dict[str, Any], fit: Fit) -> str:
    import matplotlib.style

    shown = range(min(_SHOWN, report["components"]))
    exact = (
        report["reconstruction_error"]["max"]
        <= (10 * fit.model.floor) ** 2 * fit.model.total_variance
    )
    named = fit.layout.features.names is not None
    few = report["profiles"]["labels"] is not None
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # Missing glyphs, and limits that are degenerate for constant data.
        return _template().render(
            r=report,
            exact=exact,
            verdict=_verdict(report),
            needed=_needed(report),
            gridded=len(fit.layout.features.plane) == 2,
            draw=lambda name: _picture(partial(getattr(figures, name), report)),
            worst=[
                _picture(partial(figures.worst_row, report, i), 0.38 if named and few else 0.17)
                for i in range(0 if exact else len(report["profiles"]["values"]))
            ],
            components=[
                _picture(partial(figures.component, fit, i), 0.38 if named else 0.17) for i in shown
            ],
        )


@cache
def _template() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("streampca.reporting", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": _number, "percent": _percent}
    return environment.get_template("page.html")


def _picture(draw: Callable[..., Any], left: float = 0.17) -> str:
    """A figure as an image's address. Inside an image, no text from the data can act as markup."""
    from matplotlib.figure import Figure

    figure = Figure((3.9, 2.6), dpi=72, frameon=False)
    # Fixed margins, because working out a layout takes longer than drawing.
    draw(ax=figure.add_axes((left, 0.17, 0.96 - left, 0.79)))
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(text.getvalue().encode()).decode()


def _number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if isinstance(value, int) or 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def _percent(share: float | None) -> str:
    if share is None:
        return "–"
    return f"{share:.2%}" if 0.999 < share < 0.99995 or 0 < share < 0.001 else f"{share:.1%}"


def _needed(report: dict[str, Any]) -> list[tuple[float, int]]:
    """How many components reach each of the usual shares."""
    running = np.cumsum(report["explained_variance_ratio"])
    return [
        (s, int(np.searchsorted(running, s)) + 1)
        for s in (0.8, 0.9, 0.95, 0.99)
        if running[-1] >= s
    ]


def _verdict(report: dict[str, Any]) -> tuple[str, list[str]]:
    """How alarming the report is, and the reasons in plain words, the gravest first."""
    drift, limits, gates, flagged = (report[key] for key in ("drift", "limits", "gates", "flagged"))
    scored, chance = report["rows"] - report["skipped_rows"], 1 - limits["confidence"] ** 2
    failures = {
        "max_error": f"The mean error is above the gate of {_number(gates['max_error'])}.",
        "max_flagged": f"More rows are flagged than the {_percent(gates['max_flagged'])} allowed.",
    }
    concerns = []
    if flagged["share"] > 2 * chance + 3 * np.sqrt(chance / scored):
        concerns.append(
            f"{_percent(flagged['share'])} of the rows are flagged, "
            f"where {_percent(chance)} would be by chance."
        )
    if not report["training"]:
        if (drift["error_ratio"] or 0) > drift["expected_error_ratio"] * (
            1.25 + 4 / np.sqrt(scored)
        ):
            concerns.append(
                f"The error is {_number(drift['error_ratio'])} times what it was in training."
            )
        if (drift["mean_shift"] or 0) > 0.2 + 3 / np.sqrt(scored):
            concerns.append(
                f"The mean has moved by {_number(drift['mean_shift'])} times "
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
            f"The most extreme row has a T² of {_number(report['t2']['max'])}, where the limit is "
            f"{_number(limits['t2'])}."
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
