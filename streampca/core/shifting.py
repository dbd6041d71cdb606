"""Shifting rows near to their mean before they are multiplied.

Without it, X'X - n * mean**2 cancels to nothing when the mean dwarfs the spread. The shift need
not be the mean itself, so it takes no pass of its own: the small rest is taken out afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streampca.core import kernels
from streampca.core.blocks import GOLDEN, Block
from streampca.core.devices import dtype_of, to_host
from streampca.core.form import Form

#: How far a BLAS product may be off, as a share of its diagonal. Rounding is worst for columns
#: with few distinct values, where it does not cancel; this is four deviations of that case.
ROUNDING = {"float32": 1.2e-5, "float64": 2.3e-14}
#: The share of that which is a bias, and does not shrink as pieces are added.
BIAS = 1 / 50
#: float32 products need at least this tolerance.
FLOAT32_TOLERANCE = 1e-6

# Rows that give the shift. The mean of 32 is within a fifth of a deviation of the true one.
_FEWEST_SAMPLED, _MOST_SAMPLED = 4, 32
# One place in each of that many equal parts, spread so as not to lock on to a period.
_PLACES = np.arange(_MOST_SAMPLED) + np.arange(1, _MOST_SAMPLED + 1) * GOLDEN % 1


@dataclass(frozen=True)
class Sums:
    """What a solver makes of some finite rows."""

    shift: np.ndarray
    offset: np.ndarray  # The mean of the shifted rows.
    squares: np.ndarray  # The sum of each shifted column's squares.
    form: Form  # The scatter about the mean itself.


def rough_mean(block: Block, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of a few rows spread over the block; exact for constant columns."""
    n_rows = block.shape[0]
    count = min(n_rows, _FEWEST_SAMPLED + n_rows // _MOST_SAMPLED, _MOST_SAMPLED)
    where = _PLACES[:count] / count
    if weights is None:
        picked = (where * n_rows).astype(np.intp)
    else:
        picked = np.searchsorted(np.cumsum(weights), where * weights.sum())
    sample = to_host(kernels.to_dense(kernels.of(block).take_rows(block, picked)))
    sample = sample.astype(np.float64)
    first = sample[0].copy()
    sample -= first
    mean = sample.sum(axis=0) / count
    sample -= mean
    return first + mean, np.sqrt(np.einsum("ij,ij->j", sample, sample) / count)


class Shifted:
    """The tiles of `sqrt(weights) * (block - shift)`, each with its rows' `sqrt(weights)`."""

    def __init__(
        self, block: Block, weights: np.ndarray | None, shift: np.ndarray, precision: str, rows: int
    ) -> None:
        self.weights = weights
        self.weight = float(block.shape[0] if weights is None else weights.sum())
        self.shift, self._tiles = kernels.of(block).shifted_tiles(block, shift, precision, rows)
        self._total = np.zeros(block.shape[1])

    def __iter__(self) -> Iterator[tuple[Block, np.ndarray]]:
        for span, tile in self._tiles:
            roots = np.ones(tile.shape[0], dtype_of(tile))
            if self.weights is not None:
                roots[:] = np.sqrt(self.weights[span])
                kernels.of(tile).scale_rows(tile, roots)
            self._total += kernels.of(tile).column_sums(
                tile, None if self.weights is None else roots
            )
            yield tile, roots

    @property
    def offset(self) -> np.ndarray:
        """The mean of the shifted rows, once all tiles have been taken."""
        return self._total / (self.weight or 1)
