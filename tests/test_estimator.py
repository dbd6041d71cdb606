"""IncrementalPCA as a scikit-learn estimator, and as a stream."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import streampca
from streampca import IncrementalPCA, InputError
from tests.reference import assert_agrees, batch_pca, sample, with_spectrum


@parametrize_with_checks([IncrementalPCA(), IncrementalPCA(1, whiten=True, standardize=True)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("k", [3, 0.9, "mle", None])
@pytest.mark.parametrize("whiten", [False, True])
def test_the_same_results_as_scikit_learns_batch_pca(k, whiten):
    x, new = sample(400, 20), sample(30, 20, seed=1) + 1
    ours = IncrementalPCA(k, whiten=whiten).fit(iter(np.array_split(x, 9)))
    theirs = PCA(k, whiten=whiten, svd_solver="full").fit(x)
    for name in (
        "n_components",
        "components",
        "explained_variance",
        "explained_variance_ratio",
        "singular_values",
        "mean",
        "noise_variance",
    ):
        np.testing.assert_allclose(
            getattr(ours, f"{name}_"), getattr(theirs, f"{name}_"), 1e-8, 1e-9
        )
    scores = theirs.transform(new)
    np.testing.assert_allclose(ours.transform(new), scores, atol=1e-6)
    np.testing.assert_allclose(
        ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-7
    )
    np.testing.assert_allclose(ours.var_, x.var(axis=0))
    np.testing.assert_allclose(ours.covariance_, np.cov(x.T), atol=1e-10)
    theirs.whiten = False  # Whitening is no property of the data's distribution.
    np.testing.assert_allclose(ours.score_samples(new), theirs.score_samples(new), rtol=1e-7)
    assert ours.score(new) == pytest.approx(theirs.score(new))
    np.testing.assert_allclose(ours.get_covariance(), theirs.get_covariance(), atol=1e-9)
    np.testing.assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-6)
    t2 = (theirs.transform(new) ** 2 / theirs.explained_variance_).sum(axis=1)
    np.testing.assert_allclose(ours.hotelling_t2(new), t2, rtol=1e-7)


@pytest.mark.parametrize("seed", range(10))
def test_mle_picks_the_rank_that_scikit_learn_does(seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal((60, 12)) * np.sort(1 + random.exponential(0.5, 12))
    assert IncrementalPCA("mle").fit(x).n_components_ == PCA("mle").fit(x).n_components_


def test_pipelines_searches_and_pandas_output():
    x = pd.DataFrame(sample(200, 5), columns=list("abcde"), index=range(100, 300))
    pipeline = make_pipeline(IncrementalPCA(), LinearRegression())
    search = GridSearchCV(pipeline, {"incrementalpca__n_components": [1, 5]}).fit(x, x.sum(axis=1))
    assert search.best_params_ == {"incrementalpca__n_components": 5}
    scores = IncrementalPCA(2).set_output(transform="pandas").fit_transform(x)
    assert list(scores.columns) == ["incrementalpca0", "incrementalpca1"]
    assert scores.index.equals(x.index)


def test_columns_go_by_name():
    x = pd.DataFrame(sample(50, 3), columns=list("abc"))
    pca = IncrementalPCA(2).fit(x[:30]).partial_fit(x[30:][list("cba")])
    assert list(pca.feature_names_in_) == list("abc")
    assert_agrees(pca, batch_pca(x))
    np.testing.assert_allclose(pca.transform(x[list("cab")]), pca.transform(x), atol=1e-12)
    with pytest.raises(InputError, match="lacks 'c' and adds 'z'"):
        pca.transform(x.rename(columns={"c": "z"}))


@pytest.mark.parametrize("sizes", [(0, 1, 2, 97), (97, 2, 1, 0)])
def test_batches_of_any_size(sizes):
    x, pca = sample(100, 8), IncrementalPCA(5)
    for batch in np.split(x, np.cumsum(sizes)[:-1]):
        pca.partial_fit(batch)
    assert_agrees(pca, batch_pca(x))


def test_k_is_checked_when_results_are_asked_for():
    pca = IncrementalPCA(5).partial_fit(sample(3, 8))
    with pytest.raises(InputError, match="n_components=5.*n_samples=3"):
        _ = pca.components_
    assert not hasattr(pca, "components_") and pca._repr_html_()
    assert pca.partial_fit(sample(3, 8, seed=1)).components_.shape == (5, 8)
    with pytest.raises(NotFittedError):
        IncrementalPCA().transform(sample(3, 8))


@pytest.mark.parametrize("rows", [3, 400])
def test_a_refilled_buffer_and_reading_results_change_nothing(rows):
    x, buffer = sample(5 * rows, 6), np.empty((rows, 6))
    plain, busy = IncrementalPCA(2), IncrementalPCA(2)
    for batch in np.split(x, 5):
        plain.partial_fit(batch)
        buffer[:] = batch
        busy.partial_fit(buffer).transform(buffer)
        np.testing.assert_array_equal(buffer, batch)
    np.testing.assert_array_equal(busy.components_, plain.components_)
    np.testing.assert_array_equal(busy.explained_variance_, plain.explained_variance_)


@pytest.mark.parametrize("rows", [4, 3000])
def test_a_bad_batch_leaves_the_estimator_as_it_was(small_blocks, rows):
    x, gap = sample(20, 6), sample(rows, 6)
    gap[-1, 2] = np.nan
    pca = IncrementalPCA(2).partial_fit(x[:10])
    for bad, message in (
        (gap, f"row {rows - 1:,}, feature 2"),
        (pd.DataFrame(gap), f"row {rows - 1:,}, feature 2"),
        (x[:, :5], "5 features"),
    ):
        with pytest.raises(InputError, match=message):
            pca.partial_fit(bad)
    assert_agrees(pca.partial_fit(x[10:]), batch_pca(x))


def test_fit_starts_afresh_and_partial_fit_goes_on():
    x, pca = sample(600, 6), IncrementalPCA(0.9, columns=[0, 1, 2, -1])
    before = copy.deepcopy(pca.get_params())
    pca.fit(sample(50, 9)).fit(x[:300]).partial_fit(x[300:])
    assert pca.get_params() == before
    assert_agrees(pca, batch_pca(x[:, [0, 1, 2, 5]]), features=[0, 1, 2, 5])
    assert pca.set_params(n_components=1).partial_fit(x[:0]).n_components_ == 1
    with pytest.raises(InputError, match="standardize"):
        pca.set_params(standardize=True).partial_fit(x)


def test_whole_number_weights_repeat_rows():
    x, counts = sample(90, 5), np.random.default_rng(0).integers(0, 4, 90)
    counts[30:60] = 0
    pca = IncrementalPCA()
    for part in np.split(np.arange(90), 3):
        pca.partial_fit(x[part], sample_weight=counts[part])
    assert_agrees(pca, batch_pca(np.repeat(x, counts, axis=0)))
    assert pca.n_samples_seen_ == counts.sum()
    with pytest.raises(InputError, match="-1.0 at position 30"):
        pca.fit(x, sample_weight=np.where(np.arange(90) == 30, -1, 1))


def test_a_share_of_the_variance():
    x = with_spectrum(101, 4, np.sqrt(100 * np.array([6, 3, 0.7, 0.3])))
    assert IncrementalPCA(0.95).fit(x).n_components_ == 3


def test_a_rows_score_does_not_depend_on_its_batch():
    pca, shifted = IncrementalPCA(2).fit(sample(100, 5)), sample(40, 5, seed=1) + 50
    singly = np.vstack([pca.transform(row[None]) for row in shifted])
    np.testing.assert_allclose(singly, pca.transform(shifted), rtol=1e-12)
    np.testing.assert_allclose(singly, (shifted - pca.mean_) @ pca.components_.T)


def test_merge_and_with_components_leave_their_inputs_alone():
    x = sample(200, 6)
    a, b = IncrementalPCA(2).fit(x[:50]), IncrementalPCA(2).fit(x[50:])
    whole = a.merge(b).with_components(5)
    assert (a.n_samples_seen_, a.n_components, whole.n_components) == (50, 2, 5)
    assert_agrees(whole, batch_pca(x))
    with pytest.raises(InputError, match="differ in `center`"):
        a.merge(IncrementalPCA(2, center=False).fit(x))


def test_saved_pickled_and_copied_models_go_on(tmp_path):
    x = sample(200, 6)
    pca = IncrementalPCA(3, whiten=True, standardize=True).partial_fit(x[:120])
    pca.save(tmp_path / "model.npz")
    for twin in (
        streampca.load(tmp_path / "model.npz"),
        pickle.loads(pickle.dumps(pca)),
        copy.copy(pca),
    ):
        assert clone(twin).get_params() == pca.get_params()
        np.testing.assert_array_equal(twin.transform(x), pca.transform(x))
        assert_agrees(twin.partial_fit(x[120:]), batch_pca(x, standardize=True))
    assert pca.n_samples_seen_ == 120
