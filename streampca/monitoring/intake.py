"""Opening what a run has to look at, and no more: a night's work must not grow with the nights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from streampca import transfers
from streampca.core.options import DEFAULT_SHARE, Options
from streampca.engine.machine import Machine
from streampca.errors import InputError
from streampca.fitted import inputs, record
from streampca.fitted.checking import Checker, read_all
from streampca.fitted.fit import Fit
from streampca.fitted.record import Stretch
from streampca.location import Location
from streampca.monitoring import arrivals, moves
from streampca.monitoring.arrivals import Arrivals
from streampca.monitoring.ledger import Batch, Ledger
from streampca.sources.annotations import Roles
from streampca.sources.base import Source
from streampca.sources.failures import Unreadable
from streampca.sources.opening import Sources, open_identity, open_sources
from streampca.sources.part import Part
from streampca.sources.paths import files_of, is_path
from streampca.sources.roles import with_roles
from streampca.sources.rows import Rows

# Put before the seal of a file that could not be read, so that it is tried again.
_UNREADABLE = "unreadable "


@dataclass(frozen=True)
class Request:
    """The data, as the user has named it."""

    source: Any
    options: Mapping[str, Any]  # Of the model, as far as they were given.
    variable: Any
    roles: Roles
    unwritten: str
    storage_options: Mapping[str, Any] | None
    span: slice
    is_wary: bool = False  # Whether to read new files through first, to find any that are damaged.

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

    def rank(self, name: str) -> int:
        """A source's place among those named, or -1 if it no longer is."""
        while name and name not in self._ranks:  # An array's name follows its file's.
            name = name.rpartition("/")[0]
        return self._ranks.get(name, -1)

    def position(self, stretch: Stretch) -> tuple[int, int]:
        """Its place in the order of the rows."""
        return self.rank(stretch.source), stretch.start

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
    notes: list[str] = field(default_factory=list)
    options: Options | None = None  # Bound, for a first run.


def take(
    request: Request, ledger: Ledger | None, fit: Fit | None, checker: Checker, accept: bool = False
) -> Intake:
    """The new and the corrected rows; or, to `accept` them, only those that failed last."""
    is_whole = request.span == slice(None)
    seals = arrivals.file_seals(request.places) if is_whole else {}
    known = ledger.seals if ledger else {}
    unsealed = [
        item
        for item, place in zip(request.items, request.places, strict=True)
        if place.identity not in seals or seals[place.identity] != known.get(place.identity)
    ]
    sources, errors = opened(unsealed, request, ledger, fit, checker.machine)
    found = Intake(None, seals=seals)
    # One bad file among several fails one run. After that it is passed over until it changes.
    for name, error in errors.items():
        if name not in seals or (ledger is None and not sources):
            raise error
        seals[name] = _UNREADABLE + seals[name]
        if seals[name] == known.get(name):
            found.notes.append(f"Still left out: {error}")
        else:
            found.unreadable.append(str(error))
    if ledger is None or fit is None:
        return _first(found, sources, request)
    ledger = _after_move(ledger, sources, request, fit, checker)
    if accept:
        return _failed_last(sources, request, ledger, fit)
    return _new(found, sources, request, ledger, fit, checker)


def _first(found: Intake, sources: list[Source], request: Request) -> Intake:
    options = replace(Options(DEFAULT_SHARE), **request.options)
    rows, options = inputs.first_rows(sources, options, request.span)
    _check_stored(rows)
    if not rows.shape[0]:
        raise InputError(f"{rows.name} has no rows yet, so there is nothing to monitor.")
    seals = found.seals | (arrivals.array_seals(rows) if request.span == slice(None) else {})
    batched = arrivals.in_batches(rows, record.unseen((), rows), 0, (), True)
    return replace(found, arrivals=batched, seals=seals, options=options)


def _new(
    found: Intake,
    sources: list[Source],
    request: Request,
    ledger: Ledger,
    fit: Fit,
    checker: Checker,
) -> Intake:
    sources, batches = _with_mates(sources, request, ledger, fit, ())
    if not sources:
        return replace(found, standing=batches)
    whole = rows = _aligned(sources, request, fit)
    standing, replaced = arrivals.checked(replace(ledger, batches=tuple(batches)), whole, checker)
    found = replace(found, standing=standing, replaced=replaced)
    if request.span == slice(None):
        found = replace(found, seals=found.seals | arrivals.array_seals(whole))
    else:
        rows = _aligned(sources, request, fit, request.span)
    spans = record.unseen(tuple(each for batch in standing for each in batch.record), rows)
    if not spans:
        return found
    positions = (request.position(batch.record[-1]) for batch in standing if batch.record)
    latest = max(positions, default=(-1, 0))
    n_late = sum(request.position(_first_of(rows, start)) < latest for start, _ in spans)
    return replace(found, arrivals=arrivals.in_batches(rows, spans, n_late, ledger.sizes, False))


def _failed_last(sources: list[Source], request: Request, ledger: Ledger, fit: Fit) -> Intake:
    failed = ledger.last_failures()
    sources, _ = _with_mates(sources, request, ledger, fit, failed)
    wanted = tuple(stretch for batch in failed for stretch in batch.record)
    rows = _aligned(sources, request, fit) if sources else None
    spans = _inverse(record.unseen(wanted, rows), rows) if rows is not None else []
    if rows is None or not spans:
        raise InputError("The rows that failed are gone, so they cannot be the new baseline.")
    kept = list(ledger.batches[: -len(failed)])
    return Intake(
        arrivals.in_batches(rows, spans, 0, ledger.sizes, True), kept, failed, ledger.seals
    )


def _after_move(
    ledger: Ledger, sources: list[Source], request: Request, fit: Fit, checker: Checker
) -> Ledger:
    """With the data's new paths, if the last rows that were judged have turned up elsewhere."""
    last = next((batch.record[-1] for batch in reversed(ledger.batches) if batch.record), None)
    if last is None or request.rank(last.source) >= 0:
        return ledger
    heir = moves.heir_of(last.source, sources, request.storage_options)
    if heir is None:
        return ledger
    [part] = _aligned([heir], request, fit).parts
    if last.stop > part.n_source_rows or not checker.finds(last, part):
        return ledger
    return moves.followed(ledger, last.source, heir.identity or "", lambda n: request.rank(n) >= 0)


def _aligned(
    sources: Sequence[Source], request: Request, fit: Fit, span: slice = slice(None)
) -> Rows:
    sample_axes = request.options.get("sample_axes")
    rows = inputs.rows_for(sources, fit, fit.options.columns, "the model", sample_axes, span)
    _check_stored(rows)
    return rows


def _check_stored(rows: Rows) -> None:
    if not rows.is_trackable:
        raise _not_stored(rows.name)


def _not_stored(name: str) -> InputError:
    return InputError(
        f"{name} is not a file, or its server does not say when it changes, so there is no telling "
        "which rows are new. Give the path of stored data."
    )


def opened(
    items: Sequence[Location | Source],
    request: Request,
    ledger: Ledger | None,
    fit: Fit | None,
    machine: Machine,
) -> tuple[list[Source], dict[str, InputError]]:
    """The sources that can be read and suit the model, and by its identity why another does not."""

    def one(item: Location | Source) -> Source | InputError:
        try:
            usual = fit.layout.variable if fit else None
            [source] = open_sources(item, request.variable, request.rule, usual)
            [source] = with_roles([replace(source, is_lenient=True)], request.roles)
            if fit is not None:
                _aligned([source], request, fit)
        except InputError as error:
            if len(request.items) == 1:
                raise
            return error
        return source

    sources, errors = [], {}
    is_remote = not all(place.local for place in request.places)
    for item, found in zip(items, transfers.each(one, items, is_remote), strict=True):
        name = item.identity or ""
        was_bad = ledger is not None and is_bad(ledger.seals.get(name, ""))
        if isinstance(found, Source) and (was_bad or request.is_wary):
            found = _read_through(found, request, machine)
        if isinstance(found, Source):
            sources.append(found)
        else:
            errors[name] = found
    return sources, errors


def is_bad(seal: str) -> bool:
    return seal.startswith(_UNREADABLE)


def _read_through(source: Source, request: Request, machine: Machine) -> Source | InputError:
    """A file that opens may still be damaged in the middle."""
    try:
        read_all(Rows([Part.of(source, request.options.get("sample_axes", 0))]), machine)
    except Unreadable as error:
        return error
    return source


def _with_mates(
    sources: list[Source], request: Request, ledger: Ledger, fit: Fit, again: Sequence[Batch]
) -> tuple[list[Source], list[Batch]]:
    """A batch is judged again as a whole, so its other files are needed too, if they are left."""
    found, batches = {source.identity or "": source for source in sources}, list(ledger.batches)
    touched = set(found)
    for i, batch in enumerate(batches):
        names = {stretch.source for stretch in batch.record}
        if batch.is_closed or not (names & touched or batch in again):
            continue
        try:
            found |= {name: _mate(name, request, fit) for name in names - found.keys()}
        except InputError:
            batches[i] = replace(batch, is_closed=True)
    return [found[name] for name in sorted(found, key=request.rank)], batches


def _mate(name: str, request: Request, fit: Fit) -> Source:
    source = replace(
        open_identity(name, request.rule, request.storage_options, fit.layout.features),
        is_lenient=True,
    )
    [source] = with_roles([source], request.roles)
    _aligned([source], request, fit)
    return source


def _first_of(rows: Rows, start: int) -> Stretch:
    part, row = rows.locate(start)
    return Stretch(part.source.identity or "", row, row + 1, record.UNLISTED)


def _inverse(spans: Sequence[tuple[int, int]], rows: Rows) -> list[tuple[int, int]]:
    """The ranges of the other rows, each within one part."""
    cuts = np.union1d(rows.starts, np.array(spans, np.int64)).tolist()
    return [span for span in pairwise(cuts) if span not in spans]
