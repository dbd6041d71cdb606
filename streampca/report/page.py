"""report.html: one page that needs nothing else."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.fitted.fit import Fit
from streampca.report import figures
from streampca.report.verdict import number, percent, verdict

if TYPE_CHECKING:
    from jinja2 import Template

_SHOWN_COMPONENTS = 3  # Each figure takes time to draw, and `plots.component` shows the rest.
_USUAL_SHARES = (0.8, 0.9, 0.95, 0.99)  # Of the variance: the common choices for `n_components`.
_FIGURE_INCHES = (3.9, 2.6)  # Narrow enough for its text to stay legible on a phone.
# Margins, as shares of the figure. They are fixed, since a layout takes longer than the drawing.
_LEFT = 0.17  # Room for numbers and an axis label.
_LEFT_FOR_NAMES = 0.38  # Room for the names of features.
_BOTTOM = 0.17
_TOP_AND_RIGHT = 0.04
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
    """The page for the content of report.json, with its figures inside it."""
    if report["skipped_rows"] == report["rows"]:
        return template("nothing_scored.html").render(r=report, verdict=verdict(report))

    def draw(name: str, *more: int) -> str:
        return picture(partial(getattr(figures, name), report, *more))

    exact = report["reconstruction_error"]["max"] <= fit.model.negligible_error
    named = fit.layout.features.names is not None
    with drawing():
        return template("page.html").render(
            r=report,
            exact=exact,
            verdict=verdict(report),
            needed=_components_needed(report),
            gridded=len(fit.layout.features.plane) == 2,
            draw=draw,
            worst=[] if exact else _worst_row_pictures(report, named),
            components=_component_pictures(report, fit, named),
        )


@contextmanager
def drawing() -> Iterator[None]:
    import matplotlib.style

    # The warnings are of missing glyphs, and of limits that are degenerate for constant data.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        yield


def _worst_row_pictures(report: dict[str, Any], named: bool) -> list[str]:
    profiles = report["profiles"]
    as_bars = profiles["labels"] is not None
    left = _LEFT_FOR_NAMES if named and as_bars else _LEFT
    ranks = range(len(profiles["values"]))
    return [picture(partial(figures.worst_row, report, rank), left) for rank in ranks]


def _component_pictures(report: dict[str, Any], fit: Fit, named: bool) -> list[str]:
    left = _LEFT_FOR_NAMES if named else _LEFT
    shown = range(min(_SHOWN_COMPONENTS, report["components"]))
    return [picture(partial(figures.component, fit, index), left) for index in shown]


@cache
def template(name: str) -> Template:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("streampca.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": number, "percent": percent}
    return environment.get_template(name)


def picture(draw: Callable[..., object], left: float = _LEFT) -> str:
    """A figure as an image's address. Inside an image, no text from the data can act as markup."""
    from matplotlib.figure import Figure

    figure = Figure(_FIGURE_INCHES, dpi=72, frameon=False)  # SVG has 72 points to the inch.
    width = 1 - _TOP_AND_RIGHT - left
    height = 1 - _TOP_AND_RIGHT - _BOTTOM
    draw(ax=figure.add_axes((left, _BOTTOM, width, height)))
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue().encode()).decode()


def _components_needed(report: dict[str, Any]) -> list[tuple[float, int]]:
    """How many components reach each of the usual shares."""
    running = np.cumsum(report["explained_variance_ratio"])
    reached = [share for share in _USUAL_SHARES if running[-1] >= share]
    return [(share, int(np.searchsorted(running, share)) + 1) for share in reached]
