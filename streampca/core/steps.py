"""The options that change the values themselves: `missing_values` and `preprocess`."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np

from streampca.errors import InputError

_KNOWN = "total:N (such as total:1e4), l2, log1p or sqrt"
_OF_EACH_VALUE = ("log1p", "sqrt")


def checked_steps(given: Any) -> tuple[str, ...] | None:
    """`preprocess` in one spelling, so that equal steps compare equal."""
    if given is None:
        return None
    steps = given.split(",") if isinstance(given, str) else given
    if not isinstance(steps, list | tuple):
        raise InputError(f"`preprocess={given!r}` is not valid: give a list of {_KNOWN}.")
    return tuple(_checked_step(str(step).strip()) for step in steps) or None


def _checked_step(step: str) -> str:
    if step in ("l2", *_OF_EACH_VALUE):
        return step
    name, _, total = step.partition(":")
    with suppress(ValueError):
        if name == "total" and 0 < float(total) < math.inf:
            return f"total:{float(total):.17g}"
    raise InputError(f"`preprocess` has the unknown step {step!r}. Give {_KNOWN}.")


def checked_codes(given: Any) -> tuple[float, ...] | None:
    """`missing_values` as numbers. NaN is missing in any case."""
    if given is None:
        return None
    codes = np.ravel(given)
    if codes.dtype.kind not in "iuf":
        raise InputError(f"`missing_values={given!r}` is not valid: give a number, or several.")
    return tuple(np.unique(codes[~np.isnan(codes)]).tolist()) or None


def count_on_whole_rows(steps: tuple[str, ...] | None) -> int:
    """How many of the first steps must see all features. The others can wait for a selection."""
    places = [i for i, step in enumerate(steps or ()) if step not in _OF_EACH_VALUE]
    return places[-1] + 1 if places else 0
