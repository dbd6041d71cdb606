"""From the `device` option to a device that is there, and how much room it has."""

from __future__ import annotations

import os
import re
import socket
import sys
from collections import Counter
from functools import cache
from importlib.util import find_spec
from typing import Any

from streampca.core.devices import HOST, Device
from streampca.errors import InputError, require

# Of a GPU's free memory. The rest is for the libraries' work space, and for fragmentation.
_USABLE_SHARE = 0.8


def device_named(given: Any, worker: Any = None) -> Device:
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
        return _cupy_device()
    if isinstance(given, str) and not re.fullmatch(r"(torch:)?(cpu|cuda|xpu|mps)(:\d+)?", given):
        raise _unknown(given)
    return _torch_device(str(given).removeprefix("torch:"), worker)


def _unknown(given: Any) -> InputError:
    return InputError(f"`device={given!r}` is not valid: give cpu, cuda, cuda:1 or cupy.")


def _torch_device(name: str, worker: Any) -> Device:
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
        number = _worker_number(worker)
        index = getattr(backend, "current_device", int)() if number is None else number % count
    return Device("torch", torch.device(handle.type, index))


def _worker_number(worker: Any) -> int | None:
    """The workers of a LocalCluster are numbered, and so can share out a machine's GPUs."""
    try:
        name = (worker or sys.modules["distributed"].get_worker()).name
    except (KeyError, ValueError):
        return None
    return name if isinstance(name, int) else None


def _cupy_device() -> Device:
    if not (find_spec("cupy") and require("cupy", "torch").is_available()):
        raise InputError(
            "`device='cupy'` is not there. Install CuPy for your GPU, or give `device='cpu'`."
        )
    return Device("cupy")


@cache
def _try_out(device: Device) -> None:
    """With a decomposition, since PyTorch's first one must not be called by two threads at once."""
    try:
        device.xp.linalg.qr(device.xp.eye(2, dtype=device.xp.float64, device=device.handle))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The device {device} has no float64, which the tolerance needs ({error}). "
            "Give `device='cpu'`."
        ) from None


def room_for_a_task(client: Any, given: Any) -> int | None:
    """On a cluster, where the threads of one or several workers may share a device."""
    found = client.run(_on_worker, given).values()
    threads: Counter[str] = Counter()
    for place, count, _ in found:
        threads[place] += count
    return min((room // threads[place] for place, _, room in found if room), default=None)


def _on_worker(given: Any, dask_worker: Any) -> tuple[str, int, int | None]:
    device = device_named(given, dask_worker)
    place = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {device}"
    return place, dask_worker.state.nthreads, room_on(device)


def room_on(device: Device) -> int | None:
    """The bytes that a plan may use there. None if that is this process's own memory."""
    if device != HOST:
        _try_out(device)
    if device.library == "cupy":
        cupy = sys.modules["cupy"]
        if cupy.cuda.Device().id:  # Each thread has a current GPU of its own, at first this one.
            raise InputError("With CuPy, use GPU 0, and choose it with CUDA_VISIBLE_DEVICES.")
        free = cupy.cuda.Device().mem_info[0] + cupy.get_default_memory_pool().free_bytes()
    elif device.library == "torch" and device.handle.type != "cpu":
        backend, handle = sys.modules["torch"].get_device_module(device.handle.type), device.handle
        cached = backend.memory_reserved(handle) - backend.memory_allocated(handle)
        free = backend.mem_get_info(handle)[0] + cached
    else:
        return None
    return int(_USABLE_SHARE * free)
