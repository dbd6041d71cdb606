"""The form of the `svd` solver, and of wide models: rows whose Gram matrix is the scatter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from streampca.core import kernels, linalg
from streampca.core.blocks import rows_in
from streampca.core.devices import Array, like, take, to_host
from streampca.core.form import Form, Spectrum, Wanted

# Under this many rows, an SVD costs too little to be worth avoiding.
_SMALL = 200


@dataclass(frozen=True)
class Factor(Form):
    """Rows `B` with `B.T @ B = S`.

    With a `rank`, only that many directions are kept, and `0 <= S - B.T @ B <= diag(dropped)`
    in the order of positive semidefinite matrices. That holds for any merge tree. Both sides of
    it are widened by `diag(uncertain)`, if the factor began as leading components.
    """

    rows: Array
    rank: int | None
    dropped: np.ndarray
    uncertain: np.ndarray | float
    solver = "svd"

    @classmethod
    def of(cls, rows: Array, rank: int | None = None) -> Factor:
        return cls(rows, rank, np.zeros(rows.shape[1]), 0.0)

    def plus(self, decay: float, other: Factor, row: np.ndarray) -> Factor:
        ranks = [rank for rank in (self.rank, other.rank) if rank is not None]
        earlier = self.rows if decay == 1 else float(np.sqrt(decay)) * self.rows
        return Factor(
            kernels.join([earlier, other.rows, row[None]], 0),
            min(ranks, default=None),
            decay * self.dropped + other.dropped,
            decay * self.uncertain + other.uncertain,
        )

    def zero(self) -> Factor:
        return Factor.of(self.rows[:0, :], self.rank)

    def compact(self, scaling: Callable[[], np.ndarray], varying: np.ndarray) -> Factor:
        """Fold surplus rows away. Truncation keeps what matters most under `scaling`."""
        n_rows, width = self.rows.shape
        if self.rank is None or self.rank >= width:
            return replace(self, rows=linalg.triangle(self.rows)) if n_rows > width else self
        if n_rows <= 2 * self.rank:
            return self
        factors = scaling()
        scaled = self.rows if (factors == 1).all() else self.rows * like(factors, self.rows)
        eigenvalues, left, errors = linalg.row_spectrum(scaled, self.rank + 1)
        lost = eigenvalues[self.rank] + errors[self.rank] if len(eigenvalues) > self.rank else 0.0
        dropped = self.dropped + unscaled(lost, factors, varying)
        return replace(self, rows=rows_in(left, slice(self.rank)) @ self.rows, dropped=dropped)

    def eigenpairs(
        self, live: np.ndarray, scaling: np.ndarray, mean_row: np.ndarray | None, wanted: Wanted
    ) -> Spectrum:
        count = wanted.count
        rows = self.rows if live.all() else take(self.rows, live, 1)
        if (scaling != 1).any():
            rows = rows * like(scaling, rows)
        if mean_row is not None:
            rows = kernels.join([rows, mean_row[None]], 0)
        # The Gram matrix is much faster, but seldom resolves the lower half of a factor's spectrum.
        n_rows, width = rows.shape
        if width < 2 * n_rows and (n_rows < _SMALL or count(np.ones(n_rows)) > n_rows // 2):
            _, values, right = linalg.svd(rows)
            k = count(values**2)
            return Spectrum(
                values**2, to_host(rows_in(right, slice(k))), linalg.singular_error(values**2)[:k]
            )
        eigenvalues, left, errors = linalg.row_spectrum(rows, count)
        vectors = to_host(linalg.orthonormal(left @ rows))
        return Spectrum(eigenvalues, vectors, errors[: len(vectors)])

    def reordered(self, order: np.ndarray) -> Factor:
        uncertain = np.broadcast_to(self.uncertain, len(order))[order]
        return Factor(take(self.rows, order, 1), self.rank, self.dropped[order], uncertain)

    def as_factor(self) -> tuple[Form, float]:
        return self, 0.0

    def as_matrix(self) -> Array | None:
        return None if self.is_truncated else self.rows.T @ self.rows

    @property
    def max_rank(self) -> int | None:
        return self.rank

    @property
    def is_truncated(self) -> bool:
        return bool(self.dropped.any() or np.any(self.uncertain))

    def truncation_error(self, scaling: np.ndarray, unexplained: float) -> float:
        """No single eigenvalue can have lost more than all that is `unexplained`."""
        dropped, uncertain = ((each * scaling**2).max() for each in (self.dropped, self.uncertain))
        return float(min(dropped, unexplained + uncertain) + uncertain)


def unscaled(eigenvalue: float, scaling: np.ndarray, varying: np.ndarray) -> np.ndarray:
    """A bound in the space that is fitted, as one for each column in its own units.

    A column that is constant so far has lost nothing, whatever its scaling becomes later.
    """
    live = (scaling > 0) & varying
    return np.divide(eigenvalue, scaling**2, out=np.zeros(len(scaling)), where=live)
