"""Weights and masks as users give them, as one value for each feature or for each row."""

from __future__ import annotations

from typing import Any

import numpy as np

from streampca.core.options import check_weights
from streampca.errors import InputError
from streampca.sources.alignment import align
from streampca.sources.axes import Axes
from streampca.sources.rows import Rows


def latitude_weights(features: Axes, name: str) -> np.ndarray:
    """sqrt(cos(latitude)) for each feature, so that variance counts by area."""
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
    """Whether this is a DataArray or a Series."""
    return hasattr(values, "dims") or (hasattr(values, "iloc") and values.ndim == 1)


def by_label(values: Any, axes: Axes, option: str, needed: np.ndarray | None = None) -> Any:
    """A DataArray or a Series as one value for each of `axes`' positions; all else as it is."""
    if not is_labelled(values):
        return values
    if hasattr(values, "iloc"):
        given = Axes.of_index("index", values.index)
        is_of_frame = axes.dims in (("row",), ("feature",))
        if not is_of_frame and np.array_equal(values.index, np.arange(len(values))):
            given = Axes.plain("index", len(values))  # pandas has only counted them.
    elif axes.named or axes.coords:
        given = Axes.of_xarray(values)
    else:
        return np.asarray(values)  # It broadcasts by position.
    positions = align(given, axes, f"`{option}`", "the data", needed, broadcast=True)
    flat = np.asarray(values).ravel()
    return flat if positions is None else flat[positions]


def weights_of(weights: Any, rows: Rows) -> np.ndarray | None:
    """`sample_weight` for these rows."""
    if weights is None:
        return None
    if is_labelled(weights):
        indexes: list[Any] = [getattr(part.source, "index", None) for part in rows.parts]
        are_frames = all(index is not None for index in indexes)
        samples = Axes.of_index("row", np.concatenate(indexes)) if are_frames else rows.samples
        weights = by_label(weights, samples, "sample_weight")
    return flat_weights(weights, rows.sample_shape)


def flat_weights(weights: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """One weight a row, from one for all, a flat list, or an array shaped as the sample axes."""
    if weights is None:
        return None
    try:
        values = np.asarray(weights, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"`sample_weight` must be numbers: {error}") from None
    if values.shape not in ((), shape, (np.prod(shape),)):
        raise InputError(f"`sample_weight` has shape {values.shape}, but the rows have {shape}.")
    values = values.ravel() if values.ndim else np.full(np.prod(shape), values)
    check_weights(values, "sample_weight")
    return values
