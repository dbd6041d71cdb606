"""Figures for notebooks. Each takes Matplotlib axes as `ax`, or makes them, and returns them.

Those of the report take its content: `result.report` from a job, or report.json as loaded.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.estimator import IncrementalPCA
from streampca.report import figures
from streampca.report.figures import (
    error_against_t2,
    error_along_rows,
    error_by_components,
    error_distribution,
    explained_variance,
    scores,
    worst_row,
)

__all__ = [
    "component",
    "error_against_t2",
    "error_along_rows",
    "error_by_components",
    "error_distribution",
    "explained_variance",
    "principal_axes",
    "reconstruction",
    "scores",
    "worst_row",
]


def component(pca: IncrementalPCA, index: int = 0, ax: Any = None) -> Any:
    """One component: a map for features on a grid, bars for named ones, otherwise a line."""
    return figures.component(pca._fit, index, ax)


def principal_axes(pca: IncrementalPCA, X: Any, ax: Any = None) -> Any:
    """2-D or 3-D points, with each component drawn from the mean to two standard deviations."""
    _, ax = _points(pca, X, ax)
    k = pca.n_components_
    lengths = 2 * (np.ones(k) if pca.whiten else np.sqrt(pca.explained_variance_))
    ends = np.asarray(pca.inverse_transform(np.diag(lengths)))
    for number, end in enumerate(ends, 1):
        ax.plot(*np.column_stack([pca.mean_, end]), color=figures.ALARM, linewidth=2)
        ax.text(*end, f" {number}", color=figures.ALARM)
    return ax


def reconstruction(pca: IncrementalPCA, X: Any, ax: Any = None) -> Any:
    """2-D or 3-D points, each joined to its reconstruction."""
    points, ax = _points(pca, X, ax)
    fitted = np.asarray(pca.inverse_transform(np.asarray(pca.transform(points))))
    segments = np.stack([points, fitted, np.full_like(points, np.nan)], axis=1)
    ax.plot(*segments.reshape(-1, points.shape[1]).T, color=figures.MUTED, linewidth=0.6)
    ax.plot(*fitted.T, "o", color=figures.ALARM, markersize=3)
    return ax


def _points(pca: IncrementalPCA, X: Any, ax: Any) -> tuple[np.ndarray, Any]:
    width = pca.n_features_in_
    if width not in (2, 3) or np.shape(X)[1:] != (width,):
        raise InputError(
            f"This plot needs 2 or 3 features, not shape {np.shape(X)}. Try plots.scores."
        )
    points = np.asarray(X, dtype=np.float64)
    names = getattr(pca, "feature_names_in_", [f"feature {i}" for i in range(width)])
    ax = figures.axes_for(ax, names[0], names[1], projection="3d" if width == 3 else None)
    if width == 3:
        ax.set_zlabel(names[2], parse_math=False)
    ax.plot(*points.T, "o", color=figures.INK, alpha=0.6, markersize=4, markeredgewidth=0)
    ax.set_aspect("equal")
    return points, ax
