"""From the `device` option to a device that is there, and how much room it has."""

from __future__ import annotations

import re
import sys
from importlib.util import find_spec
from typing import Any

from streampca.core.devices import HOST, Device
from streampca.errors import InputError, require

# Of a GPU's free memory. The rest is for the libraries' work space, and for fragmentation.
_USABLE_SHARE = 0.8


def device_named(given: Any) -> Device:
    """In this process. There is no falling back: a device that is absent is an error."""
    if isinstance(given, Device):
        return given
    library = type(given).__module__.partition(".")[0]
    if library == "array_api_strict":
        return Device(library, given)
    if not (isinstance(given, str) or library == "torch"):
        raise _unknown(given)
    if given == "cpu":
        return HOST
    if given == "cupy" or (given == "cuda" and not find_spec("torch") and find_spec("cupy")):
        return _cupys()
    if isinstance(given, str) and not re.fullmatch(r"(torch:)?(cpu|cuda|xpu|mps)(:\d+)?", given):
        raise _unknown(given)
    return _torchs(str(given).removeprefix("torch:"))


def _unknown(given: Any) -> InputError:
    return InputError(f"`device={given!r}` is not valid: give cpu, cuda, cuda:1 or cupy.")


def _torchs(name: str) -> Device:
    torch = require("torch", "torch")
    handle = torch.device(name)
    if handle.type == "cpu":
        return Device("torch", torch.device("cpu"))
    backend = torch.get_device_module(handle.type)
    count = backend.device_count() if backend.is_available() else 0
    if (handle.index or 0) >= count:
        raise InputError(
            f"`device={name!r}` is not there: PyTorch {torch.__version__} finds {count} such "
            "devices. Check its build and the driver, or give `device='cpu'`."
        )
    index = handle.index
    if index is None:
        worker = _worker_number()
        index = getattr(backend, "current_device", int)() if worker is None else worker % count
    return Device("torch", torch.device(handle.type, index))


def _worker_number() -> int | None:
    """The workers of a LocalCluster are numbered, and so can share out a machine's GPUs."""
    try:
        name = sys.modules["distributed"].get_worker().name
    except (KeyError, ValueError):
        return None
    return name if isinstance(name, int) else None


def _cupys() -> Device:
    if not (find_spec("cupy") and require("cupy", "torch").is_available()):
        raise InputError(
            "`device='cupy'` is not there. Install CuPy for your GPU, or give `device='cpu'`."
        )
    return Device("cupy")


def room_on(given: Any) -> int | None:
    """The bytes that a plan may use there. None if that is this process's own memory."""
    device = device_named(given)
    try:
        if device != HOST:
            device.xp.zeros(1, dtype=device.xp.float64, device=device.handle)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The device {device} has no float64, which the tolerance needs ({error}). "
            "Give `device='cpu'`."
        ) from None
    if device.library == "cupy":
        cupy = sys.modules["cupy"]
        free = cupy.cuda.Device().mem_info[0] + cupy.get_default_memory_pool().free_bytes()
    elif device.library == "torch" and device.handle.type != "cpu":
        backend, handle = sys.modules["torch"].get_device_module(device.handle.type), device.handle
        cached = backend.memory_reserved(handle) - backend.memory_allocated(handle)
        free = backend.mem_get_info(handle)[0] + cached
    else:
        return None
    return int(_USABLE_SHARE * free)
