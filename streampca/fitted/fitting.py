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
    """Rows to fit, on their own unless an earlier fit is given."""

    rows: Rows
    options: Options
    sample_weights: np.ndarray | None = None
    prior: Fit | None = None  # Of other rows, to which these are added.
    replaces: Fit | None = None  # Of some of these rows. It lends its signs and a start.

    def plans(self, machine: Machine) -> list[Plan]:
        (n_rows, width), options = self.rows.shape, self.options
        width = options.n_selected(width)
        weights = self.sample_weights
        n_samples = n_rows if weights is None else max(n_rows, weights.sum())
        if self.prior is None and n_rows and (options.count or 0) > min(n_samples, width):
            raise too_many(options.count or 0, n_rows, width)
        prior = self.prior.summary if self.prior else None
        return plan_fit(self.rows, options, machine.for_rows(self.rows), prior)

    def run(self, machine: Machine, checkpoints: Callable[[Any], Checkpoints] | None = None) -> Fit:
        """`checkpoints(scope)` gives those that belong to this data and these options."""
        rows, options, prior = self.rows, self.options, self.prior
        earlier = prior or self.replaces
        runner, listed = Runner(rows, machine.for_rows(rows)), record.listed(rows)
        # Without a record there is no telling whether a checkpoint is of the same data.
        if checkpoints and listed:
            positions = [part.positions for part in rows.parts]
            scope = (options, listed, positions, earlier and earlier.model.id, prior is None)
            runner.checkpoints = checkpoints(scope)
        plans, summary = self.plans(machine), prior.summary if prior else None
        start = options.select(self.replaces.model.components) if self.replaces else None
        return self._fit_of(
            fitting.fit(runner, plans, options, self.sample_weights, summary, start)
        )

    def _fit_of(self, solved: fitting.Solved) -> Fit:
        """What the passes found, with the record of what they read."""
        rows, prior, earlier = self.rows, self.prior, self.prior or self.replaces
        summary, read = solved.solution.summary, record.of(rows)
        if prior is not None and prior.record is not None and read is not None:
            read = record.extended(prior.record, read, rows)
        if earlier is None:
            fit = Fit(self.options, Layout.of(rows), summary)
        else:
            layout = replace(earlier.layout, features=rows.features)
            fit = replace(earlier, options=self.options, layout=layout)
        fit = fit.with_rows(summary, read)
        fit = replace(fit, spectrum=solved.solution.spectrum, solver=solved.solver)
        if self.sample_weights is not None:
            kept = self.sample_weights.copy() if fit.rereads and read else None
            fit = replace(fit, is_weighted=True, sample_weights=kept)
        fit = fit.solved(solved.spectrum)
        return fit if earlier is None else fit.succeeding(earlier)
