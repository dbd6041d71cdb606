"""Rotating the components, so that each is large at few features and is easier to name."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# The criterion has converged once it grows by less than this share.
_CONVERGED, _MOST_STEPS = 1e-13, 5000


@dataclass(frozen=True)
class Directions:
    """Components with the variances of their scores."""

    components: np.ndarray  # Unit rows.
    variances: np.ndarray

    @property
    def loadings(self) -> np.ndarray:
        return np.sqrt(self.variances)[:, None] * self.components

    def rotated(self, rotation: np.ndarray) -> Directions:
        """It turns the loadings. So scores stay uncorrelated, and components not orthogonal."""
        turned = rotation.T @ self.loadings
        variances = np.einsum("ij,ij->i", turned, turned)
        norms = np.sqrt(variances)[:, None]
        return Directions(
            np.divide(turned, norms, out=self.components.copy(), where=norms > 0), variances
        )


def varimax(loadings: np.ndarray) -> np.ndarray:
    """The orthogonal `R` for which the squares of `R.T @ loadings` vary most (Kaiser, 1958).

    Each feature counts alike, whatever its variance. The rotated rows come in descending order of
    variance, and the largest entry of each is positive.
    """
    lengths = np.sqrt(np.einsum("ij,ij->j", loadings, loadings))
    unit = loadings[:, lengths > 0] / lengths[lengths > 0]
    rotation, criterion = np.eye(len(loadings)), 0.0
    for _ in range(_MOST_STEPS):
        rotated = rotation.T @ unit
        squares = rotated**2
        gradient = unit @ (rotated * (squares - squares.mean(axis=1, keepdims=True))).T
        left, values, right = np.linalg.svd(gradient)
        rotation, earlier, criterion = left @ right, criterion, values.sum()
        if criterion - earlier <= _CONVERGED * criterion:
            break

    rotated = rotation.T @ loadings
    order = np.argsort(-np.einsum("ij,ij->i", rotated, rotated), kind="stable")
    signs = np.sign(rotated[np.arange(len(rotated)), np.abs(rotated).argmax(axis=1)])
    return (rotation * signs)[:, order]
