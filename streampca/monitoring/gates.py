"""Why a batch may fail. Each failure says what happened, when, and which features are to blame."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streampca.core.options import listed
from streampca.fitted.fit import Fit
from streampca.fitted.limits import FAR, Limits
from streampca.monitoring.arrivals import Arrivals
from streampca.monitoring.ledger import Norm
from streampca.report.verdict import number, percent
from streampca.report.watching import Tally, Watched

# In a batch of few rows, flagged ones fail it only if chance gives as many less often than this.
_BY_CHANCE = 1e-3
# A feature is dead, or a night short, with under this share of the usual values.
_OF_THE_USUAL = 0.5
# A feature that changes in this share of rows is frozen if it lacks some of its changes. Others,
# such as rain, may rest for hours, and must lack all of at least the second number.
_ALWAYS_CHANGING, _CHANGES_EXPECTED = 0.9, 50
# "Some" is over this share of them, this many times its usual repeats, and this many at least.
_MISSED_SHARE, _MISSED_PER_REPEAT, _FEWEST_MISSED = 0.1, 5, 8
# Features are named if they have this share of the first one's blame, up to the second number.
_COMPARABLE_BLAME, _NAMED = 1 / 3, 3


@dataclass(frozen=True)
class Gates:
    """The most that a batch may have. Each is named as its setting."""

    max_flagged: float
    max_skipped: float
    max_stuck: int
    max_drift: float
    max_error: float | None


@dataclass(frozen=True)
class Failure:
    batch: int
    gate: str
    reason: str


@dataclass(frozen=True)
class Evidence:
    """Some new rows as a model has seen them."""

    arrivals: Arrivals
    watched: Watched
    fit: Fit
    limits: Limits

    @cached_property
    def errors(self) -> np.ndarray:
        return np.concatenate(self.watched.errors)

    @cached_property
    def t2(self) -> np.ndarray:
        return np.concatenate(self.watched.t2)

    @cached_property
    def excess(self) -> np.ndarray:
        return self.limits.excess(self.errors, self.t2)

    @cached_property
    def is_sound(self) -> np.ndarray:
        """True for rows that have values, and are not far out."""
        return self.excess <= FAR

    def span(self, batch: int) -> slice:
        return slice(*self.arrivals.spans[batch])

    def tally(self, batch: int) -> Tally:
        return self.watched.tallies[str(batch)]

    def mean(self, batch: int) -> np.ndarray | None:
        n_sound = np.count_nonzero(self.excess[self.span(batch)] <= FAR)
        return self.tally(batch).sums / n_sound if n_sound else None

    def when(self, first: int, last: int) -> str:
        """These rows in the user's terms: by their times, or else by their numbers."""
        rows = self.arrivals.rows
        (part, row), (last_part, last_row) = rows.locate(first), rows.locate(last)
        name, last_name = part.source.name, last_part.source.name
        if times := rows.samples.times([first, last]):
            if first == last:
                return f"at {times[0]} in {name}"
            files = name if name == last_name else f"{name} to {last_name}"
            return f"from {times[0]} to {times[1]} in {files}"
        if first == last:
            return f"in row {row:,} of {name}"
        if name == last_name:
            return f"in rows {row:,} to {last_row:,} of {name}"
        return f"from row {row:,} of {name} to row {last_row:,} of {last_name}"

    def during(self, batch: int) -> str:
        start, stop = self.arrivals.spans[batch]
        return self.when(start, stop - 1)

    def names(self, features: np.ndarray) -> list[str]:
        """Of some of the features in use."""
        numbers = np.flatnonzero(self.fit.model.mask)[features]
        axes = self.fit.layout.features
        labels = axes.labels(numbers) if axes.names is None else axes.names[numbers].tolist()
        return [label or f"feature {at}" for label, at in zip(labels, numbers, strict=True)]

    def to_blame(self, blame: np.ndarray) -> str:
        order = np.argsort(-blame, kind="stable")[:_NAMED]
        order = order[blame[order] >= _COMPARABLE_BLAME * blame.max()]
        return f"Most to blame: {listed(self.names(order))}."


def failures(evidence: Evidence, norm: Norm, gates: Gates) -> list[Failure]:
    """Those of each batch on its own."""
    found = []
    for batch in range(len(evidence.arrivals.spans)):
        reasons = [
            *(("max_stuck", reason) for reason in _stuck(evidence, batch, norm, gates)),
            ("max_skipped", _skipped(evidence, batch, gates)),
            ("max_flagged", _flagged(evidence, evidence.span(batch), [batch], gates)),
            ("max_error", _mean_error(evidence, batch, gates)),
        ]
        found += [Failure(batch, gate, reason) for gate, reason in reasons if reason]
    return found + list(_across_seams(evidence, {each.batch for each in found}, gates))


def too_many_far(evidence: Evidence, gates: Gates) -> list[Failure]:
    """For a first run. So many may be a fault, or a second state that the model should know."""
    is_far = evidence.excess > FAR
    share = is_far.sum() / max(np.count_nonzero(~np.isnan(evidence.excess)), 1)
    if share <= gates.max_flagged:
        return []
    batches = range(len(evidence.arrivals.spans))
    blame = np.sum([evidence.tally(batch).blame for batch in batches], axis=0)
    reason = (
        f"{percent(share)} of the first rows lie far from the others and were not learned, "
        f"{evidence.when(*np.flatnonzero(is_far)[[0, -1]])}. {evidence.to_blame(blame)}"
    )
    return [Failure(batch, "max_flagged", reason) for batch in batches]


def far_rows(evidence: Evidence, passed: Sequence[int]) -> list[str]:
    """A note on those in batches that passed. They do the model no harm, so no gate is theirs."""
    is_far = np.zeros(len(evidence.excess), bool)
    for span in map(evidence.span, passed):
        is_far[span] = evidence.excess[span] > FAR
    if not is_far.any():
        return []
    prime_suspects = np.concatenate(evidence.watched.suspects)[:, 0]
    blame = np.bincount(prime_suspects[is_far[evidence.excess > 1]])
    count = "1 row is" if is_far.sum() == 1 else f"{is_far.sum():,} rows are"
    when = evidence.when(*np.flatnonzero(is_far)[[0, -1]])
    return [f"{count} far out and not learned, {when}. {evidence.to_blame(blame)}"]


def few_rows(arrivals: Arrivals, sizes: Sequence[int]) -> list[str]:
    """A note on a short night. Runs need not be evenly spaced, so that is no failure."""
    usual = statistics.median_low(sizes) if len(sizes) > 1 else 0
    if not 0 < arrivals.n_on_time < _OF_THE_USUAL * usual:
        return []
    return [f"Only {arrivals.n_on_time:,} new rows have come, where {usual:,} are usual."]


def _flagged(evidence: Evidence, span: slice, batches: list[int], gates: Gates) -> str | None:
    from scipy.special import bdtrc

    excess = evidence.excess[span]
    flagged, n_scored = np.flatnonzero(excess > 1), np.count_nonzero(~np.isnan(excess))
    if len(flagged) <= gates.max_flagged * n_scored:
        return None
    chance = 1 - evidence.limits.confidence**2
    may_be_chance = bdtrc(len(flagged) - 1, n_scored, chance) > _BY_CHANCE
    if may_be_chance and gates.max_flagged > chance and not (excess > FAR).any():
        return None
    first, last = span.start + _densest(excess > 1, len(flagged) / n_scored)
    blame = np.sum([evidence.tally(batch).blame for batch in batches], axis=0)
    return (
        f"{percent(len(flagged) / n_scored)} of {n_scored:,} rows are flagged, over the "
        f"{percent(gates.max_flagged)} allowed, mostly {evidence.when(first, last)}. "
        + evidence.to_blame(blame)
    )


def _densest(marks: np.ndarray, share: float) -> np.ndarray:
    """The first and the last of the rows in which marks most exceed half their overall share."""
    running = np.append(0, np.cumsum(marks - share / 2))
    last = int(np.argmax(running - np.minimum.accumulate(running)))
    return np.array([np.argmin(running[:last]), last - 1])


def _across_seams(evidence: Evidence, failed: set[int], gates: Gates) -> Iterator[Failure]:
    """Batches are only a guess at the nights, so a short fault may lie partly in each of two."""
    spans, night = evidence.arrivals.spans, evidence.arrivals.night
    for batch in range(1, len(spans)):
        (start, _), (_, stop) = spans[batch - 1 : batch + 1]
        if failed & {batch - 1, batch} or stop - start <= night:
            continue
        running = np.append(0, np.cumsum(evidence.excess[start:stop] > 1))
        first = start + int(np.argmax(running[night:] - running[:-night]))
        if reason := _flagged(evidence, slice(first, first + night), [batch - 1, batch], gates):
            yield from (Failure(each, "max_flagged", reason) for each in (batch - 1, batch))


def _mean_error(evidence: Evidence, batch: int, gates: Gates) -> str | None:
    errors = evidence.errors[evidence.span(batch)]
    errors = errors[~np.isnan(errors)]
    if gates.max_error is None or not len(errors) or errors.mean() <= gates.max_error:
        return None
    blame = evidence.tally(batch).blame
    return (
        f"The mean error is {number(float(errors.mean()))}, over the {number(gates.max_error)} "
        f"allowed, {evidence.during(batch)}. {evidence.to_blame(blame) if blame.any() else ''}"
    ).strip()


def _skipped(evidence: Evidence, batch: int, gates: Gates) -> str | None:
    span = evidence.span(batch)
    is_skipped = np.isnan(evidence.errors[span])
    if is_skipped.mean() <= gates.max_skipped:
        return None
    present = evidence.tally(batch).present
    lacking = present.max() - present
    first, last = span.start + np.flatnonzero(is_skipped)[[0, -1]]
    return (
        f"{is_skipped.sum():,} of {len(is_skipped):,} rows are skipped for missing values, over "
        f"the {percent(gates.max_skipped)} allowed, {evidence.when(first, last)}. "
        + (evidence.to_blame(lacking) if lacking.any() else "They lack every feature.")
    )


def _stuck(evidence: Evidence, batch: int, norm: Norm, gates: Gates) -> list[str]:
    tally, span, fit = evidence.tally(batch), evidence.span(batch), evidence.fit
    presence = 1.0 if norm.presence is None else norm.presence
    # Rows that lack everything are for the gate on skipped rows.
    expected = presence * min(tally.present.max() / np.max(presence), span.stop - span.start)
    is_dead = (tally.present < _OF_THE_USUAL * expected) & (expected >= _FEWEST_MISSED)

    liveliness = norm.liveliness
    if liveliness is None:  # All that is known is whether it has ever changed.
        liveliness = 0.5 * (fit.summary.diagonal > 0)[fit.summary.seen]
    expected = liveliness * tally.pairs
    missed = expected - tally.changes
    allowed = np.maximum(_MISSED_SHARE, _MISSED_PER_REPEAT * (1 - liveliness)) * expected
    is_frozen = (liveliness >= _ALWAYS_CHANGING) & (missed > allowed) & (missed >= _FEWEST_MISSED)
    is_frozen |= (tally.changes == 0) & (expected >= _CHANGES_EXPECTED)
    if np.count_nonzero(is_dead | is_frozen) <= gates.max_stuck:
        return []
    states = ((is_dead, "dead, with most values missing"), (is_frozen, "frozen at one value"))
    return [
        f"{which.sum():,} of {len(which):,} features {'is' if which.sum() == 1 else 'are'} "
        f"{state}, {evidence.during(batch)}: "
        f"{listed(evidence.names(np.flatnonzero(which)), _NAMED)}."
        for which, state in states
        if which.any()
    ]
