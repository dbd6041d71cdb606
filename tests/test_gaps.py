"""`missing="estimate"`: fitting and scoring from the values that were observed."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import streampca
from streampca import AccuracyWarning, IncrementalPCA, InputError
from tests.reference import assert_agrees, batch_pca, read, sample, store


def with_gaps(x, share=0.3, seed=0, run=1):
    """Gaps come in runs of adjacent features."""
    holes = np.random.default_rng(seed).random((len(x), -(-x.shape[1] // run))) < share
    return np.where(np.repeat(holes, run, axis=1)[:, : x.shape[1]], np.nan, x)


def by_pandas(x):
    frame = pd.DataFrame(x - np.nanmedian(x, axis=0), dtype=float)
    return frame.corr().to_numpy() * np.outer(frame.std(), frame.std())


def estimator(k=3, **options):
    return IncrementalPCA(k, missing="estimate", **options)


@settings(max_examples=20)
@given(st.integers(0, 99), st.sampled_from([0, 1e8]), st.sampled_from([1, 7, 100, 400]))
def test_any_batching_gives_the_pairwise_estimate(seed, offset, size):
    x = sample(400, 6, seed) + offset
    x[100:] = with_gaps(x[100:], seed=seed)
    x[200:300, 2] = np.nan
    stream = estimator()
    for start in range(0, len(x), size):
        stream.partial_fit(x[start : start + size])
    halves = estimator().fit(x[:100]).merge(estimator().fit(x[200:300]))
    halves = halves.merge(estimator().fit(np.vstack([x[100:200], x[300:]])))
    for pca in (estimator().fit(x), stream, halves):
        np.testing.assert_allclose(pca.covariance_, by_pandas(x), atol=1e-9)
        np.testing.assert_allclose(pca.mean_ - offset, np.nanmean(x - offset, axis=0), atol=1e-7)
        used = x[~np.isnan(x).all(axis=1)]
        assert pca.missing_share_ == pytest.approx(np.isnan(used).mean())


def test_weights_count_as_repeats_and_odd_columns_do_no_harm():
    x, weights = with_gaps(sample(300, 8)), np.arange(300) % 3
    x[:, 1], x[:, 4] = np.nan, np.where(np.isnan(x[:, 4]), np.nan, 0.1)
    weighted = estimator(standardize=True).fit(sparse.csr_array(x), sample_weight=weights)
    repeated = estimator(standardize=True).fit(np.repeat(x, weights, axis=0))
    np.testing.assert_allclose(weighted.components_, repeated.components_, atol=1e-9)
    assert not weighted.components_[:, [1, 4]].any()


@pytest.mark.parametrize("shape", [(500, 20), (40, 600)])
def test_without_gaps_it_is_the_batch_answer(shape):
    x = sample(*shape)
    assert_agrees(estimator().fit(x), batch_pca(x))


@pytest.mark.parametrize(
    "shape, dtype, solver, within",
    [
        ((30_000, 150), "f4", "auto", 0.03),
        ((120, 1500), "f8", "auto", 0.05),
        ((400, 600), "f4", "krylov", 0.05),
    ],
)
def test_variances_scores_errors_and_fills_are_near_the_complete_datas(
    shape, dtype, solver, within
):
    x = sample(*shape, dtype=dtype)
    gappy = with_gaps(x, run=10).astype(dtype)
    complete, pca = IncrementalPCA(12).fit(x), estimator(12, solver=solver).fit(gappy)
    expected = batch_pca(x).variances[:3]
    np.testing.assert_allclose(pca.explained_variance_[:3], expected, rtol=within)
    scores = pca.transform(gappy)
    np.testing.assert_allclose(scores.std(axis=0)[:3], np.sqrt(expected), rtol=0.05)

    by_mean = IncrementalPCA(12, missing="mean").fit(gappy)
    ours, theirs = (
        np.abs(each.inverse_transform(each.transform(gappy)) - x)[np.isnan(gappy)].mean()
        for each in (pca, by_mean)
    )
    assert ours < theirs / 2

    usual = complete.reconstruction_error(x).mean()
    errors = complete.set_params(missing="estimate").reconstruction_error(gappy)
    assert errors.mean() == pytest.approx(usual, rel=0.1)


def test_all_components_add_up_to_the_total_and_fill_the_gaps():
    x = sample(200, 30)
    gappy = with_gaps(x)
    pca = estimator(None).fit(gappy)
    assert pca.explained_variance_ratio_.sum() == pytest.approx(1)
    back = pca.inverse_transform(pca.transform(gappy))
    np.testing.assert_allclose(back[~np.isnan(gappy)], x[~np.isnan(gappy)], atol=1e-9)
    assert np.isfinite(back).all()


@pytest.mark.parametrize("width", [10, 700])
@pytest.mark.figures
def test_an_update_gives_what_a_fit_would(cli, small_blocks, width):
    x = with_gaps(sample(200, width))
    store("a.zarr", x[:120]), store("b.zarr", x[120:])
    cli("fit", "a.zarr", "--model", "m.npz", "-k", 2, "--missing", "estimate")
    cli("update", "b.zarr", "--model", "m.npz")
    result = cli("run", "a.zarr", "b.zarr", "--out", "out", "-k", 2, "--missing", "estimate")
    updated, whole = streampca.load("m.npz"), streampca.load("out/model.npz")
    np.testing.assert_allclose(updated.explained_variance_, whole.explained_variance_, rtol=1e-7)
    assert result.missing_share == pytest.approx(np.isnan(x).mean())
    np.testing.assert_allclose(read("out/scores.zarr", "scores"), whole.transform(x), atol=1e-9)


@pytest.mark.parametrize("k", [10, None])
def test_components_within_the_estimates_roughness_do_no_harm(k):
    random = np.random.default_rng(0)
    x = random.normal(size=(3000, 3)) @ random.normal(size=(3, 20)) + random.normal(
        0, 0.1, (3000, 20)
    )
    gappy = with_gaps(x)
    pca = estimator(k).fit(gappy)
    assert np.abs(pca.inverse_transform(pca.transform(gappy)) - x)[np.isnan(gappy)].mean() < 0.12
    assert pca.hotelling_t2(gappy).mean() < 5


def test_rare_features_and_totals_with_gaps_are_warned_of():
    x = 30 + sample(1000, 4)
    with pytest.warns(AccuracyWarning, match="lacks their gaps"):
        estimator(preprocess=["total:1"]).fit(with_gaps(x))
    x[3:, 0] = np.nan
    with pytest.warns(AccuracyWarning, match="0 and 1 are seldom"):
        estimator().fit(x)


def test_features_never_seen_together_are_named():
    frame = pd.DataFrame(sample(100, 3), columns=list("abc"))
    frame.loc[:49, "a"] = frame.loc[50:, "c"] = np.nan
    with pytest.warns(AccuracyWarning, match="'a' and 'c'.*assumed to be 0"):
        assert estimator(2).fit(frame).covariance_[0, 2] == 0


def test_a_stream_says_when_it_cannot_do_well():
    with pytest.warns(AccuracyWarning, match="fewer rows than features"):
        estimator().fit(iter([with_gaps(sample(40, 60), 0.1)]))
    with pytest.raises(InputError, match="a stream is read once"):
        estimator().partial_fit(with_gaps(sample(20, 9000)))


def test_the_error_for_nan_recommends_it_and_inf_is_still_refused():
    x = with_gaps(sample(50, 4))
    with pytest.raises(InputError, match="missing='estimate'"):
        IncrementalPCA(2).fit(x)
    x[9, 1] = np.inf
    with pytest.raises(InputError, match="inf at row 9, feature 1"):
        estimator().fit(x)
