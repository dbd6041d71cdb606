"""A model's arrays as the kernels multiply by them, and what the kernels return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from streampca.core.devices import HOST, Array, Device, to_host

if TYPE_CHECKING:
    from streampca.core.model import Model

# A mean is taken off after the product if it is no larger than an ordinary centred row, or if its
# square is within this many times the least variance. It then adds little to the scores' rounding.
_MEAN_WITHIN: dict[type, float] = {np.float32: 1e2, np.float64: 1e6}
# What rounding cuts from the mean is ignored below this share of the least variance.
_NEGLIGIBLE_REMAINDER = 1e-11


@dataclass(frozen=True)
class Scored:
    """Results for one block. A skipped row has NaN throughout and is in none of the sums."""

    scores: np.ndarray  # (rows, k), not whitened
    errors: np.ndarray  # (rows,) squared distance from the reconstruction
    feature_errors: np.ndarray  # (features in use,) sum of squared residuals
    feature_sums: np.ndarray  # (features in use,) sum of the centred, scaled rows
    is_exact: bool  # False if an error far below its row's squared norm may be lost in rounding.
    n_gaps: int = 0  # Values that the rows with scores lacked.

    @classmethod
    def joined(cls, parts: Sequence[Scored]) -> Scored:
        return cls(
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.errors for part in parts]),
            np.sum([part.feature_errors for part in parts], axis=0),
            np.sum([part.feature_sums for part in parts], axis=0),
            all(part.is_exact for part in parts),
        )


class Projection:
    """In one precision, on one device, and over the features in use."""

    def __init__(self, model: Model, precision: type, device: Device = HOST) -> None:
        self.model, self.precision, self.device = model, precision, device
        self.subtracted = model.in_use(model.subtracted)
        scaling = model.in_use(model.scaling)
        self.scaling = scaling if (scaling != 1).any() else None
        self.is_complete = len(model.variances) == len(scaling)  # Then nothing is left as error.

    def _placed(self, values: np.ndarray) -> Array:
        return self.device.put(values.astype(self.precision, copy=False))

    def zeros(self, n_rows: int) -> Array:
        """Room for the scores of so many rows."""
        shape = (n_rows, len(self.model.variances))
        return self.device.xp.zeros(shape, dtype=self.shift.dtype, device=self.device.handle)

    @cached_property
    def components(self) -> Array:
        return self._placed(self.model.in_use(self.model.components))

    @cached_property
    def shift(self) -> Array:
        return self._placed(self.subtracted)

    @cached_property
    def factors(self) -> Array:
        return self._placed(self.model.in_use(self.model.scaling))

    @cached_property
    def remainder(self) -> np.ndarray | None:
        """What rounding cut from the shift, if the mean so dwarfs the spread that it matters."""
        model = self.model
        lost = self.subtracted - self.subtracted.astype(self.precision)
        least_variance = min(model.variances[-1], model.residual_variances[0] or np.inf)
        size = np.square(lost * model.in_use(model.scaling)).sum()
        return (
            lost.astype(self.precision) if size > _NEGLIGIBLE_REMAINDER * least_variance else None
        )

    @cached_property
    def forward(self) -> tuple[Array | None, Array, Array]:
        """`(shift, axes, offset)` such that the scores are `(block - shift) @ axes - offset`."""
        model, axes, mean = self.model, self.components, self.subtracted
        if self.scaling is not None:
            axes = self._placed(model.in_use(model.components) * self.scaling)
            mean = mean * self.scaling
        small = model.total_variance + _MEAN_WITHIN[self.precision] * model.variances[-1]
        # Without a shift, a block is multiplied where it lies.
        shift = None if np.square(mean).sum() < small else self.shift
        rest = self.subtracted if shift is None else self.subtracted - to_host(shift)
        return shift, axes.T, self._placed(np.einsum("ij,j->i", to_host(axes), rest))

    @cached_property
    def backward(self) -> Array:
        """Over all features. The mean rides along as one more component, which saves a pass."""
        model = self.model
        axes: np.ndarray = np.vstack([model.shown_axes, model.subtracted], dtype=self.precision)
        if self.scaling is not None:
            axes[:-1] /= np.where(model.scaling > 0, model.scaling, np.inf)
        return self.device.put(axes)
