"""Dense decompositions of small matrices, each with a statement of its own error."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module

import numpy as np

from streampca.core.blocks import rows_in
from streampca.core.devices import (
    Array,
    device_of,
    diagonal,
    is_tensor,
    like,
    namespace,
    sums_of_squares,
    take,
    to_host,
)
from streampca.core.threads import one_blas_thread

log = logging.getLogger("streampca")

EPS = float(np.finfo(np.float64).eps)
#: LAPACK's eigenvalues are off by at most this share of the largest.
EIGEN_ERROR = 16 * EPS
#: Singular values from QR updates and an SVD are off by at most this share of the largest.
SINGULAR_ERROR = 128 * EPS
#: Eigenvalues below this share of the largest are left to an SVD.
STEEP = 1e-5

# Up to this size, one call for all eigenpairs is the fastest.
_SMALL = 64
# From this size on, a decomposition gains more from threads than it takes to wake them.
_WORTH_THREADS = 1000
# Up to this share of the vectors, finding each alone beats finding all.
_FEW_VECTORS = 1 / 8
# Columns that LAPACK works on at once, in reductions and in QR, and its fixed work space.
_PANEL, _QR_PANEL, _WORK_SPACE = 64, 32, 4160
# Unit rows are nearly orthogonal if no row of their Gram matrix adds up to more.
_NEARLY_ORTHOGONAL = 1.5


@contextmanager
def _failing_as_numpy(matrix: Array) -> Iterator[None]:
    """CuPy ignores a decomposition that fails unless it is told not to. torch has its own error."""
    is_cupy = device_of(matrix).library == "cupy"
    try:
        with import_module("cupyx").errstate(linalg="raise") if is_cupy else nullcontext():
            yield
    except RuntimeError as error:
        if type(error).__name__.endswith("LinAlgError"):
            raise np.linalg.LinAlgError(str(error)) from error
        raise


def eigh(matrix: Array) -> tuple[np.ndarray, Array]:
    """As NumPy's. Fast drivers can fail on many equal values; LAPACK's slow ones do not."""
    try:
        with _failing_as_numpy(matrix):
            values, vectors = namespace(matrix).linalg.eigh(matrix)
        return to_host(values), vectors
    except np.linalg.LinAlgError:
        import scipy.linalg

        _say_if_on_host(matrix)
        values, vectors = scipy.linalg.eigh(to_host(matrix), driver="ev")
        return values, like(vectors, matrix)


def svd(matrix: Array) -> tuple[Array, np.ndarray, Array]:
    """The thin SVD, with the same fallback."""
    # On CUDA, torch's default driver is too rough for the steep spectra that come here.
    driver = {"driver": "gesvd"} if getattr(matrix, "is_cuda", False) else {}
    try:
        with _failing_as_numpy(matrix):
            left, values, right = namespace(matrix).linalg.svd(
                matrix, full_matrices=False, **driver
            )
        return left, to_host(values), right
    except np.linalg.LinAlgError:
        import scipy.linalg

        _say_if_on_host(matrix)
        left, values, right = scipy.linalg.svd(to_host(matrix), False, lapack_driver="gesvd")
        return like(left, matrix), values, like(right, matrix)


def _say_if_on_host(matrix: Array) -> None:
    if is_tensor(matrix):
        log.warning("A decomposition did not converge on the device, so the CPU does it again.")


def eigen(matrix: Array, count: Callable[[np.ndarray], int]) -> tuple[np.ndarray, Array]:
    """All eigenvalues, descending, and the first `count(eigenvalues)` vectors as rows."""
    if matrix.shape[0] <= _SMALL or is_tensor(matrix):
        values, vectors = eigh(matrix)
        values = np.maximum(values[::-1], 0)
        return values, take(vectors.T, np.arange(len(values))[::-1][: count(values)], 0)
    with _scipy_threads(len(matrix)):
        return _by_tridiagonal(matrix, count)


def _scipy_threads(size: int) -> AbstractContextManager[None]:
    """NumPy and SciPy each have a pool of BLAS threads, and the idle one spins for a while."""
    import scipy.linalg  # noqa: F401  (its BLAS cannot be limited before it is loaded)

    return one_blas_thread if size < _WORTH_THREADS or one_blas_thread.held else nullcontext()


def _by_tridiagonal(
    matrix: np.ndarray, count: Callable[[np.ndarray], int]
) -> tuple[np.ndarray, np.ndarray]:
    """One reduction serves all the values, and then only the vectors that are wanted."""
    from scipy.linalg import eigh_tridiagonal, lapack

    size = len(matrix)
    unit = matrix.diagonal().max() or 1.0  # Unlike eigh, these routines do not guard the range.
    packed, diagonal, beside, tau, _ = lapack.dsytrd(
        (matrix / unit).T, lower=1, lwork=_PANEL * size, overwrite_a=1
    )
    values = eigh_tridiagonal(diagonal, beside, eigvals_only=True, lapack_driver="sterf")
    values = unit * np.maximum(values[::-1], 0)
    wanted = min(count(values), size)
    try:
        if wanted <= _FEW_VECTORS * size:
            span = (size - max(wanted, 1), size - 1)
            _, vectors = eigh_tridiagonal(diagonal, beside, select="i", select_range=span)
        else:
            _, vectors = eigh_tridiagonal(diagonal, beside, lapack_driver="stevd")
    except np.linalg.LinAlgError:
        _, vectors = eigh_tridiagonal(diagonal, beside, lapack_driver="stev")
    vectors = np.array(vectors[:, ::-1][:, :wanted], order="F")
    work = _PANEL * size + _WORK_SPACE
    vectors[1:] = lapack.dormqr("L", "N", packed[1:, :-1], tau, vectors[1:], work)[0]
    return values, vectors.T


def matrix_root(matrix: Array, noise: float = 0) -> tuple[Array, np.ndarray]:
    """Rows `B` with `B.T @ B = matrix`, and each column's error.

    Decomposing the correlations keeps a column of tiny scale as accurate as a large one.
    A diagonal entry below `noise` is not trusted as a scale.
    """
    scale = np.sqrt(np.maximum(diagonal(matrix), noise))
    inverse = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
    values, vectors = eigh(scaled(matrix, inverse, inverse))
    rows = scaled(vectors.T, np.sqrt(np.maximum(values, 0)), scale)
    return rows, EIGEN_ERROR * values[-1] * scale**2


def scaled(matrix: Array, of_rows: np.ndarray, of_columns: np.ndarray) -> Array:
    """`diag(of_rows) @ matrix @ diag(of_columns)`."""
    result = matrix * like(of_columns, matrix)
    result *= like(of_rows[:, None], matrix)
    return result


def is_positive_definite(matrix: Array, plus_diagonal: np.ndarray) -> bool:
    """Cholesky's method succeeds only then."""
    xp = namespace(matrix)
    shifted = xp.eye(matrix.shape[0], dtype=matrix.dtype, device=device_of(matrix).handle)
    shifted *= like(plus_diagonal, matrix)
    shifted += matrix
    try:
        with _failing_as_numpy(matrix):
            xp.linalg.cholesky(shifted)
    except np.linalg.LinAlgError:
        return False
    return True


def triangle(rows: Array) -> Array:
    """The square `R` of the QR decomposition of a tall matrix."""
    if is_tensor(rows):
        return namespace(rows).linalg.qr(rows)[1]
    from scipy.linalg import lapack

    width = rows.shape[1]
    with _scipy_threads(width):
        return np.triu(lapack.dgeqrt(min(_QR_PANEL, width), rows)[0][:width])


def singular_error(eigenvalues: np.ndarray) -> np.ndarray:
    """How far squared singular values from an SVD may be off."""
    slack = SINGULAR_ERROR * np.sqrt(eigenvalues[0])
    return slack * (2 * np.sqrt(eigenvalues) + slack)


def row_spectrum(
    rows: Array, count: int | Callable[[np.ndarray], int]
) -> tuple[np.ndarray, Array, np.ndarray]:
    """Squared singular values, the first `count` left vectors as rows, and the values' errors.

    The small Gram matrix is several times faster than an SVD, and serves unless the values
    wanted fall too far below the first.
    """
    choose = count if callable(count) else lambda _: count
    n_rows, width = rows.shape
    if n_rows <= width:
        eigenvalues, left = eigen(rows @ rows.T, choose)
        if eigenvalues[left.shape[0] - 1] >= STEEP * eigenvalues[0]:
            return eigenvalues, left, np.full(n_rows, 4 * EIGEN_ERROR * eigenvalues[0])
        rows = triangle(rows.T).T
    left, values, _ = svd(rows)
    eigenvalues = values**2
    return eigenvalues, rows_in(left.T, slice(choose(eigenvalues))), singular_error(eigenvalues)


def orthonormal(rows: Array) -> Array:
    """Gram-Schmidt in effect: row i stays in the span of rows 0 to i, and null rows are made up."""
    norms = np.sqrt(sums_of_squares(rows, axis=1))[:, None]
    if norms.all():
        rows = rows / like(norms, rows)
        gram = to_host(rows @ rows.T)
        # Cholesky QR is fast, and accurate for rows that are nearly orthogonal already.
        if np.abs(gram).sum(axis=1).max() < _NEARLY_ORTHOGONAL:
            return by_cholesky(rows, gram)
    return namespace(rows).linalg.qr(rows.T)[0].T


def by_cholesky(rows: Array, gram: np.ndarray) -> Array:
    """The rows made orthonormal, given their Gram matrix."""
    return like(np.linalg.inv(np.linalg.cholesky(gram)), rows) @ rows


def with_outer(
    matrix: Array, left: np.ndarray, right: np.ndarray, more: Array = None, times: float = 1
) -> Array:
    """`matrix + outer(left, right) + times * more` in float64, with one new array."""
    device = device_of(matrix, more)
    result = device.put(left[:, None].astype(np.float64)) * device.put(right)
    result += device.put(matrix)
    if more is not None:
        result += device.put(more) if times == 1 else float(times) * device.put(more)
    return result


def sorted_errors(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Errors by rank: an uncertain small value may truly belong ahead of a larger one."""
    above = np.sort(values + errors)[::-1] - values
    below = values - np.sort(values - errors)[::-1]
    return np.maximum(errors, np.maximum(above, below))
