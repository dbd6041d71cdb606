"""What goes over the wire to an object store, as an S3 server on loopback sees it."""

import multiprocessing
import threading
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import anndata
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from scipy import sparse

import streampca
from benchmarks import far_store
from streampca import IncrementalPCA, jobs, s3, transfers
from streampca.engine import partition
from streampca.location import Location
from tests.events import before_read
from tests.reference import assert_agrees, batch_pca, read, sample, store

X = sample(24_000, 40)
URL = f"s3://{far_store.BUCKET}"


@pytest.fixture
def far(tmp_path, monkeypatch):
    """The working folder is its bucket."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(partition, "BLOCK_BYTES", 2**19)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # Where jobs lock their URLs.
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    with far_store.Server(tmp_path, wait=0.005) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in far_store.environment(server.endpoint).items():
            monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield server
        server.shutdown()


def _hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X, chunks=(1000, 20), compression="lzf")


def _parquet(path):
    frame = pd.DataFrame(X).rename(columns="f{}".format)
    frame.to_parquet(path, row_group_size=2000, use_dictionary=False)


def _netcdf(path, **encoding):
    xr.Dataset({"v": (("time", "cell"), X)}).to_netcdf(path, encoding={"v": encoding})


WRITERS = {
    "x.zarr": lambda path: store(path, X, (300, 40)),
    "shards.zarr": lambda path: store(path, X, (250, 20), shards=(7000, 40)),
    "x.npy": lambda path: np.save(path, X),
    "x.parquet": _parquet,
    "x.h5": _hdf5,
    "x.nc": _netcdf,
    "chunked.nc": lambda path: _netcdf(path, chunksizes=(2000, 40), zlib=True),
    "csr.h5ad": lambda path: anndata.AnnData(sparse.csr_matrix(X)).write_h5ad(path),
}


def bytes_sent_twice(server):
    spans = defaultdict(list)
    for method, key, first, size in server.log:
        if method == "GET" and size:
            spans[key].append((first, first + size))
    return sum(
        max(min(end, later_end) - later, 0)
        for each in spans.values()
        for (_, end), (later, later_end) in pairwise(sorted(each))
    )


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow(cases=4)
def test_a_pass_asks_ahead_and_for_no_value_twice(far, name):
    WRITERS[name](name)
    source = streampca.open_source(f"{URL}/{name}")
    far.log.clear()
    far.wait = 0.05
    far.most_waiting = 0
    jobs.fit(source, "model.npz", n_components=5, workers=1)
    assert_agrees(streampca.load("model.npz"), batch_pca(X))
    assert far.most_waiting >= 4  # With one worker.
    # A page of metadata may overlap the values beside it.
    assert bytes_sent_twice(far) < 0.15 * X.nbytes
    assert sum(method == "HEAD" for method, *_ in far.log) <= 6


def test_each_chunk_is_one_request(far):
    store("x.zarr", X, (300, 40))
    IncrementalPCA(5).fit(f"{URL}/x.zarr")
    chunks = [(method, key) for method, key, *_ in far.log if "/c/" in key]
    assert sorted(chunks) == sorted(("GET", f"x.zarr/c/{i}/0") for i in range(80))


@pytest.mark.parametrize("name", ["x.zarr", "shards.zarr", "x.parquet"])
@pytest.mark.slow(cases=1)
def test_workers_read_ahead_and_write_behind(far, name):
    from distributed import Client

    WRITERS[name](name)
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None):
        jobs.run(f"{URL}/{name}", f"{URL}/out", n_components=5)
    pca = streampca.load("out/model.npz")
    assert_agrees(pca, batch_pca(X))
    expected = (X - pca.mean_) @ pca.components_.T
    np.testing.assert_allclose(read("out/scores.zarr", "scores"), expected, atol=1e-9)


def test_a_long_listing_goes_in_stretches_and_misses_nothing(far):
    store("x.zarr", X[:3000, :4], (2, 4), compressors=None)
    assert_agrees(IncrementalPCA(2).fit(f"{URL}/x.zarr"), batch_pca(X[:3000, :4]))
    place, splits = Location.of(f"{URL}/x.zarr"), ["c/1", "c/500/0", "c/500/0", "d"]
    assert list(place.versions(splits)) == list(place.versions())


def test_both_clients_give_an_object_the_same_version(far):
    """Models store digests of these, also those that s3fs alone has listed."""
    store("x.zarr", X[:100])
    fast, slow = (Location.of(f"{URL}/x.zarr", options) for options in ({}, {"max_concurrency": 2}))
    assert s3.bucket_of(fast.fs, far_store.BUCKET) and not s3.bucket_of(slow.fs, far_store.BUCKET)
    assert dict(fast.versions()) == dict(slow.versions())
    assert (fast / "c/0/0").version() == (slow / "c/0/0").version()
    assert (fast / "c/0/0").read((-5, 5)) == (slow / "c/0/0").read((-5, 5))


def test_a_shard_that_is_appended_to_after_its_index_was_read(far):
    path = store("x.zarr", X[:9000], (500, 20), shards=(4000, 40))
    scores = IncrementalPCA(3).fit(X).transform(f"{URL}/x.zarr")
    zarr.open_array(path).append(X[9000:11_000])
    expected = IncrementalPCA(3).fit(X).transform(X[:9000])
    np.testing.assert_allclose(scores.compute(), expected, atol=1e-9)


def test_a_file_that_is_replaced_between_passes(far, cli):
    np.save("x.npy", X)
    np.save("new.npy", X[::-1])
    with before_read(1, lambda: Path("new.npy").replace("x.npy")):  # At once, as a store does it.
        err = cli("run", f"{URL}/x.npy", "--out", "out", "-k", 2, "--workers", 1, code=1).err
    assert "since it was opened" in err and not Path("out/model.npz").exists()


def test_a_write_that_fails_behind_the_pass_fails_the_job(far, cli, monkeypatch):
    store("x.zarr", X)
    real = s3.Bucket.put

    def put(bucket, key, content):
        if key.endswith("scores/c/2/0"):
            raise ConnectionError("no answer")
        real(bucket, key, content)

    with monkeypatch.context() as patch:
        patch.setattr(s3.Bucket, "put", put)
        assert "no answer" in cli("run", "x.zarr", "--out", f"{URL}/out", "-k", 2, code=1).err
    assert cli("run", "x.zarr", "--out", f"{URL}/out", "-k", 2).rows_scored == len(X)
    assert np.isfinite(read("out/scores.zarr", "scores")).all()


def test_storage_options_reach_the_store_and_nothing_else(far, cli, monkeypatch):
    store("x.zarr", X[:500])
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    public = {"anon": True, "endpoint_url": far.endpoint}
    source = streampca.open_source(f"{URL}/x.zarr", storage_options=public)
    assert_agrees(IncrementalPCA(3).fit(source), batch_pca(X[:500]))

    flag = ["--storage-options", f"key=me,secret=hunter2,client_kwargs.endpoint_url={far.endpoint}"]
    said = cli("run", f"{URL}/x.zarr", "--out", f"{URL}/out", "-k", 2, *flag).err
    said += cli("info", f"{URL}/absent.zarr", *flag, code=2).err
    said += cli("info", "x.zarr", "--storage-options", "hunter2", code=2).err
    said += cli("info", f"{URL}/x.zarr", "--storage-options", "passphrase=hunter2", code=2).err
    assert "has 'passphrase'" in said
    assert "hunter2" not in said + repr(vars(source))
    for file in filter(Path.is_file, Path("out").rglob("*")):
        content = file.read_bytes()
        assert b"hunter2" not in content and "hunter2".encode("utf-32-le") not in content


def test_a_forked_process_can_read_too(far):
    np.save("x.npy", X[:500])
    IncrementalPCA(2).fit(f"{URL}/x.npy")
    child = multiprocessing.get_context("fork").Process(
        target=jobs.fit, args=(f"{URL}/x.npy", "m.npz")
    )
    child.start()
    child.join(60)
    child.kill()
    assert_agrees(streampca.load("m.npz"), batch_pca(X[:500]))


def test_replies_that_wait_stay_within_their_room():
    sent, most = [], 0

    def requests_of(block):  # Neighbours share one.
        return [
            transfers.Request(i, None, lambda i=i: sent.append(i) or i, 10)
            for i in (block, block + 1)
        ]

    ahead = transfers.Transfers(range(50), requests_of, room=45)
    for block in range(50):
        with ahead.reading(block):
            assert list(transfers.fetch(requests_of(block))) == [block, block + 1]
            most = max(most, len(sent) - block)
    assert sorted(sent) == list(range(51)) and most <= 4
