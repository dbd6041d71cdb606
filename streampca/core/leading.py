"""A few leading eigenpairs of a large symmetric matrix, several times faster than all of them."""

from __future__ import annotations

import numpy as np

from streampca.core import linalg
from streampca.core.form import Spectrum

# Lanczos pays from this size on, and up to this share of the eigenpairs.
_LARGE, _FEW = 1500, 1 / 24
# Vectors that Lanczos holds beyond twice those wanted.
_SPARE_VECTORS = 40
# Of each residual to its eigenvalue. It is a hundredth of the tightest default tolerance.
_RESIDUAL = 1e-10
# The full decomposition costs about this many products for each row of the matrix.
_PRODUCTS_PER_ROW = 1 / 3


def lanczos_pays(size: int, count: int) -> bool:
    return size >= _LARGE and count <= _FEW * size


def leading_eigenpairs(matrix: np.ndarray, count: int) -> Spectrum | None:
    """By ARPACK's Lanczos method. None where the full decomposition is faster, or is needed."""
    size = matrix.shape[0]
    if not (isinstance(matrix, np.ndarray) and lanczos_pays(size, count)):
        return None
    from scipy.linalg import blas
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    unit = matrix.diagonal().max()  # ARPACK takes values below 1e-11 for 0.
    product = LinearOperator(matrix.shape, lambda v: blas.dsymv(1 / unit, matrix.T, v), dtype=float)
    held = 2 * count + _SPARE_VECTORS
    restarts = int(_PRODUCTS_PER_ROW * size / (held - count)) + 1
    start = np.random.default_rng(0).standard_normal(size)
    try:
        values, vectors = eigsh(
            product, count, which="LA", v0=start, ncv=held, maxiter=restarts, tol=_RESIDUAL
        )
    except ArpackError:
        return None
    values, vectors = values[::-1], np.ascontiguousarray(vectors.T[::-1])
    if values[-1] < linalg.STEEP * values[0]:
        return None
    errors = 10 * _RESIDUAL * values + linalg.EIGEN_ERROR * values[0]
    rest = (vectors.T * values) @ vectors
    rest = blas.daxpy(matrix.ravel(), rest.ravel(), a=-1 / unit).reshape(size, size)  # Negated.
    rest_norm = unit * float(np.linalg.norm(rest))
    if not _is_above(rest, -(values[-1] + errors[-1])):
        return None  # Lanczos can pass over a copy of a repeated eigenvalue.
    return Spectrum(unit * values, vectors, unit * errors, rest_norm)


def _is_above(matrix: np.ndarray, bound: float) -> bool:
    """Whether all eigenvalues are. The matrix is overwritten."""
    from scipy.linalg import lapack

    matrix[np.diag_indices_from(matrix)] -= bound
    return lapack.dpotrf(matrix.T, overwrite_a=True, clean=False)[1] == 0
