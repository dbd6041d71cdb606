"""The same answers from every device, with the data and the large state staying there."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

import streampca
from streampca import AccuracyWarning, IncrementalPCA, InputError, jobs
from streampca.core import devices
from streampca.core.devices import device_of, dtype_of, to_host
from streampca.engine import machine, reduction
from tests.devices import STRICT, device, on_each_device
from tests.reference import (
    assert_agrees,
    assert_bound_holds,
    batch_pca,
    counted,
    read,
    sample,
    store,
)

OPTIONS = [
    {},
    {"standardize": True},
    {"center": False},
    {"feature_weights": np.linspace(0.5, 2, 300)},
]


@on_each_device
@pytest.mark.parametrize("solver", ["covariance", "svd", "krylov"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "".join(options))
def test_each_solver_agrees_with_batch_pca(name, solver, options, small_blocks):
    x, weights = sample(700, 300), np.arange(700) % 3
    x[:, 5] = 7
    given = device(name).put(x.copy())
    pca = IncrementalPCA(5, solver=solver, device=name, **options)
    pca.fit(given, sample_weight=device(name).put(weights))
    assert_agrees(pca, batch_pca(x, weights=weights, **options))
    np.testing.assert_array_equal(to_host(given), x)


@on_each_device
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u1", "?"])
@pytest.mark.parametrize("size", [1, 33, 400])
def test_a_stream_agrees_and_keeps_its_scatter_there(name, dtype, size):
    x = (sample(400, 20) > 0 if dtype == "?" else 50 + sample(400, 20)).astype(dtype)
    pca = IncrementalPCA(3, device=name)
    for start in range(0, len(x), size):
        pca.partial_fit(device(name).put(x[start : start + size]))
    assert_agrees(pca, batch_pca(x), dtype)
    assert device_of(pca._fit.summary.form.matrix) == device(name)


@on_each_device
def test_a_truncated_stream_keeps_its_bound(name):
    x = sample(300, 8300, dtype=np.float32)
    pca = IncrementalPCA(3, device=device(name))
    with pytest.warns(AccuracyWarning):
        assert_bound_holds(pca.fit(iter(np.array_split(x, 3))), batch_pca(x))


@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        {"whiten": True, "standardize": True},
        {"rotation": "varimax", "exclude": [2], "half_life": 100},
        {"missing": "mean", "missing_values": -1, "preprocess": ["log1p"]},
        {"preprocess": ["total:100", "sqrt", "l2"]},
        {"missing": "drop", "missing_values": -1, "sample_axes": (0, 2)},
    ],
)
def test_scoring_gives_what_the_host_does_where_the_input_is(name, options):
    x = (40 + sample(240, 12)).astype(np.float32)
    if "missing" in options:
        x[::7, 3] = -1
    x = x.reshape(20, 12, 12).transpose(0, 2, 1) if "sample_axes" in options else x
    given, host = device(name).put(x), IncrementalPCA(4, **options).fit(x)
    pca = IncrementalPCA(4, device=name, **options).fit(given)
    for method in ("transform", "reconstruction_error", "hotelling_t2", "score_samples"):
        found, expected = getattr(pca, method)(given), getattr(host, method)(x)
        assert device_of(found) == device(name)
        np.testing.assert_allclose(to_host(found), expected, rtol=1e-3, atol=1e-4)
        np.testing.assert_allclose(getattr(pca, method)(x), to_host(found), rtol=1e-6, atol=1e-6)
    back = pca.inverse_transform(pca.transform(given), components=[0, 2])
    assert device_of(back) == device(name) and dtype_of(back) == np.float32
    expected = host.inverse_transform(host.transform(x), components=[0, 2])
    np.testing.assert_allclose(to_host(back), expected, rtol=1e-5)
    assert pca.score(given) == pytest.approx(host.score(x), rel=1e-4)


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_a_batch_is_not_copied_to_the_host(monkeypatch, solver):
    x, sizes = sample(6000, 400), []
    given, copy = device(STRICT).put(x), np.from_dlpack
    monkeypatch.setattr(np, "from_dlpack", lambda values: sizes.append(values.size) or copy(values))
    pca = IncrementalPCA(3, solver=solver).fit(given)
    pca.inverse_transform(pca.transform(given))
    IncrementalPCA(3).partial_fit(given).partial_fit(given).transform(given)
    assert 0 < max(sizes) < 400 * 400 / 2


@on_each_device
def test_bad_values_are_placed(name):
    x, name = sample(50, 4), device(name)
    x[9, 1] = np.nan
    with pytest.raises(InputError, match="NaN at row 9, feature 1"):
        IncrementalPCA(2, device=name).fit(x)
    x[9, 1] = np.inf
    with pytest.raises(InputError, match="inf at row 9, feature 1"):
        IncrementalPCA(2, device=name).partial_fit(x)


@on_each_device
@pytest.mark.parametrize("shape, solver", [((3000, 30), "auto"), ((600, 500), "krylov")])
def test_jobs_run_there_with_checkpoints(cli, monkeypatch, small_blocks, name, shape, solver):
    monkeypatch.setattr(reduction, "ROUND_SECONDS", 0)
    monkeypatch.setattr(reduction, "_CHECKPOINT_SHARE", 1e9)
    x, device_name = sample(*shape), device(name) and name
    path = store("x.zarr", x, (25, shape[1]))
    jobs.run(path, "out", n_components=3, solver=solver, device=device_name)
    pca = streampca.load("out/model.npz")
    assert_agrees(pca, batch_pca(x))
    np.testing.assert_allclose(read("out/scores.zarr", "scores"), pca.transform(x), atol=1e-9)
    np.testing.assert_allclose(
        read("out/errors.zarr", "squared_error"), pca.reconstruction_error(x)
    )
    jobs.reconstruct("out/scores.zarr", "out/model.npz", "back.zarr", device=device_name)
    np.testing.assert_allclose(
        read("back.zarr", "reconstruction"), pca.inverse_transform(pca.transform(x))
    )


@on_each_device
@pytest.mark.slow(cases=1)
def test_each_worker_of_a_cluster_uses_its_own(cli, cluster, name):
    x, address = sample(600, 300), cluster.scheduler_address
    path, device_name = store("x.zarr", x), device(name) and name
    jobs.run(path, "out", n_components=3, solver="krylov", device=device_name, scheduler=address)
    assert_agrees(streampca.load("out/model.npz"), batch_pca(x))


@on_each_device
@pytest.mark.slow(cases=1)
def test_a_model_goes_on_elsewhere_and_opens_without_the_library(tmp_path, name):
    x = sample(300, 10)
    pca = IncrementalPCA(3).partial_fit(device(name).put(x[:100]))
    pca.save(tmp_path / "m.npz")
    (tmp_path / "m.pickle").write_bytes(pickle.dumps(pca))
    script = (
        "import pickle, sys, streampca; "
        "a, b = streampca.load('m.npz'), pickle.load(open('m.pickle', 'rb')); "
        "assert abs(a.components_ - b.components_).max() < 1e-12; "
        "assert not {'torch', 'cupy', 'array_api_strict'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    loaded = streampca.load(tmp_path / "m.npz").set_params(device=name).partial_fit(x[100:200])
    assert_agrees(IncrementalPCA(3).fit(x[200:]).merge(loaded), batch_pca(x))


def test_wide_data_on_a_device_can_be_fitted_on_the_cpu():
    x = sample(40, 30_000)
    assert_agrees(IncrementalPCA(3, device="cpu").fit(device(STRICT).put(x)), batch_pca(x))


def with_room(monkeypatch, size):
    monkeypatch.setattr(machine, "room_on", lambda _: size)


def test_device_memory_is_planned(cli, monkeypatch):
    x = sample(600, 1500, dtype=np.float32)
    array, reads = counted(store("x.zarr", x, (100, 1500)))
    with_room(monkeypatch, 10**6)
    with pytest.raises(InputError, match=r"needs \d+MB on the device, which has 1MB"):
        IncrementalPCA(3, device=STRICT).fit(array)
    with pytest.raises(InputError, match="on the device"):
        IncrementalPCA(3, device=STRICT).partial_fit(x)
    assert not reads

    for room, keeps in ((10**9, True), (20 * 10**6, False)):
        with_room(monkeypatch, room)
        plan = jobs.fit("x.zarr", "m.npz", n_components=3, solver="krylov", device=STRICT).plan
        assert plan["keeps_blocks"] == keeps and plan["device_peak"] <= room
        assert_agrees(streampca.load("m.npz"), batch_pca(x), np.float32)


def test_wide_data_is_copied_to_the_device_once(tmp_path, monkeypatch):
    x, sizes, put = sample(900, 1000, dtype=np.float32), [], devices.Device.put

    def counting(self, values):
        sizes.append(
            values.size
            * (
                isinstance(values, np.ndarray)
                and values.shape[1:] == (1000,)
                and values.dtype == x.dtype
            )
        )
        return put(self, values)

    monkeypatch.setattr(devices.Device, "put", counting)
    IncrementalPCA(3, solver="krylov", device=STRICT).fit(
        store(tmp_path / "x.zarr", x, (300, 1000))
    )
    assert sum(sizes) == x.size


def test_nothing_falls_back_to_the_cpu_in_silence(cli):
    x = sample(50, 4)
    array, reads = counted(store("x.zarr", x))
    for name, words in (
        ("cuda:99", "torch|is not there"),
        ("gpu", "is not valid"),
        (0, "is not valid"),
    ):
        with pytest.raises(InputError, match=words):
            IncrementalPCA(2, device=name).fit(array)
    assert not reads
    assert "--device" in cli("fit", "x.zarr", "--model", "m.npz", "--device", "gpu", code=2).err
    with pytest.raises(InputError, match="no float64"):
        IncrementalPCA(2, device=type(STRICT)("no_float64")).fit(x)
    with pytest.raises(InputError, match="is sparse"):
        IncrementalPCA(2, device=STRICT).fit(sparse.csr_array(x))
    with pytest.raises(InputError, match="only on the CPU"):
        IncrementalPCA(2, missing="estimate").fit(x).set_params(device=STRICT).transform(x)
    with pytest.raises(InputError, match="only on the CPU"):
        IncrementalPCA(2, missing="estimate").fit(device(STRICT).put(x))
    assert_agrees(
        IncrementalPCA(2, missing="estimate", device="cpu").fit(device(STRICT).put(x)), batch_pca(x)
    )
