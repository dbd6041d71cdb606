"""Figures for notebooks. Each takes Matplotlib axes as `ax`, or makes them, and returns them.

Those of the report take its content: `result.report` from a job, or report.json as loaded.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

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
    score_series,
    scores,
    worst_row,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from mpl_toolkits.mplot3d import Axes3D
    from numpy.typing import ArrayLike

__all__ = [
    "component",
    "error_against_t2",
    "error_along_rows",
    "error_by_components",
    "error_distribution",
    "explained_variance",
    "principal_axes",
    "reconstruction",
    "score_series",
    "scores",
    "worst_row",
]


def component(pca: IncrementalPCA, index: int = 0, ax: Axes | None = None) -> Axes:
    """Draw the loadings of one component.

    Features on a grid give a map. Named features, or a few, give bars for the largest loadings. Any
    others give a line.

    Parameters
    ----------
    pca : IncrementalPCA
        A fitted estimator.
    index : int, default=0
        Which component to draw, counted from 0.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import IncrementalPCA, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> pca = IncrementalPCA(n_components=2).fit(X)
    >>> ax = plots.component(pca, index=1)
    >>> len(ax.patches)  # One bar for each feature.
    5
    """
    return figures.component(pca._fit, index, ax)


def principal_axes(pca: IncrementalPCA, X: ArrayLike, ax: Axes | None = None) -> Axes:
    """Draw 2-D or 3-D points with the components through them.

    Each component is a numbered line from the mean, two standard deviations long.

    Parameters
    ----------
    pca : IncrementalPCA
        A fitted estimator.
    X : array-like of shape (n_samples, 2) or (n_samples, 3)
        The points, in memory.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
        For three features they need ``projection="3d"``.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    InputError
        If the model does not have 2 or 3 features, or `X` has a different number.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import IncrementalPCA, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> pca = IncrementalPCA(n_components=2).fit(X)
    >>> ax = plots.principal_axes(pca, X)
    >>> [text.get_text().strip() for text in ax.texts]
    ['1', '2']
    """
    _, ax = _points(pca, X, ax)
    deviations = np.ones(pca.n_components_) if pca.whiten else np.sqrt(pca.explained_variance_)
    ends = np.asarray(pca.inverse_transform(np.diag(2 * deviations)))
    for number, end in enumerate(ends, 1):
        ax.plot(*np.column_stack([pca.mean_, end]), color=figures.ALARM, linewidth=2)
        # Axes in 3-D take a third coordinate, which the type of plain axes does not show.
        ax.text(*end, f" {number}", color=figures.ALARM)  # type: ignore[call-arg]
    return ax


def reconstruction(pca: IncrementalPCA, X: ArrayLike, ax: Axes | None = None) -> Axes:
    """Draw 2-D or 3-D points, each joined to its reconstruction.

    The points are blue and their reconstructions are red.

    Parameters
    ----------
    pca : IncrementalPCA
        A fitted estimator.
    X : array-like of shape (n_samples, 2) or (n_samples, 3)
        The points, in memory.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
        For three features they need ``projection="3d"``.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    InputError
        If the model does not have 2 or 3 features, or `X` has a different number.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import IncrementalPCA, plots
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> pca = IncrementalPCA(n_components=1).fit(X)
    >>> ax = plots.reconstruction(pca, X)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('feature 0', 'feature 1')
    """
    points, ax = _points(pca, X, ax)
    fitted = np.asarray(pca.inverse_transform(np.asarray(pca.transform(X))))
    # A NaN lifts the pen, so that one line draws all the segments.
    segments = np.stack([points, fitted, np.full_like(points, np.nan)], axis=1)
    ax.plot(*segments.reshape(-1, points.shape[1]).T, color=figures.MUTED, linewidth=0.6)
    ax.plot(*fitted.T, "o", color=figures.ALARM, markersize=3)
    return ax


def _points(pca: IncrementalPCA, X: ArrayLike, ax: Axes | None) -> tuple[np.ndarray, Axes]:
    """Draw the rows as points. Returns them as an array, with the axes."""
    width = pca.n_features_in_
    if width not in (2, 3) or np.shape(X)[1:] != (width,):
        raise InputError(
            f"This plot needs 2 or 3 features, not shape {np.shape(X)}. Try plots.scores."
        )
    points = np.asarray(X, dtype=np.float64)
    names = getattr(pca, "feature_names_in_", [f"feature {i}" for i in range(width)])
    ax = figures.axes_for(ax, names[0], names[1], projection="3d" if width == 3 else None)
    if width == 3:
        cast("Axes3D", ax).set_zlabel(names[2], parse_math=False)
    ax.plot(*points.T, "o", color=figures.INK, alpha=0.6, markersize=4, markeredgewidth=0)
    ax.set_aspect("equal")
    return points, ax
