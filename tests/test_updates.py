"""Reruns and updates read only what is new, and never pass a stale model off as current."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import streampca
from streampca import IncrementalPCA, InputError, jobs
from tests.reference import (
    assert_agrees,
    assert_bound_holds,
    batch_pca,
    counted,
    read,
    sample,
    store,
)

X = sample(1000, 8)


def append(path, rows):
    zarr.open_array(path).append(rows)


def test_an_update_adds_only_the_new_rows_and_a_second_changes_nothing(cli):
    store("x.zarr", X[:250], (100, 8))
    cli("fit", "x.zarr", "--model", "m.npz", "-k", 3)
    for start, stop in ((250, 260), (260, 270), (270, 300), (300, 730), (730, 1000)):
        append("x.zarr", X[start:stop])
        array, reads = counted("x.zarr")
        assert jobs.update(array, "m.npz").rows_fitted == stop - start
        assert min(int(key.split("/")[1]) for key in reads) == start // 100
        assert_agrees(streampca.load("m.npz"), batch_pca(X[:stop]))
        saved, reads[:] = Path("m.npz").read_bytes(), []
        assert jobs.update(array, "m.npz").rows_fitted == 0
        assert not reads and Path("m.npz").read_bytes() == saved
    assert len(streampca.load("m.npz")._fit.record) == 1


def test_new_files_and_other_spellings_of_old_ones(cli, tmp_path):
    np.save("day-1.npy", X[:400])
    zarr.create_group("g.zarr").create_array("v", data=X[400:700])
    cli("fit", "day-1.npy", "g.zarr", "--model", "m.npz")
    os.symlink("g.zarr", "link")
    for spelling in (tmp_path / "day-1.npy", f"file://{tmp_path}/g.zarr/", "./link/v"):
        assert cli("update", spelling, "--model", "m.npz").rows_fitted == 0
    np.save("day-2.npy", X[700:])
    assert cli("update", "day-*.npy", "--model", "m.npz").rows_fitted == 300
    assert_agrees(streampca.load("m.npz"), batch_pca(X))
    os.rename("day-1.npy", "archived.npy")
    np.save("day-1.npy", sample(400, 8, seed=1))
    store("grown.zarr", np.vstack([X[700:], X[:5]]))
    for moved in ("archived.npy", "grown.zarr"):
        assert "moved or copied" in cli("update", moved, "--model", "m.npz", code=2).err
        cli("fit", moved, "--model", "part.npz")
        assert (
            "moved or copied" in cli("merge", "m.npz", "part.npz", "--model", "n.npz", code=2).err
        )


@pytest.mark.parametrize("change", ["old row", "row in the last chunk", "replaced", "shrunk"])
def test_changed_history_is_noticed(cli, change):
    store("x.zarr", X[:250], (100, 8))
    cli("run", "x.zarr", "--out", "out", "-k", 3)
    array = zarr.open_array("x.zarr")
    if change == "replaced":
        store("x.zarr", X[500:750], (100, 8))
    elif change == "shrunk":
        array.resize((220, 8))
    else:
        array[5 if change == "old row" else 249, 3] += 1e-6
        array.append(X[250:300])
    assert "Fit the data again" in cli("update", "x.zarr", "--model", "out/model.npz", code=2).err
    now = read(".", "x.zarr")
    assert cli("run", "x.zarr", "--out", "out", "-k", 3).rows_fitted == len(now)
    assert_agrees(streampca.load("out/model.npz"), batch_pca(now))


def test_run_again_does_only_what_is_needed(cli):
    store("x.zarr", X[:650], (100, 8))
    first = jobs.run("x.zarr", "out", n_components=3)
    array, reads = counted("x.zarr")
    again = jobs.run(array, "out", n_components=3)
    assert (reads, again.outputs, again.report) == ([], (), first.report)
    shutil.rmtree("out/scores.zarr")
    assert cli("run", "x.zarr", "--out", "out", "-k", 3).rows_fitted == 0
    append("x.zarr", X[650:])
    for flags, fitted, options in (
        ("-k 3", 350, {}),
        ("-k 5", 0, {}),
        ("-k 5 --standardize", 1000, {"standardize": True}),
    ):
        result = cli("run", "x.zarr", "--out", "out", *flags.split())
        assert result.rows_fitted == fitted
        assert_agrees(pca := streampca.load("out/model.npz"), batch_pca(X, **options))
        np.testing.assert_allclose(read("out/scores.zarr", "scores"), pca.transform(X), atol=1e-10)
        assert zarr.open_group("out/scores.zarr").attrs["model_id"] == result.model_id
    assert (
        cli("run", "x.zarr", "--out", "out", "-k", 5, "--standardize", "--rows", "100:").rows_fitted
        == 900
    )


@pytest.mark.parametrize(
    "options",
    [{"solver": "krylov"}, {"missing": "mean"}, {"solver": "svd"}, {"half_life": 90}],
    ids=str,
)
def test_every_kind_of_model_can_be_updated(cli, options):
    x = sample(500, 300)
    store("x.zarr", x[:430], (100, 300))
    jobs.fit("x.zarr", "m.npz", n_components=3, **options)
    append("x.zarr", x[430:])
    assert jobs.update("x.zarr", "m.npz").rows_fitted == 70
    weights = 0.5 ** (np.arange(500)[::-1] / options.get("half_life", np.inf))
    assert_agrees(streampca.load("m.npz"), batch_pca(x, weights=weights))


@pytest.mark.filterwarnings("default::streampca.AccuracyWarning")
def test_an_update_says_when_a_wide_models_old_rows_are_gone(cli):
    np.save("a.npy", sample(200, 300)), np.save("b.npy", sample(200, 300, seed=1))
    cli("fit", "a.npy", "--model", "m.npz", "-k", 2, "--solver", "krylov")
    np.save("a.npy", sample(200, 300, seed=2))
    assert "cannot be read again" in cli("update", "b.npy", "--model", "m.npz").err
    x = np.vstack([sample(200, 300), sample(200, 300, seed=1)])
    assert_bound_holds(streampca.load("m.npz"), batch_pca(x))


def test_an_update_keeps_the_signs(cli):
    t = np.random.default_rng(0).standard_normal((600, 1))
    x = np.vstack([t[:100] * [1, -0.9], t[100:] * [0.9, -1]])
    store("x.zarr", x[:100], (100, 2))
    cli("run", "x.zarr", "--out", "out", "-k", 1)
    append("x.zarr", x[100:])
    cli("run", "x.zarr", "--out", "out", "-k", 1)
    np.testing.assert_allclose(
        streampca.load("out/model.npz").components_, -IncrementalPCA(1).fit(x).components_
    )


def test_project_appends_only_the_new_scores(cli, small_blocks):
    store("x.zarr", X[:650], (100, 8))
    cli("fit", "x.zarr", "--model", "m.npz", "-k", 3)
    jobs.project("x.zarr", "m.npz", "s.zarr")
    append("x.zarr", X[650:])
    array, reads = counted("x.zarr")
    assert jobs.project(array, "m.npz", "s.zarr").rows_scored == 350
    assert min(int(key.split("/")[1]) for key in reads) == 6
    np.testing.assert_allclose(
        read("s.zarr", "scores"), streampca.load("m.npz").transform(X), atol=1e-10
    )
    assert jobs.project(array, "m.npz", "s.zarr").rows_scored == 0
    cli("update", "x.zarr", "--model", "m.npz")
    assert jobs.project(array, "m.npz", "s.zarr").rows_scored == 1000


def test_disjoint_ranges_merge_to_the_whole_and_overlaps_are_refused(cli):
    store("x.zarr", X, (100, 8))
    for name, rows in (("a", ":333"), ("b", "333:340"), ("c", "340:"), ("z", "300:400")):
        cli("fit", "x.zarr", "--model", f"{name}.npz", "--rows", rows, "-k", 3)
    cli("merge", "c.npz", "a.npz", "b.npz", "--model", "m.npz")
    assert_agrees(streampca.load("m.npz"), batch_pca(X))
    assert cli("update", "x.zarr", "--model", "m.npz").rows_fitted == 0
    assert "Rows 300 to 332" in cli("merge", "a.npz", "z.npz", "--model", "n.npz", code=2).err
    assert cli("update", "x.zarr", "--model", "z.npz").rows_fitted == 900
    assert_agrees(streampca.load("z.npz"), batch_pca(X))


def test_rows_appended_during_a_job_wait_for_the_next(cli, monkeypatch):
    from streampca.sources.formats.zarr_reader import Reader

    store("x.zarr", X[:250], (100, 8))
    original, pending = Reader.read, [X[250:]]

    def appending(*arguments):
        while pending:
            append("x.zarr", pending.pop())
        return original(*arguments)

    monkeypatch.setattr(Reader, "read", appending)
    assert (
        cli("run", "x.zarr", "--out", "out").rows == len(read("out/scores.zarr", "scores")) == 250
    )
    assert cli("run", "x.zarr", "--out", "out").rows_fitted == 750
    assert_agrees(streampca.load("out/model.npz"), batch_pca(X))


def test_rows_from_memory_cannot_be_told_apart(cli):
    store("x.zarr", X)
    IncrementalPCA(2).fit(X).save("m.npz")
    with pytest.raises(InputError, match="no telling which rows are new"):
        jobs.update("x.zarr", "m.npz")
    IncrementalPCA(2).fit("x.zarr").save("m.npz")
    assert jobs.update("x.zarr", "m.npz").rows_fitted == 0


def test_an_output_that_lost_a_file_or_whose_labels_changed_is_written_again(cli):
    data = xr.DataArray(X, {"time": np.arange(1000)}, ["time", "band"], name="v")
    data.to_zarr("x.zarr", consolidated=False)
    for command in ("run x.zarr --out out", "project x.zarr --model out/model.npz --out s.zarr"):
        group = "out/scores.zarr" if "run" in command else "s.zarr"
        cli(*command.split())
        scores = read(group, "scores")
        os.remove(f"{group}/scores/c/0/0")
        cli(*command.split())
        zarr.open_array("x.zarr/time")[:] += 365
        cli(*command.split())
        np.testing.assert_array_equal(read(group, "scores"), scores)
        np.testing.assert_array_equal(read(group, "time"), read("x.zarr", "time"))


def test_a_glob_passes_over_our_own_outputs(cli):
    store("x.zarr", X)
    cli("fit", "*.zarr", "--model", "m.npz", "-k", "all")
    cli("project", "*.zarr", "--model", "m.npz", "--out", "s.zarr", "--missing", "drop")
    cli("reconstruct", "s.zarr", "--model", "m.npz", "--out", "r.zarr")
    assert cli("update", "*.zarr", "--model", "m.npz").rows_fitted == 0
