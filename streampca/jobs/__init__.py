"""The jobs: each reads its inputs, writes its outputs whole or not at all, and returns a `Result`.

Each takes the estimator's options and the settings in `streampca.jobs.settings` by keyword.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streampca.jobs.applying import project, reconstruct, report
    from streampca.jobs.demo_job import demo
    from streampca.jobs.info_job import info
    from streampca.jobs.learning import fit, merge, update
    from streampca.jobs.result import Result
    from streampca.jobs.run_job import run

__all__ = [
    "Result",
    "demo",
    "fit",
    "info",
    "merge",
    "project",
    "reconstruct",
    "report",
    "run",
    "update",
]

_HOMES = {
    "applying": ("project", "reconstruct", "report"),
    "run_job": ("run",),
    "demo_job": ("demo",),
    "info_job": ("info",),
    "learning": ("fit", "merge", "update"),
    "result": ("Result",),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for Zarr and Dask."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"streampca.jobs.{module}"), name)
    raise AttributeError(f"module 'streampca.jobs' has no attribute {name!r}")
