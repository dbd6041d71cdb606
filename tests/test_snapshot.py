"""A job's result is of one state of its input, or the job fails. A time stamp is no change."""

import errno
import os
import shutil
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import streampca
from streampca import IncrementalPCA, InputError, jobs, open_source
from streampca.engine import reduction
from streampca.jobs import scoring
from streampca.sources.checksum import Checksum
from streampca.sources.formats import zarr_objects
from tests.events import before_read, counting_reads, web_server
from tests.reference import assert_agrees, batch_pca, read, sample, store
from tests.writers import WRITERS, write

pytestmark = pytest.mark.usefixtures("cli", "small_blocks")
every_format = pytest.mark.parametrize("path", WRITERS)
X, OTHER = sample(600, 6), 3 * sample(600, 6, seed=1)
FIT = ("--model", "m.npz", "-k", 2, "--workers", 1)


def files_in(path):
    return [each for each in [Path(path), *Path(path).rglob("*")] if each.is_file()]


def touch(path):
    for file in files_in(path):
        os.utime(file, ns=(0, file.stat().st_mtime_ns + 5 * 10**9))


def cut(path):
    for file in files_in(path):
        if not file.name.startswith((".z", "zarr.json")):
            os.truncate(file, file.stat().st_size // 3)


def blocks_in(path):
    return jobs.fit(path, "m.npz", n_components=2, dry_run=True).plan["blocks"]


@every_format
@pytest.mark.parametrize("event", ["moved", "cut", "rewritten"])
def test_a_change_between_or_within_passes_fails_the_job(cli, path, event):
    last_of_fit = blocks_in(write(path, X))
    act = {
        "moved": lambda: os.rename(path, "away"),
        "cut": lambda: cut(path),
        "rewritten": lambda: write(path, OTHER),
    }[event]
    for nth in {max(last_of_fit, 2), last_of_fit + 1}:
        write(path, X)
        with before_read(nth, act):
            failure = cli("run", path, "--out", "out", *FIT[2:], code=1).err
        assert "since it was opened" in failure and "Retry" in failure
        assert "damaged" not in failure and not list(Path("out").glob("[!.]*"))
        shutil.rmtree("away", ignore_errors=True)
    cli("fit", write(path, OTHER), *FIT)
    assert_agrees(streampca.load("m.npz"), batch_pca(OTHER))


@every_format
def test_a_change_after_the_last_read_is_seen_before_the_commit(cli, path, monkeypatch):
    real = streampca.fitted.record.of
    write(path, X)
    monkeypatch.setattr(
        streampca.fitted.record, "of", lambda rows: write(path, OTHER) and real(rows)
    )
    cli("fit", path, *FIT, code=1)
    assert not Path("m.npz").exists()


@every_format
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_lazy_result_is_of_the_data_as_it_was_or_fails(path):
    pca = IncrementalPCA(2).fit(write(path, X))
    scores = pca.transform(path)
    np.testing.assert_allclose(scores.compute(), pca.transform(X), atol=1e-10)
    write(path, OTHER)
    touch(path)
    with pytest.raises(OSError, match="since it was opened"):
        scores.compute()


@pytest.mark.parametrize("path", ["x.zarr", "shards.zarr"])
def test_a_lazy_result_outlives_an_append(path):
    pca = IncrementalPCA(2).fit(write(path, X[:420]))
    scores = pca.transform(path)
    zarr.open_array(path).append(X[420:])
    np.testing.assert_allclose(scores.compute(), pca.transform(X[:420]), atol=1e-10)


@every_format
def test_new_time_stamps_cost_one_read_and_change_nothing(cli, path):
    write(path, X)
    commands = [
        ("update", path, "--model", "m.npz"),
        ("project", path, "--model", "m.npz", "--out", "s.zarr"),
    ]
    with before_read(1, lambda: touch(path)):
        cli("fit", path, *FIT)
    assert_agrees(streampca.load("m.npz"), batch_pca(X))
    cli(*commands[1])
    for again in (touch, lambda path: write(path, X)):
        again(path)
        for command in commands:
            for most in (len(X), 0):
                with counting_reads() as heights:
                    assert cli(*command).outputs == []
                assert sum(heights) <= most


def test_a_restored_copy_is_current_for_run_and_can_grow(cli):
    run = ("run", store("x.zarr", X[:420], (50, 6)), "--out", "out", "-k", 2)
    cli(*run)
    shutil.copytree("x.zarr", "backup", copy_function=shutil.copyfile)
    shutil.rmtree("x.zarr"), os.rename("backup", "x.zarr")
    with counting_reads() as heights:
        assert cli(*run).outputs == []
    assert sum(heights) == 420
    store("x.zarr", X, (70, 3))  # The same values in other chunks, and more of them.
    assert cli(*run).rows_fitted == 180
    assert_agrees(streampca.load("out/model.npz"), batch_pca(X))


@every_format
def test_any_file_can_grow_but_not_change(cli, path):
    cli("fit", write(path, X[:400]), *FIT)
    assert cli("update", write(path, X), "--model", "m.npz").rows_fitted == 200
    assert_agrees(streampca.load("m.npz"), batch_pca(X))
    edited = X.copy()
    edited[77, 1:3] *= -1
    assert "rewritten" in cli("update", write(path, edited), "--model", "m.npz", code=2).err


def test_other_values_under_the_same_size_and_time_are_a_change(cli):
    np.save("x.npy", X), os.utime("x.npy", (0, 0))
    cli("fit", "x.npy", *FIT)
    np.save("x.npy", OTHER), os.utime("x.npy", (0, 0))
    cli("update", "x.npy", "--model", "m.npz", code=2)


def test_the_same_values_under_other_labels_are_a_change(cli):
    data = xr.DataArray(X, {"time": np.arange(600), "band": np.arange(6)}, name="v")
    data.to_zarr("x.zarr", consolidated=False)
    cli("fit", "x.zarr", *FIT)
    zarr.open_array("x.zarr/band")[:] = np.arange(6)[::-1]
    cli("update", "x.zarr", "--model", "m.npz", code=2)


def test_a_replacement_before_the_first_read_does_not_get_the_old_labels_or_model(cli):
    def put(x, first):
        data = xr.DataArray(x, {"time": first + np.arange(600)}, ("time", "band"), name="v")
        data.to_netcdf("x.nc")

    put(X, 0)
    cli("fit", "x.nc", *FIT)
    project = ("project", "x.nc", "--model", "m.npz", "--out", "s.zarr", "--workers", 1)
    with before_read(1, lambda: put(OTHER, 600)):
        cli(*project, code=1)
    cli(*project)

    def whiten():
        jobs.fit("x.nc", "w.npz", n_components=2, whiten=True)
        jobs.project("x.nc", "w.npz", "s.zarr")

    with before_read(1, whiten), pytest.raises(OSError, match="replaced"):
        jobs.reconstruct("s.zarr", "m.npz", "back.zarr", workers=1)


@given(st.data())
def test_a_checksum_is_the_same_for_any_cuts_and_differs_for_any_change(data):
    height, width = (data.draw(st.integers(2, 12)) for _ in range(2))
    row, column = data.draw(st.integers(1, height - 1)), data.draw(st.integers(1, width - 1))
    x = sample(height, width, dtype=data.draw(st.sampled_from(["f2", "f4", "f8", "i2"])))
    order = data.draw(st.sampled_from(["rows", "columns"]))

    def of(block, top=0, left=0):
        return Checksum.of_dense(block, top, left, width, order)

    whole = of(x)
    assert of(np.asfortranarray(x)) == whole == Checksum.parse(str(whole))
    assert of(x[:row]).merge(of(x[row:], row)) == whole
    assert of(x[:, :column]).merge(of(x[:, column:], 0, column)) == whole
    top, bottom, both = (
        Checksum.of_sparse(sparse.csr_array(b.astype("f8"))) for b in (x[:row], x[row:], x)
    )
    assert top.merge(bottom) == both
    for other in (-x, np.roll(x, 1, 0), np.roll(x, 1, 1)):
        assert of(other) != whole or np.array_equal(other, x)


def test_absent_chunks_get_one_rule_however_the_store_is_reached(cli):
    x = X.copy()
    x[:50, 3:] = 0  # Absent beside a stored chunk, so these are fill values.
    store("x.zarr", x, (50, 3))
    with web_server() as server:
        ways = [f"{server.url}/x.zarr", "x.zarr"]
        assert [cli("fit", way, *FIT).absent_chunks for way in ways] == [1, 1]
        shutil.rmtree("x.zarr/c/4")
        lazy = da.from_zarr("x.zarr")
        for way in (*ways, lazy, lazy[::-1, [4, 1, 2]] + 1, lazy.rechunk(100)):
            with pytest.raises(InputError, match="no chunk stored for rows 200 to 249"):
                IncrementalPCA(2).fit(way)
        for way in (*ways, lazy):
            pca = IncrementalPCA(2).fit(open_source(way, unwritten="skip"))
            assert_agrees(pca, batch_pca(np.delete(x, np.s_[200:250], 0)))
        x[200:250] = 0
        for way in ways:
            done = cli("fit", way, *FIT, "--unwritten", "fill")
            assert (done.absent_chunks, done.rows_fitted) == (3, 600)
            assert_agrees(streampca.load("m.npz"), batch_pca(x))
            done = cli("fit", way, *FIT, "--unwritten", "skip")
            assert (done.absent_chunks, done.rows_fitted, done.rows_skipped) == (1, 550, 50)
    assert_agrees(IncrementalPCA(2).fit(lazy[:200:2, ::-1]), batch_pca(x[:200:2, ::-1]))
    assert_agrees(IncrementalPCA(2).fit(open_source(2 * lazy, unwritten="fill")), batch_pca(2 * x))


def test_a_chunk_that_vanishes_from_a_web_server_between_passes(cli, monkeypatch):
    store("x.zarr", X, (50, 3))
    with web_server() as server:
        # A pass asks for its chunks ahead of its first read, so the chunk must go before that.
        url, score = f"{server.url}/x.zarr", scoring.score
        monkeypatch.setattr(scoring, "score", lambda *a: os.remove("x.zarr/c/4/1") or score(*a))
        assert "other values" in cli("run", url, "--out", "out", *FIT[2:], code=1).err


@pytest.mark.parametrize("with_times", [True, False])
def test_a_file_replaced_behind_a_web_server(with_times):
    with web_server(with_times) as server:
        for time, x in enumerate((X, OTHER)):
            np.save("x.npy", x), os.utime("x.npy", (0, 1e9 + time))
            jobs.run(f"{server.url}/x.npy", "out", n_components=2)
            assert_agrees(streampca.load("out/model.npz"), batch_pca(x))


def test_unwritten_rows_of_hdf5_and_lost_chunks_of_a_sparse_store():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", (800, 6), "f8", chunks=(50, 6))[:600] = X
        file.create_dataset("never", (10, 6), "f8")
    for variable, rows in (("x", "600 to 799"), ("never", "0 to 9")):
        with pytest.raises(InputError, match=f"no chunk stored for rows {rows}"):
            IncrementalPCA(2).fit(open_source("x.h5", variable))
    assert_agrees(IncrementalPCA(2).fit(open_source("x.h5", "x", "skip")), batch_pca(X))
    for name in ("data", "indices", "indptr"):
        write("cells.zarr", X)
        [chunk] = [f for f in files_in(f"cells.zarr/X/{name}") if f.name[0].isdigit()][:1]
        chunk.unlink()
        with pytest.raises(InputError, match="no chunk stored|damaged"):
            IncrementalPCA(2).fit("cells.zarr")


def test_the_members_of_a_virtual_dataset_are_in_the_snapshot(cli):
    def put(start, x):
        with h5py.File(f"data/from{start}.h5", "w") as file:
            file["x"] = x[start : start + 300]

    os.mkdir("data")
    layout = h5py.VirtualLayout(X.shape, "f8")
    for start in (0, 300):
        put(start, X)
        layout[start : start + 300] = h5py.VirtualSource(f"from{start}.h5", "x", (300, 6))
    with h5py.File("data/all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    cli("fit", "data/all.h5", *FIT)
    assert_agrees(streampca.load("m.npz"), batch_pca(X))
    put(300, OTHER)
    cli("update", "data/all.h5", "--model", "m.npz", code=2)
    with before_read(2, lambda: os.remove("data/from300.h5")):
        cli("fit", "data/all.h5", *FIT, code=1)
    assert "from300.h5 is absent" in cli("fit", "data/all.h5", *FIT, code=2).err


def test_a_listed_chunk_that_s3_does_not_have(cli, s3):
    path = store("s3://bucket/x.zarr", X, (50, 3))
    pca = IncrementalPCA(2).fit(path)
    scores = pca.transform(path)
    zarr.open_array(path)[:50] = X[:50]  # The same bytes have the same ETag.
    np.testing.assert_allclose(scores.compute(), pca.transform(X), atol=1e-10)
    with before_read(2, lambda: s3.rm("bucket/x.zarr/c/11/1")):
        # The chunk may have been fetched ahead, and then the last listing shows that it has gone.
        assert "since it was opened" in cli("fit", path, *FIT, code=1).err
    with pytest.raises(OSError, match="c/11/1 .* has gone"):
        scores.compute()


def hide(folder, instead):
    """In a worker: a mount is absent there, or holds something else."""
    real = zarr_objects.Folder.fetch

    def fetch(self, *arguments, **keywords):
        url = self.location.url.replace(folder, instead)
        return real(
            zarr_objects.Folder(streampca.location.Location.of(url)), *arguments, **keywords
        )

    zarr_objects.Folder.fetch = fetch


@pytest.mark.parametrize("instead", ["absent", "other", "copy"])
def test_a_worker_that_sees_other_files(cluster, tmp_path, instead):
    store("mount/x", X, (50, 6), compressors=None)
    store("other/x", OTHER, (50, 6), compressors=None)
    store("copy/x", X, (50, 6), compressors=None)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        client.run(hide, str(tmp_path / "mount"), str(tmp_path / instead))
        if instead == "copy":
            assert_agrees(IncrementalPCA(2).fit("mount/x"), batch_pca(X))
        else:
            with pytest.raises(OSError, match="worker does not see the same files"):
                jobs.fit("mount/x", "m.npz", n_components=2)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ESTALE, errno.EIO])
def test_an_outage_asks_for_a_retry_which_resumes(cli, monkeypatch, code):
    monkeypatch.setattr(reduction, "ROUND_SECONDS", 0)
    monkeypatch.setattr(reduction, "_CHECKPOINT_SHARE", np.inf)
    x = sample(4000, 16)
    store("x.zarr", x, (50, 16))

    def failing(*_):
        raise OSError(code, os.strerror(code))

    with (
        monkeypatch.context() as faulty,
        before_read(40, lambda: faulty.setattr(zarr_objects, "file_bytes", failing)),
    ):
        message = cli("fit", "x.zarr", *FIT, code=1).err
    assert os.strerror(code) in message and "Retry" in message and "damaged" not in message
    with counting_reads() as heights:
        cli("fit", "x.zarr", *FIT)
    assert sum(heights) < 3000
    assert_agrees(streampca.load("m.npz"), batch_pca(x))


@pytest.mark.parametrize("status", [503, 403])
@pytest.mark.parametrize(
    "failing", ["x.zarr/c/3", "x.zarr/zarr.json", "x.npy", "x.parquet", "x.nc"]
)
@pytest.mark.slow(cases=3)
def test_a_server_that_fails_is_not_bad_input(cli, failing, status):
    path = write(failing.partition("/")[0], X)
    with web_server() as server:
        cli("fit", f"{server.url}/{path}", *FIT)
        assert_agrees(streampca.load("m.npz"), batch_pca(X))
        server.failing[failing] = status
        assert "Retry" in cli("fit", f"{server.url}/{path}", *FIT, code=1).err


def test_a_declared_shape_far_beyond_the_data_is_refused_at_once(cli):
    zarr.open_array(store("x.zarr", X, (50, 6))).resize((10**12, 6))
    assert "no chunk stored for rows 600 to" in cli("fit", "x.zarr", *FIT, code=2).err


def test_counts_are_of_what_was_done(cli, capsys):
    x = X.copy()
    x[10:50, 2] = x[550:555] = np.nan
    store("x.zarr", x[:500], (50, 6))
    model = ("--model", "out/model.npz")
    commands = [
        ("run", "x.zarr", "--out", "out", "-k", 2, "--missing", "drop"),
        ("project", "x.zarr", *model, "--out", "s.zarr"),
        ("reconstruct", "s.zarr", *model, "--out", "back.zarr"),
        ("report", "x.zarr", *model, "--out", "report"),
    ]
    for command, fitted in zip(commands, (460, 0, 0, 0), strict=True):
        done = cli(*command)
        assert (done.rows, done.rows_fitted, done.rows_scored) == (500, fitted, 460)
        assert done.rows_skipped == 40
    zarr.open_array("x.zarr").append(x[500:])
    done = cli(*commands[1])
    assert (done.rows_scored, done.rows_skipped) == (95, 5)
    expected = streampca.load(model[1]).transform(x)
    np.testing.assert_allclose(read("s.zarr", "scores"), expected, atol=1e-10)
    streampca.cli.run(["update", "x.zarr", *model])
    assert "Added 95 rows to the model.\nLeft out 5 rows" in capsys.readouterr().out


def test_a_report_does_not_put_other_rows_errors_beside_scores(cli):
    store("x.zarr", X), store("y.zarr", OTHER)
    cli("run", "x.zarr", "--out", "out", "-k", 2)
    report = ("--model", "out/model.npz", "--out", "out")
    for source in (("y.zarr",), ("x.zarr", "--rows", "100:")):
        assert "scores of other rows" in cli("report", *source, *report, code=2).err
    cli("report", "x.zarr", *report)
    with pytest.raises(InputError, match="scores of other rows"):
        jobs.report(OTHER, "out/model.npz", "out")
    assert jobs.report(X, "out/model.npz", "out").rows_scored == 600


def test_a_chunk_that_an_earlier_run_read_is_not_taken_for_fill_values(cli):
    run = ("run", store("x.zarr", X, (50, 3)), "--out", "out", "-k", 2)
    cli(*run)
    os.rename("x.zarr/c/1/1", "lost")
    assert "lacks 1 chunks" in cli(*run, code=2).err
    os.symlink("nowhere", "x.zarr/c/1/1")
    assert "link to nothing" in cli("fit", "x.zarr", *FIT, code=2).err
    os.remove("x.zarr/c/1/1")
    assert_agrees(streampca.load("out/model.npz"), batch_pca(X))
    assert cli(*run, "--unwritten", "fill").absent_chunks == 1


def test_lost_chunks_behind_xarray_and_of_coordinates():
    data = xr.DataArray(
        (100 * X).astype("i2"), {"time": np.arange(600)}, ("time", "band"), name="v"
    )
    encoding = {"v": {"chunks": (50, 6)}, "time": {"chunks": (100,)}}
    data.to_zarr("x.zarr", consolidated=False, encoding=encoding)
    lazy = xr.open_zarr("x.zarr", consolidated=False).v
    pca = IncrementalPCA(2).fit(lazy)
    assert_agrees(pca, batch_pca(data), "f4")
    scores = pca.transform(lazy)
    os.rename("x.zarr/v/c/4", "lost")
    with pytest.raises(OSError, match="has gone"):
        scores.compute()
    wrapped = xr.DataArray(da.from_zarr("x.zarr/v"))
    for way in (lazy, lazy - 1, wrapped, da.from_zarr("x.zarr/v", inline_array=True)):
        with pytest.raises(InputError, match="no chunk stored for rows 200 to 249"):
            IncrementalPCA(2).fit(way)
    os.rename("lost", "x.zarr/v/c/4"), os.remove("x.zarr/time/c/2")
    with pytest.raises(InputError, match="coordinate time .* lacks its chunk 2"):
        jobs.run("x.zarr", "out")


def test_rows_of_a_virtual_dataset_that_nothing_fills():
    with h5py.File("part.h5", "w") as file:
        file["whole"] = X
        file.create_dataset("half", X.shape, "f8", chunks=(50, 6))[:300] = X[:300]
    with h5py.File("all.h5", "w") as file:
        for name in ("whole", "half"):
            layout = h5py.VirtualLayout((800, 6), "f8")
            layout[:600] = h5py.VirtualSource("part.h5", name, X.shape)
            file.create_virtual_dataset(name, layout)
    for name, cause in (("whole", "rows 600 to 799"), ("half", "never written")):
        with pytest.raises(InputError, match=cause):
            IncrementalPCA(2).fit(open_source("all.h5", name))
    assert_agrees(IncrementalPCA(2).fit(open_source("all.h5", "whole", "skip")), batch_pca(X))


def test_the_same_values_in_a_wider_dtype_are_no_change(cli):
    x = (100 * X).astype("i2")
    cli("fit", store("x.zarr", x[:420], (50, 6)), *FIT)
    array = zarr.open_array("x.zarr")
    array.resize((900, 6))
    array[420:600] = x[420:]
    assert cli("update", "x.zarr", "--model", "m.npz", "--unwritten", "skip").rows_fitted == 180
    cli("fit", write("x.npy", x), *FIT)
    assert cli("update", write("x.npy", x.astype("f8")), "--model", "m.npz").outputs == []
    cli("update", write("x.npy", x + 0.25), "--model", "m.npz", code=2)


def test_scores_are_stale_once_the_names_that_order_the_features_change(cli):
    data = xr.DataArray(X, {"name": ("station", np.arange(10, 16))}, ("time", "station"), name="v")
    data.to_zarr("x.zarr", consolidated=False)
    project = ("project", "x.zarr", "--model", "m.npz", "--out", "s.zarr")
    cli("fit", "x.zarr", *FIT), cli(*project)
    zarr.open_array("x.zarr/name")[:] = np.arange(10, 16)[::-1]
    cli(*project)
    expected = streampca.load("m.npz").transform(X[:, ::-1])
    np.testing.assert_allclose(read("s.zarr", "scores"), expected, atol=1e-10)
