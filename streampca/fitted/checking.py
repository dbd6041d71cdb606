"""Holding records against their sources: what earlier jobs read, and what this job has read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise

from streampca.core.solvers import Needs
from streampca.engine.machine import Machine
from streampca.engine.partition import divide
from streampca.engine.reduction import Checkpoints, Reduction, Runner
from streampca.errors import InputError
from streampca.fitted import record
from streampca.fitted.fit import Fit
from streampca.fitted.record import Record, Stretch
from streampca.sources.checksum import Checksum
from streampca.sources.digests import WRAP, block_digest
from streampca.sources.part import Part
from streampca.sources.receipt import changed
from streampca.sources.rows import Rows
from streampca.sources.snapshot import stamp


@dataclass
class Checker:
    """It keeps in its `memory` the content that it found under each listing.

    So a source that was copied or touched is read once, and not by every job from then on.
    """

    machine: Machine
    memory: Checkpoints | None = None
    discard_work: Callable[[], None] | None = None
    _found: dict[str, str] = field(default_factory=dict)
    _remembered: dict[str, str] | None = None

    def verified(self, held: Record, rows: Rows, forget: bool = False) -> Record:
        """As `record.verified`."""
        try:
            return record.verified(held, rows, self._content, forget)
        finally:
            if self.memory is not None and self._found.keys() - (self._remembered or {}).keys():
                self.memory.save("contents", self._found)
                self._remembered = (self._remembered or {}) | self._found

    def confirmed(self, rows: Rows, *records: Record | None) -> list[Record | None]:
        """Before a commit: list the sources again, and fail unless they hold what was read."""
        if not rows.is_trackable:
            return list(records)
        fresh = rows.reopened()
        try:
            return [each and self.verified(each, fresh) for each in records]
        except InputError as error:
            if self.discard_work is not None:
                self.discard_work()  # Checkpoints may hold some of each version of the rows.
            raise changed(rows.name, "has been given other values") from error

    def confirmed_fit(self, fit: Fit, rows: Rows) -> Fit:
        [held] = self.confirmed(rows, fit.record)
        return replace(fit, record=held)

    def finds(self, stretch: Stretch, part: Part) -> bool:
        """Whether a part's source has the values of another source's stretch, in the same rows."""
        there = record.as_listed(part, stretch.start, stretch.stop)
        return self._content(part, replace(there, content=stretch.content)) == stretch.content

    def _content(self, part: Part, stretch: Stretch) -> str:
        checksum = Checksum.parse(stretch.content)
        only = replace(part, start=stretch.start, stop=stretch.stop, positions=None, like=checksum)
        if stretch.listing == record.UNLISTED:
            # If workers have met other time stamps than we have, then ours are the ones that count.
            return _read_content(only, replace(self.machine, device=None, device_room=None).here)
        if self._remembered is None:
            self._remembered = (self.memory and self.memory.load("contents")) or {}
        kind = checksum and (checksum.order, checksum.dtype)
        where = (stretch.source, stretch.start, stretch.stop)
        key = f"{stamp((where, stretch.listing, stretch.ctimes, kind)):x}"
        known = self._found.get(key) or self._remembered.get(key)
        self._found[key] = known or _read_content(only, self.machine)
        return self._found[key]


def read_all(rows: Rows, machine: Machine, side: int = 0) -> None:
    """A pass that leaves nothing but its receipt."""
    partition = divide(rows, machine, side, Needs())
    Runner(rows, machine).reduce(Reduction("check", _nothing, _nothing), partition)


def _nothing(*_: object) -> None:
    pass


def _read_content(part: Part, machine: Machine) -> str:
    rows = Rows([part])
    partition = divide(rows, machine, 0, Needs())
    if part.like is None:  # Model format 1 has a digest.
        spans = pairwise(partition.cuts.tolist())
        digests = (block_digest(rows.read(0, a, b), part.start + a, 0) for a, b in spans)
        return f"{sum(digests) % WRAP:x}"
    by_columns = partition.decodes > 1 and len(rows.edges(1)) > 2
    read_all(rows, machine, int(by_columns))
    if rows.receipt.restamped:
        raise changed(rows.name, "was written again")
    return str(rows.receipt.checksums[part.key(part.start, part.stop)])
