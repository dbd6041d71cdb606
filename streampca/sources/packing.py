"""CF packing and fill codes, decoded to the values that xarray shows."""

from __future__ import annotations

import base64
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Packing:
    """`value = stored * scale + offset`, and NaN where `stored` is one of `codes`."""

    codes: tuple[float, ...]
    scale: float
    offset: float
    stored: str  # The dtype to read the stored bits as, which `_Unsigned` can change.
    dtype: str

    @classmethod
    def of(cls, attrs: Mapping[str, Any], dtype: np.dtype) -> Packing | None:
        """None if the values need no decoding."""
        if dtype.kind not in "iuf":
            return None
        stored = dtype = dtype.newbyteorder("=")
        unsigned = str(attrs.get("_Unsigned")).lower()
        if unsigned in ("true", "false") and dtype.kind != "f":
            stored = np.dtype(f"{'u' if unsigned == 'true' else 'i'}{dtype.itemsize}")
        raw = [
            code
            for key in ("_FillValue", "missing_value")
            if attrs.get(key) is not None
            for code in np.ravel(_number(attrs[key]))
            if code == code
        ]
        with np.errstate(over="ignore"):
            codes = tuple(
                code.astype(stored).item() if stored != dtype or dtype.kind == "f" else code.item()
                for code in raw
            )
        given = [attrs[key] for key in ("scale_factor", "add_offset") if key in attrs]
        if not codes and not given and stored == dtype:
            return None
        # As in xarray, the result is float32 only where both the data and the constants fit it.
        small = np.result_type(stored, np.float32, *(np.asarray(value).dtype for value in given))
        scale = np.asarray(attrs.get("scale_factor", 1.0)).item()
        offset = np.asarray(attrs.get("add_offset", 0.0)).item()
        return cls(codes, float(scale), float(offset), stored.name, small.name)

    def decode(self, block: np.ndarray) -> np.ndarray:
        if block.dtype.kind != "f":
            block = block.astype(self.stored, copy=False)
        values = block.astype(self.dtype)
        if self.scale != 1:
            values *= self.scale
        if self.offset:
            values += self.offset
        for code in self.codes:
            np.copyto(values, np.nan, where=block == code)
        return values

    def __str__(self) -> str:
        steps = [f"{code:g} is missing" for code in self.codes]
        if (self.scale, self.offset) != (1, 0):
            steps.append(f"value = stored * {self.scale:g} + {self.offset:g}")
        return "; ".join([*steps, f"as {self.dtype}"])


def _number(value: Any) -> Any:
    """xarray writes a float's fill code into Zarr v3 as base64, since JSON has no NaN."""
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return struct.unpack("<d", base64.standard_b64decode(value))[0]
