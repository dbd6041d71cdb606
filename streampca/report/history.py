"""history.html: a monitor's runs on one page that needs nothing else."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from streampca.report import figures, page
from streampca.version import __version__

Run = dict[str, Any]

# The table lists this many runs, and the figures show this many, the latest in either case.
_LISTED, _DRAWN = 60, 730


def render(
    runs: Sequence[Run], number: int, learned: Collection[int], reports: Collection[str]
) -> str:
    """`learned` are the runs whose rows are still in, and `reports` the files kept of runs."""
    drawn = [run for run in runs if run["rows"]][-_DRAWN:]
    trends = {
        "flagged": ("% of rows flagged", _flagged_percent, lambda run: 100 * run["max_flagged"]),
        "error": ("mean squared error", lambda run: run["mean_error"], None),
        "drift": ("standard deviations", lambda run: run["drift"], lambda run: run["max_drift"]),
        "rows": ("rows judged", lambda run: run["rows"], None),
    }
    with page.drawing():
        pictures = {
            name: page.picture(partial(_trend, drawn, *trend))
            for name, trend in trends.items()
            if any(trend[1](run) is not None for run in drawn)
        }
    return page.template("history.html").render(
        version=__version__,
        number=number,
        runs=runs,
        listed=runs[::-1][:_LISTED],
        pictures=pictures,
        learned=learned,
        reports=reports,
    )


def _flagged_percent(run: Run) -> float | None:
    scored = run["rows"] - run["skipped_rows"]
    return 100 * run["flagged_rows"] / scored if scored else None


def _trend(
    runs: Sequence[Run],
    label: str,
    value: Callable[[Run], float | None],
    gate: Callable[[Run], float] | None,
    ax: Any,
) -> None:
    ax = figures.axes_for(ax, "run", label)
    x = figures.along(ax, [run["run"] for run in runs], [run["last_time"] for run in runs])
    order = np.argsort(x, kind="stable")  # A backfill's rows are earlier than its run.
    x, runs = x[order], [runs[i] for i in order]
    y = np.array([value(run) for run in runs], float)
    has_failed = np.array([not run["passed"] for run in runs])
    ax.plot(x, y, color=figures.INK, linewidth=1, marker="o", markersize=2)
    ax.plot(x[has_failed], y[has_failed], "o", color=figures.ALARM, markersize=4)
    if gate is not None:
        ax.axhline(gate(runs[-1]), color=figures.ALARM, linestyle="--", linewidth=1)
    if gate is not None or not figures.log_scale_if_wide(ax, "y", y):
        ax.set_ylim(bottom=0)
