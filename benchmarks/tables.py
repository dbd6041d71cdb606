"""Markdown for results, and for the machine that gave them."""

import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from threadpoolctl import threadpool_info

from benchmarks.trial import Case

PACKAGES = (
    "streampca numpy scipy dask zarr numba obstore "
    "scikit-learn scikit-learn-intelex dask-ml xeofs scanpy"
)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table, padded to read well as plain text too."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def describe(case: Case) -> str:
    """The case's shape, type and storage in one line."""
    data = case.dataset
    parts = [
        f"{data.rows * data.repeats:,} x {data.features:,} {data.dtype}",
        data.values,
        f"k={case.k}",
    ]
    if data.order == "F":
        parts.append("Fortran order")
    if case.container == "numpy":
        return ", ".join([*parts, "in memory"])
    parts.append(f"{data.layout} {data.codec}" if data.layout == "zarr" else data.layout)
    parts.append("chunks {:,} x {:,}".format(*data.chunks))
    held = {"path": [], "s3": ["in S3"]}.get(case.container, [f"as a {case.container} array"])
    return ", ".join(parts + held)


def last_line(error: Exception) -> str:
    """The line of a traceback or a message that says what went wrong."""
    return (str(error).splitlines() or [repr(error)])[-1][:200]


def machine() -> str:
    """The hardware, the BLAS kernel and the versions."""
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.read_text().partition("model name")[2] if cpuinfo.exists() else ""
    processor = named.partition("\n")[0].strip("\t :") or platform.machine()
    blas = {
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture', 'unknown')} kernel)"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    installed = {dist.name: dist.version for dist in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in PACKAGES.split() if name in installed]
    return (
        f"- Hardware: {processor}, {os.cpu_count()} cores, {memory_bytes() / 1e9:.0f} GB\n"
        f"- BLAS: {', '.join(sorted(blas)) or 'unknown'}\n"
        f"- Versions: Python {platform.python_version()}, {', '.join(versions)}"
    )


def memory_bytes() -> int:
    """The machine's physical memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
