"""Patterns for other tools: maps, sampling errors, rotation, and export."""

import pickle

import numpy as np
import pytest
import xarray as xr

import streampca
from streampca import IncrementalPCA, InputError
from tests.reference import read, sample
from tests.test_joint import X, weather


def field():
    values = weather().u.copy()
    values[:, 0, 0], values[:, 1, 1] = np.nan, 3
    return values


@pytest.mark.parametrize("rotation", [None, "varimax"])
@pytest.mark.parametrize("options", [{}, {"standardize": True, "feature_weights": "latitude"}])
def test_maps_are_covariances_and_correlations_with_the_scores(options, rotation):
    data = field()
    pca = IncrementalPCA(4, rotation=rotation, **options).fit(data)
    found, scores = pca.to_xarray(), pca.transform(data).assign_coords(component=range(4))
    unit = scores / scores.std("time", ddof=1)
    xr.testing.assert_allclose(found.covariance_map, xr.cov(unit, data, "time"))
    xr.testing.assert_allclose(found.correlation_map, xr.corr(scores, data, "time"))
    xr.testing.assert_allclose(found["mean"], data.mean("time"))
    np.testing.assert_allclose(found.explained_variance, scores.var("time", ddof=1))
    np.testing.assert_allclose(found.sampling_error, found.explained_variance * np.sqrt(2 / 90))
    assert found.covariance_map.units == found["mean"].units == "m s-1"


@pytest.mark.parametrize("whiten", [False, True])
def test_varimax_finds_a_simple_structure_and_keeps_the_fit(tmp_path, whiten):
    random = np.random.default_rng(0)
    groups = np.kron(np.eye(3), np.ones(5))
    x = random.normal(size=(4000, 3)) @ (np.eye(3) + 0.02) @ groups + 0.01 * random.normal(
        size=(4000, 15)
    )
    pca = IncrementalPCA(3, whiten=whiten).fit(x)
    rotated = pca.rotated("varimax")
    assert np.sort(np.abs(pca.components_), axis=1)[:, 9].max() > 0.1
    assert np.sort(np.abs(rotated.components_), axis=1)[:, 9].max() < 0.03
    assert (np.diff(rotated.explained_variance_) <= 0).all()

    scores = rotated.transform(x)
    variances = np.ones(3) if whiten else rotated.explained_variance_
    np.testing.assert_allclose(np.cov(scores.T), np.diag(variances), atol=1e-9)
    np.testing.assert_allclose(
        rotated.inverse_transform(scores), pca.inverse_transform(pca.transform(x)), atol=1e-9
    )
    rotated.save(tmp_path / "m.npz")
    for twin in (streampca.load(tmp_path / "m.npz"), pickle.loads(pickle.dumps(rotated))):
        np.testing.assert_array_equal(twin.transform(x), scores)
    np.testing.assert_array_equal(rotated.rotated(None).components_, pca.components_)
    with pytest.raises(InputError, match="varimax"):
        pca.rotated("promax")


def test_maps_and_covariance_of_some_columns():
    x = 0.1 * sample(200, 5)
    pca = IncrementalPCA(2, exclude=[0]).fit(x)
    expected = np.corrcoef(pca.transform(x).T, x.T)[:2, 3:]
    np.testing.assert_allclose(pca.to_xarray().correlation_map[:, 1:], expected)
    np.testing.assert_allclose(pca.covariance_[1:, 1:], np.cov(x[:, 1:].T))


def test_chosen_components_are_as_if_the_others_were_zero(cli):
    x = sample(60, 6)
    np.save("x.npy", x)
    cli("fit", "x.npy", "--model", "m.npz", "-k", 3)
    flags = ["--model", "m.npz", "--rotation", "varimax"]
    cli("project", "x.npy", *flags, "--out", "s.zarr")
    cli("reconstruct", "s.zarr", *flags, "--out", "back.zarr", "--components", "0,2")
    pca = streampca.load("m.npz").rotated()
    expected = pca.inverse_transform(pca.transform(x) * [1, 0, 1])
    np.testing.assert_allclose(read("back.zarr", "reconstruction"), expected)
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(x), components=[0, 2]), expected)
    assert "--rotation" in cli("reconstruct", "s.zarr", *flags[:2], "--out", "b.zarr", code=2).err
    with pytest.raises(InputError, match="from 0 to 2"):
        pca.inverse_transform(pca.transform(x), components=[3])


@pytest.mark.parametrize("data", [field(), weather(), X], ids=["field", "joint", "plain"])
@pytest.mark.parametrize("name, opener", [("p.nc", xr.load_dataset), ("p.zarr", xr.open_zarr)])
def test_export_writes_that_dataset(cli, data, name, opener):
    pca = IncrementalPCA(3).fit(data)
    pca.save("m.npz")
    for flags, expected in (([], pca), (["--rotation", "varimax"], pca.rotated())):
        cli("export", "m.npz", "--out", name, *flags)
        found, wanted = opener(name), expected.to_xarray()
        xr.testing.assert_identical(found.drop_attrs(deep=False), wanted.drop_attrs(deep=False))


def test_export_replaces_only_its_own(cli):
    IncrementalPCA(3).fit(X).save("m.npz")
    weather().to_netcdf("mine.nc")
    assert "not a streampca output" in cli("export", "m.npz", "--out", "mine.nc", code=2).err
    assert ".nc or .zarr" in cli("export", "m.npz", "--out", "p.csv", code=2).err
