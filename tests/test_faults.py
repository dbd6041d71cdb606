"""A job can fail at any write, be killed at any moment, or be started twice."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import zarr

import streampca
from streampca import jobs
from streampca.storage import results
from streampca.storage.outputs import Outputs
from tests.reference import assert_agrees, batch_pca, counted, read, sample, store

# The real command line, with reads slow enough to be interrupted.
SLOWED = """
import time
from streampca import cli
from streampca.engine import partition, reduction
from streampca.sources.formats.zarr_reader import Reader
partition.BLOCK_BYTES, reduction.ROUND_SECONDS, reduction._CHECKPOINT_SHARE = 2**13, 0.1, 1
read = Reader.read
Reader.read = lambda *arguments: time.sleep(0.02) or read(*arguments)
cli.main()
"""
RUN = ["run", "x.zarr", "--out", "out", "-k", "3", "--workers", "1"]


def start_until(checkpoints):
    """Start a run, and wait until it has saved this many passes' checkpoints."""
    job = subprocess.Popen([sys.executable, "-c", SLOWED, *RUN], stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 120
    while len(list(Path("out").glob(".streampca/*/checkpoints/*.npz"))) < checkpoints:
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)
    return job


def outputs(folder):
    arrays = [
        read(f"{folder}/scores.zarr", "scores"),
        read(f"{folder}/errors.zarr", "squared_error"),
    ]
    return streampca.load(f"{folder}/model.npz")._fit.model.id, [a.tobytes() for a in arrays]


@pytest.fixture
def long_data(cli, small_blocks):
    x = sample(10_050, 16)
    store("x.zarr", x, (100, 16))
    return x


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize(("checkpoints", "most_reads"), [(1, 200), (2, 100)], ids=["fit", "score"])
@pytest.mark.slow(cases=2)
def test_a_killed_job_resumes_to_the_undisturbed_result(long_data, stop, checkpoints, most_reads):
    calm = jobs.run("x.zarr", "calm", n_components=3)
    job = start_until(checkpoints)
    job.send_signal(stop)
    assert "Traceback" not in job.communicate()[1]
    assert job.returncode != 0 and not list(Path("out").glob("[!.]*"))
    array, reads = counted("x.zarr")
    resumed = jobs.run(array, "out", n_components=3)
    assert len(reads) < most_reads
    assert outputs("out") == outputs("calm")
    assert resumed.report | {"created": 0, "source": 0} == calm.report | {"created": 0, "source": 0}
    assert not list(Path("out").glob(".streampca/*.work"))


@pytest.mark.parametrize("change", ["options", "data"])
def test_a_checkpoint_of_something_else_is_not_used(long_data, change):
    job = start_until(1)
    job.kill(), job.communicate()
    if change == "data":
        zarr.open_array("x.zarr")[3] = long_data[3] = 50
    half_life = 3000 if change == "options" else None
    jobs.run("x.zarr", "out", n_components=3, half_life=half_life)
    weights = 0.5 ** (np.arange(10_050)[::-1] / (half_life or np.inf))
    assert_agrees(streampca.load("out/model.npz"), batch_pca(long_data, weights=weights))


def test_a_second_job_exits_with_code_4_and_a_dead_one_does_not_block(cli, long_data):
    job = start_until(1)
    job.send_signal(signal.SIGSTOP)
    try:
        assert "Another job" in cli(*RUN, code=4).err
        cli("fit", "x.zarr", "--model", "out/model.npz", code=4)
    finally:
        job.kill(), job.communicate()
    cli(*RUN)


def failing(real, writes, fault, publishing, source, target):
    if next(writes) == fault:
        publishing.append(any(Path("out").glob(".streampca/*/ready")))
        raise OSError(errno.ENOSPC, "No space left on device")
    real(source, target)


@pytest.mark.parametrize("job", ["run", "update", "project"])
@pytest.mark.slow(cases=1)
def test_a_full_disk_at_each_write_in_turn(cli, monkeypatch, job):
    x = sample(300, 4)
    store("x.zarr", x[:250], (100, 4))
    jobs.run("x.zarr", "before", n_components=2)
    zarr.open_array("x.zarr").append(x[250:])
    command = {
        "run": "run x.zarr --out out -k 2",
        "update": "update x.zarr --model out/model.npz",
        "project": "project x.zarr --model out/model.npz --out out/scores.zarr",
    }[job].split()
    shutil.copytree("before", "out")
    cli(*command)
    old, new = outputs("before"), outputs("out")

    for fault in itertools.count():
        shutil.rmtree("out"), shutil.copytree("before", "out")
        writes, publishing = itertools.count(), []
        with monkeypatch.context() as faulty:
            # Every file, ours or zarr's, reaches its place by one of these two calls.
            for name in ("replace", "rename"):
                faulty.setattr(
                    os, name, partial(failing, getattr(os, name), writes, fault, publishing)
                )
            code = streampca.cli.run([*command, "--quiet"])
        if code == 0:
            break
        assert code == 1
        if publishing == [False]:
            assert outputs("out") == old and Path("out/report.json").exists()
        cli(*command)
        assert outputs("out") == new
    assert fault >= 3 and not publishing


def test_an_append_never_builds_on_another_jobs_unfinished_scores(cli, long_data, monkeypatch):
    for name, flags in (("a", []), ("b", ["--standardize"])):
        cli("fit", "x.zarr", "--model", f"{name}.npz", "-k", 2, *flags)
    cli("project", "x.zarr", "--model", "a.npz", "--out", "s.zarr", "--rows", ":9000")
    with monkeypatch.context() as faulty:
        faulty.setattr(results.Group, "finish", None)
        cli("project", "x.zarr", "--model", "b.npz", "--out", "s.zarr", code=1)
    assert cli("project", "x.zarr", "--model", "a.npz", "--out", "s.zarr").rows_scored == 1050
    expected = streampca.load("a.npz").transform(long_data)
    np.testing.assert_allclose(read("s.zarr", "scores"), expected, atol=1e-10)


def test_a_model_is_read_only_after_its_killed_commit_is_finished(cli, monkeypatch):
    store("x.zarr", sample(300, 4), (100, 4))
    cli("run", "x.zarr", "--out", "out", "-k", 1)
    with monkeypatch.context() as faulty:
        faulty.setattr(Outputs, "_put_in_place", None)
        cli("run", "x.zarr", "--out", "out", "-k", 2, code=1)
    assert cli("report", "x.zarr", "--model", "out/model.npz", "--out", "out").components == 2


def test_a_killed_commit_is_finished_before_another_job_writes_there(cli, monkeypatch):
    store("x.zarr", sample(300, 4), (100, 4))
    cli("fit", "x.zarr", "--model", "m.npz", "-k", 1)
    report = ("report", "x.zarr", "--model", "m.npz", "--out", "out")
    with monkeypatch.context() as faulty:
        faulty.setattr(Outputs, "_put_in_place", None)
        cli(*report, code=1)
    cli("run", "x.zarr", "--out", "out", "-k", 3)
    made = outputs("out")
    store("gaps.zarr", np.full((10, 4), np.inf), (10, 4))
    cli("report", "gaps.zarr", *report[2:], code=2)
    assert outputs("out") == made
