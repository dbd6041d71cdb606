"""What there is to compute with: Dask's active scheduler, its workers and their memory."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Real
from typing import Any

from streampca.core.devices import HOST, Device
from streampca.core.threads import one_blas_thread
from streampca.engine.choosing_device import device_named, room_for_a_task, room_on
from streampca.engine.in_order import run_in_order
from streampca.errors import InputError, require
from streampca.sources.rows import Rows

log = logging.getLogger("streampca")

#: A budget as users give it: bytes, text such as "2GB", or None for the default.
Memory = str | int | None

#: The interpreter with NumPy, SciPy, Dask, Zarr and Matplotlib loaded.
BASE_BYTES = 220_000_000
# Of the machine's memory. The rest is left to the page cache and to other programs.
_DEFAULT_SHARE = 0.5
# distributed pauses a worker at 80% of its limit, and starts to spill at 60%.
_WORKER_SHARE = 0.6
# Often enough to show that a waiting job is alive, and seldom enough for a log file.
_REMINDER_SECONDS = 60


@dataclass(frozen=True)
class Machine:
    """The resources that a plan divides."""

    budget: int  # Bytes for this process.
    threads: int  # Tasks that can run at once.
    task_budget: int | None = None  # Bytes for each task, if tasks run in other processes.
    get: Any = None  # The scheduler, if it is not our own pool of threads.
    # A `Device`; on a cluster the option as given, for each worker to resolve. None: the data's.
    device: Any = None
    device_room: int | None = None  # Bytes there, unless that is the host's memory too.

    @classmethod
    def current(cls, memory: Memory, workers: int | None = None, wait: bool = True) -> Machine:
        """The active scheduler's. If that is a cluster without workers, `wait` for the first."""
        if workers is not None and not (isinstance(workers, int) and workers >= 1):
            raise InputError(f"`workers={workers!r}` is not valid: give a count from 1.")
        budget = _budget(memory)
        import dask.base
        import dask.local
        import dask.threaded

        # Asking Dask when nothing was chosen would import distributed, just to look for a client.
        chosen = "distributed" in sys.modules or dask.config.get("scheduler", None)
        get = dask.base.get_scheduler() if chosen else None
        threads = workers or dask.config.get("num_workers", None)
        if get in (None, dask.threaded.get, dask.local.get_sync):
            return cls(budget, 1 if get is dask.local.get_sync else threads or _cores())
        client: Any = getattr(get, "__self__", None)
        if not hasattr(client, "scheduler_info"):
            threads = threads or _cores()
            return cls(budget, threads, budget // threads - BASE_BYTES, get)
        found = _workers(client, wait)
        each = [
            (_allowance(w["memory_limit"], memory, budget) - BASE_BYTES) / w["nthreads"]
            for w in found
        ]
        threads = sum(worker["nthreads"] for worker in found)
        return cls(budget, max(threads, 1), int(min(each, default=budget - BASE_BYTES)), get)

    @classmethod
    def local(cls, memory: Memory) -> Machine:
        """This process alone, for work that goes to no cluster, even if one is active."""
        import dask

        if dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded"):
            return cls(_budget(memory), 1)
        return cls(_budget(memory), dask.config.get("num_workers", None) or _cores())

    @property
    def shares_memory(self) -> bool:
        return self.get is None

    def for_rows(self, rows: Rows) -> Machine:
        """Where to work on some rows. Those in memory would take longer to send than to do here."""
        machine = self.here if rows.resident else self
        if machine.device is None and rows.device != HOST:
            machine = machine.on(rows.device)
        if machine.has_device and rows.density is not None:
            raise InputError(
                f"{rows.name} is sparse, and a device takes dense data. Leave out `device`."
            )
        # More threads would only queue for the device, on other streams than the caller's.
        return replace(machine, threads=1) if machine.has_device and rows.resident else machine

    def on(self, device: Any) -> Machine:
        """With a device. One that is absent is refused now, before anything is read."""
        if device is None:
            return self
        client: Any = getattr(self.get, "__self__", None)
        if hasattr(client, "scheduler_info"):
            return replace(self, device=device, device_room=room_for_a_task(client, device))
        device = device_named(device)
        return replace(self, device=device, device_room=room_on(device))

    @property
    def has_device(self) -> bool:
        return self.device not in (None, "cpu", HOST)

    @property
    def own_device(self) -> Device:
        """That of this process. A cluster's client may have none, so there it is the host."""
        return self.device if self.has_device and self.shares_memory else HOST

    @property
    def placing(self) -> Callable[[], Device] | None:
        """Gives a task the device of its own process."""
        return None if self.device is None else partial(device_named, self.device)

    def compute(self, graph: dict[Any, Any], keys: list[Any], workers: int, is_tree: bool) -> Any:
        if self.get is not None:
            return self.get(graph, keys)
        if is_tree:
            with one_blas_thread:
                return run_in_order(graph, keys, workers)
        import dask.threaded

        # With a pool of our own, no task is still writing once a failure is reported.
        with one_blas_thread, ThreadPoolExecutor(workers) as pool:
            return dask.threaded.get(graph, keys, pool=pool)

    @property
    def here(self) -> Machine:
        """This process alone."""
        return self if self.shares_memory else Machine(self.budget, _cores()).on(self.device)


@dataclass(frozen=True)
class Resources:
    """What an estimator was told to use."""

    memory: Memory = None
    device: Any = None

    @property
    def local(self) -> Machine:
        return Machine.local(self.memory).on(self.device)

    @property
    def unchecked(self) -> Machine:
        """With the device not looked for yet, since only a cluster's workers may have it."""
        return Machine(_budget(self.memory), 1, device=self.device)

    def machine_for(self, rows: Rows, wait: bool = True) -> Machine:
        if rows.resident:
            return self.local
        return Machine.current(self.memory, wait=wait).on(self.device)


def _budget(memory: Memory) -> int:
    return int(_DEFAULT_SHARE * total_memory()) if memory is None else parse_bytes(memory)


def _workers(client: Any, wait: bool) -> list[dict[str, Any]]:
    """What the scheduler knows of each worker."""
    while True:
        info = client.scheduler_info(n_workers=-1)
        if info["workers"]:
            return list(info["workers"].values())
        if not wait:
            log.warning(
                "The cluster at %s has no workers, so this plan assumes one like this machine.",
                info["address"],
            )
            return []
        log.warning("The cluster at %s has no workers. Waiting for one.", info["address"])
        # A task, rather than `wait_for_workers`: an adaptive cluster grows only when it has work.
        with suppress(TimeoutError):
            client.submit(int, pure=False).result(timeout=_REMINDER_SECONDS)


def _allowance(limit: int | None, memory: Memory, budget: int) -> float:
    """What one worker process may use: a share of its own limit, and no more than `memory`."""
    if not limit:
        return budget
    return _WORKER_SHARE * limit if memory is None else min(_WORKER_SHARE * limit, budget)


@contextmanager
def scheduler_at(address: str | None) -> Iterator[None]:
    """Make a dask.distributed scheduler the active one."""
    if address is None:
        yield
        return
    if "://" in address and not re.match("(tcp|tls|ucxx?|wss?|inproc)://", address):
        raise InputError(f"`scheduler={address!r}` is not an address like tcp://HOST:8786.")
    with require("distributed", "distributed").Client(address):
        yield


@cache
def total_memory() -> int:
    """What the machine has, or the container's limit if that is less."""
    import psutil

    limits = [psutil.virtual_memory().total]
    folders = ["", "/memory"]
    try:  # A batch system such as Slurm sets the limit on a group below the root.
        with open("/proc/self/cgroup") as file:
            for line in file:
                _, controllers, path = line.strip().split(":", 2)
                while controllers in ("", "memory") and path != "/":
                    folders.append(f"/{controllers}{path}")
                    path = os.path.dirname(path)
    except OSError:
        pass
    for folder in folders:
        for name in ("memory.max", "memory.limit_in_bytes"):
            try:
                with open(f"/sys/fs/cgroup{folder}/{name}") as file:
                    limits.append(int(file.read()))
            except (OSError, ValueError):  # Absent, or "max".
                pass
    return min(limits)


@cache
def _cores() -> int:
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


def parse_bytes(memory: Any) -> int:
    from dask.utils import parse_bytes as parse

    try:
        size = int(float(memory)) if isinstance(memory, Real) else parse(memory)
    except (ValueError, AttributeError, OverflowError):
        size = 0
    if size <= 1:
        raise InputError(f"`memory={memory!r}` is not a size. Give one like `memory='2GB'`.")
    return size


def format_bytes(size: float) -> str:
    """Rounded up, so that a budget of this size is enough."""
    return f"{-(-size // 10**8) / 10:g}GB" if size > 1e9 else f"{-(-size // 10**6):g}MB"
