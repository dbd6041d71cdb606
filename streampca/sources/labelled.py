"""xarray objects and NetCDF files."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from streampca.errors import require
from streampca.location import Location
from streampca.sources.arrays import from_array
from streampca.sources.axes import Coordinate
from streampca.sources.base import Source, choose, reading
from streampca.sources.packing import Packing


def from_xarray(data: Any, variable: str | None, name: str = "X") -> Source:
    if hasattr(data, "data_vars"):
        plausible = [
            str(key)
            for key, array in data.data_vars.items()
            if array.ndim >= 2 and array.dtype.kind in "biuf" and key not in _bounds(data)
        ]
        variable = choose(name, plausible, variable, variable in data.data_vars)
        data = data[variable]
    labels: dict[str, Any] = {
        "dims": tuple(str(dim) for dim in data.dims),
        "coords": {
            str(key): Coordinate.from_xarray(labels.variable.to_base_variable())
            for key, labels in data.coords.items()
            if labels.ndim
        },
        "packing": Packing.of(data.attrs, data.dtype),  # Present only if not decoded yet.
        "variable": variable,
    }
    # xarray has no public way to ask whether a variable is loaded, and `.data` would load it.
    if data.chunks is not None or data.variable._in_memory:
        return from_array(data.data, name, **labels)
    preferred = data.encoding.get("preferred_chunks", {})
    chunks = [preferred.get(dim) for dim in data.dims]
    if all(isinstance(size, int) for size in chunks):
        labels["chunks"] = tuple(chunks)
    return from_array(data.variable, name, **labels)


def _bounds(dataset: Any) -> set[str]:
    return {
        (array.attrs | array.encoding).get(key)
        for array in dataset.variables.values()
        for key in ("bounds", "climatology")
    }


def open_netcdf(location: Location, variable: str | None) -> Source:
    xarray = require("xarray", "xarray")
    with reading(location.name):
        dataset = xarray.open_dataset(
            location.url if location.local else location.open(),
            mask_and_scale=False,
            decode_times=False,
            decode_timedelta=False,
            cache=False,
        )
        return replace(from_xarray(dataset, variable, location.name), location=location)
