"""Opening what a run has to look at, and no more: a night's work must not grow with the nights."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from streampca import transfers
from streampca.core.options import DEFAULT_SHARE, Options
from streampca.errors import InputError
from streampca.fitted import inputs, record
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.fitted.record import Stretch
from streampca.location import Location
from streampca.monitoring import arrivals
from streampca.monitoring.arrivals import Arrivals
from streampca.monitoring.ledger import Batch, Ledger
from streampca.sources.base import Source
from streampca.sources.opening import Sources, open_identity, open_sources
from streampca.sources.paths import files_of, is_path
from streampca.sources.rows import Rows

log = logging.getLogger("streampca")

_UNREADABLE = "unreadable "


@dataclass(frozen=True)
class Request:
    """The data, as the user has named it."""

    source: Any
    options: Mapping[str, Any]  # Of the model, as far as they were given.
    variable: str | None
    unwritten: str
    storage_options: Mapping[str, Any] | None
    span: slice

    @cached_property
    def items(self) -> list[Location | Source]:
        items: list[Any] = []
        for item in self.source if isinstance(self.source, list | tuple) else [self.source]:
            if is_path(item):
                items += files_of(Location.of(item, self.storage_options))
            else:
                items += item if isinstance(item, Sources) else open_sources(item, self.variable)
        if not items or any(isinstance(item, Source) and not item.location for item in items):
            raise _not_stored("The data")
        return items

    @cached_property
    def places(self) -> list[Location]:
        return [item.location if isinstance(item, Source) else item for item in self.items]  # type: ignore[misc]

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {place.identity: rank for rank, place in enumerate(self.places)}

    def position(self, stretch: Stretch) -> tuple[int, int]:
        """Its place in the order of the rows. A source that is no longer named comes first."""
        name = stretch.source
        while name and name not in self._ranks:  # An array's name follows its file's.
            name = name.rpartition("/")[0]
        return self._ranks.get(name, -1), stretch.start

    @property
    def rule(self) -> str:
        """Rows without a chunk may be deleted, or still to come. Neither must stop the job."""
        return "skip" if self.unwritten == "error" else self.unwritten


@dataclass(frozen=True)
class Intake:
    arrivals: Arrivals | None  # None if there is nothing to judge.
    standing: list[Batch] = field(default_factory=list)
    replaced: list[Batch] = field(default_factory=list)  # Their rows are among the arrivals.
    seals: dict[str, str] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)  # Why, for each file that newly is.
    options: Options | None = None  # Bound, for a first run.


def take(
    request: Request,
    ledger: Ledger | None,
    fit: Fit | None,
    checker: Checker,
    again: Sequence[Batch],
) -> Intake:
    """The new and the corrected rows; or, if any are given, only those of the batches `again`."""
    is_whole = request.span == slice(None)
    seals = arrivals.file_seals(request.places) if is_whole else {}
    if ledger is None or fit is None:
        return _first(request, seals)
    unsealed = [
        item
        for item, place in zip(request.items, request.places, strict=True)
        if place.identity not in seals or seals[place.identity] != ledger.seals.get(place.identity)
    ]
    sources, unreadable = _readable(unsealed, request, fit, ledger, seals)
    sources, batches = _with_mates(sources, request, ledger, again)
    if not sources:
        return Intake(None, batches, [], seals, unreadable)
    whole = _tolerant(_aligned(sources, request, fit, slice(None)))
    standing, replaced = arrivals.checked(replace(ledger, batches=tuple(batches)), whole, checker)
    rows = whole if is_whole else _tolerant(_aligned(sources, request, fit, request.span))
    if again:
        wanted = tuple(stretch for batch in again for stretch in batch.record)
        spans = _inverse(record.unseen(wanted, whole), whole)
        kept = [batch for batch in ledger.batches if batch not in again]
        found = arrivals.in_batches(whole, spans, 0, ledger.sizes, True) if spans else None
        return Intake(found, kept, list(again), ledger.seals)
    spans = record.unseen(tuple(each for batch in standing for each in batch.record), rows)
    seals |= arrivals.array_seals(whole) if is_whole else {}
    if not spans:
        return Intake(None, standing, replaced, seals, unreadable)
    positions = (request.position(batch.record[-1]) for batch in standing if batch.record)
    latest = max(positions, default=(-1, 0))
    n_late = sum(request.position(_first_of(rows, start)) < latest for start, _ in spans)
    found = arrivals.in_batches(rows, spans, n_late, ledger.sizes, False)
    return Intake(found, standing, replaced, seals, unreadable)


def _first(request: Request, seals: dict[str, str]) -> Intake:
    sources = open_sources(request.items, request.variable, request.rule)
    options = replace(Options(DEFAULT_SHARE), **request.options)
    rows, options = inputs.first_rows(sources, options, request.span)
    rows = _tolerant(rows)
    if not rows.shape[0]:
        raise InputError(f"{rows.name} has no rows yet, so there is nothing to monitor.")
    seals |= arrivals.array_seals(rows) if request.span == slice(None) else {}
    found = arrivals.in_batches(rows, record.unseen((), rows), 0, (), True)
    return Intake(found, seals=seals, options=options)


def _aligned(sources: Sequence[Source], request: Request, fit: Fit, span: slice) -> Rows:
    sample_axes = request.options.get("sample_axes")
    return inputs.rows_for(sources, fit, fit.options.columns, "the model", sample_axes, span)


def _tolerant(rows: Rows) -> Rows:
    if not rows.is_trackable:
        raise _not_stored(rows.name)
    return Rows([replace(part, skips_absurd=True) for part in rows.parts], rows.features)


def _not_stored(name: str) -> InputError:
    return InputError(
        f"{name} is not a file, or its server does not say when it changes, so there is no telling "
        "which rows are new. Give the path of stored data."
    )


def _readable(
    items: Sequence[Location | Source],
    request: Request,
    fit: Fit,
    ledger: Ledger,
    seals: dict[str, str],
) -> tuple[list[Source], list[str]]:
    """One bad file among several fails one run. After that it is passed over until it changes."""

    def opened(item: Location | Source) -> Source | InputError:
        try:
            [source] = open_sources(item, request.variable, request.rule, fit.layout.variable)
            _aligned([source], request, fit, slice(None))
        except InputError as error:
            if len(request.items) == 1 or isinstance(item, Source) or item.identity not in seals:
                raise
            return error
        return source

    sources, reasons = [], []
    is_remote = not all(place.local for place in request.places)
    for item, found in zip(items, transfers.each(opened, items, is_remote), strict=True):
        if isinstance(found, Source):
            sources.append(found)
            continue
        name = item.identity or ""
        seals[name] = _UNREADABLE + seals[name]
        if seals[name] == ledger.seals.get(name):
            log.warning("Still left out: %s", found)
        else:
            reasons.append(str(found))
    return sources, reasons


def _with_mates(
    sources: list[Source], request: Request, ledger: Ledger, again: Sequence[Batch]
) -> tuple[list[Source], list[Batch]]:
    """A batch is judged again as a whole, so its other files are needed too, if they are left."""
    opened, batches = {source.identity: source for source in sources}, list(ledger.batches)
    touched = set(opened)
    for i, batch in enumerate(batches):
        names = {stretch.source for stretch in batch.record}
        if batch.is_closed or not (names & touched or batch in again):
            continue
        try:
            mates = [
                open_identity(name, request.rule, request.storage_options)
                for name in names - opened.keys()
            ]
        except InputError:
            batches[i] = replace(batch, is_closed=True)
        else:
            opened |= {mate.identity: mate for mate in mates}
    in_order = sorted(opened, key=lambda name: request.position(Stretch(name or "", 0, 0, "")))
    return [opened[name] for name in in_order], batches


def _first_of(rows: Rows, start: int) -> Stretch:
    part, row = rows.locate(start)
    return Stretch(part.source.identity or "", row, row + 1, record.UNLISTED)


def _inverse(spans: Sequence[tuple[int, int]], rows: Rows) -> list[tuple[int, int]]:
    """The ranges of the other rows, each within one part."""
    cuts = np.union1d(rows.starts, np.array(spans, np.int64)).tolist()
    return [span for span in pairwise(cuts) if span not in spans]
