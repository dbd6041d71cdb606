"""The settings of jobs, beyond the estimator's options, and which job takes which."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, fields
from typing import Any

from streampca.core.options import (
    UNWRITTEN,
    Options,
    between,
    check_choices,
    listed,
    option,
    refuse,
)
from streampca.errors import InputError


@dataclass(frozen=True)
class Settings:
    """What to read, where to run, and when to raise an alarm."""

    variable: str | None = option(None, "The array to use, where a source holds several.")
    unwritten: str = option("error", "What rows without a stored chunk mean.", UNWRITTEN)
    rows: Any = option(None, "Use only rows START:STOP, counted over all sources.")
    workers: int | None = option(None, "Threads to use, at most. By default, all cores.")
    scheduler: str | None = option(None, "The address of a dask.distributed scheduler.")
    dry_run: bool = option(False, "Print the plan, and read and write nothing.")
    confidence: float | None = option(None, "The share of ordinary rows within each limit (0.99).")
    max_error: float | None = option(None, "Exit with code 3 if the mean squared error is higher.")
    max_flagged: float | None = option(
        None, "Exit with code 3 if a larger share of rows is flagged."
    )
    new_only: bool = option(False, "Report only the rows that the model has not seen.")
    set_aside: bool = option(False, "Record the new rows as seen without learning from them.")

    def __post_init__(self) -> None:
        check_choices(self)
        if self.confidence is not None and not between(self.confidence, 0, 1):
            refuse(self, "confidence", "a share between 0 and 1")
        if self.max_error not in (None, 0) and not between(self.max_error, 0, math.inf):
            refuse(self, "max_error", "a number from 0")
        if self.max_flagged not in (None, 0, 1) and not between(self.max_flagged, 0, 1):
            refuse(self, "max_flagged", "a share from 0 to 1")
        for name in ("variable", "scheduler"):
            if not isinstance(getattr(self, name), str | None):
                refuse(self, name, "text")
        _ = self.span

    @property
    def span(self) -> slice:
        """`rows` as a slice. It may be one already, a pair, or text."""
        rows = self.rows
        if isinstance(rows, str) and (
            match := re.fullmatch(r"(-?\d+)?:(-?\d+)?", rows.replace("_", ""))
        ):
            rows = [int(end) if end else None for end in match.groups()]
        if isinstance(rows, list | tuple) and len(rows) == 2:
            rows = slice(*rows)
        if rows is not None and not (
            isinstance(rows, slice)
            and rows.step in (None, 1)
            and all(end is None or hasattr(end, "__index__") for end in (rows.start, rows.stop))
        ):
            refuse(self, "rows", "START:STOP")
        return slice(None) if rows is None else rows


FIELDS = {entry.name: entry for entry in (*fields(Options), *fields(Settings))}

_OPTIONS = tuple(entry.name for entry in fields(Options))
_READING = ("variable", "unwritten", "rows")
_RUNNING = ("workers", "scheduler", "dry_run")
_SCORING = ("sample_axes", "missing", "memory", *_READING, *_RUNNING)
_GATES = ("confidence", "max_error", "max_flagged")
TAKES = {
    "run": (*_OPTIONS, *_READING, *_RUNNING, *_GATES),
    "fit": (*_OPTIONS, *_READING, *_RUNNING, "confidence"),
    "update": (*_OPTIONS, *_READING, *_RUNNING, "set_aside"),
    "merge": ("n_components", "whiten", "memory", "confidence"),
    "project": _SCORING,
    "reconstruct": ("memory", "rows", *_RUNNING),
    "report": (*_SCORING, *_GATES, "new_only"),
    "info": ("sample_axes", "variable"),
    "demo": (),
}


def split(job: str, given: dict[str, Any]) -> tuple[dict[str, Any], Settings]:
    """The estimator's options among a job's keywords, checked, and the settings."""
    if unknown := [name for name in given if name not in TAKES[job]]:
        raise InputError(
            f"{job} does not take {listed(unknown)}. It takes {', '.join(TAKES[job])}."
        )
    options = {name: value for name, value in given.items() if name in _OPTIONS}
    Options(**options)
    return options, Settings(
        **{name: value for name, value in given.items() if name not in options}
    )
