"""The right to write in an object store, which a job keeps by renewing it and a dead job loses.

Each output has a folder of numbered tickets, and the highest number holds the lease. A job takes
it by creating the next number, which the store grants to one job only. The holder rewrites its
ticket every few seconds. Others may draw the next number once that ticket is released, or has not
changed for its term. No job compares its clock with another's.
"""

from __future__ import annotations

import json
import logging
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from streampca import transfers
from streampca.errors import BusyError
from streampca.location import Location
from streampca.storage import conditional, files

log = logging.getLogger("streampca")

#: Also the longest that a second job needs to see that the first is alive.
RENEWAL_SECONDS = 5.0
#: Several renewals, so that a few slow or failed requests do not cost a job its lease.
TERM_SECONDS = 30.0
# S3 gives times in whole seconds.
_CLOCK_STEP_SECONDS = 1.0
_LOOKS_PER_RENEWAL = 5
# Within this share of the time between renewals, asking again would only waste requests.
_FRESH_SHARE = 0.5


@dataclass(frozen=True)
class Ticket:
    """One job's hold on one output. Workers get a copy, to check before they write."""

    output: Location
    folder: Location
    number: int
    holder: str

    @property
    def location(self) -> Location:
        return self.folder / str(self.number)

    def content(self, released: bool = False) -> bytes:
        fields = {
            "holder": self.holder,
            "host": socket.gethostname(),
            "term": TERM_SECONDS,
            "released": released,
            "renewal": uuid.uuid4().hex,
        }
        return json.dumps(fields).encode()

    def check(self) -> None:
        """Raise BusyError unless this ticket holds the lease."""
        self._check_unreplaced()
        self._check_highest()

    def renew(self, released: bool = False) -> None:
        self._check_unreplaced()
        self.location.write(self.content(released))
        # We write and then look, as a rival does, so at least one of us sees the other.
        self._check_highest()

    def _check_unreplaced(self) -> None:
        found = self.location.content()
        if found is None or json.loads(found)["holder"] != self.holder:
            raise self._lost()

    def _check_highest(self) -> None:
        if max(_numbers(self.folder), default=None) != self.number:
            raise self._lost()

    def _lost(self) -> BusyError:
        return BusyError(
            f"Another job has taken over {self.output}, since this one was paused or cut off for "
            f"{TERM_SECONDS:g} s or more. Wait for that job to end."
        )


class Lease:
    """A job's tickets. A job that writes to a disk has none, since its locks cannot be lost."""

    def __init__(self) -> None:
        self.holder = uuid.uuid4().hex
        self.tickets: list[Ticket] = []
        # A job that has let one ticket lapse has lost them all, so one wait is enough.
        self.dead_holders: set[str] = set()
        self._renewed_at = 0.0

    def take(self, output: Location, folder: Location) -> None:
        """Add the lease of `output`, whose tickets are in `folder`, or raise BusyError."""
        earlier = _numbers(folder)
        last = max(earlier, default=0)
        previous = folder / str(last)
        seen = self._wait_until_free(output, previous) if earlier else None
        ticket = Ticket(output, folder, last + 1, self.holder)
        if not conditional.create(ticket.location, ticket.content()):
            raise busy(output)
        # The holder may have woken up meanwhile, or later jobs may have come and gone.
        if previous.content() != seen or max(_numbers(folder), default=0) != ticket.number:
            files.remove(folder, [str(ticket.number)])
            raise busy(output)
        self.tickets.append(ticket)
        files.remove(folder, [str(number) for number in earlier])

    def confirm(self) -> None:
        """Raise BusyError if the lease is lost. Otherwise it is ours for about a term."""
        now = time.time()  # Unlike the monotonic clock, it also moves while a machine is suspended.
        if 0 <= now - self._renewed_at < _FRESH_SHARE * RENEWAL_SECONDS:
            return
        transfers.each(Ticket.renew, self.tickets)
        self._renewed_at = now

    def _wait_until_free(self, output: Location, ticket: Location) -> bytes:
        """The content of another job's ticket, once that job has ended or died."""
        seen = ticket.content()
        if seen is None:
            raise busy(output)  # A job has just drawn the next number.
        fields = json.loads(seen)
        if fields["released"] or fields["holder"] in self.dead_holders:
            return seen
        remaining = fields["term"] - _age(ticket)
        if remaining > 0:
            log.warning(
                "A job on %s holds %s. Waiting up to %.0f s to see whether it is alive.",
                *(fields["host"], output, remaining),
            )
        deadline = time.monotonic() + remaining
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / _LOOKS_PER_RENEWAL)
            latest = ticket.content()
            if latest is not None and json.loads(latest)["released"]:
                return latest
            if latest != seen:
                raise busy(output)
        self.dead_holders.add(fields["holder"])
        return seen


@contextmanager
def renewed(lease: Lease) -> Iterator[None]:
    """Keep a lease alive in the background, and release it at the end."""
    ended = threading.Event()

    def keep_renewing() -> None:
        while not ended.wait(RENEWAL_SECONDS):
            try:
                lease.confirm()
            except BusyError:
                return  # The job finds out for itself before its next write.
            except Exception as error:
                log.debug("The lease was not renewed this time: %r", error)

    thread = threading.Thread(target=keep_renewing, name="streampca-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        # The first goes last: a job that waits for it then finds the others free.
        for tickets in (lease.tickets[1:], lease.tickets[:1]):
            transfers.each(_release, tickets)


def _release(ticket: Ticket) -> None:
    with suppress(Exception):  # It lapses by itself, and must not hide the job's outcome.
        ticket.renew(released=True)


def busy(output: Location) -> BusyError:
    return BusyError(f"Another job is writing {output}. Wait for it to end.")


def _numbers(folder: Location) -> list[int]:
    return [int(name) for name in files.names_in(folder) if name.isdecimal()]


def _age(ticket: Location) -> float:
    """At least how many seconds ago a ticket was written, by the store's own clock."""
    fs, clock = ticket.fs, ticket.parent / "clock"
    fs.pipe_file(clock.path, b"")
    try:
        age = fs.modified(clock.path) - fs.modified(ticket.path)
    except (NotImplementedError, FileNotFoundError):
        return 0.0
    return max(age.total_seconds() - _CLOCK_STEP_SECONDS, 0.0)
