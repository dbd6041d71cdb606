"""xarray objects."""

from __future__ import annotations

from typing import Any

from streampca.sources.axes import Axes
from streampca.sources.base import Source
from streampca.sources.choosing import check_single, choose
from streampca.sources.formats import cf
from streampca.sources.formats.arrays import from_array
from streampca.sources.packing import Packing

# What NetCDF puts where no float was written. xarray shows it as a number.
_UNWRITTEN_FLOAT = 9.969209968386869e36


def from_xarray(data: Any, variable: str | None) -> Source:
    if hasattr(data, "data_vars"):
        variable = variable if variable in data.data_vars else _choose(data, variable)
        projection = data[variable].attrs.get("grid_mapping")
        data = (data.set_coords(projection) if projection in data.data_vars else data)[variable]
    elif variable != data.name:
        check_single("X", variable)
    axes = Axes.of_xarray(data)
    labels: dict[str, Any] = {
        "dims": axes.dims,
        "coords": axes.coords,
        "packing": _packing(data),
        "variable": variable,
        "quantity": cf.quantity(data.name),
        "attrs": cf.description(data.encoding | data.attrs),
    }
    # xarray has no public way to ask whether a variable is loaded, and `.data` would load it.
    if data.chunks is not None or data.variable._in_memory:
        return from_array(data.data, **labels)
    preferred = data.encoding.get("preferred_chunks", {})
    chunks = [preferred.get(dim) for dim in data.dims]
    if all(isinstance(size, int) for size in chunks):
        labels["chunks"] = tuple(chunks)
    return from_array(data.variable, **labels)


def _choose(dataset: Any, variable: str | None) -> str:
    arrays = {
        str(key): (
            array.ndim if key in dataset.data_vars else 0,
            array.dtype,
            array.attrs | array.encoding,
        )
        for key, array in dataset.variables.items()
    }
    return choose("X", cf.candidates(arrays), variable)


def _packing(data: Any) -> Packing | None:
    """xarray moves the attributes that it has decoded to `encoding`, so the rest are still due."""
    attrs, encoding = dict(data.attrs), data.encoding
    if data.dtype.kind != "f":
        return Packing.of(attrs, data.dtype)
    if "dtype" not in encoding:
        # Arithmetic drops the encoding and keeps the attributes: these floats were computed.
        attrs.pop("scale_factor", None)
        attrs.pop("add_offset", None)
    elif "source" in encoding and "_FillValue" not in attrs and "_FillValue" not in encoding:
        attrs["_FillValue"] = _UNWRITTEN_FLOAT
    return Packing.of(attrs, data.dtype)
