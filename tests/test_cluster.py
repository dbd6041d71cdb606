"""Worker processes of dask.distributed, and an S3 server, both on loopback."""

import json
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, get_task_stream

import streampca
from streampca import IncrementalPCA, InputError, jobs
from streampca.engine import reduction
from streampca.location import redact
from streampca.report import page
from streampca.sources.formats.zarr_reader import Reader
from tests.reference import assert_agrees, batch_pca, read, sample, store


def test_workers_read_and_write_the_stores_themselves(cli, cluster, monkeypatch):
    store("x.zarr", sample(80_003, 64, dtype="f4"), (9000, 64))
    local = cli("run", "x.zarr", "--out", "local", "-k", 3)
    monkeypatch.setattr(Reader, "read", None)  # In this process only.
    with Client(cluster, set_as_default=False) as client, get_task_stream(client) as tasks:
        remote = cli(
            "run", "x.zarr", "--out", "out", "-k", 3, "--scheduler", cluster.scheduler_address
        )
    shares = Counter(task["worker"] for task in tasks.data)
    assert len(shares) == 2 and min(shares.values()) > max(shares.values()) / 4
    assert remote.plan["tasks"] == local.plan["tasks"] == 9
    assert (remote.model_id, remote.mean_error) == (local.model_id, local.mean_error)
    np.testing.assert_array_equal(
        read("out/scores.zarr", "scores"), read("local/scores.zarr", "scores")
    )


def test_an_active_client_serves_every_route(tmp_path, cluster, small_blocks):
    x = sample(300, 700)
    reference, gaps = batch_pca(x), x.copy()
    gaps[77, 5] = np.nan
    with Client(cluster):
        for data in (da.from_array(x, 100).persist(), store(tmp_path / "x", x, (300, 50)), x):
            for solver in ("auto", "krylov"):
                assert_agrees(pca := IncrementalPCA(3, solver=solver).fit(data), reference)
            np.testing.assert_allclose(
                pca.transform(data), reference.z @ pca.components_.T, atol=1e-9
            )
        with pytest.raises(InputError, match="row 77, feature 5"):
            IncrementalPCA(3).fit(store(tmp_path / "gaps", gaps))


def test_the_budget_follows_the_workers_limits(tmp_path, cluster):
    zarr.create_array(
        path := tmp_path / "x", shape=(10**6, 1000), chunks=(200_000, 1000), dtype="f4"
    )
    with Client(cluster), pytest.raises(InputError, match="worker"):
        jobs.fit(path, tmp_path / "m.npz", unwritten="fill", dry_run=True)


def test_a_worker_killed_mid_fit_changes_nothing(tmp_path, cluster, small_blocks):
    path = store(tmp_path / "x", sample(30_000, 16), (100, 16))
    calm = jobs.fit(path, tmp_path / "calm.npz", n_components=3)
    with Client(cluster) as client, ThreadPoolExecutor() as pool:
        victim, pid = next(iter(client.run(os.getpid).items()))
        job = pool.submit(jobs.fit, path, tmp_path / "m.npz", n_components=3)
        while not (client.has_what()[victim] and client.processing()[victim]):
            assert not job.done(), job.result()
            time.sleep(0.002)
        os.kill(pid, signal.SIGKILL)
        assert job.result().model_id == calm.model_id


def test_a_million_chunks_are_not_a_million_tasks(tmp_path):
    zarr.create_array(
        path := tmp_path / "x", shape=(2**15 * 10**6, 256), chunks=(2**15, 256), dtype="f4"
    )
    plan = jobs.run(path, tmp_path / "out", unwritten="fill", dry_run=True).plan
    assert plan["tasks"] <= 4096 and plan["block_rows"] == 2**15
    assert len(list(reduction._subtrees(0, plan["tasks"], 4095))) <= 12


def test_the_chain_on_an_object_store(cli, s3, monkeypatch):
    x, run = sample(500, 6), ["run", "s3://bucket/x.zarr", "--out", "s3://bucket/out", "-k", 6]
    store("s3://bucket/x.zarr", x[:250], (100, 6))
    cli(*run)
    assert cli(*run).outputs == []
    zarr.open_array("s3://bucket/x.zarr").append(x[250:])

    with monkeypatch.context() as faulty:
        faulty.setattr(page, "render", None)
        cli(*run, code=1)
    back = [
        "reconstruct",
        "s3://bucket/out/scores.zarr",
        "--model",
        "s3://bucket/out/model.npz",
        "--out",
        "s3://bucket/back.zarr",
    ]
    assert "not complete" in cli(*back, code=2).err
    assert not s3.exists("bucket/out/report.json")

    assert cli(*run).rows_fitted == 250
    assert_agrees(streampca.load("s3://bucket/out/model.npz"), batch_pca(x))
    cli(*back)
    np.testing.assert_allclose(read("s3://bucket/back.zarr", "reconstruction"), x)
    assert json.loads(s3.cat("bucket/out/report.json"))["rows"] == 500
    for content in s3.cat("bucket/out", recursive=True, on_error="omit").values():
        assert b"dummy-" not in content and "dummy-".encode("utf-32-le") not in content

    np.save("more.npy", sample(9, 6, seed=1))
    s3.put("more.npy", "bucket/more-1.npy")
    assert (
        cli("update", "s3://bucket/more-*.npy", "--model", "s3://bucket/out/model.npz").rows_fitted
        == 9
    )
    zarr.open_array("s3://bucket/x.zarr")[0, 0] = 0
    cli("update", "s3://bucket/x.zarr", "--model", "s3://bucket/out/model.npz", code=2)


@pytest.mark.parametrize(
    "url", ["s3://id:se/cret@bucket/x", "s3://to:k@en@bucket/x", "s3://bucket/x?sig=secret&a=1"]
)
def test_credentials_in_a_url_are_never_shown(url):
    assert redact(f"Reading '{url}' failed") == "Reading 's3://bucket/x' failed"
