"""Every solver and route, with every option, against the reference."""

import os
import warnings
from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from streampca import AccuracyWarning, IncrementalPCA, InputError, jobs
from streampca.core.options import Options
from streampca.core.scatter import Scatter
from streampca.core.solvers import krylov, svd
from streampca.core.solvers.covariance import Gram
from streampca.core.solvers.svd import Factor, Stack
from streampca.core.summarize import summarize
from streampca.core.summary import merge
from tests.reference import (
    assert_agrees,
    assert_bound_holds,
    batch_pca,
    sample,
    store,
    with_spectrum,
)

ROUTES = [(solver, side) for side in (0, 1) for solver in ("covariance", "krylov", "auto")]
ROUTES += [("svd", 0)]


def draw_case(random):
    """Data with one of several spectra, some options, and what the reference makes of both."""
    rows, width = int(random.integers(30, 280)), int(random.integers(290, 420))
    values = [
        1 / np.arange(1, 26),
        np.logspace(0, -10, 25),
        np.r_[1e6, 1e6, 1 / np.arange(1, 24)],
        np.r_[3, 3, 3, 1, 1],
    ][random.integers(4)]
    x = with_spectrum(rows, width, values, random.integers(99)) * 10.0 ** random.integers(-3, 4)
    x = (x + x.std() * random.choice([0, 1, 100])).astype(random.choice(["f4", "f8"]))
    x[:, 5] = 0.1
    options = {"center": random.random() < 0.8, "standardize": random.random() < 0.3}
    used, counts, weights = np.arange(width), None, None
    if random.random() < 0.3:
        options["feature_weights"] = random.random(width) * (random.random(width) < 0.9)
    if random.random() < 0.3:
        options["columns"] = used = np.flatnonzero(random.random(width) < 0.95)
    if random.random() < 0.3:
        weights = counts = random.integers(0, 4, rows)
    if random.random() < 0.3:
        options["half_life"] = 60
        weights = 0.5 ** (np.arange(rows)[::-1] / 60) * (1 if counts is None else counts)
    clean = x.astype(np.float64)
    if random.random() < 0.3:
        x[:, masked := random.random(width) < 0.05] = np.nan
        x[row := random.integers(rows)] = np.nan
        used = np.setdiff1d(used, np.flatnonzero(masked))
        weights = np.where(np.arange(rows) == row, 0, 1 if weights is None else weights)
    reference = batch_pca(
        clean[:, used],
        center=options["center"],
        standardize=options["standardize"],
        feature_weights=options.get("feature_weights", np.ones(width))[used],
        weights=weights,
    )
    return x, counts, options | {"n_components": int(random.integers(1, 13))}, used, reference


def is_beyond_a_scatter_matrix(reference, k, dtype):
    """Whether rounding in float64, with a factor to spare, is past the tolerance of a variance."""
    tol, floor = (1e-5, 1e-7) if dtype == np.float32 else (1e-8, 1e-13)
    first, last = np.sqrt(reference.variances[[0, k - 1]])
    allowed = (last + tol * last + floor * first) ** 2 - last**2
    return 1000 * np.finfo(float).eps * reference.variances.sum() > allowed


@pytest.mark.parametrize("seed", range(int(os.environ.get("STREAMPCA_SEEDS", 8))))
@pytest.mark.parametrize(("solver", "side"), ROUTES)
def test_every_route_with_any_options(small_blocks, route, solver, side, seed):
    x, counts, options, used, reference = draw_case(
        np.random.default_rng([seed, side, len(solver)])
    )
    if side or solver != "auto":
        route(side)
    pca = IncrementalPCA(solver=solver, **options)
    with warnings.catch_warnings(record=True) as caught:
        # A scatter matrix cannot resolve every spectrum, but must then say so.
        warnings.simplefilter("always" if solver == "covariance" else "error", AccuracyWarning)
        pca.fit(x, sample_weight=counts)
    if caught:
        assert_bound_holds(pca, reference)
        assert is_beyond_a_scatter_matrix(reference, pca.n_components_, x.dtype), "needless warning"
        return
    assert_agrees(pca, reference, x.dtype, used)
    assert np.array_equal(np.flatnonzero(pca.feature_mask_), used)
    there = ~np.isnan(x).all(axis=1)
    scores = (reference.z @ pca.components_[:, used].T)[there]
    np.testing.assert_allclose(pca.transform(x)[there], scores, atol=1e-5 * np.abs(scores).max())


@pytest.mark.parametrize("seed", range(int(os.environ.get("STREAMPCA_SEEDS", 12))))
def test_streams_and_merges_with_any_options(seed):
    random = np.random.default_rng(seed)
    x, counts, options, used, reference = draw_case(random)
    cuts = np.sort(random.integers(0, len(x), 4))
    weights = [None] * 5 if counts is None else np.split(counts, cuts)
    batches = list(zip(np.split(x, cuts), weights, strict=True))
    pca = IncrementalPCA(**options)
    for batch, w in batches:
        pca.partial_fit(batch, sample_weight=w)
    assert_agrees(pca, reference, x.dtype, used)
    parts = [IncrementalPCA(**options).partial_fit(batch, sample_weight=w) for batch, w in batches]
    assert_agrees(reduce(IncrementalPCA.merge, parts), reference, x.dtype, used)


@given(
    st.sampled_from(["covariance", "svd", "krylov"]),
    st.integers(0, 40),
    st.integers(0, 40),
    st.sampled_from([None, 9.0]),
    st.booleans(),
)
def test_the_merge_law_for_every_form_of_summary(solver, first, second, half_life, as_csr):
    x, probe = sample(40, 6) * (sample(40, 6, seed=1) > 6), sample(2, 6)
    weights, options = np.arange(40.0) % 3, Options(half_life=half_life)
    method = {"covariance": Gram(), "svd": Stack(), "krylov": krylov.Probe(probe)}[solver]
    cuts = [0, *sorted((first, second)), 40]
    a, b, c = (
        summarize(
            (sparse.csr_array if as_csr else np.array)(x[i:j]), i, weights[i:j], options, method
        )
        for i, j in pairwise(cuts)
    )
    w = weights * 0.5 ** (np.arange(40)[::-1] / (half_life or np.inf))
    mean = w @ x / w.sum()
    scatter = (x - mean).T * w @ (x - mean)
    for whole in (merge(merge(a, b, options), c, options), merge(a, merge(b, c, options), options)):
        assert (whole.n_rows, whole.weight) == (40, pytest.approx(w.sum()))
        np.testing.assert_allclose(whole.mean, mean, atol=1e-12)
        np.testing.assert_allclose(whole.diagonal, scatter.diagonal(), atol=1e-9)
        if isinstance(form := whole.form, Scatter | Factor):
            matrix = form.matrix if isinstance(form, Scatter) else form.rows.T @ form.rows
            np.testing.assert_allclose(matrix, scatter, atol=1e-9)
        else:
            np.testing.assert_allclose(form.whole(), probe @ scatter, atol=1e-8)


@pytest.mark.filterwarnings("ignore::streampca.AccuracyWarning")
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("order", ["growing", "shrinking", "signal last", "signal spread thin"])
def test_a_truncated_svd_bounds_its_error_in_any_order(monkeypatch, order, standardize):
    monkeypatch.setattr(svd, "WIDE", 100)
    random = np.random.default_rng(0)
    x = random.standard_normal((1500, 400))
    if order == "signal last":
        x[-50:, :5] *= 30
    elif order == "signal spread thin":
        x += 1.2 * np.outer(random.choice([-1, 1], 1500), random.standard_normal(400) / 20)
    else:
        x *= np.linspace(0.1, 3, 1500)[:: 1 if order == "growing" else -1, None]
    reference, batches = batch_pca(x, standardize=standardize), np.split(x, 6)
    streamed = reduce(
        IncrementalPCA.partial_fit, batches, IncrementalPCA(3, standardize=standardize)
    )
    parts = [IncrementalPCA(3, standardize=standardize).partial_fit(batch) for batch in batches]
    for pca in (streamed, reduce(IncrementalPCA.merge, parts), streamed.with_components(20)):
        assert (
            pca.explained_variance_ < (1 - 1e-5) * reference.variances[: pca.n_components_]
        ).any()
        assert_bound_holds(pca, reference)
        np.testing.assert_allclose(pca.mean_, reference.mean, atol=1e-12)
        total = pca.explained_variance_[0] / pca.explained_variance_ratio_[0]
        assert total == pytest.approx(reference.variances.sum())


def test_the_transposed_route_refines_a_steep_spectrum(route):
    x = with_spectrum(40, 3000, np.logspace(0, -11, 30))
    route(True)
    assert (pca := IncrementalPCA().fit(x)).solver_ == "svd"
    assert_agrees(pca, batch_pca(x))


def test_a_wide_stream_of_low_rank_loses_nothing():
    x = with_spectrum(600, 9000, np.logspace(0, -6, 30)) + 3
    assert_agrees(
        reduce(IncrementalPCA.partial_fit, np.split(x, 6), IncrementalPCA(5)), batch_pca(x)
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.slow(cases=1)
def test_krylov_on_a_nearly_flat_spectrum(dtype):
    x = np.random.default_rng(0).standard_normal((1500, 3000)).astype(dtype)
    pca, reference = IncrementalPCA(5, solver="krylov").fit(x), batch_pca(x)
    assert_agrees(pca, reference, dtype)
    images = pca.components_ @ reference.z.T @ reference.z / 1499
    residuals = np.linalg.norm(images - pca.explained_variance_[:, None] * pca.components_, axis=1)
    assert (residuals <= np.sqrt(1e-5 if dtype == "f4" else 1e-8) * pca.explained_variance_).all()


def test_krylov_warns_at_its_pass_limit_and_records_the_accuracy(monkeypatch):
    monkeypatch.setattr(krylov, "MAX_PASSES", 5)
    x = np.random.default_rng(0).standard_normal((600, 1500))
    with pytest.warns(AccuracyWarning, match="variance_error_"):
        pca = IncrementalPCA(5, solver="krylov").fit(x)
    assert_bound_holds(pca, batch_pca(x))


def test_krylov_finds_a_direction_that_the_first_rows_lack(small_blocks):
    x = np.zeros((1200, 900))
    x[:900, :450] = with_spectrum(900, 450, [5, 4, 3])
    x[900:, 450:] = with_spectrum(300, 450, [4.5])
    assert_agrees(IncrementalPCA(2, solver="krylov").fit(x), batch_pca(x))


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("share", [0.5, 0.95])
def test_krylov_keeps_a_share_of_the_variance(route, share, side):
    x = with_spectrum(500, 900, np.arange(1, 400) ** -0.7)
    route(side)
    pca, reference = IncrementalPCA(share, solver="krylov").fit(x), batch_pca(x)
    assert (
        pca.n_components_
        == (reference.variances.cumsum() <= share * reference.variances.sum()).sum() + 1
    )
    assert_agrees(pca, reference)


def test_few_rows_of_very_many_features(tmp_path):
    x = np.random.default_rng(0).standard_normal((103, 207_400), dtype=np.float32)
    x[:, :5000] += np.linspace(-3, 3, 103, dtype=np.float32)[:, None]
    reference = batch_pca(x)
    for chunks in ((103, 10_000), (8, 207_400)):
        path = store(tmp_path / "x", x, chunks, compressors=None)
        assert_agrees(IncrementalPCA(4, memory="500MB").fit(path), reference, "f4")


def test_what_a_solver_cannot_do_is_refused_with_the_way_out():
    x = sample(300, 400)
    pca = IncrementalPCA(4, solver="krylov").fit(x)
    assert_agrees(pca.with_components(2), batch_pca(x))
    with pytest.raises(InputError, match="Fit the data again"):
        pca.with_components(9)
    with pytest.raises(AttributeError, match="solver='covariance'"):
        _ = pca.covariance_
    with pytest.raises(InputError, match="a count or a share"):
        IncrementalPCA(solver="krylov").fit(x)


@pytest.mark.parametrize("side", [0, 1])
def test_weights_on_wide_data_add_no_pile_of_null_components(route, side):
    x = sample(10, 20_000)
    route(side)
    for k, expected in ((None, 10), (12, 12)):
        pca = IncrementalPCA(k).fit(x, sample_weight=50)
        assert pca.n_components_ == expected
        assert_agrees(pca.with_components(9), batch_pca(x, weights=np.full(10, 50)))


@pytest.mark.parametrize("solver", ["covariance", "svd"])
def test_a_direct_solver_given_by_name_gives_a_model_that_goes_on(tmp_path, solver):
    x = sample(120, 1500)
    pca = IncrementalPCA(3, solver=solver).fit(store(tmp_path / "x", x[:100], (100, 100)))
    assert_agrees(pca.partial_fit(x[100:]), batch_pca(x))


@pytest.mark.parametrize(
    ("shape", "dtype", "k", "expected"),
    [
        ((1_000, 50), "f8", None, ("covariance", False, "float64")),
        ((20_000_000, 128), "f4", 10, ("covariance", False, "float32")),
        ((20_000_000, 128), "f8", 10, ("covariance", False, "float64")),
        ((1_000_000, 768), "f2", 64, ("covariance", False, "float32")),
        ((500, 2_000_000), "f8", 10, ("covariance", True, "float64")),
        ((200_000, 50_000), "f4", 20, ("krylov", False, "float32")),
    ],
)
def test_the_choice_of_solver(tmp_path, shape, dtype, k, expected):
    path = str(tmp_path / "x.zarr")
    zarr.create_array(path, shape=shape, dtype=dtype, chunks=(min(shape[0], 20_000), 1_000))
    settings = {"n_components": k, "memory": "4GB", "workers": 2, "unwritten": "fill"}
    plan = jobs.fit(path, tmp_path / "m.npz", dry_run=True, **settings).plan
    assert (plan["solver"], plan["transposed"], plan["precision"]) == expected
