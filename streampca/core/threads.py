"""Threads within one task: BLAS is held to one, and a task may use cores that would be idle."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, reduce
from itertools import pairwise
from typing import Any

_allowed = ContextVar("threads", default=1)


@cache
def _blas_libraries(with_scipy: bool) -> list[Any]:
    """SciPy brings a BLAS of its own, which can be found only once it is loaded."""
    from threadpoolctl import ThreadpoolController

    if with_scipy:
        import scipy.linalg  # noqa: F401  (waits for a thread that is still importing it)
    return ThreadpoolController().select(user_api="blas").lib_controllers


class _OneBlasThread:
    """The setting is process-wide, so it holds while any thread is inside this context."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._before: dict[str, tuple[Any, int]] = {}

    @property
    def held(self) -> bool:
        return self._users > 0

    def __enter__(self) -> None:
        with self._lock:
            # Set by every thread, since a BLAS built on OpenMP keeps the number for each.
            for library in _blas_libraries("scipy.linalg" in sys.modules):
                if library.filepath not in self._before:
                    self._before[library.filepath] = library, library.num_threads
                library.set_num_threads(1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._before and not self._users:
                library, threads = self._before.popitem()[1]
                library.set_num_threads(threads)


one_blas_thread = _OneBlasThread()


@contextmanager
def allowing(threads: int) -> Iterator[None]:
    """Let `fold` use this many threads. Outside of this context it has only the caller's."""
    token = _allowed.set(threads)
    try:
        yield
    finally:
        _allowed.reset(token)


def fold(work: Callable[[Any], Any], items: Sequence[Any], merge: Callable[[Any, Any], Any]) -> Any:
    """`merge` of `work(item)` over the items, in order: the same to the bit on any threads."""
    if len(items) == 1:
        return work(items[0])
    with one_blas_thread:
        threads = min(_allowed.get(), len(items))
        if threads == 1:
            return reduce(merge, map(work, items))
        with ThreadPoolExecutor(threads) as pool:
            return reduce(merge, _ahead(pool, threads, work, items))


def each(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`work(item)` for all the items, on the threads that are allowed."""
    return fold(lambda item: [work(item)], items, list.__iadd__)


def _ahead(
    pool: ThreadPoolExecutor, threads: int, work: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[Any]:
    """Like `pool.map`, which would hold the results of all items at once."""

    def alone(item: Any) -> Any:
        with one_blas_thread, allowing(1):
            return work(item)

    pending: deque[Future[Any]] = deque()
    for item in items:
        pending.append(pool.submit(copy_context().run, alone, item))
        if len(pending) > threads:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def spans(length: int, most: int) -> list[slice]:
    """The fewest slices of nearly equal size, at most `most`, that cover `length`; at least one."""
    count = max(-(-length // most), 1)
    return [slice(a, b) for a, b in pairwise(length * i // count for i in range(count + 1))]
