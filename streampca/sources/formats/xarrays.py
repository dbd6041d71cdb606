"""xarray objects."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.sources.axes import Axes
from streampca.sources.base import Source
from streampca.sources.choosing import check_single, choose
from streampca.sources.formats import cf
from streampca.sources.formats.arrays import from_array
from streampca.sources.joint import Variables
from streampca.sources.packing import Packing

# What NetCDF puts where no float was written. xarray shows it as a number.
_UNWRITTEN_FLOAT = 9.969209968386869e36


def from_xarray(data: Any, variable: str | None) -> Source:
    if hasattr(data, "data_vars"):
        grids, series = _candidates(data, least_axes=2), _candidates(data, least_axes=1)
        if variable is None and len(grids) != 1 and len(series) > 1:
            return Variables.of({name: from_xarray(data, name) for name in series}, False)
        variable = variable if variable in data.data_vars else choose("X", grids, variable)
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
    if data.chunks is not None and "zarr" in sys.modules:
        from streampca.sources.formats.zarr_dask import from_dask

        return from_dask(data.data, **labels)
    if data.chunks is not None or _is_loaded(data.variable):
        return from_array(data.data, **labels)
    preferred = data.encoding.get("preferred_chunks", {})
    chunks = [preferred.get(dim) for dim in data.dims]
    if all(isinstance(size, int) for size in chunks):
        labels["chunks"] = tuple(chunks)
    return from_array(data.variable, **labels)


def _is_loaded(variable: Any) -> bool:
    """`.data` would load it. A value taken twice is the same memory only if it is loaded."""
    corner = (slice(1),) * variable.ndim
    first, second = variable[corner].data, variable[corner].data
    return not isinstance(first, np.ndarray) or not first.size or np.shares_memory(first, second)


def _candidates(dataset: Any, least_axes: int) -> list[str]:
    arrays = {
        str(key): (
            array.ndim if key in dataset.data_vars else 0,
            array.dtype,
            array.attrs | array.encoding,
        )
        for key, array in dataset.variables.items()
    }
    return cf.candidates(arrays, least_axes)


def _packing(data: Any) -> Packing | None:
    """xarray moves the attributes that it has decoded to `encoding`, so the rest are still due."""
    attrs, encoding = dict(data.attrs), data.encoding
    # Arithmetic drops the encoding and keeps the attributes.
    is_as_stored = "dtype" in encoding
    is_from_netcdf = is_as_stored and "source" in encoding and "compressors" not in encoding
    if data.dtype.kind == "f" and not is_as_stored:
        attrs.pop("scale_factor", None)
        attrs.pop("add_offset", None)
    if data.dtype.kind == "f" and is_from_netcdf and "_FillValue" not in attrs | encoding:
        attrs["_FillValue"] = _UNWRITTEN_FLOAT
    if is_from_netcdf and encoding.keys() & {"scale_factor", "add_offset"}:
        return _with_unpacked_range(Packing.of(attrs, data.dtype), data)
    return Packing.of(attrs, data.dtype, with_range=is_from_netcdf)


def _with_unpacked_range(packing: Packing | None, data: Any) -> Packing | None:
    """The valid range is of the stored numbers, which xarray has already scaled."""
    stored = Packing.of(
        data.attrs | data.encoding, np.dtype(data.encoding["dtype"]), with_range=True
    )
    if stored is None or not np.isfinite(stored.valid).any():
        return packing
    half_step = 0.5 if np.dtype(stored.stored).kind != "f" else 0.0  # It absorbs the rounding.
    ends = (np.array(stored.valid) + [-half_step, half_step]) * stored.scale + stored.offset
    packing = packing or Packing((), 1.0, 0.0, data.dtype.name, data.dtype.name)
    return replace(packing, valid=(float(ends.min()), float(ends.max())))
