"""The forms in which a summary holds its centred scatter `S = sum(w * outer(x - m, x - m))`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core.linalg import EPS, matrix_root, row_spectrum, triangle, with_outer


@dataclass(frozen=True)
class Scatter:
    """`S` itself: the `covariance` solver."""

    matrix: np.ndarray

    def plus(self, decay: float, other: Scatter, row: np.ndarray) -> Scatter:
        """`decay * S + S_other + outer(row, row)`, as in every form."""
        return Scatter(with_outer(other.matrix, row, row, self.matrix, decay))

    def reordered(self, order: np.ndarray) -> Scatter:
        return Scatter(self.matrix[np.ix_(order, order)])

    def as_factor(self) -> tuple[Factor, np.ndarray]:
        """The same scatter as a factor, and the rounding that the conversion adds."""
        rows, error = matrix_root(self.matrix)
        return Factor(rows, None, np.zeros(len(self.matrix))), error


@dataclass(frozen=True)
class Factor:
    """Rows `B` with `B.T @ B = S`: the `svd` solver, which never squares the spectrum.

    With a `rank`, only that many directions are kept, and `0 <= S - B.T @ B <= diag(dropped)`
    in the order of positive semidefinite matrices. That holds for any merge tree.
    """

    rows: np.ndarray
    rank: int | None
    dropped: np.ndarray

    def plus(self, decay: float, other: Factor, row: np.ndarray) -> Factor:
        ranks = [rank for rank in (self.rank, other.rank) if rank is not None]
        earlier = self.rows if decay == 1 else np.sqrt(decay) * self.rows
        rows = np.vstack([earlier, other.rows, row])
        return Factor(rows, min(ranks, default=None), decay * self.dropped + other.dropped)

    def compact(self, scaling: np.ndarray, varying: np.ndarray) -> Factor:
        """Fold surplus rows away. Truncation keeps what matters most under `scaling`."""
        height, width = self.rows.shape
        if self.rank is None or self.rank >= width:
            return Factor(triangle(self.rows), self.rank, self.dropped) if height > width else self
        if height <= 2 * self.rank:
            return self
        scaled = self.rows if (scaling == 1).all() else self.rows * scaling
        squares, left, slack = row_spectrum(scaled, self.rank + 1)
        lost = squares[self.rank] + slack[self.rank] if len(squares) > self.rank else 0.0
        # A column that is constant so far lost nothing, whatever its scaling becomes later.
        live = (scaling > 0) & varying
        dropped = np.divide(lost, scaling**2, out=np.zeros(width), where=live)
        return Factor(left[: self.rank] @ self.rows, self.rank, self.dropped + dropped)

    def reordered(self, order: np.ndarray) -> Factor:
        return Factor(self.rows[:, order], self.rank, self.dropped[order])

    def as_scatter(self) -> tuple[Scatter, np.ndarray]:
        """The same scatter as a matrix, and the rounding that the conversion adds."""
        matrix = self.rows.T @ self.rows
        return Scatter(matrix), 100 * EPS * matrix.diagonal()


@dataclass(frozen=True)
class Product:
    """`probe @ S` for a few probe rows: one pass of the `krylov` solver."""

    probe: np.ndarray
    values: np.ndarray

    def plus(self, decay: float, other: Product, row: np.ndarray) -> Product:
        left = self.probe @ row.astype(self.probe.dtype, copy=False)
        return Product(self.probe, with_outer(other.values, left, row, self.values, decay))


@dataclass(frozen=True)
class Spectrum:
    """The leading eigenpairs of the scaled scatter. It can be cut shorter, but not merged."""

    squares: np.ndarray  # (m,) squared singular values, descending; m >= k
    vectors: np.ndarray  # (k, features) orthonormal rows
    errors: np.ndarray  # (k,) how far each of `squares` may be off


Form = Scatter | Factor | Product | Spectrum
