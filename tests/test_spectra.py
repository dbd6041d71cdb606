"""The fast routes on hard spectra: each keeps the tolerance, and gives way when it is slow."""

import logging

import numpy as np
import pytest
from scipy import sparse

from streampca import IncrementalPCA, InputError, jobs
from streampca.core import leading, transposed
from streampca.core.kernels import sparse_loops
from streampca.core.solvers import covariance
from streampca.engine import fitting, plan
from tests.reference import assert_agrees, batch_pca, sample, store, with_spectrum


def noise(rows, width, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, width), dtype=np.float32)


@pytest.fixture
def krylov_first(monkeypatch):
    def plans(*arguments):
        return sorted(plan.plan_fit(*arguments), key=lambda each: each.attempt.solver != "krylov")

    monkeypatch.setattr("streampca.fitted.fitting.plan_fit", plans)


def passes_in(caplog):
    return sum("After pass" in message for message in caplog.messages)


def test_krylov_gives_way_on_a_flat_spectrum(krylov_first, caplog):
    caplog.set_level(logging.INFO, "streampca")
    x = noise(12_000, 400)
    pca = IncrementalPCA(10).fit(x)
    assert pca.solver_ != "krylov" and 0 < passes_in(caplog) <= 4
    assert_agrees(pca, batch_pca(x), x.dtype)


def test_a_share_in_the_noise_is_foreseen_and_takes_no_krylov_pass(
    krylov_first, caplog, tmp_path, monkeypatch
):
    caplog.set_level(logging.INFO, "streampca")
    monkeypatch.setattr(fitting, "_SAMPLED_FOR_A_SHARE", 64)
    monkeypatch.setattr(fitting, "_MANY_COMPONENTS", 200)
    x = noise(400, 3000)
    result = jobs.fit(store(tmp_path / "x.zarr", x, (100, 3000)), tmp_path / "model.npz")
    assert result.components > 200 and not passes_in(caplog)
    [advice] = [i for i, message in enumerate(caplog.messages) if "n_components=50" in message]
    assert not any("%" in message[-1] for message in caplog.messages[:advice])  # Before any pass.


def test_many_components_of_wide_data(route, monkeypatch):
    route(True)
    monkeypatch.setattr(transposed, "_MANY_COMPONENTS", 50)
    x = noise(300, 15_000)
    pca, reference = IncrementalPCA(0.9).fit(x), batch_pca(x)
    k = pca.n_components_
    np.testing.assert_allclose(pca.singular_values_, reference.s[:k], rtol=1e-5)
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(k), atol=1e-5)
    np.testing.assert_allclose(pca.transform(x).var(axis=0, ddof=1), reference.variances[:k], 1e-4)


def test_a_share_that_outgrows_the_budget_is_refused(route):
    route(True)
    with pytest.raises(InputError, match="takes 1.. components.*n_components=50"):
        IncrementalPCA(0.99, memory="700MB").fit(noise(200, 80_000))


@pytest.mark.parametrize("values", [1 / np.arange(1, 200), np.repeat([3.0, 2, 1], [2, 9, 150])])
@pytest.mark.parametrize("scale", [1e-30, 1.0])
def test_a_few_eigenpairs_of_a_large_scatter(values, scale, monkeypatch):
    x = with_spectrum(500, 300, scale * values)
    whole = IncrementalPCA(10, solver="covariance").fit(x)
    monkeypatch.setattr(leading, "_LARGE", 100)
    few = IncrementalPCA(10, solver="covariance").fit(x)
    assert_agrees(few, batch_pca(x))
    assert few.noise_variance_ == pytest.approx(whole.noise_variance_, rel=1e-9)
    assert_agrees(few.with_components(40), batch_pca(x))


def test_lanczos_is_used_and_knows_the_rest_of_the_spectrum(monkeypatch):
    monkeypatch.setattr(leading, "_LARGE", 100)
    x = sample(900, 600)
    found, values = leading.leading_eigenpairs(x.T @ x, 3), np.linalg.eigvalsh(x.T @ x)[::-1]
    np.testing.assert_allclose(found.eigenvalues, values[:3], rtol=1e-10)
    assert found.rest_norm == pytest.approx(np.linalg.norm(values[3:]), rel=1e-8)


def normalised(x):
    return (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)


def later_rows_dwarf_the_first(x):
    x[len(x) // 2 :, :2] *= 1e4
    return x


STREAMS = {
    "plain": lambda x: x,
    "normalised": normalised,
    "repeated": lambda x: np.tile(np.sign(x[:300] - x.mean(axis=0)), (30, 1)),
    "huge columns": lambda x: x * np.where(np.arange(x.shape[1]) < 3, 1e3, 1),
    "a change of scale": later_rows_dwarf_the_first,
    "a change of mean": lambda x: x + 1e3 * (np.arange(len(x)) > 5000)[:, None],
    "rank 4": lambda x: x[:, :4] @ x[:4],
}


@pytest.mark.parametrize("wanted", [6, 0.8])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_keeps_the_tolerance_for_what_was_asked(kind, wanted, monkeypatch):
    x = STREAMS[kind](sample(9000, 256)).astype(np.float32)
    precisions, real = [], covariance.Gram.sums
    monkeypatch.setattr(
        covariance.Gram,
        "sums",
        lambda *given: precisions.append(given[0].precision) or real(*given),
    )
    pca = IncrementalPCA(wanted)
    for start in range(0, len(x), 600):
        pca.partial_fit(x[start : start + 600])
    assert_agrees(pca, batch_pca(x), x.dtype)
    if kind in ("plain", "normalised"):
        assert pca.solver_ == "covariance"
        assert wanted != 6 or precisions.count("float32") > 10


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("standardize", [False, True])
def test_sparse_products_in_float32(compiled, standardize, monkeypatch):
    monkeypatch.setattr(sparse_loops, "_WORTH_COMPILING", 0 if compiled else np.inf)
    monkeypatch.setattr(plan, "_FLOAT32_VALUES", 0)
    random = np.random.default_rng(0)
    x = sample(3000, 400, dtype=np.float32) * (random.random((3000, 400)) < 0.06)
    x[:, 0] = 1e4 + random.random(3000)
    x[:, 1] = np.where(np.arange(3000) == 1700, 0, 30 + random.random(3000))  # Full but for one.
    for columns in (slice(None), slice(2, None)):
        pca = IncrementalPCA(5, solver="krylov", standardize=standardize)
        pca.fit(sparse.csr_array(x[:, columns]))
        assert_agrees(pca, batch_pca(x[:, columns], standardize=standardize), x.dtype)


def test_sparse_products_by_panels(monkeypatch):
    monkeypatch.setattr(sparse_loops, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(sparse_loops, "_PANEL_BYTES", 1000)
    random = np.random.default_rng(0)
    x = sample(60, 900) * (random.random((60, 900)) < np.linspace(0, 0.4, 60)[:, None])
    right, left = random.standard_normal((900, 5)), random.standard_normal((60, 5))
    block = sparse.csr_array(x)
    np.testing.assert_allclose(sparse_loops.times(block, right), x @ right, atol=1e-10)
    np.testing.assert_allclose(sparse_loops.times_from_left(block, left), left.T @ x, atol=1e-10)


@pytest.mark.parametrize("seed", range(100, 104))
def test_equal_sparse_terms_do_not_round_alike(seed):
    random, n = np.random.default_rng(seed), 16_384
    common = random.uniform(0.4, 0.6)
    kinds = random.choice(300, n, p=[common, 0.99 - common, *[0.01 / 298] * 298])
    x = sparse.csr_array((np.ones(n, np.float32), kinds, np.arange(n + 1)), shape=(n, 300))
    assert_agrees(IncrementalPCA(1, solver="krylov").fit(x), batch_pca(x), x.dtype)
