"""Where an array lives: in this process's memory with NumPy, or on a device such as a GPU.

Dense arithmetic is written once, against the array API standard, and runs where its arrays are.
Blocks and large state stay there. What has one value for each feature or row is kept by NumPy.

On a device all products are in float64. A caller's TF32 or autocast setting changes only narrower
ones, so it need neither be read nor changed.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

#: An array of NumPy's, or of one of the other libraries.
Array = Any

# A smaller array is copied to a GPU before pinned memory for it could be found.
_PINNED_BYTES = 2**22
# array_api_strict has mock devices, on which anything outside the standard fails.
_NAMESPACES = {
    "torch": "array_api_compat.torch",
    "cupy": "array_api_compat.cupy",
    "array_api_strict": "array_api_strict",
}


@dataclass(frozen=True)
class Device:
    library: str
    handle: Any = None  # The library's own. CuPy is held to the first GPU.

    def __str__(self) -> str:
        return self.library if self.handle is None else str(self.handle)

    @property
    def xp(self) -> Any:
        return np if self == HOST else import_module(_NAMESPACES[self.library])

    def put(self, values: Array) -> Array:
        """The values here. They are copied only if they are elsewhere."""
        own = device_of(values)
        if own == self:
            return values
        if own.library == self.library == "torch":
            return values.to(self.handle)
        values = to_host(values)
        if self == HOST:
            return values
        if self.library != "torch":
            return self.xp.asarray(values, device=self.handle)
        return self._as_torch(values)

    def _as_torch(self, values: np.ndarray) -> Array:
        # torch warns of memory that is read-only, and would pin all that a strided view spans.
        is_forward = min(values.strides, default=0) >= 0
        is_usable = values.flags.writeable and values.flags.forc and is_forward
        tensor = sys.modules["torch"].from_numpy(values if is_usable else values.copy("K"))
        if self.handle.type == "mps" and values.dtype == np.float64:  # Results, for its tensors.
            tensor = tensor.float()
        if self.handle.type == "cuda" and values.nbytes > _PINNED_BYTES and not tensor.is_pinned():
            # Pinned memory is sent at the speed of the bus, while this thread goes on.
            return tensor.pin_memory().to(self.handle, non_blocking=True)
        return tensor.to(self.handle)

    def wait(self) -> None:
        """Until all is computed that any thread has asked for."""
        if self.library == "torch" and self.handle.type == "cuda":
            sys.modules["torch"].cuda.synchronize(self.handle)
        elif self.library == "cupy":
            sys.modules["cupy"].cuda.Device().synchronize()


HOST = Device("numpy")


@cache
def _library_of(kind: type) -> str | None:
    found = {cls.__module__.partition(".")[0] for cls in kind.__mro__} & _NAMESPACES.keys()
    return found.pop() if found and hasattr(kind, "__dlpack__") else None


def is_tensor(values: Any) -> bool:
    """Whether this is an array of one of the other libraries, on any device."""
    return _library_of(type(values)) is not None  # type: ignore[arg-type]


def device_of(*arrays: Array) -> Device:
    """That of the first which is not NumPy's."""
    for values in arrays:
        library = _library_of(type(values))  # type: ignore[arg-type]
        if library is not None:
            return Device(library, None if library == "cupy" else values.device)
    return HOST


def namespace(values: Array) -> Any:
    return np if type(values) is np.ndarray else device_of(values).xp


def to_host(values: Array) -> np.ndarray:
    library = _library_of(type(values))  # type: ignore[arg-type]
    if library == "torch":
        is_numpys = dtype_of(values).itemsize == values.element_size()
        return (values if is_numpys else values.detach().float()).numpy(force=True)
    if library == "cupy":
        return values.get()
    return values if library is None else np.from_dlpack(values)


def like(values: Array, other: Array) -> Array:
    """The values where the other array is."""
    return device_of(other).put(values)


def together(*arrays: Array) -> list[Array]:
    """On one device. State that was loaded, or sent by a worker, joins that which is there."""
    device = device_of(*arrays)
    return [device.put(values) for values in arrays]


def dtype_of(values: Array) -> np.dtype:
    """As NumPy's. Floats that it lacks, such as bfloat16, all fit float32."""
    if isinstance(values.dtype, np.dtype):
        return values.dtype
    name = str(values.dtype).rpartition(".")[2]
    return np.dtype(np.float32 if name.startswith(("bfloat", "float8")) else name)


def cast(values: Array, dtype: Any, copy: bool = False) -> Array:
    """To a dtype that is given as NumPy's."""
    if not is_tensor(values):
        return values.astype(dtype, copy=copy)
    xp = namespace(values)
    return xp.astype(values, getattr(xp, np.dtype(dtype).name), copy=copy)


def take(values: Array, chosen: np.ndarray, axis: int) -> Array:
    """By NumPy's indices or mask."""
    indices = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
    return namespace(values).take(values, like(indices, values), axis=axis)


def sums_of_squares(matrix: Array, axis: int) -> np.ndarray:
    if isinstance(matrix, np.ndarray):  # Without a temporary array.
        return np.einsum("ij,ij->i" if axis else "ij,ij->j", matrix, matrix)
    return to_host(namespace(matrix).sum(matrix * matrix, axis=axis))


def diagonal(matrix: Array) -> np.ndarray:
    return to_host(namespace(matrix).linalg.diagonal(matrix))


class PickledOnHost:
    """Its pickle opens without the device, as on a cluster's client."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: _all_on_host(value) for name, value in vars(self).items()}


def _all_on_host(value: Any) -> Any:
    return type(value)(map(_all_on_host, value)) if type(value) in (list, tuple) else to_host(value)
