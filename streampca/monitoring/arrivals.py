"""Which rows a monitor has yet to judge, and how they are cut into batches."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

from streampca import transfers
from streampca.core import threads
from streampca.fitted import record
from streampca.fitted.checking import Checker
from streampca.fitted.record import Stretch
from streampca.location import Location
from streampca.monitoring.ledger import Batch, Ledger
from streampca.sources.checksum import Checksum
from streampca.sources.part import Part
from streampca.sources.rows import Rows

Span = tuple[int, int]

# Runs whose sizes say how long a night is.
_SIZES_KEPT = 15
# A first run is cut into at least this many batches, so that a correction replaces only a part...
_FIRST_BATCHES = 8
# ...and until a night's length is known, no batch is cut shorter than this.
_FEWEST_ROWS = 200
# Files are gathered until they have this share of a night's rows.
_NEARLY = 0.6


def seal_of_file(place: Location) -> str | None:
    version = place.version()
    return f"{version.mark}:{version.ctime}" if version and version.tag else None


def file_seals(places: Sequence[Location]) -> dict[str, str]:
    """Taken before the files are opened, so that any later change breaks them."""
    seals = transfers.each(seal_of_file, places, not all(place.local for place in places))
    return {place.identity: seal for place, seal in zip(places, seals, strict=True) if seal}


def array_seals(rows: Rows) -> dict[str, str]:
    """For the rows in whole chunks, which an append leaves alone."""
    seals = {}
    for part in rows.parts:
        if part.source.files is None:
            stop = max(stop for _, stop in [(0, 0), *_whole_chunks(part)])
            seals[part.source.identity or ""] = _array_seal(part, stop)
    return seals


def _whole_chunks(part: Part) -> list[Span]:
    assert part.source.snapshot is not None
    slab = part.source.snapshot.cell[part.axes[0][0]] * math.prod(part.shape(0)[1:])
    return [span for span in part.stretches() if not span[1] % max(slab, 1)]


def _array_seal(part: Part, stop: int) -> str:
    listed = record.as_listed(part, 0, stop)
    return f"{stop} {listed.listing} {listed.ctimes} {listed.labels}"


def _sealed_rows(part: Part, seal: str | None) -> int:
    if seal is None or part.source.files is not None:
        return 0
    stop = int(seal.partition(" ")[0])
    return stop if stop <= part.n_source_rows and _array_seal(part, stop) == seal else 0


def checked(ledger: Ledger, rows: Rows, checker: Checker) -> tuple[list[Batch], list[Batch]]:
    """The batches that still stand, and those whose rows have been changed."""
    parts = {part.source.identity: part for part in rows.parts}
    sealed = {
        name: _sealed_rows(part, ledger.seals.get(name or "")) for name, part in parts.items()
    }
    batches, suspects = list(ledger.batches), []
    for i, batch in enumerate(batches):
        if batch.is_closed or batch.run < ledger.norm.first_run:
            continue
        exposed = [s for s in batch.record if s.source in parts and s.stop > sealed[s.source]]
        if any(_has_lost_chunks(stretch, parts[stretch.source]) for stretch in exposed):
            batches[i] = replace(batch, is_closed=True)
        else:
            suspects += exposed
    fresh = _still_there(suspects, rows, checker)
    now = {stretch: fresh.get(stretch) for stretch in suspects}
    standing, changed = [], []
    for batch in batches:
        if batch.is_closed or not any(s.source in parts and s in now for s in batch.record):
            standing.append(batch)
            continue
        stretches = [now.get(stretch, stretch) for stretch in batch.record]
        if None in stretches:
            changed.append(batch)
        else:
            standing.append(replace(batch, record=tuple(filter(None, stretches))))
    return standing, changed


def _has_lost_chunks(stretch: Stretch, part: Part) -> bool:
    if stretch.stop > part.n_source_rows or part.source.files is not None:
        return False
    objects = record.as_listed(part, stretch.start, stretch.stop).objects
    return (objects or 0) < (1 if stretch.objects is None else stretch.objects)


def _still_there(stretches: list[Stretch], rows: Rows, checker: Checker) -> dict[Stretch, Stretch]:
    """Those that are unchanged, each with what it is under today's listing."""
    parts, fresh, relisted = {part.source.identity: part for part in rows.parts}, {}, []
    for stretch in stretches:
        if record.verified((stretch,), rows, lambda *_: "", forget=True):
            fresh[stretch] = stretch
        else:
            relisted.append(stretch)
    for run in record.runs(relisted):
        # An append rewrites the chunk or the file of many nights. One read then vouches for all.
        whole = _joined(run) if len(run) > 1 else None
        is_same = whole is not None and bool(checker.verified((whole,), rows, forget=True))
        for stretch in run:
            if is_same or checker.verified((stretch,), rows, forget=True):
                now = record.as_listed(parts[stretch.source], stretch.start, stretch.stop)
                fresh[stretch] = replace(now, content=stretch.content, opening=stretch.opening)
    return fresh


def _joined(run: list[Stretch]) -> Stretch | None:
    checksums = [each for each in (Checksum.parse(s.content) for s in run) if each is not None]
    if len(checksums) < len(run) or len({(each.order, each.dtype) for each in checksums}) > 1:
        return None
    content = str(reduce(Checksum.merge, checksums))
    return replace(run[0], stop=run[-1].stop, listing="relisted", content=content)


@dataclass(frozen=True)
class Arrivals:
    """The rows to judge. Each part lies within one batch."""

    rows: Rows
    edges: list[int]  # Where the batches meet.
    are_late: list[bool]  # For each batch, whether later rows have been judged already.
    night: int  # The usual number of rows in a run.

    @property
    def spans(self) -> list[Span]:
        return list(pairwise(self.edges))

    @property
    def n_on_time(self) -> int:
        return record.count(
            [s for s, late in zip(self.spans, self.are_late, strict=True) if not late]
        )

    def rows_of(self, batch: int) -> Rows:
        return self.rows.take([self.spans[batch]])


def in_batches(
    rows: Rows, spans: Sequence[Span], n_late: int, sizes: Sequence[int], is_first: bool
) -> Arrivals:
    """The first `n_late` of the spans lie before rows that were judged on an earlier night."""
    lengths = [stop - start for start, stop in spans]
    night = statistics.median_low(sizes) if sizes and not is_first else sum(lengths)
    if is_first:
        night = max(night // _FIRST_BATCHES, _FEWEST_ROWS)
    if (is_first or len(sizes) < 2) and len(spans) > 1:  # A file is the best guess at a night.
        night = min(night, max(statistics.median_low(lengths), _FEWEST_ROWS))
    pieces: list[Span] = []
    edges, are_late = [0], []
    for is_late, some in ((True, spans[:n_late]), (False, spans[n_late:])):
        own = [piece for span in some for piece in _in_nights(rows, span, night)]
        first, left = edges[-1], record.count(own)
        for start, stop in own:
            first, left = first + stop - start, left - (stop - start)
            if not left or min(first - edges[-1], left) >= _NEARLY * night:
                edges.append(first)
                are_late.append(is_late)
        pieces += own
    return Arrivals(rows.take(pieces), edges, are_late, night)


def _in_nights(rows: Rows, span: Span, night: int) -> list[Span]:
    """Cut between steps of the first sample axis, so that the rows keep their labels."""
    start, stop = span
    unit = max(math.prod(rows.locate(start)[0].shape(0)[1:]), 1)
    steps, count = (stop - start) // unit, max(round((stop - start) / night), 1)
    cuts = [start + unit * each.start for each in threads.spans(steps, max(-(-steps // count), 1))]
    return list(pairwise([*cuts, stop]))


def with_size(sizes: tuple[int, ...], size: int) -> tuple[int, ...]:
    return (*sizes, size)[-_SIZES_KEPT:] if size else sizes
