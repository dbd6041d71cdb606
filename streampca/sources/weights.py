"""Weights and masks as users give them, as one value for each feature or for each row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.core.devices import to_host
from streampca.core.options import check_weights, listed, per_feature
from streampca.errors import InputError
from streampca.sources.alignment import align
from streampca.sources.axes import Axes, Coordinate
from streampca.sources.formats.arrays import as_block
from streampca.sources.rows import Rows


def latitude_weights(features: Axes, name: str) -> np.ndarray:
    """sqrt(cos(latitude)) for each feature, so that variance counts by area."""
    if any(member.horizontal("latitude") for member in features.members.values()):
        weights = np.ones(features.size)  # For those that have no place, such as an index.
        for _, span, member in features.spans():
            if member.horizontal("latitude"):
                weights[span] = latitude_weights(member, name)
        return weights
    key = features.horizontal("latitude")
    if key is None:
        raise InputError(
            f"{name} has no latitude among the coordinates of its features {features}. "
            "Give the weights themselves as `feature_weights`."
        )
    labels = features.coords[key]
    degrees = labels.unpacked.astype(np.float64)
    if str(labels.attrs.get("units", "")).startswith("rad"):
        degrees = np.degrees(degrees)
    if (np.abs(degrees) > 90.001).any():
        raise InputError(f"The {key} of {name} reaches {np.nanmax(np.abs(degrees)):g}, past 90.")
    return features.spread(np.sqrt(np.maximum(np.cos(np.radians(degrees)), 0)), labels.dims)


def is_labelled(values: Any) -> bool:
    """Whether this is a DataArray, a Series or a DataFrame."""
    return hasattr(values, "dims") or hasattr(values, "iloc")


def by_label(values: Any, axes: Axes, option: str, needed: np.ndarray | None = None) -> Any:
    """Labelled values as one for each of `axes`' positions. Masked ones become NaN."""
    if axes.members and (isinstance(values, Mapping) or hasattr(values, "dims")):
        return _by_member(values, axes, option)
    if not is_labelled(values):
        return as_block(values) if np.ma.isMaskedArray(values) else values
    if hasattr(values, "iloc"):
        given = _pandas_axes(values, is_for_table=axes.dims in (("row",), ("feature",)))
    elif axes.named or axes.coords:
        given = Axes.of_xarray(values)
    else:
        return np.asarray(values)  # It broadcasts by position.
    positions = align(given, axes, f"`{option}`", "the data", needed, broadcast=True)
    flat = np.asarray(values).ravel()
    return flat if positions is None else flat[positions]


def _by_member(values: Any, axes: Axes, option: str) -> np.ndarray:
    """A Dataset or a dict has an entry for some of the variables. A DataArray serves them all."""
    if not isinstance(values, Mapping):
        values = dict.fromkeys(axes.members, values)
    if unknown := [name for name in values if name not in axes.members]:
        known = listed(list(axes.members))
        raise InputError(f"`{option}` names {listed(unknown)}, but the variables are {known}.")
    flat = np.full(axes.size, float(option != "exclude"))
    for name, span, member in axes.spans():
        if name in values:
            flat[span] = per_feature(by_label(values[name], member, option), member.shape, option)
    return flat


def _pandas_axes(values: Any, is_for_table: bool) -> Axes:
    """0, 1, 2 is what pandas gives an axis without labels, and counts only against a table's."""
    dims = ("index", "columns")[: values.ndim]
    coords = {
        dim: Coordinate.of([dim], labels)
        for dim, labels in zip(dims, values.axes, strict=True)
        if is_for_table or not _only_counts(labels)
    }
    return Axes(values.shape, dims, coords, False)


def _only_counts(index: Any) -> bool:
    return np.array_equal(index, np.arange(len(index)))


def weights_of(weights: Any, rows: Rows) -> np.ndarray | None:
    """`sample_weight` for these rows."""
    if weights is None:
        return None
    if isinstance(weights, str):  # The rows were opened with that column as their weights.
        return rows.weights()
    samples = rows.samples if is_labelled(weights) else Axes.plain("row", rows.shape[0])
    if hasattr(weights, "iloc") and samples.dims == ("row",) and samples.named:  # Of tables.
        frames: list[Any] = [getattr(part.source, "frame", None) for part in rows.parts]
        if rows.resident and all(hasattr(frame, "iloc") for frame in frames):
            samples = Axes.of_index("row", np.concatenate([frame.index for frame in frames]))
        elif not _only_counts(weights.index):
            raise InputError(
                f"`sample_weight` has an index, and that of {rows.name} is not read. Put the "
                "weights in the order of the rows, and give their .to_numpy()."
            )
    weights = by_label(weights, samples, "sample_weight")
    return flat_weights(weights, rows.sample_shape)


def flat_weights(weights: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """One weight a row, from one for all, a flat list, or an array shaped as the sample axes."""
    if weights is None:
        return None
    try:
        values = np.ma.filled(np.ma.asarray(to_host(weights), dtype=np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"`sample_weight` must be numbers: {error}") from None
    if values.shape not in ((), shape, (np.prod(shape),)):
        raise InputError(f"`sample_weight` has shape {values.shape}, but the rows have {shape}.")
    values = values.ravel() if values.ndim else np.full(np.prod(shape), values)
    check_weights(values, "sample_weight")
    return values
