"""Weights as users give them, as one number for each feature or for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.core.options import check_weights
from streampca.errors import InputError
from streampca.sources.axes import Axes

if TYPE_CHECKING:
    from streampca.sources.rows import Rows


def latitude_weights(features: Axes, name: str) -> np.ndarray:
    """sqrt(cos(latitude)) on the feature grid, so that variance counts by area."""
    for key, labels in features.coords.items():
        if labels.dims and (
            key.lower() in ("lat", "latitude")
            or labels.attrs.get("standard_name") == "latitude"
            or labels.attrs.get("units") in ("degrees_north", "degree_north")
        ):
            degrees = labels.values * labels.attrs.get("scale_factor", 1.0)
            degrees = degrees + labels.attrs.get("add_offset", 0.0)
            if str(labels.attrs.get("units", "")).startswith("rad"):
                degrees = np.degrees(degrees)
            if np.abs(degrees).max() > 90.001:
                raise InputError(f"The {key} of {name} reaches {np.abs(degrees).max():g}, past 90.")
            weights = np.sqrt(np.maximum(np.cos(np.radians(degrees.astype(np.float64))), 0))
            return _spread(weights, labels.dims, features)
    raise InputError(
        f"{name} has no latitude among the coordinates of its features {features}. "
        "Give the weights themselves as `feature_weights`."
    )


def on_grid(weights: Any, axes: Axes, name: str) -> np.ndarray:
    """A DataArray's values, aligned by their coordinates and shaped to broadcast over `axes`."""
    try:
        shared = [dim for dim in weights.dims if dim in weights.coords and dim in axes.coords]
        aligned = weights.sel({dim: axes.coords[dim].to_xarray().values for dim in shared})
        np.broadcast_to(values := _spread(aligned.values, aligned.dims, axes), axes.shape)
    except (KeyError, ValueError):
        raise InputError(
            f"`{name}` has the axes {dict(weights.sizes)}, whose names or coordinates are not "
            f"those of the data's {axes}. Put it on that grid."
        ) from None
    return values


def _spread(values: np.ndarray, dims: Sequence[str], axes: Axes) -> np.ndarray:
    values = values.transpose([dims.index(dim) for dim in axes.dims if dim in dims])
    return np.expand_dims(values, [i for i, dim in enumerate(axes.dims) if dim not in dims])


def weights_of(weights: Any, rows: Rows) -> np.ndarray | None:
    """`sample_weight`, which a DataArray gives by its coordinates."""
    if hasattr(weights, "dims") and rows.samples.named:
        weights = np.broadcast_to(
            on_grid(weights, rows.samples, "sample_weight"), rows.sample_shape
        )
    return None if weights is None else flat_weights(weights, rows.sample_shape)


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
