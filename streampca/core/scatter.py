"""The form of the `covariance` solver: the d x d scatter matrix itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core import linalg
from streampca.core.devices import Array, namespace, take, to_host
from streampca.core.factor import Factor
from streampca.core.form import Form, Spectrum, Wanted
from streampca.core.leading import leading_eigenpairs


@dataclass(frozen=True)
class Scatter(Form):
    matrix: Array
    solver = "covariance"

    def plus(self, decay: float, other: Scatter, row: np.ndarray) -> Scatter:
        return Scatter(linalg.with_outer(other.matrix, row, row, self.matrix, decay))

    def zero(self) -> Scatter:
        return Scatter(namespace(self.matrix).zeros_like(self.matrix))

    def eigenpairs(
        self, live: np.ndarray, scaling: np.ndarray, mean_row: np.ndarray | None, wanted: Wanted
    ) -> Spectrum:
        matrix = self.matrix if live.all() else self.reordered(np.flatnonzero(live)).matrix
        if (scaling != 1).any():
            matrix = linalg.scaled(matrix, scaling, scaling)
        if mean_row is not None:
            matrix = linalg.with_outer(matrix, mean_row, mean_row)
        if wanted.known and (leading := leading_eigenpairs(matrix, wanted.known)):
            return leading
        eigenvalues, vectors = linalg.eigen(matrix, wanted.count)
        errors = np.full(vectors.shape[0], linalg.EIGEN_ERROR * eigenvalues[0])
        return Spectrum(eigenvalues, to_host(vectors), errors)

    def reordered(self, order: np.ndarray) -> Scatter:
        return Scatter(take(take(self.matrix, order, 0), order, 1))

    def as_factor(self) -> tuple[Form, np.ndarray]:
        rows, rounding = linalg.matrix_root(self.matrix)
        return Factor.of(rows), rounding

    def as_matrix(self) -> Array:
        return self.matrix
