"""Whether scores or errors that exist are current: of this model, and of these rows."""

from __future__ import annotations

import numpy as np

from streampca.core.devices import to_host
from streampca.core.scoring import Scorer, score_dtype
from streampca.fitted import record
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.fitted.inputs import open_scores
from streampca.fitted.record import Record, Stretch
from streampca.location import Location
from streampca.sources.axes import Axes, Coordinate
from streampca.sources.notes import notes_at
from streampca.sources.rows import Rows
from streampca.storage import results
from streampca.storage.archive import Kind, Kinds
from streampca.storage.checkpoints import digest

# Outputs store a digest of these fields of their labels.
_LABELS = (
    Kind.of("Axes", Axes, "shape dims coords named"),
    Kind.of("Coordinate", Coordinate, "dims values attrs"),
)
_ROWS_COMPARED = 16
# How far scores may differ, as a share of the largest, if they come from blocks of other sizes.
_SCORE_ROUNDING = 1e-4


def kind_of(fit: Fit, rows: Rows) -> str:
    """All that must be the same for new rows to belong in an existing output."""
    samples = rows.samples
    layout = (samples.dims, samples.shape[1:], sorted(samples.coords), score_dtype(rows.dtype).name)
    codes = fit.options.missing_values or ()
    return digest(fit.model.id, fit.options.missing, layout, *codes)


def labels_of(rows: Rows) -> str:
    return digest(rows.samples, kinds=Kinds(_LABELS))


def held_in(location: Location, array: str, fit: Fit, rows: Rows, checker: Checker) -> Record:
    """The first of `rows`, as far as a finished output holds them for this model."""
    state = notes_at(location) or {}
    if (
        state.get("kind") != kind_of(fit, rows)
        or array not in state["members"]
        or not results.is_whole(location)
    ):
        return ()
    held = tuple(Stretch(**each | {"opening": ()}) for each in state["record"] or ())
    if not held or not rows.is_trackable or not record.is_prefix(held, rows):
        return ()
    checked = checker.verified(held, rows, forget=True)
    return checked if len(checked) == len(held) else ()


def agrees_with(location: Location, fit: Fit, rows: Rows) -> bool:
    """For rows without a record: whether an output has as many scores, and the same first ones."""
    if (notes_at(location) or {}).get("kind") != kind_of(fit, rows):
        return False
    stored = open_scores(location, fit.model, slice(None))
    count = min(rows.shape[0], _ROWS_COMPARED)
    if stored.shape[0] != rows.shape[0]:
        return False
    with rows.placing_errors():
        expected = Scorer(fit.model, fit.options).project(to_host(rows.read(0, 0, count)))
    slack = _SCORE_ROUNDING * np.abs(np.nan_to_num(expected)).max()
    return np.allclose(stored.read(0, 0, count), expected, rtol=0, atol=slack, equal_nan=True)


def is_current(location: Location, held: Record, rows: Rows) -> bool:
    """Whether an output that holds these rows lacks neither a row nor a label."""
    if record.size(held) < rows.shape[0]:
        return False
    labels = (notes_at(location) or {})["labels"]
    return labels == labels_of(rows)
