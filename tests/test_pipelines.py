"""The scripts in pipelines/, run as users run them."""

import ast
import errno
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import streampca
from streampca import jobs
from tests.plant import Plant, readings
from tests.reference import assert_agrees, batch_pca, read, sample, store

X = sample(4000, 16)
PIPELINES = Path(__file__).parents[1] / "pipelines"


@pytest.fixture
def script(cli, monkeypatch):
    def run(command):
        name, *words = command.split()
        monkeypatch.setattr(sys, "argv", [name, *words])
        try:
            runpy.run_path(PIPELINES / name, run_name="__main__")
        except SystemExit as stop:
            return stop.code
        return 0

    return run


def test_batch(script):
    store("x.zarr", X)
    assert script("batch.py x.zarr --out out -k 3") == 0
    assert_agrees(pca := streampca.load("out/model.npz"), batch_pca(X))
    np.testing.assert_allclose(read("out/scores.zarr", "scores"), pca.transform(X), atol=1e-10)
    np.testing.assert_allclose(
        read("out/errors.zarr", "squared_error"), pca.reconstruction_error(X)
    )
    assert script("batch.py none.zarr --out out") == 2


def test_nightly_never_learns_from_rows_that_fail_the_gate(script):
    night = "nightly.py x.zarr --out out -k 4"
    array = zarr.open_array(store("x.zarr", X[:2050], (500, 16)))
    assert (script(night), script(night)) == (0, 0)
    array.append(X[2050:2150] + 9)
    assert (script(night), script(night)) == (3, 3)
    array.append(X[2150:])
    assert script(night) == 0
    assert_agrees(streampca.load("out/model.npz"), batch_pca(np.delete(X, np.s_[2050:2150], 0)))
    array[2050:2150] = X[2050:2150]
    assert script(night) == 0
    assert_agrees(streampca.load("out/model.npz"), batch_pca(X))


def test_nightly_writes_scores_after_bad_nights(script):
    night = "nightly.py days/*.parquet --out watch -k 3 --scores s.zarr"
    plant = Plant("parquet").run_in(1)
    for _ in range(3):
        plant.add()
    plant.file(1).write_bytes(b"")
    pd.read_parquet(plant.file(2)).drop(columns="s0").to_parquet(plant.file(2))
    assert script(night) == 3
    x = plant.healthy()
    x[7, 1] = np.inf
    plant.add(x)
    assert script(night) == 0
    scores = read("s.zarr", "scores")
    assert np.flatnonzero(np.isnan(scores[:, 0])).tolist() == [*range(480, 960), 1440 + 7]
    expected = streampca.load("watch/model.npz").transform(pd.read_parquet(plant.file(3)))
    np.testing.assert_allclose(scores[960:1440], expected, atol=1e-10)


def test_rolling_is_not_blinded_by_a_wild_reading(script, capsys):
    Path("job.toml").write_text("n_components = 3\nstandardize = true\nmax_flagged = 0.1")
    periods = [readings(480, seed) for seed in range(3)]
    periods[1][77, 5] = -9999
    periods[2][100:200, 5] += 3
    codes = []
    for number, x in enumerate(periods):
        np.save("today.npy", x)
        codes.append(script(f"rolling.py today.npy --config job.toml --out o --period {number}"))
    assert codes == [0, 0, 3] and "1 row is far out" in capsys.readouterr().out
    sound = np.delete(np.vstack(periods[:2]), 480 + 77, 0)
    assert_agrees(streampca.load("o/before.npz"), batch_pca(sound, standardize=True))
    assert not list(Path("o").glob("scratch*"))


def test_rolling_merges_the_last_periods(script):
    for month in (0, 1, 2, 3, 3):
        np.save("today.npy", X[1000 * month : 1000 * (month + 1)])
        assert script(f"rolling.py today.npy --period m{month + 7} --out out --window 2 -k 3") == 0
    assert_agrees(streampca.load("out/model.npz"), batch_pca(X[2000:]))


def test_rolling_on_a_growing_array_reports_each_period(script):
    array = zarr.open_array(store("x.zarr", X[:1000], (300, 16)))
    Path("job.toml").write_text(
        "source = 'x.zarr'\nout = 'out'\nn_components = 3\nmax_flagged = 0.2"
    )
    command = "rolling.py --config job.toml --growing --window 2 --period "
    assert script(command + "w9") == script(command + "w9") == 0
    array.append(X[1000:2500])
    assert script(command + "w10") == 0
    array.append(X[2500:] + 3)
    assert script(command + "w11") == 3
    assert script(command + "w10") == 0
    x = np.vstack([X[1000:2500], X[2500:] + 3])
    assert_agrees(streampca.load("out/model.npz"), batch_pca(x))
    assert [len(read(f"out/reports/w{n}/errors.zarr", "t2")) for n in (9, 10, 11)] == [
        1000,
        1500,
        1500,
    ]


@pytest.mark.parametrize("name", ["batch.py", "nightly.py --scores s.zarr"])
def test_a_config_file(script, name):
    store("x.zarr", X)
    Path("job.toml").write_text(
        "source = 'x.zarr'\nout = 'out'\nn_components = 2\nstandardize = true"
    )
    assert script(f"{name} --config job.toml -k 3") == 0
    assert_agrees(pca := streampca.load("out/model.npz"), batch_pca(X, standardize=True))
    assert pca.n_components_ == 3 and script(name) == 2


@pytest.mark.slow(cases=1)
def test_pipelines_write_to_an_object_store(script, s3):
    night = "nightly.py x.zarr --out s3://bucket/nightly -k 4"
    array = zarr.open_array(store("x.zarr", X[:2000], (500, 16)))
    assert (script(night), script(night)) == (0, 0)
    array.append(X[2000:2100] + 9)
    assert (script(night), script(night)) == (3, 3)
    for week in (0, 1, 2):
        np.save("today.npy", X[1000 * week : 1000 * (week + 1)])
        options = f"--period w{week + 8} --out s3://bucket/rolling --window 2 -k 3"
        assert script(f"rolling.py today.npy {options}") == 0
    assert_agrees(streampca.load("s3://bucket/rolling/model.npz"), batch_pca(X[1000:3000]))


@pytest.mark.parametrize("out", ["s3://name:hunter2@bucket/out", "nonesuch://bucket/out"])
def test_nightly_refuses_an_unusable_url(script, s3, capsys, out):
    store("x.zarr", X)
    assert script(f"nightly.py x.zarr --out {out}") == 2
    assert "hunter2" not in capsys.readouterr().err


def outage(*arguments, **keywords):
    raise OSError(errno.EIO, "The disk\nis gone")


@pytest.mark.parametrize("command", ["batch.py", "nightly.py", "rolling.py --period 1"])
def test_an_outage_ends_with_one_line(script, monkeypatch, capsys, command):
    monkeypatch.setattr(jobs, "fit", outage)
    monkeypatch.setattr(jobs, "monitor", outage)
    assert script(f"{command} x.zarr --out out") == 1
    assert capsys.readouterr().err == "Error: OSError: [Errno 5] The disk is gone\n"


@pytest.mark.parametrize("path", sorted(PIPELINES.glob("*.py")), ids=lambda path: path.name)
def test_pipelines_use_only_public_names(path):
    used = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and "(" not in ast.unparse(node):
            used.add(ast.unparse(node))
    used = {name.removesuffix(".read") for name in used}
    ours = {name for name in used if name.partition(".")[0] in ("streampca", "jobs")}
    public = {"streampca", *(f"streampca.{name}" for name in streampca.__all__)}
    public |= {f"{home}.{name}" for home in ("jobs", "streampca.jobs") for name in jobs.__all__}
    assert ours
    assert ours - public == set()
