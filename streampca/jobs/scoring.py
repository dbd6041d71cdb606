"""The pass that writes scores and errors, shared by project, report and run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from streampca import transfers
from streampca.core import kernels
from streampca.core.blocks import ROWS, Block
from streampca.core.devices import dtype_of, to_host
from streampca.core.options import Options
from streampca.core.scoring import Scorer, in_pieces, score_dtype
from streampca.engine.by_columns import ColumnScorer
from streampca.engine.machine import Machine
from streampca.engine.partition import Partition, divide_for_output, output_cuts
from streampca.engine.plan import check_device
from streampca.engine.reduction import Reduction, Runner
from streampca.errors import InputError
from streampca.fitted import record
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.fitted.limits import Limits
from streampca.fitted.record import Record
from streampca.jobs.currency import kind_of, labels_of
from streampca.report.statistics import PROFILE_POINTS, WORST_ROWS, Gatherer, Statistics
from streampca.report.watching import Watcher
from streampca.sources.axes import Axes
from streampca.sources.rows import Rows
from streampca.storage import results
from streampca.storage.checkpoints import digest
from streampca.storage.outputs import Outputs

ERROR_ARRAYS = ("squared_error", "t2")
FLAGS = "flagged"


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
        whole = {name: kernels.join([own[name] for own, _ in parts], 0) for name in self.targets}
        statistics = reduce(_merge_statistics, (statistics for _, statistics in parts))
        return statistics, self._write(whole, start)

    def by_columns(
        self, runner: Runner, partition: Partition, cuts: np.ndarray
    ) -> tuple[Statistics | None, int]:
        """The same for all rows at once. `cuts` are where the output's chunks meet."""
        scorer = ColumnScorer(self.scorer, runner, partition, WORST_ROWS)
        values, statistics = replace(self, scorer=scorer)._piece(
            np.empty((0, 0), runner.rows.dtype), 0
        )

        def write(span: tuple[int, int]) -> int:
            return self._write({name: each[slice(*span)] for name, each in values.items()}, span[0])

        return statistics, sum(transfers.each(write, pairwise(cuts.tolist())))

    def _write(self, values: dict[str, np.ndarray], start: int) -> int:
        """Returns how many new rows got no score."""
        for name, target in self.targets.items():
            target.write(self.first + start, values[name])
        firsts = values[name].reshape(len(values[name]), -1)[:, 0]
        return int(np.isnan(firsts[max(self.held - self.first - start, 0) :]).sum())

    def _piece(self, block: Block, start: int) -> tuple[dict[str, np.ndarray], Statistics | None]:
        scorer = self.scorer
        if "t2" not in self.targets:
            return {"scores": to_host(scorer.project(block, start))}, None
        scored = scorer.score(block, start)
        values = {"squared_error": scored.errors, "t2": scorer.t2_of(scored.scores)}
        if "scores" in self.targets:
            values["scores"] = scorer.finish(scored.scores, dtype_of(block))
        shown = scorer.shown if isinstance(scorer, ColumnScorer) else block
        return values, self.gather(shown, scored, values["t2"], start)


def _merge_statistics(a: Statistics | None, b: Statistics | None) -> Statistics | None:
    return a and b and a.merge(b)


def _merge(a: tuple[Statistics | None, int], b: tuple[Statistics | None, int]) -> Any:
    return _merge_statistics(a[0], b[0]), a[1] + b[1]


def plan_scoring(
    rows: Rows,
    machine: Machine,
    k: int,
    options: Options,
    step: int | None = None,
    by_columns: bool = True,
) -> tuple[Partition, tuple[int, ...]]:
    check_device(options, machine.for_rows(rows))
    by_columns = by_columns and options.allows_column_blocks
    return divide_for_output(
        rows, machine.for_rows(rows), (k, rows.shape[1]), 8 * k, step, by_columns
    )


@dataclass(frozen=True)
class Scoring:
    """A pass that has run. Its groups count as unfinished until `finish`."""

    groups: list[results.Group]
    targets: dict[str, results.Target]
    notes: dict[str, Any]
    record: Record | None
    statistics: Statistics | None
    counts: dict[str, int]  # For a `Result`.

    def confirmed(self, checker: Checker, rows: Rows) -> Scoring:
        [held] = checker.confirmed(rows, self.record)
        return replace(self, record=held)

    def finish(self) -> None:
        stretches = self.record and [asdict(stretch) for stretch in self.record]
        notes, is_remote = self.notes | {"record": stretches}, not self.groups[0].location.local
        transfers.each(lambda group: group.finish(notes), self.groups, is_remote)

    def flag(self, limits: Limits) -> tuple[int, int, int]:
        """Write `flagged`, and count the rows past the error limit, the T² limit, and either.

        That is done from the stored errors, since `run` knows its limits only after the pass.
        """
        facts = {
            "squared_error_limit": limits.squared_error,
            "t2_limit": limits.t2,
            "confidence": limits.confidence,
        }
        self.groups[-1].describe(FLAGS, facts)
        errors = [self.targets[name] for name in ERROR_ARRAYS]
        return results.flag_above(errors, (limits.squared_error, limits.t2), self.targets[FLAGS])


def score(
    rows: Rows,
    fit: Fit,
    machine: Machine,
    outputs: Outputs,
    scores: str | None,
    errors: str | None,
    held: Record = (),
    watcher: Watcher | None = None,
) -> Scoring:
    """Write the groups named. The rows `held` are in the finished scores already."""
    model, machine = fit.model, machine.for_rows(rows)
    k, total, samples, kind = len(model.variances), rows.shape[0], rows.samples, kind_of(fit, rows)
    chunks = results.chunks_of(outputs.folder / scores, "scores")[:-1] if scores and held else None
    partition, chunk = plan_scoring(
        rows, machine, k, fit.options, int(np.prod(chunks)) if chunks else None, not watcher
    )
    held = held if chunk == chunks else ()
    kept, first, remaining = record.size(held), 0, rows
    cuts = output_cuts(rows.sample_shape, chunk)
    if held:
        # The last chunk is written again as a whole, also if only the labels are new.
        cuts = cuts[np.searchsorted(cuts, min(kept, total - 1), "right") - 1 :]
        first = int(cuts[0])
        cuts = cuts - first
        if partition.side == ROWS:
            partition = replace(partition, cuts=cuts, tasks=min(partition.tasks, len(cuts) - 1))
        remaining = rows.take([(first, kept), (kept, total)])

    listed, positions = record.listed(rows), [part.positions for part in rows.parts]
    watching = watcher and (watcher.limits, watcher.edges)
    scope = digest(kind, listed, positions, chunk, kept, watching) if listed else None
    groups = [
        results.Group(outputs.group(name), model.id, scope, outputs.folder / name if held else None)
        for name in (scores, errors)
        if name
    ]
    # Scores and errors are on the samples' map, but in other units.
    projection = samples.attrs.get("grid_mapping")
    attrs = {"grid_mapping": projection} if projection in samples.coords else {}
    scorer, components = (
        Scorer(model, fit.options, machine.placing),
        Axes((k,), ("component",), {}, True),
    )
    targets = {}
    if scores:
        dtype = score_dtype(rows.dtype)
        targets["scores"] = groups[0].array(
            "scores", samples, chunk, components, dtype, attrs=attrs
        )
    for name in ERROR_ARRAYS if errors else ():
        targets[name] = groups[-1].array(name, samples, chunk, None, np.float64, attrs=attrs)
    gather = Gatherer(scorer, total, rows.features.picture(PROFILE_POINTS).ravel(), watcher)
    work = _Work(scorer, dict(targets), gather, first, kept)
    if errors:
        targets[FLAGS] = groups[-1].array(FLAGS, samples, chunk, None, np.bool_, attrs=attrs)
    runner = Runner(remaining, machine, outputs.checkpoints(scope) if scope else None)
    with remaining.placing_errors():
        if partition.side == ROWS:
            key = " ".join(group.attempt for group in groups)
            statistics, skipped = runner.reduce(Reduction("score", work, _merge, key), partition)
        else:
            statistics, skipped = work.by_columns(runner, partition, cuts)
    if statistics is not None and not statistics.scored and watcher is None:
        raise InputError(
            f"Every row of {rows.name} is missing or has gaps, so there is nothing to report."
        )
    new = record.of(rows.take([(kept, total)]))
    counts = {"rows_scored": total - kept - skipped, "rows_skipped": skipped}
    return Scoring(
        groups,
        targets,
        notes={"kind": kind, "labels": labels_of(rows)},
        record=None if new is None else record.extended(held, new, rows),
        statistics=statistics,
        counts=counts | {"absent_chunks": rows.receipt.filled},
    )
