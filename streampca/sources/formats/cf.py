"""The CF conventions, by which the arrays of a NetCDF file or a Zarr group label each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from streampca.sources.axes import plain_attrs

# The attributes that say what an array's values are, and go with them into the outputs.
_DESCRIPTION = ("units", "long_name", "standard_name", "grid_mapping")
# xarray's name for an array without one, and ours for an array that stands for any other.
_ANONYMOUS = ("__xarray_dataarray_variable__", "reconstruction")


def description(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return plain_attrs({key: attrs[key] for key in _DESCRIPTION if key in attrs})


def quantity(path: Any) -> str | None:
    """An array's name without the groups around it."""
    name = "" if path is None else str(path).rpartition("/")[2]
    return None if name in ("", *_ANONYMOUS) else name


def label_names(dims: Sequence[str], attrs: Mapping[str, Any]) -> list[str]:
    """The arrays that may hold the labels of one with these attributes."""
    others = f"{attrs.get('coordinates', '')} {attrs.get('grid_mapping', '')}".split()
    return list(dict.fromkeys([*dims, *others]))


def candidates(
    arrays: Mapping[str, tuple[int, Any, Mapping[str, Any]]], least_axes: int = 2
) -> list[str]:
    """Those that could be data, from each path's number of axes, dtype and attributes."""
    labels = {
        name
        for _, _, attrs in arrays.values()
        for key in ("bounds", "climatology", "coordinates")
        for name in str(attrs.get(key, "")).split()
    }
    return [
        path
        for path, (ndim, dtype, _) in arrays.items()
        if ndim >= least_axes and is_numeric(dtype) and path.rpartition("/")[2] not in labels
    ]


def is_numeric(dtype: Any) -> bool:
    return getattr(dtype, "kind", "O") in "biuf"
