"""The pass that writes scores and errors, shared by project, report and run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from streampca.core.blocks import Block, joined
from streampca.core.model import Model
from streampca.core.products import in_pieces
from streampca.core.scoring import Scorer, score_dtype
from streampca.engine.machine import Machine
from streampca.engine.partition import Partition, divide_for_output
from streampca.engine.reduction import Runner
from streampca.errors import InputError
from streampca.fitted import record
from streampca.fitted.checking import Checker
from streampca.fitted.limits import Limits
from streampca.fitted.record import Record, Stretch
from streampca.location import Location
from streampca.report.statistics import PROFILE_POINTS, Gatherer, Statistics
from streampca.sources import joining
from streampca.sources.axes import Axes, Coordinate
from streampca.sources.notes import notes_at
from streampca.sources.opening import open_sources
from streampca.sources.rows import Rows
from streampca.storage import results
from streampca.storage.archive import Kind
from streampca.storage.checkpoints import digest
from streampca.storage.outputs import Outputs

ERROR_ARRAYS = ("squared_error", "t2")
# Outputs store a digest of these fields of their labels.
_LABELS = (
    Kind.of("Axes", Axes, "shape dims coords named"),
    Kind.of("Coordinate", Coordinate, "dims values attrs"),
)
_ROWS_COMPARED = 16
# How far scores may differ, as a share of the largest, if they come from blocks of other sizes.
_SCORE_ROUNDING = 1e-4


@dataclass(frozen=True)
class _Work:
    """Scores a block and writes it. It returns the statistics, and how many rows got no score."""

    scorer: Scorer
    targets: dict[str, results.Target]
    gather: Gatherer
    first: int  # The row of the output at which the pass begins.
    held: int  # The rows before this one were in the output already.

    def __call__(self, block: Block, start: int) -> tuple[Statistics | None, int]:
        parts = in_pieces(self._piece, self.scorer.model.components.shape, block, start)
        for name, target in self.targets.items():
            whole = joined([values[name] for values, _ in parts], 0)
            target.write(self.first + start, whole)
        new = whole.reshape(len(whole), -1)[max(self.held - self.first - start, 0) :, 0]
        statistics = reduce(_merge_statistics, (statistics for _, statistics in parts))
        return statistics, int(np.isnan(new).sum())

    def _piece(self, block: Block, start: int) -> tuple[dict[str, np.ndarray], Statistics | None]:
        scorer = self.scorer
        if "t2" not in self.targets:
            return {"scores": scorer.project(block, start)}, None
        scored = scorer.score(block, start)
        values = {"squared_error": scored.errors, "t2": scorer.t2_of(scored.scores)}
        if "scores" in self.targets:
            values["scores"] = scorer.finish(scored.scores, block.dtype)
        return values, self.gather(block, scored, values["t2"], start)


def _merge_statistics(a: Statistics | None, b: Statistics | None) -> Statistics | None:
    return a and b and a.merge(b)


def _merge(a: tuple[Statistics | None, int], b: tuple[Statistics | None, int]) -> Any:
    return _merge_statistics(a[0], b[0]), a[1] + b[1]


def plan_scoring(
    rows: Rows, machine: Machine, k: int, step: int | None = None
) -> tuple[Partition, tuple[int, ...]]:
    return divide_for_output(rows, machine, (k, rows.shape[1]), 8 * k, step)


def _kind(model: Model, rows: Rows) -> str:
    """All that must be the same for new rows to belong in an existing output."""
    samples = rows.samples
    layout = (samples.dims, samples.shape[1:], sorted(samples.coords), score_dtype(rows.dtype).name)
    return digest(model.id, model.missing, layout)


def _labels(rows: Rows) -> str:
    return digest(rows.samples, kinds=_LABELS)


def held_in(location: Location, array: str, model: Model, rows: Rows, checker: Checker) -> Record:
    """The first of `rows`, as far as a finished output holds them for this model."""
    state = notes_at(location) or {}
    if (
        state.get("kind") != _kind(model, rows)
        or array not in state["members"]
        or not results.is_whole(location)
    ):
        return ()
    held = tuple(Stretch(**each | {"opening": ()}) for each in state["record"] or ())
    if not held or not rows.is_trackable or not record.is_prefix(held, rows):
        return ()
    checked = checker.verified(held, rows, forget=True)
    return checked if len(checked) == len(held) else ()


def agrees_with(location: Location, model: Model, rows: Rows) -> bool:
    """For rows without a record: whether an output has as many scores, and the same first ones."""
    if (notes_at(location) or {}).get("kind") != _kind(model, rows):
        return False
    stored = open_scores(location.url, model, slice(None))
    count = min(rows.shape[0], _ROWS_COMPARED)
    if stored.shape[0] != rows.shape[0]:
        return False
    with rows.placing_errors():
        expected = Scorer(model).project(rows.read(0, 0, count))
    slack = _SCORE_ROUNDING * np.abs(np.nan_to_num(expected)).max()
    return np.allclose(stored.read(0, 0, count), expected, rtol=0, atol=slack, equal_nan=True)


def is_current(location: Location, held: Record, rows: Rows) -> bool:
    """Whether an output that holds these rows lacks neither a row nor a label."""
    if record.size(held) < rows.shape[0]:
        return False
    labels = (notes_at(location) or {})["labels"]
    return labels == _labels(rows)


@dataclass(frozen=True)
class Scoring:
    """A pass that has run. Its groups count as unfinished until `finish`."""

    groups: list[results.Group]
    notes: dict[str, Any]
    record: Record | None
    statistics: Statistics | None
    counts: dict[str, int]  # For a `Result`.

    def confirmed(self, checker: Checker, rows: Rows) -> Scoring:
        [held] = checker.confirmed(rows, self.record)
        return replace(self, record=held)

    def finish(self) -> None:
        stretches = self.record and [asdict(stretch) for stretch in self.record]
        for group in self.groups:
            group.finish(self.notes | {"record": stretches})

    def flagged(self, limits: Limits) -> tuple[int, int, int]:
        """Rows past the error limit, past the T² limit, and past either.

        They are counted from the stored errors, since `run` knows its limits only after the pass.
        """
        arrays = [self.groups[-1].group[name] for name in ERROR_ARRAYS]
        return results.count_above(arrays, (limits.squared_error, limits.t2))


def score(
    rows: Rows,
    model: Model,
    machine: Machine,
    outputs: Outputs,
    scores: str | None,
    errors: str | None,
    held: Record = (),
) -> Scoring:
    """Write the groups named. The rows `held` are in the finished scores already."""
    k, total, samples, kind = len(model.variances), rows.shape[0], rows.samples, _kind(model, rows)
    chunks = results.chunks_of(outputs.folder / scores, "scores")[:-1] if scores and held else None
    partition, chunk = plan_scoring(rows, machine, k, int(np.prod(chunks)) if chunks else None)
    held = held if chunk == chunks else ()
    kept, first, todo = record.size(held), 0, rows
    if held:
        # The last chunk is written again as a whole, also if only the labels are new.
        cuts = partition.cuts[np.searchsorted(partition.cuts, min(kept, total - 1), "right") - 1 :]
        first = int(cuts[0])
        partition = replace(partition, cuts=cuts - first, tasks=min(partition.tasks, len(cuts) - 1))
        todo = rows.take([(first, kept), (kept, total)])

    listed, positions = record.listed(rows), [part.positions for part in rows.parts]
    scope = digest(kind, listed, positions, chunk, kept) if listed else None
    groups = [
        results.Group(outputs.group(name), model.id, scope, outputs.folder / name if held else None)
        for name in (scores, errors)
        if name
    ]
    # Scores and errors are on the samples' map, but in other units.
    projection = samples.attrs.get("grid_mapping")
    attrs = {"grid_mapping": projection} if projection in samples.coords else {}
    scorer, components = Scorer(model), Axes((k,), ("component",), {}, True)
    targets = {}
    if scores:
        dtype = score_dtype(rows.dtype)
        targets["scores"] = groups[0].array(
            "scores", samples, chunk, components, dtype, attrs=attrs
        )
    for name in ERROR_ARRAYS if errors else ():
        targets[name] = groups[-1].array(name, samples, chunk, None, np.float64, attrs=attrs)
    gather = Gatherer(scorer, total, rows.features.picture(PROFILE_POINTS).ravel())
    work = _Work(scorer, targets, gather, first, kept)
    runner = Runner(todo, machine, outputs.checkpoints(scope) if scope else None)
    with todo.placing_errors():
        key = " ".join(group.attempt for group in groups)
        statistics, skipped = runner.fold(partition, work, _merge, label="score", key=key)
    if errors and not statistics.scored:
        raise InputError(
            f"Every row of {rows.name} is missing or has gaps, so there is nothing to report."
        )
    new = record.of(rows.take([(kept, total)]))
    counts = {"rows_scored": total - kept - skipped, "rows_skipped": skipped}
    return Scoring(
        groups,
        notes={"kind": kind, "labels": _labels(rows)},
        record=None if new is None else record.extended(held, new, rows),
        statistics=statistics,
        counts=counts | {"absent_chunks": rows.receipt.filled},
    )


def open_scores(path: Any, model: Model, span: slice) -> Rows:
    """Scores as rows, if they can be this model's."""
    source, *others = open_sources(path)
    if others:
        raise InputError(f"{source.name} is one of {len(others) + 1:,} files. Give one of scores.")
    if source.model_id not in (None, model.id):
        raise InputError(
            f"{source.name} was made by model {source.model_id}, not by this one ({model.id}). "
            "Give that model, or project the data again."
        )
    if source.shape[-1] != len(model.variances):
        raise InputError(
            f"{source.name} has {source.shape[-1]:,} values a row, but the model has "
            f"{len(model.variances):,} components. Give scores that this model made."
        )
    rows = joining.for_new_model([source], tuple(range(len(source.shape) - 1)))
    return joining.snapshot_of(rows, span)
