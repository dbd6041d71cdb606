"""The jobs: each reads its inputs, writes its outputs whole or not at all, and returns a `Result`.

Each takes the estimator's options and the settings in `streampca.jobs.settings` by keyword.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streampca.jobs.config import Config
    from streampca.jobs.demo_job import demo
    from streampca.jobs.export_job import export
    from streampca.jobs.fit_job import fit
    from streampca.jobs.info_job import info
    from streampca.jobs.merge_job import merge
    from streampca.jobs.monitor_job import monitor
    from streampca.jobs.project_job import project
    from streampca.jobs.readable_job import readable
    from streampca.jobs.reconstruct_job import reconstruct
    from streampca.jobs.report_job import report
    from streampca.jobs.result import Result
    from streampca.jobs.run_job import run
    from streampca.jobs.update_job import update

__all__ = [
    "Config",
    "Result",
    "demo",
    "export",
    "fit",
    "info",
    "merge",
    "monitor",
    "project",
    "readable",
    "reconstruct",
    "report",
    "run",
    "update",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for Zarr and Dask."""
    if name not in __all__:
        raise AttributeError(f"module 'streampca.jobs' has no attribute {name!r}")
    home = name.lower() if name[0].isupper() else f"{name}_job"
    return getattr(import_module(f"streampca.jobs.{home}"), name)


def __dir__() -> list[str]:
    return __all__
