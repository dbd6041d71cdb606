"""Resolving the options that refer to features, once the features are known."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.blocks import fits_float32
from streampca.core.devices import to_host
from streampca.core.options import Options, listed
from streampca.errors import InputError
from streampca.sources.axes import Axes
from streampca.sources.base import Source
from streampca.sources.rows import Rows
from streampca.sources.weights import by_label, latitude_weights


def bind(options: Options, rows: Rows) -> Options:
    """The options for these rows, which are refused if a column in use is not numbers."""
    if any(each is not None for each in _about_features(options)):
        options = options_for(rows.features, options, rows.name)
    rows.check_usable(options.columns)
    stored = (source.dtype for part in rows.parts for source in part.source.members)
    if options.tol is None and not fits_float32(rows.dtype) and all(map(fits_float32, stored)):
        # Packed integers decode to float64, but are no more precise for it.
        options = replace(options, tol=options.tolerance(fits_float32=True)[0])
    return options


def _about_features(options: Options) -> list[Any]:
    return [options.columns, options.exclude, options.feature_weights]


def with_annotations(features: Axes, source: Source, options: Options) -> Axes:
    """With the columns of AnnData's var that the options name, which the model then keeps."""
    texts = [[each] if isinstance(each, str) else each for each in _about_features(options)]
    lists = [each for each in texts if isinstance(each, list | tuple)]
    named = {name for each in lists for name in each if isinstance(name, str)}
    if not named or source.annotations is None or features.dims != (source.dims or ())[1:]:
        return features
    found = sorted(named.intersection(source.annotations.names(1)))
    coords = {name: source.annotations.read(name, 1) for name in found}
    return replace(features, coords=coords | features.coords)


def options_for(features: Axes, options: Options, name: str) -> Options:
    """With the features in use as indices, and `feature_weights` as one number a feature."""
    columns, weights = columns_for(features, options), to_host(options.feature_weights)
    if isinstance(weights, str):
        weights = (
            latitude_weights(features, name)
            if weights == "latitude"
            else _stored(features, weights)
        )
    elif isinstance(weights, Mapping) and not features.members:
        weights = _by_name(features, weights)
    weights = by_label(weights, features, "feature_weights", columns)
    bound = replace(options, feature_weights=weights, columns=columns, exclude=None)
    return bound.bind(features.shape)


def _stored(features: Axes, name: str) -> np.ndarray:
    weights = _coordinate(features, name)
    if weights is None:
        raise InputError(
            f"`feature_weights={name!r}` is not a file, nor a coordinate or a column of var that "
            "holds numbers. Give the name of one of those, or the path of a .npy file."
        )
    return weights


def _coordinate(features: Axes, name: str) -> np.ndarray | None:
    """Its number for each feature. A joint variable that lacks it gets 1."""
    if features.members:
        found = [(_coordinate(member, name), member.size) for member in features.members.values()]
        if all(values is None for values, _ in found):
            return None
        return np.concatenate(
            [np.ones(size) if values is None else values for values, size in found]
        )
    labels = features.coords.get(name)
    if labels is None or labels.values.dtype.kind == "U":
        return None
    return features.spread(labels.unpacked, labels.dims)


def _by_name(features: Axes, weights: Mapping[Any, Any]) -> np.ndarray:
    """Features that are not named have the weight 1."""
    flat = np.ones(features.size, object)
    for name, weight in weights.items():
        flat[_named(features, [str(name)], "feature_weights")] = weight
    return flat


def columns_for(features: Axes, options: Options) -> np.ndarray | None:
    """Those that `columns` and `exclude` leave, as sorted indices. None if neither is given."""
    if options.columns is None and options.exclude is None:
        return None
    columns = np.arange(features.size)
    if options.columns is not None:
        columns = _chosen(features, options.columns, "columns")
        if not len(columns):
            raise InputError("`columns` selects nothing: give indices, a mask or names.")
    if options.exclude is not None:
        columns = np.setdiff1d(columns, _chosen(features, options.exclude, "exclude"))
        if not len(columns):
            raise InputError("`exclude` leaves no features. Exclude fewer.")
    return columns


def _chosen(features: Axes, given: Any, option: str) -> np.ndarray:
    """Indices, names or a mask, as sorted indices."""
    width, given = features.size, to_host(given)
    if isinstance(given, Mapping) or _is_mask(given):
        return _in_mask(features, np.asarray(by_label(given, features, option)) == 1, option)
    chosen = np.asarray(given)
    if chosen.dtype.kind in "OUT":
        return _named(features, [str(name) for name in chosen.flat], option)
    if chosen.size and chosen.dtype.kind not in "iu":
        raise InputError(f"`{option}` selects nothing: give indices, a mask or names.")
    outside = chosen[(chosen < -width) | (chosen >= width)]
    if outside.size:
        raise InputError(f"`{option}` holds {outside[0]}, but the data has {width:,} features.")
    return np.unique(chosen.astype(np.int64) % width)


def _is_mask(columns: Any) -> bool:
    """Files store masks as 0 and 1, or as NaN and 1. Three such values cannot be indices."""
    values = np.ma.compressed(columns) if np.ma.isMaskedArray(columns) else np.ravel(columns)
    if values.dtype.kind in "iuf":
        return np.size(columns) > 2 and bool((np.isin(values, (0, 1)) | np.isnan(values)).all())
    return values.dtype.kind == "b" or (values.size > 0 and all(type(v) is bool for v in values))


def _in_mask(features: Axes, mask: np.ndarray, option: str) -> np.ndarray:
    if mask.size != features.size:
        raise InputError(f"`{option}` is a mask of {mask.size:,}, for {features.size:,} features.")
    if mask.squeeze().ndim > 1 and len(features.shape) > 1 and mask.shape != features.shape:
        raise InputError(
            f"`{option}` is a mask of shape {mask.shape}, for the grid {features}. Transpose it."
        )
    return np.flatnonzero(mask)


def _named(features: Axes, wanted: list[str], option: str) -> np.ndarray:
    names = np.zeros(0, str) if features.names is None else features.names
    chosen = np.zeros(features.size, bool)
    chosen[np.flatnonzero(np.isin(names, wanted))] = True
    known, unknown = set(names.tolist()), []
    for name in (name for name in wanted if name not in known):
        group = _group(features, name, known, option)
        if group is None:
            unknown.append(name)
        else:
            chosen[group] = True
    if unknown:
        have = [*features.members, *names]
        raise InputError(
            f"`{option}` names {listed(unknown)}, but the data has no such feature or mask of "
            + (
                f"booleans. Its features are {listed(have)}."
                if have
                else "booleans, and no feature names."
            )
        )
    return np.flatnonzero(chosen)


def _group(features: Axes, name: str, known: set[str], option: str) -> np.ndarray | slice | None:
    """The features of a column of vectors, of a joint variable, or of a mask among the labels."""
    if f"{name}[0]" in known and features.names is not None:
        return np.char.rpartition(features.names, "[")[:, 0] == name
    if name in features.members:
        return next(span for key, span, _ in features.spans() if key == name)
    mask = _coordinate(features, name)
    if mask is None or not _is_mask(mask):
        return None
    chosen = mask == 1
    for _, span, member in features.spans():  # A mask says nothing of a variable that lacks it.
        if name not in member.coords:
            chosen[span] = option == "columns"
    return chosen
