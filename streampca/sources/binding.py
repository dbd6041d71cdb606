"""Resolving the options that refer to features, once the features are known."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.blocks import fits_float32
from streampca.core.options import Options, listed
from streampca.errors import InputError
from streampca.sources.axes import Axes
from streampca.sources.rows import Rows
from streampca.sources.weights import by_label, latitude_weights


def bind(options: Options, rows: Rows) -> Options:
    """The options for these rows, which are refused if a column in use is not numbers."""
    if options.feature_weights is not None or options.columns is not None:
        options = options_for(rows.features, options, rows.name)
    rows.check_usable(options.columns)
    stored = (part.source.dtype for part in rows.parts)
    if options.tol is None and not fits_float32(rows.dtype) and all(map(fits_float32, stored)):
        # Packed integers decode to float64, but are no more precise for it.
        options = replace(options, tol=options.tolerance(fits_float32=True)[0])
    return options


def options_for(features: Axes, options: Options, name: str) -> Options:
    """The options with `columns` as indices, and `feature_weights` as one number a feature."""
    columns, weights = columns_for(features, options.columns), options.feature_weights
    if isinstance(weights, str) and weights == "latitude":
        weights = latitude_weights(features, name)
    weights = by_label(weights, features, "feature_weights", columns)
    return replace(options, feature_weights=weights, columns=columns).bind(features.shape)


def columns_for(features: Axes, columns: Any) -> np.ndarray | None:
    """Indices, names or a mask, as sorted indices."""
    if columns is None:
        return None
    chosen, width = np.asarray(columns), features.size
    if _is_mask(columns):
        chosen = _in_mask(features, np.asarray(by_label(columns, features, "columns")) == 1)
    elif chosen.dtype.kind in "OUT":
        chosen = _named(features, [str(name) for name in chosen.flat])
    if chosen.size == 0 or chosen.dtype.kind not in "iu":
        raise InputError("`columns` selects nothing: give indices, a mask or names.")
    outside = chosen[(chosen < -width) | (chosen >= width)]
    if outside.size:
        raise InputError(f"`columns` holds {outside[0]}, but the data has {width:,} features.")
    return np.unique(chosen.astype(np.int64) % width)


def _is_mask(columns: Any) -> bool:
    """Files store masks as 0 and 1, or as NaN and 1. Three such values cannot be indices."""
    values = np.ma.compressed(columns) if np.ma.isMaskedArray(columns) else np.ravel(columns)
    if values.dtype.kind in "iuf":
        return np.size(columns) > 2 and bool((np.isin(values, (0, 1)) | np.isnan(values)).all())
    return values.dtype.kind == "b" or (values.size > 0 and all(type(v) is bool for v in values))


def _in_mask(features: Axes, mask: np.ndarray) -> np.ndarray:
    if mask.size != features.size:
        raise InputError(f"`columns` is a mask of {mask.size:,}, for {features.size:,} features.")
    if mask.squeeze().ndim > 1 and len(features.shape) > 1 and mask.shape != features.shape:
        raise InputError(
            f"`columns` is a mask of shape {mask.shape}, for the grid {features}. Transpose it."
        )
    return np.flatnonzero(mask)


def _named(features: Axes, wanted: list[str]) -> np.ndarray:
    """The name of a column of vectors stands for all its entries."""
    names = [] if features.names is None else features.names.tolist()
    known = set(names)
    vectors = {name for name in wanted if name not in known and f"{name}[0]" in known}
    if unknown := [name for name in wanted if name not in known and name not in vectors]:
        have = f"has {listed(names)}" if names else "has no feature names"
        raise InputError(f"`columns` names {listed(unknown)}, but the data {have}.")
    chosen = set(wanted)
    return np.flatnonzero([name in chosen or name.rpartition("[")[0] in vectors for name in names])
