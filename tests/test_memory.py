"""The plan's projected peak, against the measured peak of a real process."""

import json
import subprocess
import sys

import numpy as np
import pytest
import zarr

from streampca import InputError, jobs
from tests.reference import counted, sample, store

MEASURED = """
import re, sys
from streampca import cli
code = cli.run()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(code)
"""


def repeated(path, chunk, grid):
    """A large store whose chunks are all links to one file."""
    array = zarr.create_array(path, data=chunk, chunks=chunk.shape, compressors=None)
    array.resize(np.multiply(chunk.shape, grid).tolist())
    for i, j in list(np.ndindex(grid))[1:]:
        (path / f"c/{i}").mkdir(exist_ok=True)
        (path / f"c/{i}/{j}").hardlink_to(path / "c/0/0")
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("solver", "chunk", "grid"),
    [
        ("covariance", (16_384, 256), (60, 1)),
        ("covariance", (120_000, 128), (9, 1)),
        ("svd", (16_384, 128), (70, 1)),
        ("krylov", (128, 20_000), (60, 1)),
        ("auto", (700, 4000), (1, 55)),
    ],
)
def test_the_measured_peak_is_under_the_budget(tmp_path, solver, chunk, grid):
    path = repeated(tmp_path / "x", sample(*chunk, dtype="f4"), grid)
    flags = [
        "--out",
        tmp_path / "out",
        "-k",
        "5",
        "--solver",
        solver,
        "--memory",
        "520MB",
        "--json",
    ]
    job = subprocess.run([sys.executable, "-c", MEASURED, "run", path, *flags], capture_output=True)
    assert job.returncode == 0, job.stderr
    result, peak = job.stdout.splitlines()
    assert 4 * np.prod(chunk) * np.prod(grid) > 520e6
    assert 1024 * int(peak) <= json.loads(result)["plan"]["projected_peak"] <= 520e6


def test_a_job_that_cannot_fit_is_refused_unread_with_the_budget_that_would_do(tmp_path):
    array, reads = counted(store(tmp_path / "x", sample(3000, 900), (3000, 900)))
    with pytest.raises(InputError, match="would do") as refusal:
        jobs.run(array, tmp_path / "out", memory="230MB")
    enough = str(refusal.value).split("'")[1]
    assert jobs.run(array, tmp_path / "out", memory=enough, dry_run=True).plan["solver"]
    assert not reads and not (tmp_path / "out").exists()
    assert jobs.run(array, tmp_path / "out", memory=enough).rows_fitted == 3000
