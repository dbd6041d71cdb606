"""How a model's training data was arranged, so that later data and results can be too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streampca.sources.annotations import Roles
from streampca.sources.axes import Axes
from streampca.sources.base import Source
from streampca.sources.rows import Rows


@dataclass(frozen=True)
class Layout:
    features: Axes
    sample_axes: tuple[int, ...]  # Their positions among all axes.
    sample_dims: tuple[str, ...]  # Their names, if they had any.
    variable: str | tuple[str, ...] | None
    roles: Roles

    @classmethod
    def of(cls, rows: Rows) -> Layout:
        source, axes = rows.parts[0].source, rows.parts[0].axes[0]
        dims = tuple(source.dims[axis] for axis in axes) if source.dims else ()
        variable = tuple(rows.features.members) or source.variable
        return cls(rows.features, axes, dims, variable, source.roles)

    def sample_axes_of(self, source: Source) -> Sequence[int | str]:
        """The axes of new data that correspond to the training data's sample axes."""
        if self.features.members:
            has_dims = self.sample_dims and set(self.sample_dims) <= set(source.dims or ())
            return self.sample_dims if has_dims else self.sample_axes
        if source.dims and self.features.named and set(self.features.dims) < set(source.dims):
            return [dim for dim in source.dims if dim not in self.features.dims]
        if source.dims and self.sample_dims and set(self.sample_dims) < set(source.dims):
            return list(self.sample_dims)
        count, grid = len(source.shape), len(self.features.shape)
        if count == len(self.sample_axes) + grid:
            return self.sample_axes
        return tuple(range(max(count - grid, 1)))

    def axis_order(self, sample_count: int) -> list[int]:
        """The transposition that takes (samples..., features...) back to the training order."""
        total = sample_count + len(self.features.shape)
        if sample_count != len(self.sample_axes):
            return list(range(total))
        order = [
            *self.sample_axes,
            *(axis for axis in range(total) if axis not in self.sample_axes),
        ]
        return np.argsort(order).tolist()
