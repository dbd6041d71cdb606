"""The plan's projected peak, against the measured peak of a real process."""

import json
import os
import shutil
import subprocess
import sys

import h5py
import netCDF4
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import streampca
from streampca import InputError, jobs
from tests.reference import batch_pca, counted, sample, store

MEASURED = """
import re, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
from streampca import cli
code = cli.run()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(code)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def repeated(path, chunk, grid):
    """A large store whose chunks are all links to one file."""
    array = zarr.create_array(path, data=chunk, chunks=chunk.shape, compressors=None)
    array.resize(np.multiply(chunk.shape, grid).tolist())
    for i, j in list(np.ndindex(grid))[1:]:
        (path / f"c/{i}").mkdir(exist_ok=True)
        (path / f"c/{i}/{j}").hardlink_to(path / "c/0/0")
    return path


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
@pytest.mark.slow(cases=2)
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


def measured(*command, budget, code=0):
    """Run a command with few descriptors, and check that its peak is within `budget` MB."""
    words = [*map(str, command), "--memory", f"{budget}MB"]
    job = subprocess.run([sys.executable, "-c", MEASURED, *words], capture_output=True, text=True)
    assert job.returncode == code, job.stderr
    assert 1024 * int(job.stdout.split()[-1]) <= budget * 1e6
    return job.stderr


def assert_is_of_copies(model, x, copies):
    expected = np.sqrt(copies) * batch_pca(x).s[:2]
    np.testing.assert_allclose(streampca.load(model).singular_values_, expected, rtol=1e-5)


def write_hdf5(path, x):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, chunks=(100, x.shape[1]))


def write_compressed_netcdf(path, x):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", len(x)), file.createDimension("cell", x.shape[1])
        chunks = (len(x) // 2, x.shape[1])
        variable = file.createVariable("v", "f4", ("time", "cell"), "zlib", 1, chunksizes=chunks)
        variable[:] = x


def write_one_row_group(path, x):
    table = pa.table({f"c{i}": column for i, column in enumerate(np.ascontiguousarray(x.T))})
    pq.write_table(table, path, row_group_size=len(x))


@pytest.mark.parametrize(
    ("write", "shape", "copies", "budget"),
    [
        (write_hdf5, (400, 128), 400, 300),
        (write_compressed_netcdf, (40_000, 128), 12, 330),
        (write_one_row_group, (40_000, 600), 1, 450),
    ],
)
@pytest.mark.slow(cases=1)
def test_the_budget_and_few_descriptors_do_for_any_files(cli, write, shape, copies, budget):
    x = sample(*shape, dtype="f4")
    write("part0", x)
    for i in range(1, copies):
        os.link("part0", f"part{i}")
    measured("run", "part*", "--out", "out", "-k", 2, budget=budget)
    assert_is_of_copies("out/model.npz", x, copies)


def test_the_budget_holds_for_merging_and_recutting(cli):
    x = sample(1100, 1000)
    streampca.IncrementalPCA(2, solver="covariance").fit(x).save("0.npz")
    for i in range(1, 30):
        shutil.copy("0.npz", f"{i}.npz")
    merge = ("merge", "[0-9]*.npz", "--model", "all.npz")
    assert "--memory 285MB would do" in measured(*merge, budget=240, code=2)
    measured(*merge, budget=285)
    assert_is_of_copies("all.npz", x, 30)
    np.save("x.npy", x)
    cli("fit", "x.npy", "--model", "m.npz", "-k", 2, "--solver", "covariance")
    recut = ("update", "x.npy", "--model", "m.npz", "-k", "all")
    assert "--memory 309MB would do" in measured(*recut, budget=285, code=2)
    measured(*recut, budget=309)


CUBE = """
import re, dask.array as da, numpy as np, streampca
strip = np.load("strip.npy")
cube = da.map_blocks(lambda: strip.copy(), chunks=((500,), (20,) * 25, (190,)), meta=strip[:0])
streampca.IncrementalPCA(2, sample_axes=(0, 1), memory="500MB").fit(cube).save("m.npz")
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_a_dask_array_whose_rows_cross_all_its_chunks(cli):
    x = sample(10_000, 190, dtype="f4")
    np.save("strip.npy", x.reshape(500, 20, 190))
    peak = subprocess.run([sys.executable, "-c", CUBE], stdout=subprocess.PIPE, check=True).stdout
    assert 1024 * int(peak) <= 500e6
    assert_is_of_copies("m.npz", x, 25)
