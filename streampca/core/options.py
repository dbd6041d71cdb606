"""The options of a fit, declared once for the estimator, the jobs, the flags and the config."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from streampca.core.steps import checked_codes, checked_steps, count_on_whole_rows
from streampca.errors import InputError

#: Each is a file in core/solvers.
SOLVERS = ("covariance", "svd", "krylov")


def option(default: Any, text: str, choices: tuple[str, ...] = ()) -> Any:
    """A dataclass field that the command line can make a flag of."""
    return field(default=default, metadata={"help": text, "choices": choices})


@dataclass(frozen=True, eq=False)
class Options:
    """What to fit. Invalid values are refused on construction."""

    n_components: int | float | str | None = option(
        None, "Components to keep: a count, a share of variance, or mle."
    )
    whiten: bool = option(False, "Scale the scores to unit variance.")
    center: bool = option(True, "Subtract each feature's mean.")
    standardize: bool = option(False, "Divide each feature by its standard deviation.")
    solver: str = option("auto", "How to decompose.", ("auto", *SOLVERS))
    tol: float | None = option(None, "Relative tolerance on the singular values.")
    missing: str = option(
        "error", "What scattered NaN means.", ("error", "drop", "mean", "estimate")
    )
    missing_values: Any = option(None, "Codes that mean missing, such as -9999.")
    preprocess: Any = option(None, "Steps on each row, such as total:1e4,log1p. Also l2 and sqrt.")
    sample_axes: Any = option(0, "Axes or dimension names that index rows, such as 0,1.")
    columns: Any = option(None, "Use only these features: numbers or names, comma-separated.")
    exclude: Any = option(None, "Leave out these features, given as for the columns.")
    feature_weights: Any = option(
        None, "Multipliers for the centred features: a .npy file, or a name in the data."
    )
    half_life: float | None = option(None, "Halve a row's weight after this many later rows.")
    rotation: str | None = option(None, "Rotate the components and the scores.", ("varimax",))
    random_state: int | None = option(0, "Seed of the krylov solver's start.")

    def __post_init__(self) -> None:
        k = self.n_components
        count = isinstance(k, int | np.integer) and not isinstance(k, bool) and int(k) >= 1
        if not (k is None or count or between(k, 0, 1) or (isinstance(k, str) and k == "mle")):
            refuse(self, "n_components", "a count from 1, a share between 0 and 1, or 'mle'")
        if self.tol is not None and not between(self.tol, 0, 1):
            refuse(self, "tol", "a number between 0 and 1")
        if self.half_life is not None and not between(self.half_life, 0, math.inf):
            refuse(self, "half_life", "a positive number of rows")
        seed = self.random_state
        if not (seed is None or (isinstance(seed, int | np.integer) and int(seed) >= 0)):
            refuse(self, "random_state", "a whole number from 0")
        check_choices(self)
        object.__setattr__(self, "preprocess", checked_steps(self.preprocess))
        object.__setattr__(self, "missing_values", checked_codes(self.missing_values))

    @property
    def count(self) -> int | None:
        """The number of components, if it is known before the spectrum is."""
        return int(self.n_components) if isinstance(self.n_components, int | np.integer) else None

    @property
    def share(self) -> float | None:
        """The share of variance to keep, if that is what was asked for."""
        return float(self.n_components or 0) if between(self.n_components, 0, 1) else None

    @property
    def wants_leading(self) -> bool:
        """Whether the leading components will do, without the whole spectrum."""
        return self.count is not None or self.share is not None

    @property
    def needs_all_features(self) -> bool:
        """Whether those that are not in use count too, as they do in a row's total."""
        return count_on_whole_rows(self.preprocess) > 0

    @property
    def allows_column_blocks(self) -> bool:
        """Whether a value can be prepared without the rest of its row."""
        return not (self.preprocess or self.missing == "estimate")

    def tolerance(self, fits_float32: bool) -> tuple[float, float]:
        """`(tol, floor)` of the promise `|s - s_ref| <= tol * s_ref + floor * s_ref[0]`."""
        tol, floor = (1e-5, 1e-7) if fits_float32 else (1e-8, 1e-13)
        return self.tol or tol, floor

    def bind(self, shape: tuple[int, ...]) -> Options:
        """With `feature_weights` as one value for each feature of a grid."""
        return replace(self, feature_weights=_weights(self.feature_weights, shape))

    def n_selected(self, n_features: int) -> int:
        """How many of the features `select` keeps. Needs bound options."""
        return n_features if self.columns is None else len(self.columns)

    def select(self, values: np.ndarray) -> np.ndarray:
        """The chosen columns of an array with one entry for each feature. Needs bound options."""
        return values if self.columns is None else values.take(self.columns, axis=-1)

    def differences(self, other: Options) -> list[str]:
        """The names of the options whose values differ."""
        return [name for name, value in vars(self).items() if _differ(value, getattr(other, name))]


def _differ(a: Any, b: Any) -> bool:
    are_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return not np.array_equal(a, b, equal_nan=are_arrays and a.dtype.kind == b.dtype.kind == "f")


#: The share of variance that jobs keep, unless they are told otherwise.
DEFAULT_SHARE = 0.95
#: What rows without a stored chunk can mean.
UNWRITTEN = ("error", "fill", "skip")
#: Summaries can be merged or extended only if they agree on these.
SHAPING = ("preprocess", "center", "standardize", "columns", "feature_weights", "half_life")


def refuse(options: Any, name: str, expected: str) -> None:
    raise InputError(f"`{name}={getattr(options, name)!r}` is not valid: give {expected}.")


def check_choices(options: Any) -> None:
    """Refuse a value that is not among its field's choices, or not a truth value for a switch."""
    for entry in fields(options):
        value, choices = getattr(options, entry.name), entry.metadata["choices"]
        if choices and value not in (*choices, entry.default):
            refuse(options, entry.name, "one of " + ", ".join(choices))
        if isinstance(entry.default, bool) and not isinstance(value, bool | np.bool_):
            refuse(options, entry.name, "true or false")


def between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low < float(value) < high


def _weights(weights: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    if weights is None:
        return None
    values = per_feature(weights, shape, "feature_weights")
    # NaN is no weight, which is right for a feature that has no values either.
    check_weights(np.where(np.isnan(values), 0, values), "feature_weights")
    return values


def per_feature(given: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    try:
        values = np.array(given, dtype=np.float64)
        return (
            values
            if values.shape == (math.prod(shape),)
            else np.broadcast_to(values, shape).flatten()
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`{name}` must be numbers that broadcast to the features' shape {shape}."
        ) from error


def check_weights(values: np.ndarray, name: str, place: str = "") -> None:
    """Refuse weights that are negative or not finite."""
    if (bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0)))).size:
        raise InputError(
            f"`{name}` is {values[bad[0]]} at position {bad[0]:,}{place}. "
            "Weights must be finite and not negative."
        )


def listed(names: Sequence[Any] | np.ndarray, most: int = 8) -> str:
    """The first few names, quoted, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(str(name)) for name in names[:most]) + more
