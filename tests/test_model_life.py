"""A model stays right through updates, merges, retries and changes of options."""

import logging
import os
import shutil
import warnings
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import streampca
from streampca import IncrementalPCA, InputError, jobs
from tests.reference import (
    assert_agrees,
    assert_bound_holds,
    batch_pca,
    sample,
    store,
    with_spectrum,
)

SEEDS = int(os.environ.get("STREAMPCA_SEEDS", 10))
may_be_inexact = pytest.mark.filterwarnings("ignore::streampca.AccuracyWarning")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_history_ends_alike_in_the_estimator_and_the_jobs(seed):
    random = np.random.default_rng(seed)
    shaping = {"center": bool(random.random() < 0.8), "standardize": bool(random.random() < 0.4)}
    options = shaping | {"solver": str(random.choice(["auto", "covariance", "svd"]))}
    half_life = 200 if random.random() < 0.3 else None
    files, batches = [], []

    def new_file():
        batches.append(sample(int(random.integers(20, 90)), 9, seed=len(files)) + len(files))
        files.append(f"{len(files)}.npy")
        np.save(files[-1], batches[-1])
        return files[-1]

    pca = IncrementalPCA(3, half_life=half_life, **options).fit(new_file())
    jobs.fit(files[0], "m.npz", n_components=3, half_life=half_life, **options)
    for step in random.choice(["add", "merge", "recut", "reload", "retry"], 8):
        if step == "add":
            pca.partial_fit(new_file())
            jobs.update(files[-1], "m.npz")
        elif step == "merge":
            pca = pca.merge(IncrementalPCA(2, half_life=half_life, **options).fit(new_file()))
            jobs.fit(files[-1], "part.npz", n_components=2, half_life=half_life, **options)
            jobs.merge(["m.npz", "part.npz"], "m.npz")
        elif step == "recut":
            k = int(random.integers(1, 9))
            pca = pca.with_components(k)
            jobs.update(files, "m.npz", n_components=k)
        elif step == "reload":
            pca.save("e.npz")
            pca = streampca.load("e.npz")
        else:
            assert jobs.update(files, "m.npz").rows_fitted == 0

        x, by_jobs = np.vstack(batches), streampca.load("m.npz")
        weights = half_life and 0.5 ** (np.arange(len(x))[::-1] / half_life)
        assert by_jobs.get_params() == pca.get_params()
        assert by_jobs.n_samples_seen_ == pca.n_samples_seen_
        for each in (pca, by_jobs):
            assert_agrees(each, batch_pca(x, weights=weights, **shaping))


# Wide models


@may_be_inexact
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize(("solver", "side"), [("krylov", 0), ("krylov", 1), ("auto", 1)])
def test_a_wide_fit_takes_more_rows_within_its_bound(route, solver, side, seed):
    random = np.random.default_rng([seed, side])
    values = [1 / np.arange(1, 150), np.logspace(0, -6, 40), np.ones(150)][random.integers(3)]
    x = with_spectrum(300, 400, values, seed) + random.choice([0, 0.01, 1])
    x[200:] *= random.choice([0.1, 1, 5])
    x = x.astype(random.choice(["f4", "f8"]))
    shaping = {"center": bool(random.random() < 0.6), "standardize": bool(random.random() < 0.4)}
    route(side)
    first, second = (IncrementalPCA(4, solver=solver, **shaping).fit(p) for p in (x[:200], x[200:]))
    first.save("m.npz")
    for pca in (first.merge(second), streampca.load("m.npz").partial_fit(x[200:])):
        assert_bound_holds(pca, batch_pca(x, **shaping))
        assert pca.n_samples_seen_ == 300


@may_be_inexact
def test_a_default_fit_of_a_square_matrix_takes_more_rows():
    random = np.random.default_rng(0)
    x = 10 * random.standard_normal((2200, 10)) @ random.standard_normal((10, 2000))
    x = (x + random.standard_normal(x.shape)).astype("f4")
    assert_agrees(IncrementalPCA(10).fit(x[:2100]).partial_fit(x[2100:]), batch_pca(x), "f4")


def test_an_update_finds_the_old_sources_by_its_record():
    x = with_spectrum(400, 500, 1 / np.arange(1, 300))
    jobs.fit(store("a.zarr", x[:300]), "m.npz", n_components=3, solver="krylov")
    jobs.update(store("b.zarr", x[300:]), "m.npz")
    assert_agrees(streampca.load("m.npz"), batch_pca(x))


@may_be_inexact
def test_an_update_without_the_old_sources_goes_on_with_a_bound_and_says_so(caplog):
    x = with_spectrum(400, 500, 1 / np.arange(1, 300))
    jobs.fit(store("a.zarr", x[:300]), "m.npz", n_components=3, solver="krylov")
    shutil.rmtree("a.zarr")
    with caplog.at_level(logging.WARNING, "streampca"):
        jobs.update(store("b.zarr", x[300:]), "m.npz")
    assert "cannot be read again" in caplog.text
    assert_bound_holds(streampca.load("m.npz"), batch_pca(x))


@pytest.mark.parametrize("options", [{"missing": "mean"}, {"solver": "krylov"}])
def test_an_update_that_rereads_keeps_the_sample_weights(options):
    x = sample(450, 300)
    x[:50, 0] += 100
    pca = IncrementalPCA(2, **options)
    pca.fit(store("a.zarr", x[:400]), sample_weight=np.arange(400) >= 50).save("m.npz")
    jobs.update(store("b.zarr", x[400:]), "m.npz")
    assert_agrees(streampca.load("m.npz"), batch_pca(x[50:]))


def test_an_update_that_rereads_keeps_the_order_of_arrival():
    x = np.vstack([sample(300, 4), 10 * sample(300, 4, seed=1)])
    np.save("b.npy", x[:300])
    np.save("a.npy", x[300:])
    jobs.fit("b.npy", "m.npz", n_components=2, half_life=30, missing="mean")
    jobs.update("*.npy", "m.npz")
    weights = 0.5 ** (np.arange(600)[::-1] / 30)
    assert_agrees(streampca.load("m.npz"), batch_pca(x, weights=weights))


@may_be_inexact
@pytest.mark.parametrize("seed", range(SEEDS))
def test_gaps_filled_in_streams_and_merges_stay_within_the_bound(seed):
    random = np.random.default_rng(seed)
    x = sample(600, 7, seed) + np.linspace(0, random.choice([0, 20]), 600)[:, None]
    x[random.random(x.shape) < random.choice([0.002, 0.2])] = np.nan
    shaping = {"center": bool(random.random() < 0.7), "standardize": bool(random.random() < 0.4)}
    reference = batch_pca(np.where(np.isnan(x), np.nanmean(x, axis=0), x), **shaping)
    batches = np.split(x, 3)

    def new():
        return IncrementalPCA(3, missing="mean", **shaping)

    assert_agrees(new().fit(x), reference)
    assert_bound_holds(reduce(IncrementalPCA.partial_fit, batches, new()), reference)
    assert_bound_holds(reduce(IncrementalPCA.merge, [new().fit(b) for b in batches]), reference)


# Rows count once


def test_a_retried_merge_is_refused():
    days = [sample(1000, 8), 3 * sample(1000, 8, seed=1)]
    for x, model in zip(days, ("total.npz", "day.npz"), strict=True):
        np.save("today.npy", x)
        jobs.fit("today.npy", model, n_components=2)
    jobs.merge([Path("total.npz"), Path("day.npz")], Path("total.npz"))
    with pytest.raises(InputError, match="count twice"):
        jobs.merge(["total.npz", "day.npz"], "total.npz")
    assert_agrees(streampca.load("total.npz"), batch_pca(np.vstack(days)))
    first, second = (IncrementalPCA(2).fit(x) for x in days)
    with pytest.raises(InputError, match="count twice"):
        first.merge(second).merge(second)


def test_a_model_is_not_merged_with_its_own_later_state():
    x = sample(100, 5)
    IncrementalPCA(2).fit(x[:60]).save("m.npz")
    streampca.load("m.npz").partial_fit(x[60:]).save("grown.npz")
    for models in (["m.npz", "grown.npz"], ["grown.npz", "m.npz"]):
        with pytest.raises(InputError, match="count twice"):
            jobs.merge(models, "both.npz")
        with pytest.raises(InputError, match="count twice"):
            reduce(IncrementalPCA.merge, map(streampca.load, models))
        IncrementalPCA(2).fit(sample(50, 5, seed=1)).save("other.npz")
        with pytest.raises(InputError, match="count twice"):
            jobs.merge([models[0], "other.npz", models[1]], "all.npz")


def test_an_update_after_a_merge_keeps_both_models_sample_weights():
    x, weights = sample(500, 300), np.r_[np.arange(400) % 3, np.ones(100)]
    for name, part in (("a", slice(0, 200)), ("b", slice(200, 400))):
        pca = IncrementalPCA(2, solver="krylov")
        pca.fit(store(f"{name}.zarr", x[part]), sample_weight=weights[part]).save(f"{name}.npz")
    with warnings.catch_warnings(action="ignore", category=streampca.AccuracyWarning):
        jobs.merge(["a.npz", "b.npz"], "m.npz")
    jobs.update(store("c.zarr", x[400:]), "m.npz")
    assert_agrees(streampca.load("m.npz"), batch_pca(x, weights=weights))


def test_a_moved_source_is_known_without_its_first_rows():
    jobs.fit(store("old.zarr", sample(4000, 8)), "m.npz", n_components=2, rows="100:")
    os.rename("old.zarr", "new.zarr")
    with pytest.raises(InputError, match="moved or copied"):
        jobs.update("new.zarr", "m.npz", rows="100:")


def test_a_source_that_only_begins_like_another_is_new():
    a, b = sample(4000, 8), sample(4000, 8, seed=1)
    b[:2000] = a[:2000]
    jobs.fit(store("a.zarr", a), "m.npz", n_components=2)
    jobs.update(store("b.zarr", b), "m.npz")
    assert_agrees(streampca.load("m.npz"), batch_pca(np.vstack([a, b])))


def test_the_estimators_merge_keeps_rows_set_aside():
    x = sample(400, 4)
    jobs.fit(store("a.zarr", x[:200]), "a.npz", n_components=2)
    jobs.fit(store("b.zarr", x[200:]), "b.npz", n_components=2)
    jobs.update(store("bad.zarr", 100 * sample(100, 4, seed=2)), "a.npz", set_aside=True)
    streampca.load("a.npz").merge(streampca.load("b.npz")).save("m.npz")
    jobs.update("*.zarr", "m.npz")
    assert_agrees(streampca.load("m.npz"), batch_pca(x))


def test_a_merge_keeps_the_rows_set_aside_that_neither_model_learned():
    np.save("x.npy", sample(100, 5))
    jobs.fit("x.npy", "a.npz", rows=":60")
    jobs.update("x.npy", "a.npz", set_aside=True)
    jobs.fit("x.npy", "b.npz", rows="60:70")
    jobs.merge(["a.npz", "b.npz"], "m.npz")
    jobs.update("x.npy", "m.npz")
    assert_agrees(streampca.load("m.npz"), batch_pca(sample(100, 5)[:70]))


# Options


@may_be_inexact
def test_a_truncated_stream_makes_room_for_more_components():
    x = np.random.default_rng(0).standard_normal((400, 9000))
    pca = IncrementalPCA(2).partial_fit(x[:50]).set_params(n_components=150).partial_fit(x[50:])
    assert pca.n_components_ == 150
    assert_bound_holds(pca, batch_pca(x))


def test_a_batch_with_values_of_a_feature_without_a_weight_is_refused():
    x = sample(50, 3)
    masked = np.where([True, False, False], np.nan, x)
    pca = IncrementalPCA(1, missing="mean", feature_weights=[np.nan, 1, 1]).fit(masked)
    with pytest.raises(InputError, match="`feature_weights` is nan"):
        pca.partial_fit(x[:5])
    assert_agrees(pca, batch_pca(x[:, 1:]), features=[1, 2])


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_scoring_options_take_effect_when_they_are_set(method):
    x = sample(200, 5)
    pca = getattr(IncrementalPCA(2), method)(x)
    plain, gappy = pca.transform(x), np.where(np.arange(5) == 1, np.nan, x[:3])
    with pytest.raises(InputError):
        pca.transform(gappy)
    pca.set_params(whiten=True, missing="mean").save("m.npz")
    for each in (pca, streampca.load("m.npz")):
        np.testing.assert_allclose(each.transform(x), plain / np.sqrt(pca.explained_variance_))
        filled = np.where(np.isnan(gappy), pca.mean_, gappy)
        np.testing.assert_allclose(each.transform(gappy), each.transform(filled))
    with pytest.raises(InputError, match="memory"):
        pca.set_params(memory="1kB").transform(store("x.zarr", x))


def test_an_option_that_shaped_the_fit_cannot_change():
    x = sample(600, 5)
    pca, other = IncrementalPCA(2).fit(x[:300]), IncrementalPCA(2).fit(x[300:])
    pca.set_params(standardize=True)
    for step in (
        lambda: pca.with_components(1),
        lambda: pca.partial_fit(x),
        lambda: pca.merge(other),
    ):
        with pytest.raises(InputError, match="`standardize` differs"):
            step()
    assert_agrees(pca.set_params(standardize=False).merge(other), batch_pca(x))


def test_an_array_in_place_of_a_frame_with_names_warns():
    x = sample(50, 3)
    frame = pd.DataFrame(x, columns=list("abc"))
    pca = IncrementalPCA(2).fit(frame)
    for method in (pca.transform, pca.partial_fit):
        with pytest.warns(UserWarning, match="does not have valid feature names"):
            method(x)
    with warnings.catch_warnings(action="error"):
        pca.inverse_transform(pca.transform(frame))


# Hard inputs


def test_an_array_in_memory_stays_out_of_the_cluster(cluster):
    from distributed import Client, get_task_stream

    x = sample(50_000, 32)
    with Client(cluster), get_task_stream() as stream:
        pca = IncrementalPCA(2).fit(x)
    assert not stream.data
    assert_agrees(pca, batch_pca(x))


def test_one_hot_rows_with_many_equal_eigenvalues():
    random = np.random.default_rng(10151)
    for bound in (5, 4, 3):  # Few draws are hard for LAPACK. These lead to one that is.
        random.integers(bound)
    labels = random.integers(0, 12_000, 3000)
    x = sparse.csr_array((np.ones(3000), (np.arange(3000), labels)), (3000, 12_000))
    counts = np.unique(labels, return_counts=True)[1]
    scatter = np.diag(counts) - np.outer(counts, counts) / len(labels)
    expected = np.sqrt(np.linalg.eigvalsh(scatter)[::-1][:3])
    np.testing.assert_allclose(IncrementalPCA(3).fit(x).singular_values_, expected, rtol=1e-8)


def test_the_bound_holds_when_standardized_but_not_centred():
    x = (300 + np.random.default_rng(0).standard_normal((70_000, 64))).astype("f4")
    shaping = {"standardize": True, "center": False}
    assert_bound_holds(IncrementalPCA(1, **shaping).fit(x), batch_pca(x, **shaping))
