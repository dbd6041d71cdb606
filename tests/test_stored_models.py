"""Model files of every format version open, whole, in this release.

Each in tests/models holds the first 40 rows of `rows()`, and is never written again.
"""

from pathlib import Path

import numpy as np
import pytest

import streampca
from tests.reference import assert_agrees, batch_pca

MODELS = sorted(Path(__file__).with_name("models").glob("*.npz"))


def rows():
    """By a formula, since a random generator's stream may change between NumPy releases."""
    i, j = np.ogrid[:60, :6]
    return 100 + np.sin(i * (j + 1)) * 2.0**-j + np.cos(i / 7)


def test_there_is_a_file_for_each_solver():
    assert {streampca.load(path).solver_ for path in MODELS} == {"covariance", "svd", "krylov"}


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_stored_model_opens_and_goes_on(path):
    x, pca = rows(), streampca.load(path)
    assert_agrees(pca, reference := batch_pca(x[:40], standardize=True))
    np.testing.assert_allclose(pca.transform(x[:40]), reference.z @ pca.components_.T, atol=1e-10)
    facts = streampca.jobs.info(path)
    assert facts["sources"] == ["memory:///rows.zarr"]
    assert facts["limits"]["confidence"] == 0.95
    if pca.solver_ != "krylov":
        assert_agrees(pca.partial_fit(x[40:]), batch_pca(x, standardize=True))
