"""Limiting BLAS to one thread: within tasks, and where waking more costs more than it saves."""

from __future__ import annotations

import threading
from typing import Any


class _OneThread:
    """The setting is process-wide, so it holds while any thread is inside this context."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._libraries: list[Any] | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._libraries is None:
                import scipy.linalg  # noqa: F401  (its own BLAS must be loaded to be found)
                from threadpoolctl import ThreadpoolController

                self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
            if not self._users:
                self._before = [(library, library.num_threads) for library in self._libraries]
            self._users += 1
            # Set by every thread, since a BLAS built on OpenMP keeps the number for each.
            for library in self._libraries:
                library.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for library, threads in self._before:
                    library.set_num_threads(threads)


one_blas_thread = _OneThread()
