"""The report's figures. Each draws on the Matplotlib axes given, or new ones, and returns them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from streampca.fitted.fit import Fit
from streampca.report.numbers import FEW_FEATURES
from streampca.sources.axes import Axes

Report = Mapping[str, Any]

INK, ALARM, MUTED = "#2563a8", "#c8401e", "#8a94a0"
_MOST_PIXELS = 70_000


def axes_for(ax: Any, x: str = "", y: str = "", **subplot: Any) -> Any:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.figure(layout="constrained").add_subplot(**subplot)
    # Names come from the data, and a $ in one is not mathematics.
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(4))
        axis.set_major_formatter(FuncFormatter(_short))
    return ax


def _short(value: float, _: Any = None) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def _scale(ax: Any, name: str, values: Any) -> None:
    """Logarithmic if the values span orders of magnitude."""
    values, axis = np.asarray(values, float), getattr(ax, f"{name}axis")
    values = values[values > 0]
    if len(values) and values.max() > 30 * values.min():
        getattr(ax, f"set_{name}scale")("log")
        axis.set_major_locator(LogLocator(numticks=5))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(_short))


def _by_component(ax: Any, count: int) -> tuple[np.ndarray, str]:
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    ax.set_xlim(0.4, count + 0.6)
    return np.arange(1, count + 1), "o" if count <= 30 else ""


def explained_variance(report: Report, ax: Any = None) -> Any:
    """Each component's share of the training variance, and their running total."""
    ax = axes_for(ax, "component", "% of variance")
    shares = 100 * np.array(report["explained_variance_ratio"])
    numbers, marker = _by_component(ax, len(shares))
    ax.stairs(shares, np.append(numbers - 0.5, len(shares) + 0.5), fill=True, color=INK, alpha=0.45)
    ax.plot(numbers, shares.cumsum(), color=INK, marker=marker, markersize=3)
    ax.set(ylim=(0, 104), yticks=[0, 25, 50, 75, 100])
    return ax


def error_by_components(report: Report, ax: Any = None) -> Any:
    """The mean squared error that each smaller number of components would give."""
    ax = axes_for(ax, "components kept", "mean squared error")
    errors = np.array(report["error_by_components"], float)
    numbers, marker = _by_component(ax, len(errors))
    ax.plot(numbers, errors, color=INK, marker=marker, markersize=3)
    _scale(ax, "y", errors if errors.min() > 0 else [])
    if ax.get_yscale() == "linear":
        ax.set_ylim(0, errors.max() * 1.08 or 1)
    return ax


def _points(ax: Any, x: np.ndarray, y: np.ndarray, flagged: np.ndarray) -> None:
    size = 2.2 if len(x) > 400 else 4
    ax.plot(x[~flagged], y[~flagged], "o", color=INK, alpha=0.4, markersize=size, markeredgewidth=0)
    ax.plot(x[flagged], y[flagged], "o", color=ALARM, markersize=size + 1, markeredgewidth=0)


def _flags(report: Report, errors: np.ndarray, t2: np.ndarray) -> np.ndarray:
    return (errors > report["limits"]["squared_error"]) | (t2 > report["limits"]["t2"])


def scores(report: Report, ax: Any = None) -> Any:
    """A sample of the rows on the first two components; flagged rows stand out."""
    sample = {key: np.array(values, float) for key, values in report["sample"].items()}
    first, second = sample["scores"].reshape(-1, 2).T
    flagged = _flags(report, sample["squared_error"], sample["t2"])
    if report["components"] > 1:
        _points(ax := axes_for(ax, "component 1", "component 2"), first, second, flagged)
    else:
        _points(ax := axes_for(ax, "row", "component 1"), sample["row"], first, flagged)
    return ax


def error_distribution(report: Report, ax: Any = None) -> Any:
    """How many rows have each squared error, with the limit."""
    ax = axes_for(ax, "squared error", "rows")
    edges, counts = (np.array(report["error_histogram"][key]) for key in ("edges", "counts"))
    ax.stairs(counts, edges, fill=True, color=INK, alpha=0.6)
    ax.axvline(report["limits"]["squared_error"], color=ALARM, linestyle="--", linewidth=1)
    _scale(ax, "x", edges)
    _scale(ax, "y", counts)  # So that a few odd rows stay visible beside the bulk.
    ax.set_ylim(bottom=0.5 if ax.get_yscale() == "log" else 0)
    if ax.get_yscale() == "linear":
        ax.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return ax


def error_along_rows(report: Report, ax: Any = None) -> Any:
    """The mean and the largest squared error in successive stretches of rows."""
    ax = axes_for(ax, "row", "squared error")
    rows, mean, peak = (
        np.array(report["error_along_rows"][k], float) for k in ("first_rows", "mean", "max")
    )
    marker = "o" if len(rows) < 30 else ""
    ax.plot(rows, peak, color=MUTED, linewidth=0.8)
    ax.plot(rows, mean, color=INK, marker=marker, markersize=3)
    ax.axhline(limit := report["limits"]["squared_error"], color=ALARM, linestyle="--", linewidth=1)
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    _scale(ax, "y", [*mean, *peak, limit])
    return ax


def error_against_t2(report: Report, ax: Any = None) -> Any:
    """Distance from the components against distance within them, with both limits."""
    ax = axes_for(ax, "T²", "squared error")
    errors, t2 = (
        np.array(report["sample"][key] + [row[key] for row in report["worst_rows"]], float)
        for key in ("squared_error", "t2")
    )
    limits = report["limits"]
    _points(ax, t2, errors, _flags(report, errors, t2))
    ax.axhline(limits["squared_error"], color=ALARM, linestyle="--", linewidth=1)
    ax.axvline(limits["t2"], color=ALARM, linestyle="--", linewidth=1)
    for name, values, limit in (("x", t2, limits["t2"]), ("y", errors, limits["squared_error"])):
        _scale(ax, name, [np.median(values), values.max(), limit])
        if getattr(ax, f"get_{name}scale")() == "log":
            getattr(ax, f"set_{name}lim")(
                min(np.quantile(values[values > 0], 0.01), limit) / 2, None
            )
    return ax


def worst_row(report: Report, rank: int = 0, ax: Any = None) -> Any:
    """One of the three worst rows beside its reconstruction: as pictures, bars or lines."""
    shown = report["profiles"]
    pair = np.array([shown[key][rank] for key in ("values", "reconstructions")], float)
    if pair.ndim == 3:
        ax = axes_for(ax)
        gap = np.full((pair.shape[1], 1 + pair.shape[2] // 20), np.nan)
        ax.imshow(np.hstack([pair[0], gap, pair[1]]), aspect="auto", interpolation="none")
        ax.set_xticks([pair.shape[2] / 2, 1.55 * pair.shape[2]], ["row", "reconstruction"])
        ax.set_yticks([])
    elif shown["labels"] is not None:
        # The columns of a table have units of their own, so they need a common one.
        ax = axes_for(ax, "deviations from the mean")
        deviation, places = np.array(shown["deviation"]), np.arange(pair.shape[1])
        pair = (pair - shown["mean"]) / np.where(deviation > 0, deviation, 1)
        ax.barh(places - 0.2, pair[0], 0.4, color=ALARM)
        ax.barh(places + 0.2, pair[1], 0.4, color=INK)
        ax.set_yticks(places, _names(shown["labels"], shown["features"]), parse_math=False)
        ax.invert_yaxis()
    else:
        ax = axes_for(ax, "feature", "value")
        ax.plot(shown["features"], pair[0], color=ALARM, linewidth=1)
        ax.plot(shown["features"], pair[1], color=INK, linewidth=1)
    return ax


def component(fit: Fit, index: int = 0, ax: Any = None) -> Any:
    """One component: a map for features on a grid, bars for named ones, otherwise a line."""
    features = fit.layout.features
    values = np.where(fit.model.mask, fit.model.components[index], np.nan)
    if len(features.plane) == 2:
        return _map(values, features, ax)
    if features.names is not None or len(values) <= FEW_FEATURES:
        ax = axes_for(ax, "loading")
        top = np.argsort(-np.abs(values))[: min(FEW_FEATURES, fit.model.mask.sum())][::-1]
        ax.barh(range(len(top)), values[top], color=INK)
        ax.set_yticks(range(len(top)), _names(features.labels(top), top), parse_math=False)
        return ax
    [axis] = features.plane
    ax = axes_for(ax, features.dims[axis], "loading")
    ax.axhline(0, color=MUTED, linewidth=0.6)
    ax.plot(_positions(features, axis), values, color=INK, linewidth=1)
    return ax


def _names(labels: list[str], features: Any) -> list[str]:
    names = [
        re.sub(r"[\x00-\x1f]", " ", a) or str(b) for a, b in zip(labels, features, strict=True)
    ]
    return [name if len(name) <= 18 else name[:17] + "…" for name in names]


def _positions(features: Axes, axis: int) -> np.ndarray:
    """An axis's own coordinates, if they are numbers in order."""
    labels = features.coords.get(features.dims[axis])
    if labels is not None and labels.values.dtype.kind in "iuf" and not labels.is_time:
        steps = np.diff(labels.values.astype(float))
        if (steps > 0).all() or (steps < 0).all():
            return labels.values
    return np.arange(features.shape[axis])


def _map(values: np.ndarray, features: Axes, ax: Any) -> Any:
    """The plane through the largest loading."""
    grid = features.picture(_MOST_PIXELS, int(np.nanargmax(np.abs(values))))
    (down, across), corners = features.plane, np.unravel_index(grid.flat[[0, -1]], features.shape)
    x, y = (_positions(features, axis)[corners[axis]] for axis in (across, down))
    ax = axes_for(ax, features.dims[across], features.dims[down])
    ax.set_facecolor("#d4d7db")
    reach = np.nanmax(np.abs(values))
    style = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach, "interpolation": "none"}
    ax.imshow(values[grid], extent=(*x, *y[::-1]), aspect="auto", **style)
    return ax
