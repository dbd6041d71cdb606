"""CF packing and missing values: from the numbers stored to the values that they stand for."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_ANY_VALUE = (-math.inf, math.inf)


@dataclass(frozen=True)
class Packing:
    """`value = stored * scale + offset`, and NaN where `stored` is a code or is not valid."""

    codes: tuple[float, ...]
    scale: float
    offset: float
    stored: str  # The dtype to read the stored bits as, which `_Unsigned` can change.
    dtype: str
    valid: tuple[float, float] = _ANY_VALUE  # The least and the greatest.

    @classmethod
    def of(
        cls, attrs: Mapping[str, Any], dtype: np.dtype, *, with_range: bool = False
    ) -> Packing | None:
        """None if the values need no decoding. Only NetCDF's library heeds the valid range."""
        if dtype.kind not in "iuf":
            return None
        stored = dtype = dtype.newbyteorder("=")
        unsigned = str(attrs.get("_Unsigned")).lower()
        if unsigned in ("true", "false") and dtype.kind != "f":
            stored = np.dtype(f"{'u' if unsigned == 'true' else 'i'}{dtype.itemsize}")
        codes = _codes(attrs, dtype, stored)
        valid = _valid_range(attrs, dtype, stored) if with_range else _ANY_VALUE
        given = [attrs[key] for key in ("scale_factor", "add_offset") if key in attrs]
        if not codes and not given and stored == dtype and valid == _ANY_VALUE:
            return None
        # As in xarray, the result is float32 only where both the data and the constants fit it.
        small = np.result_type(stored, np.float32, *(np.asarray(value).dtype for value in given))
        scale = np.asarray(attrs.get("scale_factor", 1.0)).item()
        offset = np.asarray(attrs.get("add_offset", 0.0)).item()
        return cls(codes, float(scale), float(offset), stored.name, small.name, valid)

    def decode(self, block: np.ndarray) -> np.ndarray:
        if block.dtype.kind != "f":
            block = block.astype(self.stored, copy=False)
        masks = [block == code for code in self.codes]
        if self.valid != _ANY_VALUE:
            masks += [block < self.valid[0], block > self.valid[1]]
        masks = [mask for mask in masks if mask.any()]
        rescaled = (self.scale, self.offset) != (1, 0)
        values = block.astype(self.dtype, copy=rescaled or bool(masks))
        for mask in masks:
            np.copyto(values, np.nan, where=mask)
        if self.scale != 1:
            values *= self.scale
        if self.offset:
            values += self.offset
        return values

    def __repr__(self) -> str:
        """Models store digests of this text, so its form is fixed."""
        return (
            f"Packing(codes={self.codes}, scale={self.scale}, offset={self.offset}, "
            f"stored={self.stored!r}, dtype={self.dtype!r})"
        )

    def __str__(self) -> str:
        steps = [f"{code:g} is missing" for code in self.codes]
        if self.valid != _ANY_VALUE:
            steps.append(f"all outside {self.valid[0]:g} to {self.valid[1]:g} is missing")
        if (self.scale, self.offset) != (1, 0):
            steps.append(f"value = stored * {self.scale:g} + {self.offset:g}")
        return "; ".join([*steps, f"as {self.dtype}"])


def _codes(attrs: Mapping[str, Any], dtype: np.dtype, stored: np.dtype) -> tuple[float, ...]:
    codes = []
    for key in ("_FillValue", "missing_value"):
        for code in () if attrs.get(key) is None else np.ravel(_number(attrs[key])):
            if np.isnan(code):
                continue
            if stored != dtype or dtype.kind == "f":
                with np.errstate(over="ignore"):
                    code = code.astype(stored)
            codes.append(code.item())
    return tuple(codes)


def _valid_range(
    attrs: Mapping[str, Any], dtype: np.dtype, stored: np.dtype
) -> tuple[float, float]:
    def numbers(key: str) -> list[float]:
        """As in netCDF4, a limit that the dtype cannot hold is taken to be in other units."""
        given = np.ravel(attrs.get(key, []))
        if given.dtype.kind not in "iuf":
            return []
        with np.errstate(all="ignore"):
            held = given.astype(dtype)
        return held.astype(stored).tolist() if (held == given).all() else []

    both = numbers("valid_range")
    if len(both) == 2:
        return both[0], both[1]
    return min(numbers("valid_min"), default=-math.inf), max(numbers("valid_max"), default=math.inf)


def _number(value: Any) -> Any:
    """xarray writes a float's fill code into Zarr v3 as base64, since JSON has no NaN."""
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        is_base64 = len(value) == 12 and value.endswith("=")
        return struct.unpack("<d", base64.standard_b64decode(value))[0] if is_base64 else math.nan
