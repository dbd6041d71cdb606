"""The pass that writes scores and errors, shared by project, report and run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from streampca.core.blocks import Block, joined
from streampca.core.limits import Limits
from streampca.core.model import Model
from streampca.core.products import in_pieces
from streampca.core.scoring import Scorer, score_dtype
from streampca.core.statistics import PROFILE_POINTS, Gatherer, Statistics
from streampca.engine.division import Pass, divide_for_output
from streampca.engine.graph import Runner
from streampca.engine.machine import Machine
from streampca.errors import InputError
from streampca.location import Location
from streampca.sources.axes import Axes
from streampca.sources.notes import notes_at
from streampca.sources.opening import open_source
from streampca.sources.rows import Rows
from streampca.storage import record, results
from streampca.storage.checkpoints import digest
from streampca.storage.outputs import Outputs

ERROR_ARRAYS = ("squared_error", "t2")


@dataclass(frozen=True)
class _Work:
    scorer: Scorer
    targets: dict[str, results.Target]
    gather: Gatherer

    def __call__(self, block: Block, start: int) -> Statistics | None:
        parts = in_pieces(self._piece, self.scorer.model.components.shape, block, start)
        for name, target in self.targets.items():
            target.write(start, joined([values[name] for values, _ in parts], 0))
        return reduce(_merge, (statistics for _, statistics in parts))

    def _piece(self, block: Block, start: int) -> tuple[dict[str, np.ndarray], Statistics | None]:
        scorer = self.scorer
        if "t2" not in self.targets:
            return {"scores": scorer.project(block, start)}, None
        scored = scorer.score(block, start)
        values = {"squared_error": scored.errors, "t2": scorer.t2_of(scored.scores)}
        if "scores" in self.targets:
            values["scores"] = scorer.finish(scored.scores, block.dtype)
        return values, self.gather(block, scored, values["t2"], start)


def _merge(a: Statistics | None, b: Statistics | None) -> Statistics | None:
    return a and b and a.merge(b)


def plan_scoring(
    rows: Rows, machine: Machine, k: int, step: int | None = None
) -> tuple[Pass, tuple[int, ...]]:
    return divide_for_output(rows, machine, (k, rows.shape[1]), 8 * k, step)


def _kind(model: Model, rows: Rows) -> str:
    """All that must be the same for new rows to belong in an existing output."""
    samples = rows.samples
    layout = (samples.dims, samples.shape[1:], sorted(samples.coords), score_dtype(rows.dtype).name)
    return digest(model.id, model.missing, layout)


def rows_held(location: Location, array: str, model: Model, rows: Rows) -> int:
    """How many of the first rows a finished output already holds for this model."""
    state = notes_at(location) or {}
    if (
        state.get("kind") != _kind(model, rows)
        or array not in state["members"]
        or not results.is_whole(location)
    ):
        return 0
    held = tuple(record.Stretch(**stretch) for stretch in state["record"] or ())
    if not held or not record.is_trackable(rows) or not record.is_prefix(held, rows):
        return 0
    if len(record.verified(held, rows, forget=True)) < len(held):
        return 0
    # Appending rewrites the coordinates, so changed ones need only the last row redone.
    relabelled = record.size(held) == rows.shape[0] and state["labels"] != digest(rows.samples)
    return record.size(held) - relabelled


@dataclass(frozen=True)
class Scoring:
    """A pass that has run. Its groups count as unfinished until `finish`."""

    groups: list[results.Group]
    notes: dict[str, Any]
    statistics: Statistics | None

    def finish(self) -> None:
        for group in self.groups:
            group.finish(self.notes)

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
    held: int = 0,
) -> Scoring:
    """Write the groups named. The first `held` rows are in the finished scores already."""
    k, samples = len(model.variances), rows.samples
    chunks = results.chunks_of(outputs.folder / scores, "scores")[:-1] if scores and held else None
    division, chunk = plan_scoring(rows, machine, k, int(np.prod(chunks)) if chunks else None)
    if extend := chunk == chunks:
        cuts = division.cuts[np.searchsorted(division.cuts, held, "right") - 1 :]
        division = replace(division, cuts=cuts, tasks=min(division.tasks, len(cuts) - 1))

    witness = record.Witness.of(rows)
    kind = _kind(model, rows)
    scope = digest(kind, witness.record, chunk, extend and held) if witness else None
    groups = [
        results.Group(
            outputs.group(name), model.id, scope, outputs.folder / name if extend else None
        )
        for name in (scores, errors)
        if name
    ]
    scorer, components = Scorer(model), Axes((k,), ("component",), {}, True)
    targets = {}
    if scores:
        targets["scores"] = groups[0].array(
            "scores", samples, chunk, components, score_dtype(rows.dtype)
        )
    for name in ERROR_ARRAYS if errors else ():
        targets[name] = groups[-1].array(name, samples, chunk, None, np.float64)
    gather = Gatherer(scorer, rows.shape[0], rows.features.picture(PROFILE_POINTS).ravel())
    work = _Work(scorer, targets, gather)
    checkpoints = outputs.checkpoints(scope) if scope else None
    runner = Runner(
        rows,
        machine,
        checkpoints,
        witness=witness if witness and witness.watched and not extend else None,
    )
    with rows.placing_errors():
        key = " ".join(group.attempt for group in groups)
        statistics = runner.fold(division, work, _merge, label="score", key=key)
    if errors and not statistics.scored:
        raise InputError(
            f"Every row of {rows.name} is missing or has gaps, so there is nothing to report."
        )
    seen = witness and [asdict(stretch) for stretch in witness.finish(rows, runner.witnessed)]
    return Scoring(groups, {"kind": kind, "labels": digest(samples), "record": seen}, statistics)


def open_scores(path: Any, model: Model, span: slice) -> Rows:
    """Scores as rows, if they can be this model's."""
    source = open_source(path)
    group = getattr(source, "group", None)
    if group is not None and (theirs := group.attrs.get("model_id", model.id)) != model.id:
        raise InputError(
            f"{source.name} was made by model {theirs}, not by this one ({model.id}). "
            "Give that model, or project the data again."
        )
    if source.shape[-1] != len(model.variances):
        raise InputError(
            f"{source.name} has {source.shape[-1]:,} values a row, but the model has "
            f"{len(model.variances):,} components. Give scores that this model made."
        )
    return Rows.of([source], tuple(range(len(source.shape) - 1)), span)
