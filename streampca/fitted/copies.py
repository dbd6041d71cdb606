"""Knowing rows that a model holds when they come again under another name, moved or copied.

Digests of a few early rows find the candidates, and the checksum of all rows decides.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce

import numpy as np

from streampca.errors import InputError
from streampca.fitted.checking import Checker
from streampca.fitted.record import Record, Stretch, runs
from streampca.sources.checksum import Checksum
from streampca.sources.digests import OPENING_ROWS, block_digest
from streampca.sources.joint import SEPARATOR
from streampca.sources.part import Part
from streampca.sources.rows import Rows

# Rows, spread evenly, that must not all be alike for a source to count as a copy.
_ROWS_TO_VARY = 16

Run = list[Stretch]


def check_not_copied(held: Record, rows: Rows, checker: Checker) -> None:
    """Refuse `rows`, which a pass has read, if another source had them at the same place."""
    by_start: dict[int, list[Run]] = defaultdict(list)
    for run in runs(held):
        by_start[run[0].start].append(run)
    for part in rows.parts:
        for start, candidates in by_start.items():
            others = [run for run in candidates if _may_share(run, part)]
            if not others:
                continue
            first = _digest(part, start, rows)
            for run in others:
                may_start_alike = not run[0].opening or run[0].opening[0] == first
                if may_start_alike and _has(part, run, rows, checker):
                    raise Copied(part.source.identity, run[0].source)


def _may_share(run: Run, part: Part) -> bool:
    is_other = run[0].source != part.source.identity
    return is_other and max(run[0].start, part.start) < min(run[-1].stop, part.stop)


def _has(part: Part, run: Run, rows: Rows, checker: Checker) -> bool:
    """Whether the part's source holds the values of the run, in the same rows."""
    n_rows, start, opening = math.prod(part.shape(0)), run[0].start, run[0].opening
    longest = max(run, key=lambda stretch: stretch.stop - stretch.start)
    if Checksum.parse(longest.content) is None or longest.stop > n_rows:
        # Without a checksum, or of a copy that was cut short, the early rows are all there is.
        places = [start + row for row in OPENING_ROWS if start + row < n_rows]
        pairs = zip(places, opening, strict=False)
        return bool(opening) and all(_digest(part, row, rows) == digest for row, digest in pairs)
    if opening:
        return checker.finds(longest, part)
    # It began with rows that are all alike. If all the rest are too, it may be another blank day.
    places = np.linspace(start, run[-1].stop - 1, _ROWS_TO_VARY).astype(int).tolist()
    if n_rows != run[-1].stop or not checker.finds(longest, part):
        return False
    return len({_digest(part, row, rows) for row in places}) > 1


def _digest(part: Part, row: int, rows: Rows) -> str:
    digest = rows.receipt.openings.get(part.key(row, row + 1))
    if digest is None:
        one_row = Rows([replace(part, start=row, stop=row + 1, positions=None)])
        digest = block_digest(one_row.read(0, 0, 1), 0, 0)
    return f"{digest:x}"


def check_disjoint(first: Record, second: Record) -> None:
    """Refuse to merge two records that have rows in common. No source is at hand to read."""
    by_clue: dict[str, list[Run]] = defaultdict(list)
    for run in runs(first):
        for clue in _clues(run):
            by_clue[clue].append(run)
    for theirs in runs(second):
        suspects = [run for clue in _clues(theirs) for run in by_clue[clue]]
        for ours in suspects:
            start, stop = max(ours[0].start, theirs[0].start), min(ours[-1].stop, theirs[-1].stop)
            if start >= stop or _differ(ours, theirs):
                continue
            if ours[0].source == theirs[0].source:
                raise InputError(
                    f"Rows {start:,} to {stop - 1:,} of {ours[0].source} are in more than one of "
                    "the models and would count twice. Merge fits of disjoint `rows`."
                )
            if all(map(str.__eq__, ours[0].opening, theirs[0].opening)):
                raise Copied(theirs[0].source, ours[0].source)


def _clues(run: Run) -> tuple[str, ...]:
    """Its path, and the digest of its first row if it has one."""
    return (run[0].source, *run[0].opening[:1])


def _differ(ours: Run, theirs: Run) -> bool:
    """Whether they are known to hold other values, as when a file is overwritten each day."""
    if ours[0].start != theirs[0].start:
        return False
    a, b = _checksum(ours), _checksum(theirs)
    same_kind = a and b and (a.order, a.dtype) == (b.order, b.dtype)
    are_comparable = same_kind and ours[-1].stop == theirs[-1].stop
    # One path with other values may hold the same data, corrected. Its early rows tell.
    if are_comparable and (ours[0].source != theirs[0].source or a == b):
        return a != b
    early, other_early = set(ours[0].opening), set(theirs[0].opening)
    return bool(early and other_early) and early.isdisjoint(other_early)


def _checksum(run: Run) -> Checksum | None:
    checksums = [each for each in (Checksum.parse(s.content) for s in run) if each is not None]
    if len(checksums) < len(run) or len({(each.order, each.dtype) for each in checksums}) > 1:
        return None
    return reduce(Checksum.merge, checksums)


class Copied(InputError):
    """Its arguments are the new source and the old one."""

    def __str__(self) -> str:
        new, old = (name.replace(SEPARATOR, " with ") for name in self.args)
        return (
            f"{new} has the same rows as {old}, so it seems to be that data moved or copied, and "
            "would count twice. Use the old path, fit again, or leave out the rows that they "
            "share with `rows`."
        )
