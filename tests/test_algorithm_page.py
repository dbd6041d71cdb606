"""The NumPy version in docs/algorithm.md is a PCA, and the same one as the package's."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from streampca import IncrementalPCA
from tests.reference import batch_pca, sample

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "algorithm.md"
K = 4
# Uneven blocks, among them one of a single row, and one that `data` can leave without any row.
CUTS = [1, 10, 150, 170]


@pytest.fixture(scope="module")
def page():
    [code] = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    names = {}
    exec(compile(code, PAGE, "exec"), names)
    return SimpleNamespace(**names)


@pytest.fixture(params=["plain", "large mean", "weights", "gaps", "constant feature"])
def data(request):
    x, weights = sample(400, 15), np.ones(400)
    if request.param == "large mean":
        x += 1e8
    if request.param == "weights":
        weights = np.random.default_rng(0).uniform(0.1, 3, len(x))
        weights[1:10] = 0
    if request.param == "gaps":
        x[1:10, 2] = x[200::7, 5] = np.nan
    if request.param == "constant feature":
        x[:, 3] = 0.1
    return x, weights


def blocks_of(x, weights):
    return zip(np.split(x, CUTS), np.split(weights, CUTS), strict=True)


@pytest.mark.parametrize("standardize", [False, True])
def test_it_agrees_with_an_svd(page, data, standardize):
    x, weights = data
    complete = ~np.isnan(x).any(axis=1)
    expected = batch_pca(x[complete], weights=weights[complete], standardize=standardize)

    model = page.fit(blocks_of(x, weights), K, standardize)

    assert_allclose(model.mean, expected.mean, rtol=1e-12)
    assert_allclose(model.variances, expected.variances[:K], rtol=1e-11)
    assert_allclose(np.abs(model.components @ expected.vt[:K].T), np.eye(K), atol=1e-10)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("solver", ["covariance", "svd"])
def test_it_agrees_with_the_package(page, data, solver, standardize):
    x, weights = data
    pca = IncrementalPCA(K, solver=solver, standardize=standardize, missing="drop")
    pca.fit(x, sample_weight=weights)

    model = page.fit(blocks_of(x, weights), K, standardize)
    scores, squared_error, t2 = page.score(model, x)

    assert_allclose(model.variances, pca.explained_variance_, rtol=1e-11)
    assert_allclose(model.components, pca.components_, atol=1e-10)
    rounding = 1e-6  # A mean of 1e8 is itself known only to 1e-8.
    assert_allclose(scores, pca.transform(x), atol=rounding)
    assert_allclose(squared_error, pca.reconstruction_error(x), atol=rounding)
    assert_allclose(t2, pca.hotelling_t2(x), atol=rounding)


@pytest.mark.parametrize("name", ["algorithm.md", "architecture.md"])
def test_the_files_that_a_page_names_exist(name):
    text = (ROOT / "docs" / name).read_text()
    paths = set(re.findall(r"(?:\w+/)+\w+\.py", text))
    assert paths
    homes = (ROOT / "streampca", ROOT)
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []
