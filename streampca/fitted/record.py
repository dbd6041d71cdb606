"""The record of which rows a model or an output holds, and whether they have changed since.

the source now has                     so the rows are
fewer rows, or other feature labels    changed
the same listing and ctimes            unchanged, without a read
anything else                          read again, and unchanged if their checksum is
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streampca.errors import InputError
from streampca.sources.checksum import Checksum
from streampca.sources.digests import OPENING_ROWS, block_digest
from streampca.sources.part import Part
from streampca.sources.rows import Rows
from streampca.sources.snapshot import stamp

#: In place of the listing of rows that were read under another time stamp than was listed.
UNLISTED = ""


@dataclass(frozen=True)
class Stretch:
    """Rows `start` to `stop` of a source, with what tells whether they are still the same."""

    source: str
    start: int
    stop: int
    listing: str  # A digest of their objects' sizes and times or ETags.
    # The checksum of their values. Format 1 has a digest, and only where an append may rewrite.
    content: str | None = None
    # If a job's rows of the source began here, digests of a few early rows: a hint at a copy.
    opening: tuple[str, ...] = ()
    ctimes: str | None = None  # A digest of when their files last changed in any way.
    labels: str | None = None  # A digest of the source's feature labels.
    objects: int | None = None  # How many were stored.


Record = tuple[Stretch, ...]
#: Reads the `content` that a stretch of a part's source has now.
Rereader = Callable[[Part, Stretch], str]


class Rewritten(InputError):
    """Rows in a record are not what they were."""


def listed(rows: Rows) -> Record | None:
    """The record of rows that are not read yet, so without content. None if there can be none."""
    if not rows.is_trackable:
        return None
    return tuple(as_listed(part, *span) for part in rows.parts for span in part.stretches())


def of(rows: Rows) -> Record | None:
    """The record of rows that a whole pass has read."""
    if not rows.is_trackable:
        return None
    record, restamped = [], set(rows.receipt.restamped)
    for part in rows.parts:
        for start, stop in part.stretches():
            stretch = as_listed(part, start, stop)
            record.append(
                replace(
                    stretch,
                    listing=UNLISTED if part.source.name in restamped else stretch.listing,
                    content=str(rows.receipt.checksums[part.key(start, stop)]),
                    opening=_opening(part, rows) if start == part.start else (),
                )
            )
    return tuple(record)


def as_listed(part: Part, start: int, stop: int) -> Stretch:
    snapshot = part.source.snapshot
    assert snapshot is not None
    entries = snapshot.between(*part.along_lead(start, stop)).entries
    skips = part.source.unwritten == "skip" and part.unwritten.any_between(start, stop)
    # Models store this digest, so its formula is fixed.
    facts = (int(entries["stamp"].sum()), skips, part.axes, part.shape(0)[1:], part.shape(1))
    ctimes = f"{stamp(int(entries['ctime'].sum())):x}"
    identity = part.source.identity or ""
    return Stretch(
        identity,
        start,
        stop,
        f"{stamp(facts):x}",
        None,
        (),
        ctimes,
        part.label_digest,
        len(entries),
    )


def _opening(part: Part, rows: Rows) -> tuple[str, ...]:
    keys = [part.key(row, row + 1) for row in np.add(OPENING_ROWS, part.start) if row < part.stop]
    digests = [rows.receipt.openings[key] for key in keys]
    # Rows that are blank, or all alike, are in many a source.
    if len(digests) == 1:
        blank = np.full((1, math.prod(part.shape(1))), np.nan)
        telling = digests[0] not in (0, block_digest(blank, 0, 0))
    else:
        telling = len(set(digests)) > 1
    return tuple(f"{digest:x}" for digest in digests) if telling else ()


def verified(record: Record, rows: Rows, reread: Rereader, forget: bool = False) -> Record:
    """The record with fresh listings. Changed rows are refused, or with `forget` drop out."""
    parts, fresh = {part.source.identity: part for part in rows.parts}, []
    for stretch in record:
        part = parts.get(stretch.source)
        now = stretch if part is None else _if_unchanged(stretch, part, reread)
        if now is not None:
            fresh.append(now)
            continue
        assert part is not None
        _check_none_lost(stretch, part)
        if not forget and stretch.content is None:
            raise Rewritten(
                f"The files of {part.source.name} have new time stamps, and the release that read "
                "them kept no checksum to tell whether they have changed. Fit the data again."
            )
        if not forget:
            raise Rewritten(
                f"{part.source.name} was rewritten or replaced within rows {stretch.start:,} to "
                f"{stretch.stop - 1:,} since the model read them. Fit the data again."
            )
    return tuple(fresh)


def _check_none_lost(stretch: Stretch, part: Part) -> None:
    """An absent chunk is ambiguous, but one that held other values before is most likely lost."""
    snapshot = part.source.snapshot
    if part.source.unwritten != "error" or not stretch.objects or snapshot is None:
        return
    if snapshot.is_full or stretch.stop > part.n_source_rows:
        return
    lost = stretch.objects - len(
        snapshot.between(*part.along_lead(stretch.start, stretch.stop)).entries
    )
    if lost > 0:
        raise InputError(
            f"{part.source.name} lacks {lost:,} chunks within rows {stretch.start:,} to "
            f"{stretch.stop - 1:,} that it had when it was last read. Restore them, or if they "
            "now hold only the fill value, fit with `unwritten='fill'`."
        )


def _if_unchanged(stretch: Stretch, part: Part, reread: Rereader) -> Stretch | None:
    if stretch.stop > part.n_source_rows:
        return None
    now = as_listed(part, stretch.start, stretch.stop)
    if stretch.labels and now.labels and stretch.labels != now.labels:
        return None
    now = replace(now, content=stretch.content, opening=stretch.opening)
    if stretch.listing == now.listing and stretch.ctimes in (None, now.ctimes):
        return now if stretch.ctimes else stretch
    if stretch.content is None:
        return None
    asked = replace(now, listing=UNLISTED) if stretch.listing == UNLISTED else now
    return now if reread(part, asked) == stretch.content else None


def unseen(record: Record, rows: Rows) -> list[tuple[int, int]]:
    """The ranges of `rows` that are not in the record."""
    spans, by_source = [], _by_source(record)
    for part, first in zip(rows.parts, rows.starts.tolist(), strict=False):
        at, shift = part.start, first - part.start
        for stretch in by_source.get(part.source.identity or "", ()):
            if at < min(stretch.start, part.stop):
                spans.append((at + shift, min(stretch.start, part.stop) + shift))
            at = max(at, stretch.stop)
        if at < part.stop:
            spans.append((at + shift, part.stop + shift))
    return spans


def count(spans: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in spans)


def size(record: Record) -> int:
    return sum(stretch.stop - stretch.start for stretch in record)


def is_prefix(record: Record, rows: Rows) -> bool:
    """Whether the record holds the first of `rows`, in their order, and nothing else."""
    head = rows.take([(0, size(record))]).parts
    theirs = [Stretch(part.source.identity or "", part.start, part.stop, UNLISTED) for part in head]
    return [_span(run) for run in runs(record)] == [_span(run) for run in runs(theirs)]


def extended(record: Record, more: Record, rows: Rows) -> Record:
    """Both records, with neighbouring stretches joined so that daily updates do not pile up."""
    parts = {part.source.identity: part for part in rows.parts}
    joined: list[Stretch] = []
    for run in runs(record + more):
        source, start, stop = _span(run)
        if source not in parts:
            joined += run
            continue
        part = replace(parts[source], start=start, stop=stop)
        seams = {first for first, _ in part.stretches()}
        for stretch in run:
            both = None if stretch.start in seams else _joined(joined[-1], stretch, part)
            if both is None:
                joined.append(stretch)
            else:
                joined[-1] = both
    return tuple(joined)


def _joined(first: Stretch, second: Stretch, part: Part) -> Stretch | None:
    """None if their checksums are not of one kind, or if one has yet to be checked."""
    earlier, later = Checksum.parse(first.content), Checksum.parse(second.content)
    if not earlier or not later or (earlier.order, earlier.dtype) != (later.order, later.dtype):
        return None
    if UNLISTED in (first.listing, second.listing):
        return None
    both = as_listed(part, first.start, second.stop)
    return replace(both, content=str(earlier.merge(later)), opening=first.opening)


def covers(record: Record, stretch: Stretch) -> bool:
    """Whether the record has every one of those rows."""
    reached = stretch.start
    for held in _by_source(record).get(stretch.source, ()):
        if held.start <= reached:
            reached = max(reached, held.stop)
    return reached >= stretch.stop


def _by_source(record: Record) -> dict[str, list[Stretch]]:
    found: dict[str, list[Stretch]] = {}
    for stretch in sorted(record, key=lambda stretch: stretch.start):
        found.setdefault(stretch.source, []).append(stretch)
    return found


def runs(record: Sequence[Stretch]) -> list[list[Stretch]]:
    """The stretches, grouped where each goes on from the one before."""
    runs: list[list[Stretch]] = []
    for stretch in record:
        if runs and (runs[-1][-1].source, runs[-1][-1].stop) == (stretch.source, stretch.start):
            runs[-1].append(stretch)
        else:
            runs.append([stretch])
    return runs


def _span(run: list[Stretch]) -> tuple[str, int, int]:
    return run[0].source, run[0].start, run[-1].stop
