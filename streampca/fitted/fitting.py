"""Reading rows that can be read again into a fit: a new one, or on top of an earlier one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.counting import too_many
from streampca.core.options import Options
from streampca.engine import fitting
from streampca.engine.machine import Machine
from streampca.engine.plan import Plan, plan_fit
from streampca.engine.reduction import Checkpoints, Runner
from streampca.fitted import record
from streampca.fitted.fit import Fit
from streampca.fitted.layout import Layout
from streampca.sources.rows import Rows


@dataclass(frozen=True)
class Fitting:
    """Rows to fit: on their own, on top of a `prior`, or again with more, after a `forerunner`."""

    rows: Rows
    options: Options
    sample_weights: np.ndarray | None = None
    prior: Fit | None = None
    forerunner: Fit | None = None

    def plans(self, machine: Machine) -> list[Plan]:
        (n_rows, width), options = self.rows.shape, self.options
        width = width if options.columns is None else len(options.columns)
        n_samples = (
            n_rows if self.sample_weights is None else max(n_rows, self.sample_weights.sum())
        )
        if self.prior is None and n_rows and (options.count or 0) > min(n_samples, width):
            raise too_many(options.count or 0, n_rows, width)
        prior = self.prior.summary if self.prior else None
        return plan_fit(self.rows, options, machine.for_rows(self.rows), prior)

    def run(self, machine: Machine, checkpoints: Callable[[Any], Checkpoints] | None = None) -> Fit:
        """`checkpoints(scope)` gives those that belong to this data and these options."""
        rows, options, prior, earlier = (
            self.rows,
            self.options,
            self.prior,
            self.prior or self.forerunner,
        )
        runner, listed = Runner(rows, machine.for_rows(rows)), record.listed(rows)
        # Without a record there is no telling whether a checkpoint is of the same data.
        if checkpoints and listed:
            positions = [part.positions for part in rows.parts]
            scope = (options, listed, positions, earlier and earlier.model.id, prior is None)
            runner.checkpoints = checkpoints(scope)
        start = options.select(self.forerunner.model.components) if self.forerunner else None
        solved = fitting.fit(
            runner,
            self.plans(machine),
            options,
            self.sample_weights,
            prior.summary if prior else None,
            start,
        )

        summary, known, read = solved.solution.summary, solved.solution.spectrum, record.of(rows)
        if earlier is None:
            fit = Fit(options, Layout.of(rows), summary)
        else:
            fit = replace(
                earlier, options=options, layout=replace(earlier.layout, features=rows.features)
            )
        if prior is not None and prior.record is not None and read is not None:
            read = record.extended(prior.record, read, rows)
        fit = replace(fit.with_rows(summary, read), spectrum=known, solver=solved.solver)
        if self.sample_weights is not None:
            kept = self.sample_weights.copy() if fit.rereads and read else None
            fit = replace(fit, is_weighted=True, sample_weights=kept)
        fit = fit.solved(solved.spectrum)
        return fit if earlier is None else fit.succeeding(earlier)
