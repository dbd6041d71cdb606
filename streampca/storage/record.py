"""The record of which rows a model or an output holds, and whether they have changed since.

Stored objects that lie wholly within the rows are checked by the store's listing. One that also
holds other rows, such as a last chunk that an append will rewrite, is checked by content when its
listing has changed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from streampca.core.blocks import Block
from streampca.errors import InputError
from streampca.sources.base import stamp
from streampca.sources.part import Part
from streampca.sources.rows import Rows
from streampca.storage.digests import WRAP, blank_digests, block_digest, read_digest

_OPENING_ROWS = [2**i - 1 for i in range(11)]


@dataclass(frozen=True)
class Stretch:
    """Rows `start` to `stop` of a source, with what tells whether they are still the same."""

    source: str
    start: int
    stop: int
    listing: str
    content: str | None  # Only for rows that share their stored objects with other rows.
    # For a source's first stretch, digests of a few early rows: they know it under another name.
    opening: tuple[str, ...] = ()


Record = tuple[Stretch, ...]


def is_trackable(rows: Rows) -> bool:
    """False if some source has no lasting identity, as with an array in memory."""
    return all(
        part.source.identity is not None and rows.stamps(part) is not None for part in rows.parts
    )


@dataclass(frozen=True)
class Witness:
    """Takes the record of some rows. Called on each block, it sums up the content digests."""

    record: Record
    watched: tuple[tuple[int, int, int], ...]  # Start and stop among the rows; start in the source.

    @classmethod
    def of(cls, rows: Rows, openings: bool = False) -> Witness | None:
        """None if the rows cannot be tracked."""
        if not is_trackable(rows):
            return None
        record, watched = [], []
        for part, first in zip(rows.parts, rows.starts.tolist(), strict=False):
            for stretch in _stretches(rows, part, part.start, part.stop):
                if openings and not stretch.start:
                    early = [first + row for row in _OPENING_ROWS if row < part.stop]
                    watched += [(row, row + 1, 0) for row in early]
                    stretch = replace(stretch, opening=("",) * len(early))
                record.append(stretch)
                if stretch.content is not None:
                    at = first + stretch.start - part.start
                    watched.append((at, at + stretch.stop - stretch.start, stretch.start))
        return cls(tuple(record), tuple(watched))

    def __call__(self, side: int, block: Block, start: int) -> np.ndarray:
        top, left = (0, start) if side else (start, 0)
        digests = np.zeros(len(self.watched), np.uint64)
        for i, (first, last, origin) in enumerate(self.watched):
            low, high = max(first, top), min(last, top + block.shape[0])
            if low < high:
                digests[i] = block_digest(block[low - top : high - top], origin + low - first, left)
        return digests

    def finish(self, rows: Rows, digests: np.ndarray | None = None) -> Record:
        """The record, from a whole pass's digests or else by reading the rows watched."""
        if digests is None:
            contents = iter(
                [read_digest(rows, first, last, origin) for first, last, origin in self.watched]
            )
        else:
            contents = iter(map(int, digests))
        record = []
        for stretch in self.record:
            opening = [next(contents) for _ in stretch.opening]
            # Rows that are blank, or all alike, are in many a source.
            telling = len(set(opening)) > 1 or (
                len(opening) == 1 and opening[0] not in blank_digests(rows)
            )
            content = None if stretch.content is None else f"{next(contents):x}"
            record.append(
                replace(
                    stretch, content=content, opening=tuple(f"{v:x}" for v in opening if telling)
                )
            )
        return tuple(record)


def verified(record: Record, rows: Rows, forget: bool = False) -> Record:
    """The record with fresh listings. Changed rows are refused, or with `forget` drop out."""
    parts, fresh = {part.source.identity: part for part in rows.parts}, []
    for stretch in record:
        if (part := parts.get(stretch.source)) is None:
            fresh.append(stretch)
            continue
        same = stretch.stop <= math.prod(part.shape(0))
        listing = _listing(rows, part, stretch.start, stretch.stop) if same else ""
        if same and listing != stretch.listing:
            whole = Rows([replace(part, start=0, stop=stretch.stop)])
            same = stretch.content is not None and int(stretch.content, 16) == read_digest(
                whole, stretch.start, stretch.stop, stretch.start
            )
        if same:
            fresh.append(replace(stretch, listing=listing))
        elif not forget:
            raise InputError(
                f"{part.source.name} was rewritten or replaced within rows {stretch.start:,} to "
                f"{stretch.stop - 1:,} since the model read them. Fit the data again."
            )
    return tuple(fresh)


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
    theirs = [Stretch(part.source.identity or "", part.start, part.stop, "", None) for part in head]
    return [_span(run) for run in _runs(record)] == [_span(run) for run in _runs(theirs)]


def extended(record: Record, more: Record, rows: Rows) -> Record:
    """Both records, with neighbouring stretches joined so that daily updates do not pile up."""
    parts, joined = {part.source.identity: part for part in rows.parts}, []
    for run in _runs(record + more):
        source, start, stop = _span(run)
        whole = list(_stretches(rows, parts[source], start, stop)) if source in parts else run
        whole[0] = replace(whole[0], opening=run[0].opening)
        for stretch in whole:
            if stretch.content == "":
                inside = [s for s in run if stretch.start <= s.start < stretch.stop]
                total = sum(int(s.content or "0", 16) for s in inside) % WRAP
                stretch = replace(stretch, content=f"{total:x}")
            joined.append(stretch)
    return tuple(joined)


def combined(first: Record | None, second: Record | None) -> Record | None:
    """The record of two models merged. Rows in both are refused."""
    if first is None or second is None:
        return None
    check_not_copied(first, second)
    theirs = _by_source(second)
    for source, mine in _by_source(first).items():
        others = theirs.get(source, [])
        if (
            others
            and mine[0].opening
            and others[0].opening
            and not {*mine[0].opening} & {*others[0].opening}
        ):
            continue  # One path that was given other data in between.
        if shared := [(a, b) for a in mine for b in others if overlap(a, b)]:
            a, b = shared[0]
            raise InputError(
                f"Rows {max(a.start, b.start):,} to {min(a.stop, b.stop) - 1:,} of {source} are in "
                "more than one of the models and would count twice. Merge fits of disjoint `rows`."
            )
    return first + second


def overlap(a: Stretch, b: Stretch) -> bool:
    return a.source == b.source and max(a.start, b.start) < min(a.stop, b.stop)


def check_not_copied(record: Record, more: Record) -> None:
    """Refuse a source that begins as one already held does, having been moved or copied."""
    held: dict[str, list[Stretch]] = {}
    for stretch in record:
        if stretch.opening:
            held.setdefault(stretch.opening[0], []).append(stretch)
    for new in more:
        for old in held.get(new.opening[0], ()) if new.opening else ():
            if new.source != old.source and all(map(str.__eq__, new.opening, old.opening)):
                raise InputError(
                    f"{new.source} begins with the same rows as {old.source}, so it seems to be "
                    "that data moved or copied, and would count twice. Use the old path, fit "
                    "again, or leave out the rows that they share with `rows`."
                )


def _by_source(record: Record) -> dict[str, list[Stretch]]:
    found: dict[str, list[Stretch]] = {}
    for stretch in sorted(record, key=lambda stretch: stretch.start):
        found.setdefault(stretch.source, []).append(stretch)
    return found


def _runs(record: Sequence[Stretch]) -> list[list[Stretch]]:
    runs: list[list[Stretch]] = []
    for stretch in record:
        if runs and (runs[-1][-1].source, runs[-1][-1].stop) == (stretch.source, stretch.start):
            runs[-1].append(stretch)
        else:
            runs.append([stretch])
    return runs


def _span(run: list[Stretch]) -> tuple[str, int, int]:
    return run[0].source, run[0].start, run[-1].stop


def _slab(rows: Rows, part: Part) -> int:
    """Rows that share their stored objects."""
    stamps = rows.stamps(part)
    assert stamps is not None
    return max(stamps[0][part.axes[0][0]] * math.prod(part.shape(0)[1:]), 1)


def _stretches(rows: Rows, part: Part, start: int, stop: int) -> Iterator[Stretch]:
    """A range as up to three stretches: whole slabs, and the part of one on either side."""
    slab = _slab(rows, part)
    head = min(-(-start // slab) * slab, stop)
    for a, b in pairwise(sorted({start, head, max(stop // slab * slab, head), stop})):
        partial = (a % slab or b % slab) and part.source.density is None
        yield Stretch(
            part.source.identity or "", a, b, _listing(rows, part, a, b), "" if partial else None
        )


def _listing(rows: Rows, part: Part, start: int, stop: int) -> str:
    stamps, slab = rows.stamps(part), _slab(rows, part)
    assert stamps is not None
    grid = np.moveaxis(stamps[1], part.axes[0][0], 0)[start // slab : -(-stop // slab)]
    absent = part.skips(start, stop)
    return f"{stamp((int(grid.sum()), absent, part.axes, part.shape(0)[1:], part.shape(1))):x}"
