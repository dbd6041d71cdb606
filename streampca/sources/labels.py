"""When two labels are the same, though one file holds them in another dtype or other units."""

from __future__ import annotations

import numpy as np

from streampca.sources.axes import Coordinate

ABSENT = -1
# Numbers may differ by a few roundings to float32, as a share of the largest...
_ROUNDING = 1e-6
# ...but not by more than this share of the usual step between them: far from 0, a whole step of a
# fine grid is less than that rounding.
_OF_A_STEP = 0.25


def comparable(theirs: Coordinate, ours: Coordinate) -> tuple[np.ndarray, np.ndarray] | None:
    """Both sides' labels as numbers, or both as text. None if one side only counts its own."""
    a, b = theirs.unpacked, ours.unpacked
    if (theirs.is_time or ours.is_time) and theirs.meaning != ours.meaning:
        return np.reshape(theirs.texts(), a.shape), np.reshape(ours.texts(), b.shape)
    if (a.dtype.kind == "U") == (b.dtype.kind == "U"):
        return a, b
    # Numbered columns come back from a file as "0", "1" and so on. Beside real names, 0, 1, 2 are
    # what pandas gives a frame that has none.
    text, numbers = (a, b) if a.dtype.kind == "U" else (b, a)
    if np.array_equal(numbers, np.arange(numbers.size)) and not np.char.isdigit(text).all():
        return None
    return a.astype(str), b.astype(str)


def are_same(theirs: np.ndarray, ours: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Label by label. `grid` holds all of our labels, which say how close is close."""
    if "f" not in (theirs.dtype.kind, ours.dtype.kind):
        return theirs == ours
    levels = np.unique(grid[np.isfinite(grid)]).astype(np.float64)
    tolerance = _ROUNDING * np.abs(levels).max(initial=0)
    if grid.ndim == 1 and len(levels) > 1:
        tolerance = min(tolerance, _OF_A_STEP * np.median(np.diff(levels)))
    return np.isclose(theirs, ours, rtol=0, atol=tolerance, equal_nan=True)


def find(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Where each of our labels is among theirs; ABSENT if nowhere, or if it is not the only one."""
    if len(theirs) == len(ours) and are_same(theirs, ours, ours).all():
        return np.arange(len(ours))
    if not len(theirs):
        return np.full(len(ours), ABSENT)
    distinct, first, repeats = np.unique(theirs, return_index=True, return_counts=True)
    if distinct.dtype.kind == "f" or ours.dtype.kind == "f":
        halfway = distinct[:-1] + np.diff(distinct.astype(np.float64)) / 2
        nearest = np.searchsorted(halfway, ours)
    else:
        nearest = np.searchsorted(distinct, ours).clip(max=len(distinct) - 1)
    same = are_same(distinct[nearest], ours, ours)
    claims = np.bincount(nearest[same], minlength=len(distinct))
    return np.where(same & (repeats[nearest] == 1) & (claims[nearest] == 1), first[nearest], ABSENT)
