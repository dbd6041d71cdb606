"""Keeping many requests to an object store in flight, so that no core waits for a reply.

A reply takes some 50 ms, and one connection carries some 60 MB/s. So a pass asks for the bytes of
its coming blocks ahead of time, and leaves its writes behind, on threads that only wait.

Code that reads just makes its requests. Its context decides where the replies come from:

    `Transfers.reading`   those of the block were sent ahead
    `remembering`         each is sent once, and its reply is used again
    `anew`, or none       each is sent now
"""

from __future__ import annotations

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

#: Enough connections to feed 16 cores, and within the 256 open files that macOS allows.
IN_FLIGHT = 128
#: More bytes than this are asked for in several requests, which share the waiting.
LARGEST_REQUEST = 2**23
# Reads that no plan has foreseen, and steps that take several requests each.
_UNPLANNED_AT_ONCE = 32

#: The bytes wanted of an object: all, or a start and a size. A start below 0 is from the end.
Span = tuple[int, int] | None
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Request:
    """Two that name the same bytes are equal, and can share one reply."""

    name: Hashable  # Of the object.
    span: Span
    send: Callable[[], Any] = field(compare=False)
    size: int = field(default=0, compare=False)  # Of the reply, as far as it is known.


Replies = Mapping[Request, Future[Any]]

_at_hand: ContextVar[Replies] = ContextVar("at_hand")
_remembered: ContextVar[dict[Request, Future[Any]] | None] = ContextVar("remembered", default=None)
_running: ContextVar[Transfers | None] = ContextVar("running", default=None)


@lru_cache(maxsize=1)
def _pool(process: int) -> ThreadPoolExecutor:
    """For each process anew, since a forked one has no threads."""
    return ThreadPoolExecutor(IN_FLIGHT, "streampca-transfer")


def _start(send: Callable[[], Any]) -> Future[Any]:
    return _pool(os.getpid()).submit(send)


def at_hand() -> Replies:
    """The requests that were sent ahead for the block being read."""
    return _at_hand.get({})


@contextmanager
def anew() -> Iterator[None]:
    """Use no reply that was asked for ahead."""
    token = _at_hand.set({})
    try:
        yield
    finally:
        _at_hand.reset(token)


def reply_to(request: Request) -> Future[Any]:
    """Send a request, unless that has been done."""
    remembered = _remembered.get()
    reply = at_hand().get(request) or (remembered or {}).get(request) or _start(request.send)
    if remembered is not None:
        remembered[request] = reply
    return reply


def send(request: Request) -> Any:
    """The reply. It takes no other thread, so the threads here can ask too and never deadlock."""
    is_shared = request in at_hand() or _remembered.get() is not None
    return reply_to(request).result() if is_shared else request.send()


def fetch(requests: Sequence[Request]) -> Iterator[Any]:
    """The replies in order, with several on their way at once."""
    pending: deque[Future[Any]] = deque()
    for request in requests:
        pending.append(reply_to(request))
        if len(pending) == _UNPLANNED_AT_ONCE:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@contextmanager
def remembering() -> Iterator[Replies]:
    """Send no request twice within this context, as opening a source otherwise would."""
    remembered = _remembered.get()
    remembered = {} if remembered is None else remembered
    token = _remembered.set(remembered)
    try:
        yield remembered
    finally:
        _remembered.reset(token)


def each(work: Callable[[Item], Result], items: Iterable[Item], far: bool = True) -> list[Result]:
    """`work(item)` for all the items; side by side if they are `far`, and so mostly wait."""
    items = list(items)
    if not far or len(items) < 2:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(min(len(items), _UNPLANNED_AT_ONCE))
    try:
        started = [pool.submit(copy_context().run, work, item) for item in items]
        return [future.result() for future in started]
    finally:
        pool.shutdown(cancel_futures=True)


def together(*steps: Callable[[], Any], far: bool = True) -> list[Any]:
    """As `each`, for steps that differ."""
    return each(lambda step: step(), steps, far)


def write_behind(write: Callable[[], None], size: int) -> None:
    """Within a pass, leave a write for `Transfers.finish_writes` to wait for."""
    running = _running.get()
    if running is None:
        write()
    else:
        running.write(write, size)


class Transfers:
    """Those of some blocks, which will be read in about this order.

    Replies that wait to be used hold at most `room` bytes, and so do writes that are not done.
    """

    def __init__(
        self, blocks: Iterable[Hashable], requests_of: Callable[[Any], list[Request]], room: int
    ) -> None:
        self._coming, self._requests_of, self._room = deque(blocks), requests_of, room
        self._lock, self._write_lock = threading.Lock(), threading.Lock()
        self._next: list[Request] | None = None  # Those of the first block that is coming.
        self._sent: dict[Hashable, list[Request]] = {}  # By block.
        self._out_of_turn: set[Hashable] = set()
        self._replies: dict[Request, Future[Any]] = {}
        self._users: Counter[Request] = Counter()
        self._held = 0
        self._writes: deque[tuple[Future[None], int]] = deque()
        self._unwritten = 0

    @contextmanager
    def reading(self, block: Hashable) -> Iterator[None]:
        """Have a block's replies at hand. Afterwards their room goes to later blocks."""
        with self._lock:
            self._send_ahead()
            if block not in self._sent:
                self._out_of_turn.add(block)
                self._send(block, self._affordable(block))
            replies = {request: self._replies[request] for request in self._sent[block]}
        wait(replies.values())  # Here, and not inside a library that holds a lock meanwhile.
        token = _at_hand.set(replies)
        try:
            yield
        finally:
            _at_hand.reset(token)
            with self._lock:
                self._release(block)
                self._send_ahead()

    def _affordable(self, block: Hashable) -> list[Request]:
        """A block that needs more than all the room is read a little at a time instead."""
        requests = list(dict.fromkeys(self._requests_of(block)))
        return requests if sum(request.size for request in requests) <= self._room else []

    def _send_ahead(self) -> None:
        while self._coming:
            block = self._coming[0]
            if block not in self._out_of_turn:
                self._next = self._affordable(block) if self._next is None else self._next
                new = [request for request in self._next if request not in self._replies]
                # Blocks without requests take no room, so their number needs a limit of its own.
                is_full = self._held + sum(request.size for request in new) > self._room
                if is_full or len(self._sent) > 4 * IN_FLIGHT:
                    return
                self._send(block, self._next)
            self._coming.popleft()
            self._next = None

    def _send(self, block: Hashable, requests: list[Request]) -> None:
        self._sent[block] = requests
        self._users.update(requests)
        for request in requests:
            if request not in self._replies:
                self._replies[request] = _start(request.send)
                self._held += request.size

    def _release(self, block: Hashable) -> None:
        for request in self._sent.pop(block):
            self._users[request] -= 1
            if not self._users[request]:
                del self._users[request], self._replies[request]
                self._held -= request.size

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Let `write_behind` leave its writes here."""
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)

    def write(self, write: Callable[[], None], size: int) -> None:
        with self._write_lock:
            while self._writes and (self._writes[0][0].done() or self._unwritten > self._room):
                self._finish_oldest()
            self._writes.append((_start(write), size))
            self._unwritten += size

    def finish_writes(self) -> None:
        """Wait for all writes so far, and raise if one has failed."""
        with self._write_lock:
            while self._writes:
                self._finish_oldest()

    def _finish_oldest(self) -> None:
        write, size = self._writes.popleft()
        self._unwritten -= size
        write.result()

    def close(self) -> None:
        """Call off what has not begun. Nothing is written once this has returned."""
        writes = [write for write, _ in self._writes]
        for future in (*self._replies.values(), *writes):
            future.cancel()
        wait([write for write in writes if not write.cancelled()])
