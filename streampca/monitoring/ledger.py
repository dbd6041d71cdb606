"""What a monitor knows besides its model: every batch that it has judged, and what is usual."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np

from streampca.core.model import Model
from streampca.core.options import Options
from streampca.fitted.record import Record
from streampca.report.statistics import Histogram

#: Runs that can be reverted, each with the model from before it.
STEPS_KEPT = 7


@dataclass(frozen=True)
class Batch:
    """About a night's rows, which pass or fail together."""

    record: Record
    run: int  # That judged it.
    failed: tuple[str, ...] = ()  # Gates.
    is_learned: bool = False
    # The name of its own summary. With one for each batch, a correction can replace just that one,
    # even after retention has deleted the rows of others.
    summary: str | None = None
    is_closed: bool = False  # Its rows are gone, so they are not looked at again.


@dataclass(frozen=True)
class Baseline:
    """What drift is measured from."""

    model: Model
    residual_deviations: np.ndarray  # Of the features in use, in the space that is fitted.


@dataclass(frozen=True)
class Norm:
    """What is usual for the data. `accept` begins a new one."""

    first_run: int  # Only batches from this run on are in the model.
    options: Options  # As the user gave them. The model's fix the features and their number.
    baseline: Baseline | None = None  # None as long as the limits are provisional.
    # For each feature in use: the share of rows that have it, and in which it changes.
    presence: np.ndarray | None = None
    liveliness: np.ndarray | None = None
    # Of the latest runs and batches, the oldest first.
    judged: tuple[tuple[Histogram, Histogram], ...] = ()  # Squared errors and T².
    means: tuple[np.ndarray, ...] = ()


@dataclass(frozen=True)
class Step:
    """How things stood before a run that learned."""

    run: int
    model: int  # The number of the run that made it.
    norm: Norm
    is_outdated: bool  # Whether some rows of that model have been corrected since.


@dataclass(frozen=True)
class Ledger:
    run: int  # The number of the last one.
    model: int  # The number of the run that made the present one.
    model_ids: tuple[str, ...]  # Of the present one, last, and of the one before.
    norm: Norm
    batches: tuple[Batch, ...] = ()  # In the order of their rows.
    steps: tuple[Step, ...] = ()
    sizes: tuple[int, ...] = ()  # The new rows of the latest runs.
    # For each file, its version; for each Zarr array, its rows in whole chunks and their listing.
    # While a source matches its seal, the batches under it need no look.
    seals: dict[str, str] = field(default_factory=dict)
    # The last run's line of the history, and its verdict, which a retry gives again.
    line: str | None = None
    failed: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()

    @property
    def last_line(self) -> dict[str, Any]:
        return json.loads(self.line or "{}")

    @property
    def is_after_revert(self) -> bool:
        return "reverted_run" in self.last_line

    def is_in_model(self, batch: Batch) -> bool:
        return batch.is_learned and batch.run >= self.norm.first_run

    def last_failures(self) -> list[Batch]:
        """The batches that have failed since one last passed."""
        return list(takewhile(lambda batch: batch.failed, reversed(self.batches)))[::-1]

    def with_model_id(self, model_id: str) -> Ledger:
        return replace(self, model_ids=(*self.model_ids[-1:], model_id))

    def stepped(self, replaced_rows: bool) -> tuple[Step, ...]:
        """The steps, once the next run has changed the model."""
        steps = (*self.steps, Step(self.run + 1, self.model, self.norm, False))[-STEPS_KEPT:]
        return tuple(replace(step, is_outdated=True) for step in steps) if replaced_rows else steps

    def reverted(self) -> Ledger:
        """Without what the last step learned. Its rows stay on record, so they are not new."""
        *steps, step = self.steps
        batches = tuple(
            replace(batch, is_learned=False, summary=None) if batch.run == step.run else batch
            for batch in self.batches
        )
        return replace(
            self, norm=step.norm, batches=batches, steps=tuple(steps), failed=(), reasons=()
        )
