"""PCA for data that does not fit in memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streampca.errors import AccuracyWarning, BusyError, InputError
from streampca.version import __version__

if TYPE_CHECKING:
    from streampca import jobs, plots
    from streampca.estimator import IncrementalPCA, load
    from streampca.sources.opening import open_source

__all__ = [
    "AccuracyWarning",
    "BusyError",
    "IncrementalPCA",
    "InputError",
    "__version__",
    "jobs",
    "load",
    "open_source",
    "plots",
]

_HOMES = {"IncrementalPCA": "estimator", "load": "estimator", "open_source": "sources.opening"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without scikit-learn."""
    if name in _HOMES:
        return getattr(import_module(f"streampca.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"streampca.{name}")
    raise AttributeError(f"module 'streampca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
