"""The options of a fit, declared once for the estimator, the jobs, the flags and the config."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from streampca.core.blocks import is_by_column
from streampca.errors import InputError


def option(default: Any, text: str, choices: tuple[str, ...] = ()) -> Any:
    """A dataclass field that the command line can make a flag of."""
    return field(default=default, metadata={"help": text, "choices": choices})


@dataclass(frozen=True, eq=False)
class Options:
    """What to fit. Invalid values are refused on construction."""

    n_components: Any = option(None, "Components to keep: a count, a share of variance, or mle.")
    whiten: bool = option(False, "Scale the scores to unit variance.")
    center: bool = option(True, "Subtract each feature's mean.")
    standardize: bool = option(False, "Divide each feature by its standard deviation.")
    solver: str = option("auto", "How to decompose.", ("auto", "covariance", "svd", "krylov"))
    tol: float | None = option(None, "Relative tolerance on the singular values.")
    missing: str = option("error", "What scattered NaN means.", ("error", "drop", "mean"))
    sample_axes: Any = option(0, "Axes or dimension names that index rows, such as 0,1.")
    columns: Any = option(None, "Use only these features: numbers or names, comma-separated.")
    feature_weights: Any = option(None, "A .npy file of multipliers for the centred features.")
    half_life: float | None = option(None, "Halve a row's weight after this many later rows.")
    memory: Any = option(None, "Peak memory of the whole process, such as 2GB.")
    random_state: Any = option(0, "Seed of the krylov solver's start.")

    def __post_init__(self) -> None:
        k = self.n_components
        count = isinstance(k, Integral) and not isinstance(k, bool) and int(k) >= 1
        if not (k is None or count or between(k, 0, 1) or (isinstance(k, str) and k == "mle")):
            refuse(self, "n_components", "a count from 1, a share between 0 and 1, or 'mle'")
        if self.tol is not None and not between(self.tol, 0, 1):
            refuse(self, "tol", "a number between 0 and 1")
        if self.half_life is not None and not between(self.half_life, 0, math.inf):
            refuse(self, "half_life", "a positive number of rows")
        seed = self.random_state
        if not (seed is None or (isinstance(seed, Integral) and int(seed) >= 0)):
            refuse(self, "random_state", "a whole number from 0")
        check_choices(self)

    @property
    def count(self) -> int | None:
        """The number of components, if it is known before the spectrum is."""
        return int(self.n_components) if isinstance(self.n_components, Integral) else None

    @property
    def share(self) -> float | None:
        """The share of variance to keep, if that is what was asked for."""
        return float(self.n_components) if between(self.n_components, 0, 1) else None

    def tolerance(self, coarse: bool) -> tuple[float, float]:
        """`(tol, floor)` of the promise `|s - s_ref| <= tol * s_ref + floor * s_ref[0]`."""
        tol, floor = (1e-5, 1e-7) if coarse else (1e-8, 1e-13)
        return self.tol or tol, floor

    def decay(self, rows: int, later: int = 0) -> np.ndarray:
        """What `half_life` leaves of each of some rows' weight, with `later` rows after them."""
        return 0.5 ** (np.arange(later + rows - 1, later - 1, -1) / (self.half_life or np.inf))

    def bind(self, shape: tuple[int, ...], names: Sequence[str] | None) -> Options:
        """Resolve `columns` to sorted indices and `feature_weights` to one value a feature."""
        if self.columns is None and self.feature_weights is None:
            return self
        return replace(
            self,
            columns=_indices(self.columns, math.prod(shape), names),
            feature_weights=_weights(self.feature_weights, shape),
        )

    def select(self, values: Any) -> Any:
        """The chosen columns of a block or of a per-feature vector. Needs bound options."""
        if self.columns is None:
            return values
        if isinstance(values, np.ndarray) and (values.ndim == 1 or not is_by_column(values)):
            return values.take(self.columns, axis=-1)
        return values[:, self.columns]

    def differences(self, other: Options) -> list[str]:
        """The names of the options whose values differ."""
        return [
            name
            for name, value in vars(self).items()
            if not np.array_equal(value, getattr(other, name))
        ]


#: What rows without a stored chunk can mean.
UNWRITTEN = ("error", "fill", "skip")
#: Summaries can be merged or extended only if they agree on these.
SHAPING = ("center", "standardize", "missing", "columns", "feature_weights", "half_life")


def refuse(options: Any, name: str, expected: str) -> None:
    raise InputError(f"`{name}={getattr(options, name)!r}` is not valid: give {expected}.")


def check_choices(options: Any) -> None:
    """Refuse a value that is not among its field's choices, or not a truth value for a switch."""
    for entry in fields(options):
        value, choices = getattr(options, entry.name), entry.metadata["choices"]
        if choices and value not in choices:
            refuse(options, entry.name, "one of " + ", ".join(choices))
        if isinstance(entry.default, bool) and not isinstance(value, bool | np.bool_):
            refuse(options, entry.name, "true or false")


def between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low < float(value) < high


def _indices(columns: Any, width: int, names: Sequence[str] | None) -> np.ndarray | None:
    if columns is None:
        return None
    chosen = np.ravel(columns)
    if chosen.dtype.kind == "b":
        if chosen.size != width:
            raise InputError(f"`columns` is a mask of {chosen.size:,}, for {width:,} features.")
        chosen = np.flatnonzero(chosen)
    elif chosen.dtype.kind in "OUT":
        known = set() if names is None else set(names)
        if unknown := [str(name) for name in chosen if name not in known]:
            have = "has no feature names" if names is None else f"has {listed(names)}"
            raise InputError(f"`columns` names {listed(unknown)}, but the data {have}.")
        chosen = np.flatnonzero(np.isin(np.asarray(names, dtype=str), chosen.astype(str)))
    if chosen.size == 0 or chosen.dtype.kind not in "iu":
        raise InputError(f"`columns={columns!r}` selects nothing: give indices, a mask or names.")
    if (outside := chosen[(chosen < -width) | (chosen >= width)]).size:
        raise InputError(f"`columns` holds {outside[0]}, but the data has {width:,} features.")
    return np.unique(chosen.astype(np.int64) % width)


def _weights(weights: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    if weights is None:
        return None
    try:
        values = np.array(weights, dtype=np.float64)
        if values.shape != (math.prod(shape),):
            values = np.broadcast_to(values, shape).flatten()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`feature_weights` must be numbers that broadcast to the features' shape {shape}."
        ) from error
    check_weights(values, "feature_weights")
    return values


def check_weights(values: np.ndarray, name: str) -> None:
    """Refuse weights that are negative or not finite."""
    if (bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0)))).size:
        raise InputError(
            f"`{name}` is {values[bad[0]]} at position {bad[0]:,}. "
            "Weights must be finite and not negative."
        )


def listed(names: Sequence[Any] | np.ndarray, most: int = 8) -> str:
    """The first few names, quoted, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(str(name)) for name in names[:most]) + more
