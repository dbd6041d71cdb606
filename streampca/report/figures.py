"""The report's figures. Each draws on the Matplotlib axes given, or new ones, and returns them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from streampca.fitted.fit import Fit
from streampca.report.numbers import FEW_FEATURES
from streampca.sources.axes import Axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes
    from numpy.typing import ArrayLike

Report = Mapping[str, Any]

INK = "#2563a8"
ALARM = "#c8401e"
MUTED = "#8a94a0"
_NO_DATA = "#d4d7db"  # Grey, since white on a map means a loading of zero.

_TICK_INTERVALS = 4  # At most, so that labels do not collide on the page's small figures.
_LOG_SCALE_RATIO = 30  # Largest value over least, past which a linear axis flattens the small ones.
_MOST_MARKERS = 30  # Points on a line; more markers would run together.
_CROWDED_POINTS = 400  # In a scatter plot; more need smaller dots to stay apart.
_LONGEST_NAME = 18  # Characters that fit in the margin beside a bar.
_MOST_PIXELS = 70_000  # In a map: about what its figure can show, and it bounds the page's size.
_BAR_HEIGHT = 0.4  # Of the distance between features, so that pairs of bars leave a gap.
_WIDTH_OVER_GAP = 20  # A picture's width over the gap to its neighbour: just enough to part them.
_HIDDEN_SHARE = 0.01  # Of the points: the least ones, which may fall off a logarithmic axis.
_MOST_ERROR_BARS = 40  # More would run into each other.


def axes_for(
    ax: PlotAxes | None, x: str = "", y: str = "", projection: str | None = None
) -> PlotAxes:
    """The axes given, or new ones, with these labels and the style that all figures share."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.figure(layout="constrained").add_subplot(projection=projection)
    # Names come from the data, and a $ in one is not mathematics.
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(_TICK_INTERVALS))
        axis.set_major_formatter(FuncFormatter(_short))
    return ax


def _short(value: float, _position: int | None = None) -> str:
    """A tick's label, such as 2.5k."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def log_scale_if_wide(ax: PlotAxes, name: Literal["x", "y"], values: ArrayLike) -> bool:
    """Make an axis logarithmic if the values span orders of magnitude. Returns whether it is."""
    values = np.asarray(values, float)
    positive = values[values > 0]
    axis = ax.xaxis if name == "x" else ax.yaxis
    if len(positive) and positive.max() > _LOG_SCALE_RATIO * positive.min():
        ax.set(**{f"{name}scale": "log"})
        axis.set_major_locator(LogLocator(numticks=_TICK_INTERVALS + 1))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(_short))
    return axis.get_scale() == "log"


def along(ax: PlotAxes, numbers: Sequence[int], times: Sequence[str | None] | None) -> np.ndarray:
    """Places on the x axis: the times if all are ordinary dates, and otherwise the numbers."""
    from matplotlib import dates

    plain = [time and time.removesuffix(" UTC") for time in times or [None]]
    try:
        moments = np.array(plain, "M8[ms]")
    except ValueError:  # A model's calendar may have a 30th of February.
        moments = np.array([None], "M8[ms]")
    if np.isnat(moments).any() or moments.min() == moments.max():
        ax.xaxis.set_major_locator(MaxNLocator(_TICK_INTERVALS, integer=True, min_n_ticks=1))
        return np.array(numbers, float)
    ticks = dates.AutoDateLocator(minticks=2, maxticks=_TICK_INTERVALS + 2)
    ax.xaxis.set_major_locator(ticks)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ticks))
    ax.set_xlabel("time" if plain == times else "time (UTC)")
    return dates.date2num(moments)


def _line_by_component(ax: PlotAxes, values: np.ndarray) -> None:
    """One value for each component, numbered from 1."""
    count = len(values)
    ax.xaxis.set_major_locator(MaxNLocator(_TICK_INTERVALS + 1, integer=True, min_n_ticks=1))
    ax.set_xlim(0.4, count + 0.6)  # Just clear of bars that are one unit wide.
    marker = "o" if count <= _MOST_MARKERS else ""
    ax.plot(np.arange(1, count + 1), values, color=INK, marker=marker, markersize=3)


def _points(ax: PlotAxes, x: np.ndarray, y: np.ndarray, flagged: np.ndarray) -> None:
    size = 2.2 if len(x) > _CROWDED_POINTS else 4
    ax.plot(x[~flagged], y[~flagged], "o", color=INK, alpha=0.4, markersize=size, markeredgewidth=0)
    ax.plot(x[flagged], y[flagged], "o", color=ALARM, markersize=size + 1, markeredgewidth=0)


def _flags(report: Report, errors: np.ndarray, t2: np.ndarray) -> np.ndarray:
    return (errors > report["limits"]["squared_error"]) | (t2 > report["limits"]["t2"])


def explained_variance(report: Report, ax: PlotAxes | None = None) -> PlotAxes:
    """Draw each component's share of the training variance, and their running total.

    The shares are bars, with North's sampling errors, and the total is a line. All are in percent.

    Parameters
    ----------
    report : mapping
        The content of a report: `result.report` from a job, or report.json as loaded.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> report = jobs.run(X, "results", n_components=3).report
    >>> ax = plots.explained_variance(report)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('component', '% of variance')
    """
    ax = axes_for(ax, "component", "% of variance")
    shares = 100 * np.array(report["explained_variance_ratio"])
    edges = np.arange(len(shares) + 1) + 0.5
    ax.stairs(shares, edges, fill=True, color=INK, alpha=0.45)
    if "sampling_error" in report and shares.any():
        to_percent = shares[0] / report["explained_variance"][0]
        errors = to_percent * np.array(report["sampling_error"][:_MOST_ERROR_BARS])
        places = np.arange(len(errors))
        ax.errorbar(
            places + 1, shares[places], errors, fmt="none", color=INK, capsize=2, linewidth=1
        )
    _line_by_component(ax, shares.cumsum())
    ax.set(ylim=(0, 104), yticks=[0, 25, 50, 75, 100])  # With room for a marker at 100.
    return ax


def error_by_components(report: Report, ax: PlotAxes | None = None) -> PlotAxes:
    """Draw the mean squared error that each smaller number of components would give.

    Where the line flattens, more components add little.

    Parameters
    ----------
    report : mapping
        The content of a report: `result.report` from a job, or report.json as loaded.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> report = jobs.run(X, "results", n_components=3).report
    >>> ax = plots.error_by_components(report)
    >>> ax.lines[0].get_xdata().tolist()
    [1, 2, 3]
    """
    ax = axes_for(ax, "components kept", "mean squared error")
    errors = np.array(report["error_by_components"], float)
    _line_by_component(ax, errors)
    if errors.min() > 0:  # A logarithmic axis would hide an error of zero.
        log_scale_if_wide(ax, "y", errors)
    if ax.get_yscale() == "linear":
        top = 1.08 * errors.max()  # With room for the highest marker.
        ax.set_ylim(0, top or 1)
    return ax


def scores(report: Report, ax: PlotAxes | None = None) -> PlotAxes:
    """Draw a sample of the rows on the first two components.

    Flagged rows are red. With one component, its score is drawn against the row's number.

    Parameters
    ----------
    report : mapping
        The content of a report: `result.report` from a job, or report.json as loaded.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> report = jobs.run(X, "results", n_components=3).report
    >>> ax = plots.scores(report)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('component 1', 'component 2')
    """
    keys = ("row", "squared_error", "t2", "scores")
    sample = {key: np.array(report["sample"][key], float) for key in keys}
    first, second = sample["scores"].reshape(-1, 2).T
    flagged = _flags(report, sample["squared_error"], sample["t2"])
    if report["components"] > 1:
        ax = axes_for(ax, "component 1", "component 2")
        _points(ax, first, second, flagged)
    else:
        ax = axes_for(ax, "row", "component 1")
        _points(ax, sample["row"], first, flagged)
    return ax


def score_series(report: Report, index: int = 0, ax: PlotAxes | None = None) -> PlotAxes:
    """Draw the first or the second score of a sample of the rows, against time if they have times.

    Parameters
    ----------
    report : mapping
        The content of a report: `result.report` from a job, or report.json as loaded.
    index : {0, 1}
        Which score.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> report = jobs.run(X, "results", n_components=3).report
    >>> plots.score_series(report, 1).get_ylabel()
    'component 2'
    """
    ax, sample = axes_for(ax, "row", f"component {index + 1}"), report["sample"]
    x, y = along(ax, sample["row"], sample.get("time")), np.array(sample["scores"], float)[:, index]
    flagged = _flags(
        report, np.array(sample["squared_error"], float), np.array(sample["t2"], float)
    )
    order = np.argsort(x, kind="stable")
    ax.plot(x[order], y[order], color=INK, linewidth=0.6)
    ax.plot(x[flagged], y[flagged], "o", color=ALARM, markersize=3, markeredgewidth=0)
    return ax


def error_distribution(report: Report, ax: PlotAxes | None = None) -> PlotAxes:
    """Draw a histogram of the rows' squared errors.

    The dashed line is the limit past which a row is flagged.

    Parameters
    ----------
    report : mapping
        The content of a report: `result.report` from a job, or report.json as loaded.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> report = jobs.run(X, "results", n_components=3).report
    >>> ax = plots.error_distribution(report)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('squared error', 'rows')
    """
    ax = axes_for(ax, "squared error", "rows")
    edges = np.array(report["error_histogram"]["edges"])
    counts = np.array(report["error_histogram"]["counts"])
    ax.stairs(counts, edges, fill=True, color=INK, alpha=0.6)
    ax.axvline(report["limits"]["squared_error"], color=ALARM, linestyle="--", linewidth=1)
    log_scale_if_wide(ax, "x", edges)
    if log_scale_if_wide(ax, "y", counts):
        ax.set_ylim(bottom=0.5)  # So that a single odd row stays visible beside the bulk.
    else:
        ax.set_ylim(bottom=0)
        ax.yaxis.set_major_locator(MaxNLocator(_TICK_INTERVALS, integer=True))
    return ax


def error_along_rows(report: Report, ax: PlotAxes | None = None) -> PlotAxes:
    """Draw the mean and the largest squared error in successive ranges of rows, by time if known.

    The mean is blue, the largest is grey and the limit is dashed. A rise means drift.

    Parameters
    ----------
    report : mapping
        The content of a report: `result.report` from a job, or report.json as loaded.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> report = jobs.run(X, "results", n_components=3).report
    >>> ax = plots.error_along_rows(report)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('row', 'squared error')
    """
    ax = axes_for(ax, "row", "squared error")
    course = report["error_along_rows"]
    rows = along(ax, course["first_rows"], course.get("first_times"))
    mean = np.array(course["mean"], float)
    peak = np.array(course["max"], float)
    limit = report["limits"]["squared_error"]
    marker = "o" if len(rows) < _MOST_MARKERS else ""
    ax.plot(rows, peak, color=MUTED, linewidth=0.8)
    ax.plot(rows, mean, color=INK, marker=marker, markersize=3)
    ax.axhline(limit, color=ALARM, linestyle="--", linewidth=1)
    log_scale_if_wide(ax, "y", [*mean, *peak, limit])
    return ax


def error_against_t2(report: Report, ax: PlotAxes | None = None) -> PlotAxes:
    """Draw each row's distance from the components against its distance within them.

    It shows a sample of the rows and the worst ones, with both limits dashed. A row above the
    error's limit has a new pattern. One to the right of T²'s is an extreme of known patterns.

    Parameters
    ----------
    report : mapping
        The content of a report: `result.report` from a job, or report.json as loaded.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> report = jobs.run(X, "results", n_components=3).report
    >>> ax = plots.error_against_t2(report)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('T²', 'squared error')
    """
    ax = axes_for(ax, "T²", "squared error")
    errors = _sampled_and_worst(report, "squared_error")
    t2 = _sampled_and_worst(report, "t2")
    error_limit = report["limits"]["squared_error"]
    t2_limit = report["limits"]["t2"]
    _points(ax, t2, errors, _flags(report, errors, t2))
    ax.axhline(error_limit, color=ALARM, linestyle="--", linewidth=1)
    ax.axvline(t2_limit, color=ALARM, linestyle="--", linewidth=1)
    if log_scale_if_wide(ax, "x", [np.median(t2), t2.max(), t2_limit]):
        ax.set_xlim(left=_log_axis_start(t2, t2_limit))
    if log_scale_if_wide(ax, "y", [np.median(errors), errors.max(), error_limit]):
        ax.set_ylim(bottom=_log_axis_start(errors, error_limit))
    return ax


def _sampled_and_worst(report: Report, key: str) -> np.ndarray:
    worst = [row[key] for row in report["worst_rows"]]
    return np.array(report["sample"][key] + worst, float)


def _log_axis_start(values: np.ndarray, limit: float) -> float:
    """Below the limit and nearly all values. The few nearest zero would take most of the axis."""
    least_shown = np.quantile(values[values > 0], _HIDDEN_SHARE)
    return min(float(least_shown), limit) / 2


def worst_row(report: Report, rank: int = 0, ax: PlotAxes | None = None) -> PlotAxes:
    """Draw one of the three worst rows beside its reconstruction.

    Features on a grid give two pictures, a few features give bars, and any others give lines. In
    bars and lines, the row is red and its reconstruction is blue.

    Parameters
    ----------
    report : mapping
        The content of a report: `result.report` from a job, or report.json as loaded.
    rank : {0, 1, 2}, default=0
        Which row to draw. 0 has the largest error.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> report = jobs.run(X, "results", n_components=3).report
    >>> ax = plots.worst_row(report, rank=1)
    >>> ax.get_xlabel()
    'deviations from the mean'
    """
    profiles = report["profiles"]
    row = np.array(profiles["values"][rank], float)
    fitted = np.array(profiles["reconstructions"][rank], float)
    if row.ndim == 2:
        return _row_as_pictures(row, fitted, ax)
    if profiles["labels"] is not None:
        return _row_as_bars(row, fitted, profiles, ax)
    ax = axes_for(ax, "feature", "value")
    ax.plot(profiles["features"], row, color=ALARM, linewidth=1)
    ax.plot(profiles["features"], fitted, color=INK, linewidth=1)
    return ax


def _row_as_pictures(row: np.ndarray, fitted: np.ndarray, ax: PlotAxes | None) -> PlotAxes:
    """Both in one image, so that they share a scale of colours."""
    ax = axes_for(ax)
    height, width = row.shape
    gap = np.full((height, 1 + width // _WIDTH_OVER_GAP), np.nan)
    ax.imshow(np.hstack([row, gap, fitted]), aspect="auto", interpolation="none")
    middles = [0.5 * width, (1.5 + 1 / _WIDTH_OVER_GAP) * width]
    ax.set_xticks(middles, ["row", "reconstruction"])
    ax.set_yticks([])
    return ax


def _row_as_bars(
    row: np.ndarray, fitted: np.ndarray, profiles: Mapping[str, Any], ax: PlotAxes | None
) -> PlotAxes:
    # The columns of a table have units of their own, so they need a common one.
    ax = axes_for(ax, "deviations from the mean")
    mean = profiles["mean"]
    deviation = np.array(profiles["deviation"])
    unit = np.where(deviation > 0, deviation, 1)
    places = np.arange(len(row))
    ax.barh(places - _BAR_HEIGHT / 2, (row - mean) / unit, _BAR_HEIGHT, color=ALARM)
    ax.barh(places + _BAR_HEIGHT / 2, (fitted - mean) / unit, _BAR_HEIGHT, color=INK)
    ax.set_yticks(places, _names(profiles["labels"], profiles["features"]), parse_math=False)
    ax.invert_yaxis()
    return ax


def component(fit: Fit, index: int = 0, ax: PlotAxes | None = None) -> PlotAxes:
    """One component: a map for features on a grid, bars for named ones, otherwise a line."""
    features = fit.layout.features
    values = np.where(fit.model.mask, fit.model.components[index], np.nan)
    grids = [(name, values[at], own) for name, at, own in features.spans() if len(own.shape) > 1]
    if grids:  # Of joint variables, the one that has most of this component.
        name, part, grid = max(grids, key=lambda each: np.nansum(each[1] ** 2))
        if np.nansum(part**2) > 0 and len(grid.plane) == 2:
            ax = _map(part, grid, ax)
            ax.set_xlabel(f"{name}, by {ax.get_xlabel()}", parse_math=False)
            return ax
    if len(features.plane) == 2:
        return _map(values, features, ax)
    if features.names is not None or len(values) <= FEW_FEATURES:
        ax = axes_for(ax, "loading")
        count = min(FEW_FEATURES, fit.model.mask.sum())
        largest_first = np.argsort(-np.abs(values))[:count]
        top = largest_first[::-1]  # Bars are drawn from the bottom up.
        ax.barh(range(len(top)), values[top], color=INK)
        ax.set_yticks(range(len(top)), _names(features.labels(top), top), parse_math=False)
        return ax
    [axis] = features.plane
    ax = axes_for(ax, features.dims[axis], "loading")
    ax.axhline(0, color=MUTED, linewidth=0.6)
    ax.plot(_positions(features, axis), values, color=INK, linewidth=1)
    return ax


def _names(labels: list[str], features: Iterable[int]) -> list[str]:
    """Short labels for features, or their numbers where they have none."""
    names = []
    for label, feature in zip(labels, features, strict=True):
        # SVG does not allow control characters.
        name = re.sub(r"[\x00-\x1f]", " ", label) or str(feature)
        if len(name) > _LONGEST_NAME:
            name = name[: _LONGEST_NAME - 1] + "…"
        names.append(name)
    return names


def _positions(features: Axes, axis: int) -> np.ndarray:
    """An axis's own coordinates, if they are numbers in order."""
    labels = features.coords.get(features.dims[axis])
    if labels is not None and labels.values.dtype.kind in "iuf" and not labels.is_time:
        steps = np.diff(labels.values.astype(float))
        if (steps > 0).all() or (steps < 0).all():
            return labels.values
    return np.arange(features.shape[axis])


def _map(values: np.ndarray, features: Axes, ax: PlotAxes | None) -> PlotAxes:
    """The plane through the largest loading."""
    grid = features.picture(_MOST_PIXELS, int(np.nanargmax(np.abs(values))))
    down, across = features.plane
    corners = np.unravel_index(grid.flat[[0, -1]], features.shape)
    left, right = _positions(features, across)[corners[across]]
    top, bottom = _positions(features, down)[corners[down]]
    ax = axes_for(ax, features.dims[across], features.dims[down])
    ax.set_facecolor(_NO_DATA)
    reach = np.nanmax(np.abs(values))  # The same both ways, so that white is zero.
    ax.imshow(
        values[grid],
        extent=(left, right, bottom, top),
        aspect="auto",
        cmap="RdBu_r",
        vmin=-reach,
        vmax=reach,
        interpolation="none",
    )
    return ax
