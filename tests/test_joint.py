"""Several variables as joint features, and files that each hold one time step."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca import IncrementalPCA, InputError, open_source
from tests.reference import assert_agrees, batch_pca, sample

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
X = sample(90, 12 + 10 + 1)
LAT, OTHER_LAT = [-40.0, 0, 60], [-10.0, 30]


def weather(x=X):
    """Two grids, with their axes in different orders, and a series."""
    fine = (("time", "lat", "lon"), x[:, :12].reshape(-1, 3, 4), {"units": "m s-1"})
    coarse = (("y", "x", "time"), x[:, 12:22].T.reshape(2, 5, -1), {"units": "K"})
    coords = {"time": pd.date_range("2020", periods=len(x)), "lat": LAT, "lon": np.arange(4.0)}
    coords |= {"y": ("y", OTHER_LAT, {"units": "degrees_north"}), "x": np.arange(5.0)}
    return xr.Dataset({"u": fine, "t": coarse, "nino": ("time", x[:, 22])}, coords)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_dataset_goes_in_and_comes_back(lazy):
    data = weather().assign(depth=(("lat", "lon"), np.ones((3, 4))))
    data = data.chunk(time=25) if lazy else data
    pca = IncrementalPCA(feature_weights="latitude").fit(data)
    weights = np.sqrt(np.cos(np.radians([*np.repeat(LAT, 4), *np.repeat(OTHER_LAT, 5), 0])))
    assert_agrees(pca, batch_pca(X, feature_weights=weights))

    scores = pca.transform(data)
    assert scores.dims == ("time", "component")
    back = pca.inverse_transform(scores)
    xr.testing.assert_allclose(back, weather().transpose("time", ...))
    assert back.t.units == "K" and pca.components_on_grid().t.dims == ("component", "y", "x")
    flipped = data[["nino", "t", "u"]].isel(lat=slice(None, None, -1))
    xr.testing.assert_allclose(pca.transform(flipped), scores)
    np.testing.assert_allclose(pca.transform(X), scores, atol=1e-9)


def test_a_mask_by_name_holds_for_the_variables_that_have_it():
    data = weather().assign_coords(sea=(("lat", "lon"), np.arange(12).reshape(3, 4) >= 4))
    assert_agrees(
        IncrementalPCA(3, columns="sea").fit(data), batch_pca(X[:, 4:]), features=slice(4, None)
    )
    assert IncrementalPCA(3, exclude="sea").fit(data).feature_mask_.sum() == 23 - 8


def test_sensors_that_are_each_a_series():
    data = xr.Dataset({f"s{i}": ("time", X[:, i]) for i in range(5)})
    pca = IncrementalPCA(2, exclude=["s4"], feature_weights={"s1": 2})
    pca.partial_fit(data.isel(time=slice(40))).partial_fit(data.isel(time=slice(40, None)))
    assert_agrees(pca, batch_pca(X[:, :4], feature_weights=[1, 2, 1, 1]), features=slice(4))


@pytest.mark.figures
def test_a_store_grows_and_only_its_new_rows_are_fitted(cli):
    chunks = {"u": {"chunks": (10, 3, 4)}, "t": {"chunks": (2, 5, 15)}}
    weather().isel(time=slice(64)).to_zarr("w.zarr", encoding=chunks)
    command = ["run", "w.zarr", "--variable", "u,t,nino", "--out", "out", "-k", 3]
    cli(*command)
    assert cli(*command).outputs == []
    weather().isel(time=slice(64, None)).to_zarr("w.zarr", append_dim="time")
    assert cli(*command).rows_fitted == 26
    assert_agrees(streampca.load("out/model.npz"), batch_pca(X))

    changed = X.copy()
    changed[3, 15] += 1
    weather(changed)[["t"]].to_zarr("w.zarr", mode="r+")
    assert cli(*command).rows_fitted == 90
    assert_agrees(streampca.load("out/model.npz"), batch_pca(changed))


def test_files_of_their_own_whose_grids_have_the_same_names(cli):
    data = weather()
    for year, days in enumerate([slice(50), slice(50, None)]):
        data.u.isel(time=days).to_netcdf(f"u_{year}.nc")
        data.t.isel(time=days).rename(y="lat", x="lon").to_netcdf(f"t_{year}.nc")
    flags = ["--variable", "u,t", "--model", "m.npz", "-k", 22]
    cli("fit", "*_0.nc", *flags, "--missing", "mean")
    cli("update", "*_1.nc", "--model", "m.npz")  # It opens the first files again.
    assert_agrees(streampca.load("m.npz"), batch_pca(X[:, :22]))

    cli("project", "*.nc", "--model", "m.npz", "--out", "s.zarr")
    cli("reconstruct", "s.zarr", "--model", "m.npz", "--out", "back.zarr")
    expected = data[["u", "t"]].rename(y="lat_t", x="lon_t").transpose("time", ...)
    xr.testing.assert_allclose(xr.open_zarr("back.zarr"), expected)


def test_column_chunks_are_read_by_columns(cli, route):
    x = sample(30, 700)
    data = xr.Dataset({"a": (("time", "i"), x[:, :330]), "b": (("time", "j"), x[:, 330:])})
    data.chunk(i=100, j=80).to_zarr("w.zarr")
    route(transposed=True)
    assert_agrees(IncrementalPCA(3).fit(open_source("w.zarr", ["a", "b"])), batch_pca(x))


def test_a_cluster_reads_them(cli, cluster):
    weather().chunk(time=10).to_zarr("w.zarr")
    flags = ["--variable", "u,t,nino", "--scheduler", cluster.scheduler_address]
    cli("run", "w.zarr", "--out", "out", "-k", 3, *flags)
    assert_agrees(streampca.load("out/model.npz"), batch_pca(X))


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda t: t.isel(time=slice(80)), "it has 80, not 90"),
        (lambda t: t.isel(time=slice(None, None, -1)), "its time is 2020-03-30 at position 0"),
        (lambda t: t.isel(time=0), "it has the axes"),
    ],
)
def test_variables_whose_samples_differ_are_refused(cli, change, words):
    weather().u.to_netcdf("u.nc"), change(weather().t).to_netcdf("t.nc")
    error = cli("fit", "u.nc", "t.nc", "--variable", "u,t", "--model", "m.npz", code=2).err
    assert "The samples of 't'" in error and words in error


def test_a_variable_that_is_absent_is_named():
    with pytest.raises(InputError, match="no array 'v'"):
        open_source(weather(), ["u", "v"])
    pca = IncrementalPCA(2).fit(weather())
    with pytest.raises(InputError, match="'t'"):
        pca.transform(weather().drop_vars("t"))
    with pytest.raises(InputError, match="'t'"):
        pca.transform(weather().u)


@pytest.mark.parametrize("variables, width", [("u", 12), ("u,t", 22)])
@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_files_of_one_time_step_are_rows(cli, suffix, variables, width):
    data = weather()[["u", "t"]].isel(time=slice(9))
    data = data.assign_coords(issued=data.time - np.timedelta64(1, "D"), run=("time", range(9)))
    for i in range(9):
        step = data.isel(time=i)
        (step.to_netcdf if suffix == "nc" else step.to_zarr)(f"day{i}.{suffix}")
    flags = ["--variable", variables, "--model", "m.npz"]
    cli("fit", f"day[0-7].{suffix}", *flags, "-k", 3)
    assert cli("update", f"day8.{suffix}", *flags).rows_fitted == 1
    pca = streampca.load("m.npz")
    assert_agrees(pca, batch_pca(X[:9, :width]))
    cli("project", f"day*.{suffix}", "--model", "m.npz", "--out", "s.zarr")
    xr.testing.assert_allclose(xr.open_zarr("s.zarr").scores, pca.transform(data))
    xr.testing.assert_allclose(pca.transform(data.isel(time=4)), pca.transform(data)[4:5])
