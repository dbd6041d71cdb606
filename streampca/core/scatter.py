"""The form of the `covariance` solver: the d x d scatter matrix itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core import linalg
from streampca.core.factor import Factor
from streampca.core.form import Form, Spectrum, Wanted
from streampca.core.leading import leading_eigenpairs


@dataclass(frozen=True)
class Scatter(Form):
    matrix: np.ndarray
    solver = "covariance"

    def plus(self, decay: float, other: Scatter, row: np.ndarray) -> Scatter:
        return Scatter(linalg.with_outer(other.matrix, row, row, self.matrix, decay))

    def zero(self) -> Scatter:
        return Scatter(np.zeros_like(self.matrix))

    def eigenpairs(
        self, live: np.ndarray, scaling: np.ndarray, mean_row: np.ndarray | None, wanted: Wanted
    ) -> Spectrum:
        matrix = self.matrix if live.all() else self.matrix[np.ix_(live, live)]
        if (scaling != 1).any():
            matrix = matrix * scaling
            matrix *= scaling[:, None]
        if mean_row is not None:
            matrix = matrix + np.outer(mean_row, mean_row)
        if wanted.known and (leading := leading_eigenpairs(matrix, wanted.known)):
            return leading
        eigenvalues, vectors = linalg.eigen(matrix, wanted.count)
        errors = np.full(len(vectors), linalg.EIGEN_ERROR * eigenvalues[0])
        return Spectrum(eigenvalues, vectors, errors)

    def reordered(self, order: np.ndarray) -> Scatter:
        return Scatter(self.matrix[np.ix_(order, order)])

    def as_factor(self) -> tuple[Form, np.ndarray]:
        rows, rounding = linalg.matrix_root(self.matrix)
        return Factor.of(rows), rounding

    def as_matrix(self) -> np.ndarray:
        return self.matrix
