"""A model's results on the grid of its data, for people and programs that do not use streampca."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core import derived
from streampca.core.model import Model
from streampca.errors import require
from streampca.fitted.fit import Fit
from streampca.sources.axes import Axes, Coordinate, side_by_side


@dataclass(frozen=True)
class Pattern:
    """One array. It is along the components, along a variable's grid, or along both."""

    name: str
    axes: tuple[Axes, ...]
    values: np.ndarray  # With one flat axis for each of `axes`.
    attrs: dict[str, Any]


def grids_of(fit: Fit) -> list[tuple[str | None, slice, Axes]]:
    """Each variable's name if there are several, its features, and its grid with its attributes."""
    features = fit.layout.features
    return [*side_by_side(features)] or [(None, slice(None), features)]


def attrs_of(grid: Axes, fit: Fit) -> dict[str, Any]:
    """For values like the data's. After `preprocess` they are no longer in its units."""
    steps = fit.options.preprocess
    if not steps:
        return dict(grid.attrs)
    return _map_of(grid) | {"preprocess": ",".join(steps)}


def _map_of(grid: Axes) -> dict[str, Any]:
    return {key: value for key, value in grid.attrs.items() if key == "grid_mapping"}


def patterns_of(fit: Fit) -> Iterator[Pattern]:
    model = fit.model
    components, variances = model.shown.components, model.shown.variances
    numbers = {"component": Coordinate.of(["component"], np.arange(len(variances)))}
    along = Axes((len(variances),), ("component",), numbers, True)

    # The covariance of a feature with a score of variance 1 is its loading, back in its own units.
    loadings = model.shown.loadings
    of_features = derived.per_feature(
        derived.fitted_variance, fit.summary, fit.options, len(model.mean), 0
    )
    covariances, correlations = (
        _over(loadings, model.scaling),
        _over(loadings, np.sqrt(of_features)),
    )
    is_constant = model.mask & (model.scaling > 0) & (of_features == 0)
    covariances[:, is_constant] = 0

    for name, span, grid in grids_of(fit):
        suffix, like_data = f"_{name}" if name else "", attrs_of(grid, fit)
        in_units = {
            key: like_data[key] for key in like_data.keys() - {"long_name", "standard_name"}
        }
        maps = {
            "components": (
                np.where(model.mask, components, np.nan),
                _map_of(grid) | {"units": "1"},
            ),
            "covariance_map": (covariances, dict(sorted(in_units.items()))),
            "correlation_map": (correlations, _map_of(grid) | {"units": "1"}),
        }
        for key, (values, attrs) in maps.items():
            yield Pattern(key + suffix, (along, grid), values[:, span], attrs | _named(key))
        yield Pattern("mean" + suffix, (grid,), model.mean[span], like_data)

    shares = variances / (model.total_variance or 1)
    errors = derived.sampling_errors(variances, model)
    yield Pattern("explained_variance", (along,), variances, _named("explained_variance"))
    yield Pattern("explained_variance_ratio", (along,), shares, {"units": "1"})
    yield Pattern("sampling_error", (along,), errors, _named("sampling_error"))


def _named(key: str) -> dict[str, str]:
    names = {
        "components": "pattern of length 1, after any standardising and weights",
        "covariance_map": "covariance with the standardised score",
        "correlation_map": "correlation with the score",
        "explained_variance": "variance of the score",
        "sampling_error": "standard error of explained_variance for independent samples",
    }
    return {"long_name": names[key]}


def _over(values: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    return values / np.where(divisors > 0, divisors, np.nan)


def as_dataset(fit: Fit) -> Any:
    arrays = {}
    for pattern in patterns_of(fit):
        shape = [length for axes in pattern.axes for length in axes.shape]
        arrays[pattern.name] = as_data_array(pattern.values.reshape(shape).copy(), *pattern.axes)
        arrays[pattern.name].attrs = pattern.attrs
    return require("xarray", "xarray").Dataset(arrays, attrs={"model_id": fit.model.id})


def as_data_array(values: Any, *groups: Axes) -> Any:
    return require("xarray", "xarray").DataArray(
        values,
        dims=[dim for axes in groups for dim in axes.dims],
        coords={key: labels.to_xarray() for axes in groups for key, labels in axes.coords.items()},
    )


def as_linear(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The scores as `x @ weight.T + bias`."""
    weight = np.ascontiguousarray(model.to_shown((model.components * model.scaling).T).T)
    return weight, -weight @ np.nan_to_num(model.subtracted)
