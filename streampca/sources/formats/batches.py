"""Batches as the loaders of PyTorch give them: a tensor, (x, y), or a dict of tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.devices import to_host
from streampca.sources.axes import Coordinate
from streampca.sources.base import Source
from streampca.sources.choosing import choose
from streampca.sources.formats.arrays import from_array


def from_mapping(batch: Mapping[Any, Any], variable: str | None) -> Source:
    arrays = [str(key) for key, value in batch.items() if len(getattr(value, "shape", ())) >= 2]
    key = choose("X", arrays, variable)
    return replace(from_array(batch[key], variable=key), annotations=_Entries(batch))


@dataclass(frozen=True)
class _Entries:
    """As `Annotations`, so that one of them can be the weights, such as a mask of padding."""

    batch: Mapping[Any, Any]

    def names(self, axis: int) -> list[str]:
        return [] if axis else [key for key in self.batch if isinstance(key, str)]

    def read(self, name: str, axis: int) -> Coordinate:
        return Coordinate.of(["row"], np.ravel(to_host(self.batch[name])))
