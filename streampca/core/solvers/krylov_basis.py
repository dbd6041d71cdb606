"""An orthonormal basis with its products by the scatter, and the best eigenpairs within it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core import kernels, linalg
from streampca.core.blocks import rows_in
from streampca.core.devices import Array, Device, sums_of_squares, to_host
from streampca.core.shifting import ROUNDING

# Rounds of Cholesky QR. Two nearly always do.
_MOST_ROUNDS = 4
# A Gram matrix this close to the identity needs only one more round.
_NEARLY_ORTHONORMAL = 1e-3
# This shift lets Cholesky pass a dependent row, whose squared length then stays under the second.
_SHIFT, _DEPENDENT = 1e-13, 1e-6
# In float64, a diagonal entry under this share of the largest eigenvalue is mere rounding.
_NOISE = (1e3 * ROUNDING["float64"]) ** 2


@dataclass(frozen=True)
class Ritz:
    """The eigenpairs of the scatter as seen from within a basis, the largest first."""

    values: np.ndarray
    mix: np.ndarray  # Each row has one vector's coefficients.
    rounding: np.ndarray  # How far it may have moved each value.

    def leading(self, count: int) -> Ritz:
        return Ritz(self.values[:count], self.mix[:count], self.rounding[:count])

    def errors(self, residuals: np.ndarray) -> np.ndarray:
        """Twice the usual estimate: the residual, or its square over the gap to the last value."""
        gaps = np.maximum(self.values - (self.values[-1] + residuals[-1]), residuals)
        shares = np.divide(2 * residuals, gaps, out=np.zeros_like(gaps), where=gaps > 0)
        return linalg.sorted_errors(self.values, shares * residuals + self.rounding)


class Basis:
    """It grows in place, up to `capacity` rows. Pages that are never reached cost nothing."""

    def __init__(
        self, capacity: int, width: int, random: np.random.Generator, device: Device
    ) -> None:
        xp, self._device, self._random = device.xp, device, random
        self._store = xp.empty((2, capacity, width), dtype=xp.float64, device=device.handle)
        self._count = 0
        self._small = np.empty((capacity, capacity))  # Each row times each image.
        self._mix = np.empty((0, 0))

    def __len__(self) -> int:
        return self._count

    @property
    def _rows(self) -> Array:
        return self._store[0, : self._count, :]

    @property
    def _images(self) -> Array:
        return self._store[1, : self._count, :]

    def clear(self) -> None:
        self._count = 0

    def extend(self, directions: Array, images: Array) -> None:
        new = slice(self._count, self._count + directions.shape[0])
        self._store[0, new, :], self._store[1, new, :] = directions, images
        self._count = new.stop
        self._small[new, : new.stop] = to_host(directions @ self._images.T)
        self._small[: new.stop, new] = to_host(self._rows @ images.T)

    def restart(self, count: int) -> None:
        """Keep only the span of the leading vectors that `ritz_pairs` last found."""
        mix, held = self._mix[:count], slice(self._count)
        for half in range(2):
            self._store[half, :count, :] = self._device.put(mix) @ self._store[half, held, :]
        self._small[:count, :count] = mix @ self._small[held, held] @ mix.T
        self._count = count

    def vectors(self, ritz: Ritz) -> Array:
        return self._device.put(ritz.mix) @ self._rows

    def images(self, ritz: Ritz) -> Array:
        return self._device.put(ritz.mix) @ self._images

    def residuals(self, ritz: Ritz) -> Array:
        """The part of each vector's product that lies outside the basis."""
        outside = self.images(ritz)
        outside -= (outside @ self._rows.T) @ self._rows
        return outside

    def ritz_pairs(self, precision: str, wanted: int) -> Ritz:
        small = self._small[: self._count, : self._count]
        # A product's rounding grows with its size, so take each entry from the smaller of its two.
        sizes = np.maximum(small.diagonal(), 0)
        small = np.where(sizes[None, :] < sizes[:, None], small, small.T)
        small = np.triu(small) + np.triu(small, 1).T
        values, mix = linalg.eigen(small, len)
        solver_error = linalg.EIGEN_ERROR * values[0]
        if precision == "float64" and values[:wanted][-1] < linalg.STEEP * values[0]:
            # An eigensolver's error is a share of the largest value, which would drown these.
            _, roots, mix = linalg.svd(linalg.matrix_root(small, _NOISE * values[0])[0])
            values, solver_error = roots**2, linalg.singular_error(roots**2)
        # By measurement: a value rounds with itself, and a little with the products mixed into it.
        mixed_in = np.sqrt(values[0] * (mix**2 @ sizes))
        self._mix = mix
        return Ritz(values, mix, solver_error + ROUNDING[precision] * (values / 3 + mixed_in / 50))

    def new_directions(self, wanted: Array, live: np.ndarray) -> Array:
        """Orthonormal rows that add `wanted` to the basis, in order, and are 0 where not `live`."""
        basis, n_live, put = self._rows, int(live.sum()), self._device.put
        rows = rows_in(wanted, slice(max(n_live - len(self), 1))) * put(live.astype(float))
        norms = np.sqrt(sums_of_squares(rows, axis=1))
        rows /= put(np.where(norms > 0, norms, 1)[:, None])
        identity = np.eye(len(norms))
        for _ in range(_MOST_ROUNDS):
            rows -= (rows @ basis.T) @ basis
            gram = to_host(rows @ rows.T)
            if np.abs(gram - identity).max() < _NEARLY_ORTHONORMAL:
                return linalg.by_cholesky(rows, gram)
            rows = linalg.by_cholesky(rows, gram + _SHIFT * identity)
            for dependent in np.flatnonzero(sums_of_squares(rows, axis=1) < _DEPENDENT).tolist():
                fresh = self._random.standard_normal(len(live)) * live
                rows[dependent, :] = put(fresh / np.sqrt(max(n_live, 1)))
        return linalg.orthonormal(kernels.join([basis, rows], 0))[len(self) :, :]
