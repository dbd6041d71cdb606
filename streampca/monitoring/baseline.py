"""A first model, from rows of which some may be far out.

A fit of all rows would bend towards such a row, and then find it ordinary. So a sample is fitted
from its most central rows outwards, for as long as the next ones lie near. This is a forward
search (Atkinson, Riani and Cerioli, 2004).
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np

from streampca.core import kernels, prepare, threads
from streampca.core.blocks import ROWS, Block
from streampca.core.options import Options, listed
from streampca.core.scoring import Scorer
from streampca.core.solvers import Needs
from streampca.engine.machine import Machine
from streampca.engine.partition import divide
from streampca.engine.reduction import Reduction, Runner
from streampca.errors import InputError
from streampca.fitted.fit import Fit
from streampca.fitted.fitting import Fitting
from streampca.fitted.layout import Layout
from streampca.fitted.limits import CONFIDENCE, FAR, Limits, from_theory
from streampca.sources import joining
from streampca.sources.formats.arrays import from_array
from streampca.sources.rows import Rows

log = logging.getLogger("streampca")

# The sample has up to this many rows and values, but the rows for each component in any case.
_SAMPLED_ROWS, _SAMPLED_VALUES, _ROWS_PER_COMPONENT, _FEWEST_SAMPLED = 20_000, 2**22, 4, 200
# The share of rows that the search starts from. With the second, a second state of the process is
# partly inside from the start, and so comes to count as ordinary.
_CENTRAL, _NEARLY_ALL = 0.75, 0.97
_MOST_ROUNDS = 8
# Without a way to fill gaps, a feature that fewer rows have would cost more rows than it is worth.
_LEAST_PRESENCE = 0.5
# Stretches of the sample that are each judged by a model of the others.
_FOLDS = 3
# Provisional limits are this much wider, since the first rows seldom show all that is ordinary.
_MARGIN = 1.2


@dataclass(frozen=True)
class Screen:
    """A model of a sample's ordinary rows, with the limits to screen all rows by."""

    fit: Fit
    limits: Limits
    sample: np.ndarray  # Those rows, in their order.


def screen_for(rows: Rows, options: Options, machine: Machine, most_far: float | None) -> Screen:
    """If more than the share `most_far` of the rows are far out, those are taken to be meant."""
    sample = _sample(rows, options, machine)
    options = _with_usable_features(sample, options, rows)
    gaps = np.isnan(prepare.features(sample, options))
    sample = sample[~gaps.all(axis=1) if prepare.fills_gaps(options) else ~gaps.any(axis=1)]
    needed = 2 * (options.count or 1) + 4
    if len(sample) < needed:
        raise InputError(
            f"{rows.name} has {len(sample):,} usable rows to begin with, and a first model takes "
            f"{needed:,}. Wait for more, or give fewer components, or `missing='mean'` for gaps."
        )
    screen = _search(sample, options, machine, _CENTRAL)
    if most_far is not None and len(screen.sample) < (1 - most_far) * len(sample):
        screen = _search(sample, options, machine, _NEARLY_ALL)
    return replace(screen, fit=replace(screen.fit, options=options, layout=Layout.of(rows)))


def _sample(rows: Rows, options: Options, machine: Machine) -> np.ndarray:
    affordable = min(_SAMPLED_ROWS, _SAMPLED_VALUES // rows.shape[1])
    wanted = max(affordable, _ROWS_PER_COMPONENT * (options.count or 0), _FEWEST_SAMPLED)
    chunk = partial(_every_so_often, max(rows.shape[0] / wanted, 1))
    size = min(wanted, rows.shape[0]) * rows.shape[1] * rows.dtype.itemsize
    partition = divide(rows, machine, ROWS, Needs(shared=2 * size))
    if not partition.fits:
        raise partition.refusal(rows)
    parts = Runner(rows, machine).reduce(Reduction("sample", chunk, add), partition)
    return np.vstack(parts, dtype=np.result_type(rows.dtype, np.float32))


def _every_so_often(step: float, block: Block, start: int) -> tuple[np.ndarray]:
    counts = np.arange(start - 1, start + block.shape[0]) // step
    return (kernels.to_dense(block[np.flatnonzero(np.diff(counts))]),)


def _with_usable_features(sample: np.ndarray, options: Options, rows: Rows) -> Options:
    """The features are fixed from here on, so that one that comes alive later is ignored."""
    numbers = options.select(np.arange(sample.shape[1]))
    present = (~np.isnan(prepare.features(sample, options))).sum(axis=0)
    least = 0 if prepare.fills_gaps(options) else _LEAST_PRESENCE * present.max()
    patchy = numbers[(present > 0) & (present <= least)]
    if len(patchy):
        names = [
            label or str(at) for label, at in zip(rows.features.labels(patchy), patchy, strict=True)
        ]
        log.warning("Leaving out features that most rows lack: %s.", listed(names))
    is_usable = present > least
    return (
        options
        if is_usable.all() or not is_usable.any()
        else replace(options, columns=numbers[is_usable])
    )


def _search(sample: np.ndarray, options: Options, machine: Machine, share: float) -> Screen:
    distances = _distances(prepare.features(sample, options))
    is_inside = distances <= np.quantile(distances, share)
    for _ in range(_MOST_ROUNDS):
        fit = _fit(sample[is_inside], options, machine)
        errors, t2 = _judged(fit, sample)
        limits = _limits(fit, errors[is_inside], t2[is_inside], CONFIDENCE)
        is_near = limits.excess(errors, t2) <= FAR
        if (is_near == is_inside).all():
            break
        is_inside = is_near
    return Screen(fit, limits, sample[is_near])


def _distances(values: np.ndarray) -> np.ndarray:
    """From the median, with each feature in units of its middle half, or else of its range."""
    low, median, high = np.nanquantile(values, [0.25, 0.5, 0.75], axis=0)
    moved = np.abs(np.nan_to_num(values - median), dtype=np.float64)
    unit = np.where(high > low, high - low, moved.max(axis=0))
    return np.square(moved / np.where(unit > 0, unit, 1)).sum(axis=1)


def _fit(sample: np.ndarray, options: Options, machine: Machine) -> Fit:
    rows = joining.for_new_model([from_array(sample)], Options())
    count = options.count and min(options.count, len(sample))
    quick = replace(
        options, half_life=None, solver="auto", n_components=count or options.n_components
    )
    return Fitting(rows, quick).run(machine)


def _judged(fit: Fit, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scorer = Scorer(fit.model, fit.options)
    scored = scorer.score(rows)
    return scored.errors, scorer.t2_of(scored.scores)


def _limits(fit: Fit, errors: np.ndarray, t2: np.ndarray, confidence: float) -> Limits:
    theory = from_theory(fit.model, confidence)
    return Limits(
        max(theory.squared_error, float(np.nanquantile(errors, confidence))),
        max(theory.t2, float(np.nanquantile(t2, confidence))),
        confidence,
        "provisional",
    )


def held_out(fit: Fit, screen: Screen, machine: Machine) -> tuple[np.ndarray, np.ndarray]:
    """The errors and T² of stretches of the sample, each judged by a model of the others.

    Rows that were learned fit too well, and so do their neighbours in time.
    """
    sample, judged = screen.sample, []
    for span in threads.spans(len(sample), -(-len(sample) // _FOLDS)):
        others = _fit(np.delete(sample, span, axis=0), fit.options, machine)
        judged.append(_judged(others, sample[span]))
    errors, t2 = (np.concatenate(each) for each in zip(*judged, strict=True))
    return errors, t2


def provisional_limits(fit: Fit, errors: np.ndarray, t2: np.ndarray, confidence: float) -> Limits:
    limits = _limits(fit, errors, t2, confidence)
    return replace(limits, squared_error=_MARGIN * limits.squared_error, t2=_MARGIN * limits.t2)
