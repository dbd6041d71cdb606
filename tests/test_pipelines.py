"""The scripts in pipelines/, run as users run them."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import streampca
from tests.reference import assert_agrees, batch_pca, read, sample, store

X = sample(4000, 16)


@pytest.fixture
def script(cli, monkeypatch):
    def run(command):
        name, *words = command.split()
        monkeypatch.setattr(sys, "argv", [name, *words])
        try:
            runpy.run_path(Path(__file__).parents[1] / "pipelines" / name, run_name="__main__")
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


def test_rolling_merges_the_last_periods(script):
    for month in (0, 1, 2, 3, 3):
        np.save("today.npy", X[1000 * month : 1000 * (month + 1)])
        assert script(f"rolling.py today.npy --period m{month + 7} --out out --window 2 -k 3") == 0
    assert_agrees(streampca.load("out/model.npz"), batch_pca(X[2000:]))
