"""The plan of an update: which rows a fit lacks, and what must be read to add them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.options import Options
from streampca.engine.machine import Machine
from streampca.engine.reduction import Checkpoints
from streampca.errors import InputError
from streampca.fitted import copies, record
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.fitted.fitting import Fitting
from streampca.fitted.inputs import rows_for
from streampca.fitted.record import Record
from streampca.sources.opening import open_identity
from streampca.sources.part import Part
from streampca.sources.rows import Rows

log = logging.getLogger("streampca")

Spans = Sequence[tuple[int, int]]


def new_rows(fit: Fit, rows: Rows, checker: Checker) -> tuple[Fit, Spans]:
    """The fit with its record checked against `rows`, and the ranges of those that it lacks."""
    if fit.record is None or not rows.is_trackable:
        culprit = (
            "The model was fitted to data in memory, at least in part, or is a monitor's"
            if fit.record is None
            else f"{rows.name} is not a file, or its server does not say when it changes"
        )
        raise InputError(
            f"{culprit}, so there is no telling which rows are new. "
            "Use IncrementalPCA.partial_fit, or fit the model from files."
        )
    held = checker.verified(fit.record, rows)
    # Rows that were set aside and have been repaired since are new again.
    set_aside = checker.verified(fit.set_aside, rows, forget=True)
    return replace(fit, record=held, set_aside=set_aside), record.unseen(held + set_aside, rows)


@dataclass(frozen=True)
class Update:
    """How to add the `new` rows to an `earlier` fit."""

    earlier: Fit
    new: Rows
    fitting: Fitting
    checker: Checker

    def run(self, machine: Machine, checkpoints: Callable[[Any], Checkpoints] | None) -> Fit:
        fit = self.fitting.run(machine, checkpoints)
        held = (self.earlier.record or ()) + self.earlier.set_aside
        copies.check_not_copied(held, self.new, self.checker)
        return fit


def plan_update(
    earlier: Fit, rows: Rows, new: Spans, options: Options, checker: Checker, unwritten: str
) -> Update:
    """Read only the new rows if that is exact. Otherwise read all again, if they still exist."""
    added = rows.take(new)
    on_top = Update(
        earlier, added, Fitting(added, options, weights_for(earlier, added), prior=earlier), checker
    )
    if not replace(earlier, options=options).rereads:
        return on_top
    try:
        return replace(on_top, fitting=refitting(earlier, rows, new, options, checker, unwritten))
    except InputError as error:
        log.warning(
            "The model's earlier rows cannot be read again, so the new ones are added to what it "
            "kept of them, and its variances may be off by its variance_error_. %s",
            error,
        )
        return on_top


def weights_for(earlier: Fit, rows: Rows) -> np.ndarray | None:
    """New rows must have their column of weights, if the earlier ones had."""
    weights, column = rows.weights(), earlier.layout.roles.weight
    if weights is None and column is not None:
        raise InputError(
            f"The model's rows were weighted by the column {column!r}, which {rows.name} lacks. "
            "Add it, or name another with `sample_weight`."
        )
    return weights


def refitting(
    earlier: Fit, rows: Rows, new: Spans, options: Options, checker: Checker, unwritten: str
) -> Fitting:
    """The rows of the record in the order in which they came, and then the new ones."""
    added, weights = rows.take(new), earlier.sample_weights
    if earlier.is_weighted and weights is None:
        raise InputError("Their sample weights were not kept.")
    more = weights_for(earlier, added)
    if weights is not None or more is not None:
        before = np.ones(earlier.summary.n_rows) if weights is None else weights
        weights = np.concatenate([before, np.ones(added.shape[0]) if more is None else more])
    parts: list[Part] = []
    for part in [*_recorded_parts(earlier, rows, checker, unwritten), *added.parts]:
        if parts and parts[-1].source is part.source and parts[-1].stop == part.start:
            parts[-1] = replace(parts[-1], stop=part.stop)
        else:
            parts.append(part)
    return Fitting(Rows(parts, rows.features, rows.receipt), options, weights, replaces=earlier)


def _recorded_parts(fit: Fit, given: Rows, checker: Checker, unwritten: str) -> list[Part]:
    """From the sources that were given, and for the others from where the record says they are."""
    known = {part.source.identity: part for part in given.parts}
    held: Record = fit.record or ()
    offset = max(part.offset + part.n_source_rows for part in given.parts)
    others, places = [], [part.source.location for part in given.parts]
    storage_options = next((place.options for place in places if place and place.options), None)
    for identity in dict.fromkeys(s.source for s in held if s.source not in known):
        source = open_identity(identity, unwritten, storage_options, fit.layout.features)
        [part] = rows_for([source], fit, fit.options.columns, "the model").parts
        others.append(replace(part, offset=offset))
        offset += part.n_source_rows
    if others:
        checker.verified(held, Rows(others))
    known |= {part.source.identity: part for part in others}
    runs = record.runs(held)
    return [replace(known[run[0].source], start=run[0].start, stop=run[-1].stop) for run in runs]
