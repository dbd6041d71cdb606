"""Work in progress, kept so that a job that was killed can go on."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.errors import is_outage
from streampca.location import Location
from streampca.storage import archive
from streampca.storage.files import replacing
from streampca.version import __version__

_KINDS = archive.AsDeclared()


def digest(*values: Any, kinds: archive.Kinds = _KINDS) -> str:
    """A short name for some plain values, arrays and dataclasses."""
    tree, arrays = archive.encode(values, kinds)
    hashed = hashlib.sha256(repr(tree).encode())
    for array in arrays.values():
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()[:24]


@dataclass(frozen=True)
class Checkpoints:
    """Named states in a folder. `scope` covers the options and the data, so others never match."""

    folder: Location
    scope: Any

    def _file(self, key: Any) -> Location:
        return self.folder / f"{digest(__version__, self.scope, key)}.npz"

    def load(self, key: Any) -> Any:
        if self._file(key).version() is None:
            return None
        try:
            with self._file(key).open() as file:
                stored = np.load(file, allow_pickle=False)
                return archive.decode(archive.read_header(stored)["content"], stored, _KINDS)
        except Exception as error:
            if is_outage(error):
                raise
            return None  # A damaged checkpoint costs only the time to do its work again.

    def save(self, key: Any, state: Any) -> None:
        with replacing(self._file(key)) as file:
            archive.write(file, {}, state, _KINDS)
