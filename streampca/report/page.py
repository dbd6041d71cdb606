"""report.html: one page that needs nothing else."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from streampca.fitted.fit import Fit
from streampca.report import figures
from streampca.report.verdict import number, percent, verdict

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
    exact = report["reconstruction_error"]["max"] <= fit.model.negligible_error
    named = fit.layout.features.names is not None
    few = report["profiles"]["labels"] is not None
    # The warnings are of missing glyphs, and of limits that are degenerate for constant data.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        return _template().render(
            r=report,
            exact=exact,
            verdict=verdict(report),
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
        loader=jinja2.PackageLoader("streampca.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": number, "percent": percent}
    return environment.get_template("page.html")


def _picture(draw: Callable[..., Any], left: float = 0.17) -> str:
    """A figure as an image's address. Inside an image, no text from the data can act as markup."""
    from matplotlib.figure import Figure

    figure = Figure((3.9, 2.6), dpi=72, frameon=False)
    # Fixed margins, because working out a layout takes longer than drawing.
    draw(ax=figure.add_axes((left, 0.17, 0.96 - left, 0.79)))
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(text.getvalue().encode()).decode()


def _needed(report: dict[str, Any]) -> list[tuple[float, int]]:
    """How many components reach each of the usual shares."""
    running = np.cumsum(report["explained_variance_ratio"])
    return [
        (s, int(np.searchsorted(running, s)) + 1)
        for s in (0.8, 0.9, 0.95, 0.99)
        if running[-1] >= s
    ]
