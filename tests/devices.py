"""The devices to test on. Those that this machine lacks are skipped.

array_api_strict's second device fails on anything outside the array API, and on any copy to NumPy
that was not asked for by name.
"""

from importlib.util import find_spec

import array_api_strict
import pytest

from streampca import InputError
from streampca.engine.choosing_device import device_named

STRICT = array_api_strict.Device("device1")
_LIBRARIES = {"torch:cpu": "torch", "cuda": "torch", "cupy": "cupy"}
NAMES = [STRICT, *(name for name, library in _LIBRARIES.items() if find_spec(library))]

on_each_device = pytest.mark.parametrize(
    "name", NAMES, ids=lambda name: "strict" if name is STRICT else name
)


def device(name):
    try:
        return device_named(name)
    except InputError as error:
        pytest.skip(str(error))
