"""When two labels are the same, though one file holds them in another dtype or other units."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.sources.axes import Coordinate

ABSENT = -1
# Numbers may differ by a few roundings to float32, as a share of the largest...
_ROUNDING = 1e-6
# ...but not by more than this share of the step to the next label: far from 0, or among labels of
# very different sizes, a whole step is less than that rounding.
_OF_A_STEP = 0.25
# Spellings of one unit, in lower case.
_SPELLINGS = {
    "K": "k|kelvins?|deg(rees?)?_?k",
    "degC": "celsius|(deg(rees?)?|°)[_ ]?c(elsius)?",
    "m": "met(er|re)s?",
    "m s-1": r"m/s|m[ .]s(\*\*|\^)?-1",
    "hPa": "hpa|mbar|millibars?",
    "degrees": "deg(rees?)?(_?(n|north|e|east))?",
}


def same_units(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
    """From both sides' attributes. True if one side does not say."""
    units = {_spelled_one_way(str(attrs.get("units", "")).strip()) for attrs in (theirs, ours)}
    return "" in units or len(units) == 1


def _spelled_one_way(units: str) -> str:
    usual = (name for name, pattern in _SPELLINGS.items() if re.fullmatch(pattern, units.lower()))
    return next(usual, units)


def same_projection(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
    """By CF's parameters, or else by the WKT, of which one projection can have many."""
    shared = theirs.keys() & ours.keys()
    numbers = [
        key for key in shared if not isinstance(theirs[key], str) and not isinstance(ours[key], str)
    ]
    texts = shared & {"grid_mapping_name"} or shared & {"crs_wkt"}
    same_numbers = all(np.allclose(theirs[key], ours[key]) for key in numbers)
    return same_numbers and all(theirs[key] == ours[key] for key in texts)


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


def tolerances(labels: np.ndarray) -> np.ndarray:
    """For each label on a grid, how far another may be from it and still be the same."""
    if labels.dtype.kind == "U":
        return np.zeros(labels.shape)
    values = labels.astype(np.float64)
    allowed = np.full(values.shape, _ROUNDING * np.abs(values[np.isfinite(values)]).max(initial=0))
    if values.ndim == 1:
        order = np.argsort(values)
        gaps = np.diff(values[order], prepend=-np.inf, append=np.inf)
        steps = np.empty(len(values))
        steps[order] = np.fmin(gaps[:-1], gaps[1:])
    else:  # A 2-D coordinate may hardly vary along one of its axes, so the other counts.
        slopes = [np.abs(np.gradient(values, axis=a)) for a, n in enumerate(values.shape) if n > 1]
        steps = np.fmax.reduce(slopes) if slopes else allowed / _OF_A_STEP
    return np.where(steps > 0, np.fmin(allowed, _OF_A_STEP * steps), allowed)


def are_same(theirs: np.ndarray, ours: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Label by label."""
    if "f" not in (theirs.dtype.kind, ours.dtype.kind):
        return theirs == ours
    both_nan = np.isnan(theirs) & np.isnan(ours)
    with np.errstate(invalid="ignore"):
        return (theirs == ours) | both_nan | (np.abs(theirs - ours.astype(np.float64)) <= tolerance)


def find(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Where each of our labels is among theirs; ABSENT if nowhere, or if it is not the only one."""
    tolerance = tolerances(ours)
    if len(theirs) == len(ours) and are_same(theirs, ours, tolerance).all():
        return np.arange(len(ours))
    if not len(theirs):
        return np.full(len(ours), ABSENT)
    distinct, first, repeats = np.unique(theirs, return_index=True, return_counts=True)
    if distinct.dtype.kind == "f" or ours.dtype.kind == "f":
        halfway = distinct[:-1] + np.diff(distinct.astype(np.float64)) / 2
        nearest = np.searchsorted(halfway, ours)
    else:
        nearest = np.searchsorted(distinct, ours).clip(max=len(distinct) - 1)
    same = are_same(distinct[nearest], ours, tolerance)
    claims = np.bincount(nearest[same], minlength=len(distinct))
    return np.where(same & (repeats[nearest] == 1) & (claims[nearest] == 1), first[nearest], ABSENT)
