"""One run of a monitor that has rows to judge: a first one, or an ordinary night."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import numpy as np

from streampca.core.options import SHAPING, Options
from streampca.core.scoring import Scorer
from streampca.engine.machine import Machine
from streampca.engine.reduction import Reduction, Runner
from streampca.errors import InputError
from streampca.fitted import copies, record
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.fitted.inputs import with_weights_loaded
from streampca.fitted.limits import CONFIDENCE, Limits, from_theory
from streampca.jobs import scoring
from streampca.jobs.report_job import write_pages
from streampca.jobs.result import Result
from streampca.jobs.settings import Settings
from streampca.monitoring import baseline, calibration, drift, flagged, gates, intake, learning
from streampca.monitoring.arrivals import Arrivals, with_size
from streampca.monitoring.folder import LATEST, Folder
from streampca.monitoring.gates import Evidence, Failure, Gates
from streampca.monitoring.intake import Intake
from streampca.monitoring.ledger import Batch, Ledger, Norm
from streampca.report import numbers
from streampca.report.watching import Watched, Watcher
from streampca.sources.binding import options_for
from streampca.storage.files import replacing
from streampca.storage.outputs import ERRORS, FLAGGED, MONITORING, SCORES, Outputs, claim
from streampca.version import __version__

MAX_FLAGGED = 0.1
# The report of many failed batches gives the reasons of the first few.
_MOST_REASONS = 12


@dataclass(frozen=True)
class _Outcome:
    """What a run has made of its rows."""

    evidence: Evidence
    scored: scoring.Scoring
    failures: list[Failure]
    summaries: dict[int, str]  # Of the batches that are learned.
    is_learned: np.ndarray  # For each row.
    norm: Norm
    notes: list[str]
    shift: float | None = None  # The drift.
    fit: Fit | None = None  # The next model, if it is not made from the present one.


@dataclass
class Run:
    request: intake.Request
    settings: Settings
    folder: Folder
    machine: Machine
    ledger: Ledger | None

    def __post_init__(self) -> None:
        settings = self.settings
        self.number = 1 if self.ledger is None else self.ledger.run + 1
        self.checker = Checker(self.machine)
        self.gates = Gates(
            MAX_FLAGGED if settings.max_flagged is None else settings.max_flagged,
            settings.max_skipped,
            settings.max_stuck,
            settings.max_drift,
            settings.max_error,
        )

    def result(self) -> Result:
        ledger = self.ledger
        fit = None if ledger is None else self.folder.model(ledger.model)
        found = intake.take(self.request, ledger, fit, self.checker, self.settings.accept)
        if found.arrivals is None:
            return self._without_rows(found)
        with self._latest() as outputs:
            if ledger is None or fit is None:
                assert found.options is not None
                outcome = self._first(found.arrivals, found.options, outputs)
            elif self.settings.accept:
                outcome = self._first(found.arrivals, self._options(ledger.norm, fit), outputs)
            else:
                fit, norm = self._as_asked(fit, ledger.norm)
                outcome = self._night(found, fit, norm, outputs)
            after, fit = self._after(found, outcome, fit)
            notes = _at_most([*found.notes, *outcome.notes])
            content = self._report(outcome, after, notes, outputs)
            written = outputs.commit()
        self.folder.keep_report(self.number)
        after = replace(after, line=_line(self.number, content, outcome, found, fit))
        self.folder.commit(after)
        counts = outcome.scored.counts | {"rows_fitted": int(outcome.is_learned.sum())}
        written += self.folder.publish(after)
        return Result.of(
            "monitor", content["rows"], fit, content, notes=notes, outputs=written, **counts
        )

    @contextmanager
    def _latest(self) -> Iterator[Outputs]:
        with claim(self.folder.place / LATEST, MONITORING, [], whole=True) as outputs:
            yield outputs

    def _options(self, norm: Norm, fit: Fit) -> Options:
        """Those given, and for the others those of earlier runs."""
        options = with_weights_loaded(replace(norm.options, **self.request.options))
        return options_for(fit.layout.features, options, "the data")

    def _as_asked(self, fit: Fit, norm: Norm) -> tuple[Fit, Norm]:
        options = self._options(norm, fit)
        differing = options.differences(norm.options)
        if shaping := [name for name in differing if name in SHAPING]:
            raise InputError(
                f"`{shaping[0]}` differs from what this monitor began with. Set it back, or "
                "monitor in a new folder."
            )
        changes = {name: getattr(options, name) for name in differing}
        if changes:
            fit = fit.recut(learning.tolerating_gaps(replace(fit.options, **changes)))
            fit = learning.with_count_fixed(fit)
        limits, confidence = fit.control_limits(), self.settings.confidence
        if "n_components" in changes:  # Errors with another number say nothing of these.
            norm, limits = replace(norm, judged=()), replace(limits, method="provisional")
        if confidence not in (None, limits.confidence):
            theory = replace(from_theory(fit.model, confidence or CONFIDENCE), method="provisional")
            limits = calibration.judged_limits(norm, fit.model, theory.confidence) or theory
        return replace(fit, limits=limits), replace(norm, options=options)

    def _first(self, arrivals: Arrivals, options: Options, outputs: Outputs) -> _Outcome:
        """The rows are screened by a model of a sample, learned, and then scored by their own."""
        rows, machine, is_accepted = arrivals.rows, self.machine, self.settings.accept
        most_far = self.gates.max_flagged if is_accepted else None
        screen = baseline.screen_for(rows, learning.tolerating_gaps(options), machine, most_far)
        watcher = Watcher(
            Scorer(screen.fit.model, screen.fit.options, machine.placing),
            screen.limits,
            arrivals.edges,
        )
        partition, _ = scoring.plan_scoring(
            rows, machine, len(screen.fit.model.variances), screen.fit.options, by_columns=False
        )
        reduction = Reduction("screen", watcher.of_block, Watched.merge)
        screened = Evidence(
            arrivals, Runner(rows, machine).reduce(reduction, partition), screen.fit, screen.limits
        )
        batches = list(range(len(arrivals.spans)))
        summaries = self._summaries(screened, batches, None)
        total = learning.merged(map(self.folder.summary, summaries.values()), screen.fit.options)
        fit = learning.with_count_fixed(learning.with_summary(screen.fit, total))
        confidence = self.settings.confidence or CONFIDENCE
        held_out = baseline.held_out(fit, screen, machine)
        limits = baseline.provisional_limits(fit, *held_out, confidence)
        fit = replace(fit, limits=limits)
        scored, evidence = self._judge(arrivals, fit, limits, outputs)
        failures = [] if is_accepted else gates.too_many_far(screened, self.gates)
        norm = Norm(self.number, options, **learning.usual_shares(screened, batches))
        norm = calibration.with_judged(norm, *held_out, confidence)
        notes = [] if failures else gates.far_rows(screened, batches)
        is_learned = screened.is_sound
        return _Outcome(evidence, scored, failures, summaries, is_learned, norm, notes, fit=fit)

    def _night(self, found: Intake, fit: Fit, norm: Norm, outputs: Outputs) -> _Outcome:
        assert found.arrivals is not None
        limits = fit.control_limits()
        scored, evidence = self._judge(found.arrivals, fit, limits, outputs)
        drifted = drift.measure(evidence, norm, self.gates)
        norm = replace(norm, means=drifted.means)
        failures = [*self._copies(found), *gates.failures(evidence, norm, self.gates)]
        failures += drifted.failures
        passed = sorted(set(range(len(found.arrivals.spans))) - {each.batch for each in failures})
        is_learned = np.zeros(len(evidence.errors), bool)
        for span in map(evidence.span, passed):
            is_learned[span] = evidence.is_sound[span]
        # Corrected rows may be much as they were when the model learned them.
        if not any(batch.is_learned for batch in found.replaced):
            errors, t2 = evidence.errors[is_learned], evidence.t2[is_learned]
            norm = calibration.with_judged(norm, errors, t2, limits.confidence)
        if norm.presence is None and passed:
            norm = replace(norm, **learning.usual_shares(evidence, passed))
        summaries = self._summaries(evidence, passed, fit)
        notes = [
            *_changed_rows(found),
            *gates.few_rows(found.arrivals, self.ledger.sizes if self.ledger else ()),
            *gates.far_rows(evidence, passed),
            *(note for batch, note in drifted.notes.items() if batch in passed),
        ]
        return _Outcome(
            evidence, scored, failures, summaries, is_learned, norm, notes, drifted.shift
        )

    def _judge(
        self, arrivals: Arrivals, fit: Fit, limits: Limits, outputs: Outputs
    ) -> tuple[scoring.Scoring, Evidence]:
        watcher = Watcher(Scorer(fit.model, fit.options), limits, arrivals.edges)
        scored = scoring.score(
            arrivals.rows, fit, self.machine, outputs, SCORES, ERRORS, watcher=watcher
        )
        assert scored.statistics is not None and scored.statistics.watched is not None
        return scored, Evidence(arrivals, scored.statistics.watched, fit, limits)

    def _copies(self, found: Intake) -> Iterator[Failure]:
        """Rows that come again under another name would count twice."""
        assert found.arrivals is not None
        learned = tuple(
            each for batch in found.standing if batch.is_learned for each in batch.record
        )
        for batch in range(len(found.arrivals.spans)):
            try:
                copies.check_not_copied(learned, found.arrivals.rows_of(batch), self.checker)
            except copies.Copied as copied:
                new, old = copied.args
                reason = f"{new} has the same rows as {old}, so they are not learned again."
                yield Failure(batch, "copied", reason)

    def _summaries(self, evidence: Evidence, batches: list[int], fit: Fit | None) -> dict[int, str]:
        return {
            batch: self.folder.keep_summary(
                learning.summary_of(evidence, batch, fit, self.machine), self.number, batch
            )
            for batch in batches
            if evidence.is_sound[evidence.span(batch)].any()
        }

    def _after(self, found: Intake, outcome: _Outcome, fit: Fit | None) -> tuple[Ledger, Fit]:
        """The ledger and the model with this run's batches. Only the ledger is yet to be stored."""
        arrivals, norm = outcome.evidence.arrivals, outcome.norm
        before = self.ledger or Ledger(0, 0, (), norm)
        replaces_rows = outcome.fit is None and any(map(before.is_in_model, found.replaced))
        learns = bool(outcome.summaries) or replaces_rows
        failed = [
            *("unreadable" for _ in found.unreadable),
            *(each.gate for each in outcome.failures),
        ]
        reasons = [*found.unreadable, *(each.reason for each in outcome.failures)]
        after = replace(
            before,
            run=self.number,
            norm=norm,
            batches=self._in_order(found.standing, self._batches(outcome)),
            steps=before.stepped(replaces_rows) if learns and self.ledger else before.steps,
            sizes=before.sizes if found.replaced else with_size(before.sizes, arrivals.n_on_time),
            seals=found.seals,
            failed=tuple(dict.fromkeys(failed)),
            reasons=_at_most(list(dict.fromkeys(reasons))),
        )
        if outcome.fit is not None or fit is None:
            fit = outcome.fit
        elif learns:
            is_in_order = not (replaces_rows or (fit.options.half_life and any(arrivals.are_late)))
            more = map(self.folder.summary, outcome.summaries.values())
            total = (
                learning.merged(chain([fit.summary], more), fit.options)
                if is_in_order
                else learning.rebuilt(after, self.folder, fit.options)
            )
            fit = learning.with_summary(fit, total)
        assert fit is not None
        if limits := calibration.judged_limits(norm, fit.model, fit.control_limits().confidence):
            fit = replace(fit, limits=limits)
            after = replace(
                after, norm=replace(norm, baseline=norm.baseline or drift.baseline_of(fit))
            )
        if learns or norm.options.differences(before.norm.options):
            self.folder.keep_model(fit, self.number)
            after = replace(after, model=self.number).with_model_id(fit.model.id)
        return learning.compacted(after, self.folder, fit.options), fit

    def _batches(self, outcome: _Outcome) -> list[Batch]:
        """With their records, once the sources are known to hold what was read."""
        arrivals = outcome.evidence.arrivals
        numbers = range(len(arrivals.spans))
        read = [record.of(arrivals.rows_of(batch)) for batch in numbers]
        return [
            Batch(
                held or (),
                self.number,
                tuple(dict.fromkeys(each.gate for each in outcome.failures if each.batch == batch)),
                batch in outcome.summaries,
                outcome.summaries.get(batch),
            )
            for batch, held in zip(
                numbers, self.checker.confirmed(arrivals.rows, *read), strict=True
            )
        ]

    def _in_order(self, standing: list[Batch], new: list[Batch]) -> tuple[Batch, ...]:
        """Each new batch goes before those whose rows come after its own."""
        batches = list(standing)
        for batch in new:
            own, at = self.request.position(batch.record[0]), len(batches)
            while (
                at
                and batches[at - 1].record
                and self.request.position(batches[at - 1].record[0]) > own
            ):
                at -= 1
            batches.insert(at, batch)
        return tuple(batches)

    def _report(
        self, outcome: _Outcome, after: Ledger, notes: Sequence[str], outputs: Outputs
    ) -> dict[str, Any]:
        evidence, scored = outcome.evidence, outcome.scored
        fit, limits, rows = evidence.fit, evidence.limits, evidence.arrivals.rows
        assert scored.statistics is not None
        counts, is_first = scored.flag(limits), outcome.fit is not None
        content = numbers.build(fit, rows, scored.statistics, limits, counts, {}, is_first)
        verdict = {"failed": list(after.failed), "reasons": list(after.reasons)}
        content["gates"] = asdict(self.gates) | verdict
        content["notes"] = list(notes)
        content["rows_learned"] = int(outcome.is_learned.sum())
        with replacing(outputs.file(FLAGGED)) as file:
            flagged.write(file, evidence, outcome.is_learned)
        write_pages(content, fit, outputs)
        scored.finish()
        return content

    def _without_rows(self, found: Intake) -> Result:
        """What was found of the files is kept, so that they are not looked at again."""
        ledger = self.ledger
        assert ledger is not None
        after = replace(ledger, batches=tuple(found.standing), seals=found.seals)
        if found.replaced:  # They have been cut off. Their seals must not vouch for them.
            bad = {name: seal for name, seal in found.seals.items() if intake.is_bad(seal)}
            after = replace(ledger, seals=bad)
        if not found.unreadable:
            if (after.batches, after.seals) != (ledger.batches, ledger.seals):
                self.folder.commit(after)
            return as_it_stands(after, self.folder, found.notes, ())
        failed, reasons = ("unreadable",), _at_most(found.unreadable)
        line = line_without_rows(
            self.number, found.notes, passed=False, failed_gates=failed, reasons=reasons
        )
        after = replace(after, run=self.number, line=line, failed=failed, reasons=reasons)
        self.folder.commit(after)
        return as_it_stands(after, self.folder, found.notes, self.folder.publish(after))


def as_it_stands(
    ledger: Ledger, folder: Folder, notes: Sequence[str], written: tuple[str, ...]
) -> Result:
    """With the last run's verdict, since a retry must not turn a failed gate green."""
    verdict = {"failed_gates": ledger.failed, "reasons": ledger.reasons, "notes": _at_most(notes)}
    return Result.of("monitor", 0, folder.model(ledger.model), outputs=written, **verdict)


def _changed_rows(found: Intake) -> list[str]:
    n_rows = sum(record.size(batch.record) for batch in found.replaced)
    note = f"{n_rows:,} rows have changed, and were judged again in place of the old."
    return [note] if n_rows else []


def line_without_rows(run: int, notes: Sequence[str], **facts: Any) -> str:
    """For history.jsonl."""
    counts = dict.fromkeys(("rows", "skipped_rows", "flagged_rows", "rows_learned"), 0)
    verdict = {"passed": True, "failed_gates": [], "reasons": [], "notes": _at_most(notes)}
    return json.dumps(_stamp(run) | counts | verdict | facts)


def _at_most(reasons: Sequence[str]) -> tuple[str, ...]:
    more = len(reasons) - _MOST_REASONS
    return (*reasons[:_MOST_REASONS], f"And {more:,} more.") if more > 1 else tuple(reasons)


def _stamp(run: int) -> dict[str, Any]:
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return {"streampca": __version__, "run": run, "created": created}


def _line(run: int, report: dict[str, Any], outcome: _Outcome, found: Intake, fit: Fit) -> str:
    """For history.jsonl."""
    rows = outcome.evidence.arrivals.rows
    first, last = rows.samples.times([0, rows.shape[0] - 1]) or (None, None)
    facts = {
        **{
            key: report[key]
            for key in ("source", "rows", "skipped_rows", "flagged_rows", "rows_learned")
        },
        "passed": not report["gates"]["failed"],
        "failed_gates": report["gates"]["failed"],
        "reasons": report["gates"]["reasons"],
        "notes": report["notes"],
        "is_baseline": outcome.fit is not None,
        "rows_judged_again": sum(record.size(batch.record) for batch in found.replaced),
        "first_time": first,
        "last_time": last,
        "mean_error": report["reconstruction_error"]["mean"],
        "drift": outcome.shift,
        "limits": report["limits"],
        "max_flagged": report["gates"]["max_flagged"],
        "max_drift": report["gates"]["max_drift"],
        "model_id": fit.model.id,
    }
    return json.dumps(_stamp(run) | facts)
