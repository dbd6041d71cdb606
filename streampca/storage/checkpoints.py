"""Work in progress, kept so that a job that was killed can go on."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.forms import Product
from streampca.core.statistics import Histogram, Statistics, Worst
from streampca.location import Location
from streampca.storage import archive, model_file
from streampca.version import __version__

_TYPES = (*model_file.TYPES, Product, Statistics, Histogram, Worst)


def digest(*values: Any) -> str:
    """A short name for some plain values, arrays and dataclasses."""
    arrays: dict[str, np.ndarray] = {}
    hashed = hashlib.sha256(repr(archive.encode(values, "", arrays)).encode())
    for array in arrays.values():
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()[:24]


@dataclass(frozen=True)
class Checkpoints:
    """Named states in a folder. `scope` covers the options and the data, so others never match."""

    folder: Location
    scope: str

    def _file(self, key: str) -> Location:
        return self.folder / f"{digest(__version__, self.scope, key)}.npz"

    def load(self, key: str) -> Any:
        if not self._file(key).exists():
            return None
        try:
            with self._file(key).open() as file:
                stored = np.load(file, allow_pickle=False)
                return archive.decode(archive.read_header(stored)["content"], stored, _TYPES)
        except Exception:
            return None  # A damaged checkpoint costs only the time to do its work again.

    def save(self, key: str, state: Any) -> None:
        with archive.replacing(self._file(key)) as file:
            archive.write(file, {}, state)
