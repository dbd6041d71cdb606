"""Inputs on which the textbook formulas go wrong, under default settings."""

import warnings
from functools import partial, reduce

import numpy as np
import pytest
from scipy import sparse

from streampca import AccuracyWarning, IncrementalPCA
from streampca.core.summary import merge
from streampca.fitted.streaming import Streaming
from tests import devices
from tests.reference import assert_agrees, assert_bound_holds, batch_pca, sample, with_spectrum


def fit(x, **options):
    return IncrementalPCA(**options).fit(x)


def stream(x, batches=7, **options):
    return reduce(IncrementalPCA.partial_fit, np.array_split(x, batches), IncrementalPCA(**options))


def on_device(learn, name, x, **options):
    return learn(x, device=devices.device(name), **options)


WAYS = {learn.__name__: learn for learn in (fit, stream)}
WAYS |= {
    f"{way} on {name}": partial(on_device, WAYS[way], name)
    for way in WAYS
    for name in devices.NAMES
}
both = pytest.mark.parametrize("learn", WAYS.values(), ids=WAYS)


@both
@pytest.mark.parametrize("offset", [0, 1, 1e3, 1e5])
def test_an_offset_changes_nothing(learn, offset):
    x = np.eye(2, dtype=np.float32) + np.float32(offset)
    pca = learn(x, n_components=1)
    np.testing.assert_allclose(pca.components_ * np.sqrt(2), [[1, -1]], atol=1e-7)
    np.testing.assert_allclose(pca.transform(x) * np.sqrt(2), [[1], [-1]], atol=1e-6)


@pytest.mark.parametrize("learn", [fit, stream, lambda x: fit(sparse.csr_array(x))])
def test_a_mean_that_dwarfs_the_spread(learn):
    x = [1e5, 2e5] + np.random.default_rng(0).standard_normal((10_000, 2)) * [9e-6, 2e-6]
    assert_agrees(learn(x), batch_pca(x))


def test_a_full_column_with_a_large_mean_among_sparse_ones():
    x = sparse.random(3000, 40, 0.03, random_state=0).toarray()
    x[:, 7] = 1e7 + np.random.default_rng(0).standard_normal(3000)
    pca = fit(sparse.csr_array(x), n_components=5)
    assert_agrees(pca, reference := batch_pca(x))
    expected = reference.z @ pca.components_.T
    np.testing.assert_allclose(pca.transform(sparse.csr_array(x)), expected, atol=1e-8)


@both
def test_a_steep_spectrum_whitens_to_unit_variance(learn):
    x = with_spectrum(1000, 10, np.logspace(0, -9, 10))
    pca = learn(x, whiten=True)
    assert_agrees(pca, batch_pca(x))
    np.testing.assert_allclose(pca.transform(x).var(axis=0, ddof=1), 1, rtol=1e-5)


@both
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_null_components_score_zero_when_whitened(learn, dtype):
    base = np.random.default_rng(0).integers(-9, 9, (300, 3))
    x = np.column_stack([base, base @ [1, 2, 3], base[:, 0], np.full(300, 4)]).astype(dtype)
    pca = learn(x, whiten=True)
    scores = pca.transform(x)
    assert_agrees(pca, batch_pca(x), dtype)
    np.testing.assert_allclose(scores[:, :3].var(axis=0, ddof=1), 1, rtol=1e-5)
    assert not scores[:, 3:].any()


@both
@pytest.mark.parametrize("dtype", ["u1", "i1", "i8"])
def test_integers_at_their_extremes(learn, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).choice(np.array([limits.min, limits.max], dtype), (90_000, 48))
    assert_agrees(learn(x, n_components=3), batch_pca(x), dtype)


def test_ten_million_rows_of_float16():
    x = np.tile(sample(10_000, 2, dtype="f2") * np.float16(100), (1000, 1))
    assert_agrees(fit(x), batch_pca(x), "f2")


def test_two_summaries_of_four_billion_rows():
    x = sample(1000, 4)
    one = fit(x)._fit
    summary = one.summary
    for _ in range(23):
        summary = merge(summary, summary, one.options)
    whole = IncrementalPCA()._adopt(Streaming(one.with_rows(summary, None), None))
    assert whole.n_samples_seen_ == 1000 * 2**23
    assert_agrees(whole, batch_pca(x, weights=np.full(1000, 2.0**23)))


@both
def test_standardising_keeps_a_tiny_signal_and_spares_constants(learn):
    noise = np.random.default_rng(0).standard_normal((500, 2))
    x = np.column_stack([np.zeros(500), np.full(500, 0.1), 1e-8 * noise[:, 0], noise[:, 1]])
    pca = learn(x, standardize=True)
    np.testing.assert_array_equal(pca.scale_[:2], 1)
    assert pca.explained_variance_.sum() == pytest.approx(2)
    assert_agrees(pca, batch_pca(x, standardize=True))


def test_row_order_and_batching_do_not_matter():
    x = sample(900, 8) + np.repeat(100 * sample(3, 8, seed=5), 300, axis=0)
    models = [stream(x, 3), stream(x[::-1], 3), stream(x, 50), fit(x)]
    for pca in models:
        assert_agrees(pca, batch_pca(x))
        np.testing.assert_allclose(pca.components_, models[0].components_, atol=1e-7)


@both
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("size", [1e-36, 1e-22, 1e19, 1e36])
@pytest.mark.slow(cases=16)
def test_values_near_the_ends_of_float32(learn, size, standardize):
    x = (sample(66_000, 64) * size).astype(np.float32)
    pca, reference = (
        learn(x, n_components=3, standardize=standardize),
        batch_pca(x, standardize=standardize),
    )
    assert_agrees(pca, reference, "f4")
    scores = reference.z @ pca.components_.T
    np.testing.assert_allclose(pca.transform(x), scores, atol=1e-5 * np.abs(scores).max())
    errors = ((reference.z - scores @ pca.components_) ** 2).sum(axis=1)
    np.testing.assert_allclose(pca.reconstruction_error(x), errors, rtol=1e-4)


@both
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_columns_of_wildly_different_scale(learn, dtype):
    x = (np.random.default_rng(0).standard_normal((70_000, 60)) * np.logspace(6, -6, 60)).astype(
        dtype
    )
    assert_agrees(learn(x), batch_pca(x), dtype)


def test_a_first_block_unlike_the_rest_is_caught_by_the_final_check():
    random = np.random.default_rng(0)
    x = random.standard_normal((70_000, 64))
    x[35_000:] += 3e3 * random.standard_normal((35_000, 1))
    pca = fit(x := x.astype(np.float32), n_components=4)
    assert pca._fit.summary.precision == "float64"
    assert_agrees(pca, batch_pca(x), "f4")


@pytest.mark.parametrize(("dtype", "precision"), [("f4", "float32"), ("f8", "float64")])
def test_constant_columns_do_not_force_the_slow_path(dtype, precision):
    x = np.random.default_rng(0).standard_normal((70_000, 64)).astype(dtype)
    x[:, ::3] = 0.1
    pca = fit(x)
    assert (pca.solver_, pca._fit.summary.precision) == ("covariance", precision)
    assert stream(x).solver_ == "covariance"
    assert_agrees(pca, batch_pca(x), dtype)


@pytest.mark.parametrize("kind", ["two values", "rare", "duplicates", "periodic"])
@pytest.mark.slow(cases=2)
def test_the_error_is_not_understated_where_rounding_does_not_cancel(kind):
    random = np.random.default_rng(0)
    share, distinct = 0.01 if kind == "rare" else 0.5, 4 if kind == "duplicates" else 64
    x = np.tile(random.random((2**17, distinct)) < share, 64 // distinct) * (1 + random.random(64))
    x = (np.tile(x[:256], (512, 1)) if kind == "periodic" else x).astype(np.float32)
    pca, reference = fit(x, n_components=2), batch_pca(x)
    assert pca._fit.summary.precision == "float32"
    assert_agrees(pca, reference, "f4")
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
        assert_bound_holds(pca.with_components(None), reference)
        assert_bound_holds(
            pca.merge(pca).with_components(None), batch_pca(x, weights=np.full(len(x), 2))
        )


@both
@pytest.mark.parametrize(
    ("centre", "deviation"),
    [(1.2, 0.1), (1000000.2, 0.1000000000349), (10000000.2, 0.1000000005588)],
)
def test_nist_numerical_accuracy_sets(learn, centre, deviation):
    """NumAcc2 to 4, by their recipe. The deviations are those of the values as float64."""
    values = [centre] + [float(f"{centre + step:.1f}") for step in (-0.1, 0.1)] * 500
    pca = learn(np.array(values)[:, None])
    assert pca.mean_[0] == pytest.approx(centre, rel=1e-15)
    assert np.sqrt(pca.explained_variance_[0]) == pytest.approx(deviation, abs=1e-13)


@pytest.mark.parametrize("steep_from_the_start", [True, False])
def test_a_large_steep_spectrum_is_found_by_the_sample_or_by_the_check(steep_from_the_start):
    x = with_spectrum(70_000, 64, np.logspace(0, -10, 64))
    if not steep_from_the_start:
        x[:35_000] = 1e-12 * np.random.default_rng(0).standard_normal((35_000, 64))
    assert (pca := fit(x)).solver_ == "svd"
    assert_agrees(pca, batch_pca(x))
