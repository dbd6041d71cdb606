"""For `missing="estimate"`: what a model expects in a row's gaps, given the row's other values.

The model is read as probabilistic PCA (Tipping and Bishop, 1999): a row is `t @ loadings` plus
noise, with `t` standard normal. Then the expected `t` solves a k x k system,

    (L @ L.T + noise * I) @ t = L @ z

where L and z are the loadings and the row, both without the features that it lacks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from streampca.core import kernels, threads
from streampca.core.blocks import Block
from streampca.core.filling import Filler
from streampca.core.model import Model

# Each row of a tile has its own copy of the loadings. Together they stay in cache.
_TILE_VALUES = 2**19
# Noise of at least this share of the first variance keeps the system solvable.
_LEAST_NOISE = 1e-12


@dataclass(frozen=True)
class Imputer(Filler):
    """All but `means` and `centre` is in the space that was fitted."""

    centre: np.ndarray
    scaling: np.ndarray
    loadings: np.ndarray  # (k, features)
    noise: float  # The variance in each direction that the model leaves out.

    @classmethod
    def of(cls, model: Model, select: Callable[[np.ndarray], np.ndarray], rank: int) -> Imputer:
        """Of the first `rank` components, and the features that `select` takes from the model."""
        variances = model.variances[:rank]
        left_out = model.residual_variances[0] + model.variances[rank:].sum()
        n_left_out = max(int(np.count_nonzero(model.scaling)) - len(variances), 1)
        noise = max(left_out / n_left_out, _LEAST_NOISE * variances[0])
        # A component within the error of the variances may be false, and so counts as noise.
        noise = max(noise, model.variance_errors[:rank].min())
        signal = np.sqrt(np.maximum(variances - noise, 0))
        return cls(
            means=select(model.mean),
            centre=np.nan_to_num(select(model.subtracted)),
            scaling=select(model.scaling),
            loadings=signal[:, None] * select(model.components[:rank]),
            noise=float(noise) or 1.0,
        )

    def fill(self, block: Block, gaps: Block) -> np.ndarray:
        filled = np.array(kernels.to_dense(block), np.result_type(block.dtype, np.float32))
        gaps = kernels.to_dense(gaps)
        gappy = np.flatnonzero(gaps.any(axis=1))
        for span in threads.spans(len(gappy), max(_TILE_VALUES // self.loadings.size, 1)):
            rows = gappy[span]
            filled[rows] = np.where(
                gaps[rows], self._expected(filled[rows], gaps[rows]), filled[rows]
            )
        return filled

    def _expected(self, rows: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        loadings, has_weight = self.loadings, self.scaling > 0
        z = np.where(gaps, 0, (rows - self.centre) * self.scaling)
        k, width = loadings.shape
        observed = (loadings * ~gaps[:, None, :]).reshape(-1, width)
        systems = (observed @ loadings.T).reshape(-1, k, k) + self.noise * np.eye(k)
        t = np.linalg.solve(systems, (z @ loadings.T)[:, :, None])[:, :, 0]
        expected = self.centre + t @ loadings / np.where(has_weight, self.scaling, 1)
        return np.where(has_weight, expected, np.nan_to_num(self.means))


def error_factors(n_gaps: np.ndarray, model: Model) -> np.ndarray:
    """What makes the error of a row with gaps comparable with that of a complete row.

    An error is a sum over the observed features, less one for each score fitted to them.
    """
    n_left_out = np.count_nonzero(model.mask) - len(model.variances)
    return n_left_out / np.maximum(n_left_out - n_gaps, 1)
