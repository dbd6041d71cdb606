"""Labels decide which feature is which, for new data, further files, models, masks and weights."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca import IncrementalPCA, InputError, jobs, open_source
from tests.reference import assert_agrees, batch_pca, sample

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:.*Zarr V3 spec")


def field(name="sst", seed=0):
    coords = {
        "time": xr.date_range("2001-01", periods=60, freq="MS"),
        "latitude": np.linspace(-20.1, 60.3, 5),
        "longitude": np.arange(0.0, 360, 60),
    }
    values = sample(60, 30, seed).reshape(60, 5, 6)
    return xr.DataArray(values, coords, name=name, attrs={"units": "K"})


def flat(data):
    return np.asarray(data).reshape(len(data), -1)


SST = field()
REFERENCE = batch_pca(flat(SST))


def fit(data, **options):
    return IncrementalPCA(3, **options).fit(data)


@st.composite
def rearranged(draw):
    """The same values under the same labels, in any order, with any names and extra cells."""
    data = SST.reindex(longitude=[*SST.longitude.values, 7.0]) if draw(st.booleans()) else SST
    for dim in ("latitude", "longitude"):
        data = data.isel({dim: draw(st.permutations(range(data.sizes[dim])))})
    data = data.transpose(*draw(st.permutations(data.dims)))
    if draw(st.booleans()):
        data = data.assign_coords(latitude=data.latitude.astype("f4"))
    names = draw(st.sampled_from([{}, {"latitude": "lat", "longitude": "lon"}, {"latitude": "v"}]))
    data = data.rename(names)
    return data.chunk({"time": 25}) if draw(st.booleans()) else data


@given(rearranged())
def test_rearranged_data_gives_the_same_results(other):
    pca = fit(SST)
    np.testing.assert_allclose(pca.transform(other), REFERENCE.z @ pca.components_.T, atol=1e-9)
    later = other.isel(time=slice(20, None))
    assert_agrees(fit([SST[:20], later]), REFERENCE)
    assert_agrees(fit(SST[:20]).partial_fit(later), REFERENCE)


@pytest.mark.parametrize("solver", ["covariance", "svd"])
def test_models_in_another_order_merge(cli, solver):
    options = {"solver": solver, "feature_weights": "latitude", "columns": SST[0] > -3}
    first = fit(SST[:20], **options)
    other = SST[20:].sortby("latitude", ascending=False).transpose("time", "longitude", ...)
    second = fit(other, **options)
    used = options["columns"].values.ravel()
    weights = np.repeat(np.sqrt(np.cos(np.radians(SST.latitude.values))), 6)
    reference = batch_pca(flat(SST)[:, used], feature_weights=weights[used])
    first.save("a.npz"), second.save("b.npz")
    cli("merge", "a.npz", "b.npz", "--model", "m.npz")
    for merged in (first.merge(second), streampca.load("m.npz")):
        assert_agrees(merged, reference, features=used)
    with pytest.raises(InputError, match="differ in `columns`"):
        first.merge(fit(other, **options | {"columns": used}))
    with pytest.raises(InputError, match="holds 'u'"):
        first.merge(fit(other.rename("u"), **options))


def curvilinear(data):
    grid = data.latitude + data.longitude / 100
    plain = data.drop_vars(["latitude", "longitude"]).rename(latitude="y", longitude="x")
    return plain.assign_coords(nav_lat=(("y", "x"), grid.values))


def stacked(names):
    return (
        xr.Dataset({"u": field(), "v": field(seed=1)})[names].to_dataarray().transpose("time", ...)
    )


def on_map(wkt, units="m"):
    coords = {
        "crs": ((), 0, {"crs_wkt": wkt}),
        "longitude": SST.longitude.assign_attrs(units=units),
    }
    return SST.assign_coords(coords).assign_attrs(grid_mapping="crs")


FAR = SST.assign_coords(longitude=5e6 + np.arange(6.0))


@pytest.mark.parametrize(
    ("trained", "other", "message"),
    [
        (SST, SST.rename(latitude="a").assign_coords(a=np.arange(5)), "latitude labels"),
        (SST, SST[:, 1:], "lacks '-20.1'"),
        (SST, SST[:, [0, 1, 2, 3, 4, 4]], "repeats '60.3'"),
        (FAR, FAR.assign_coords(longitude=FAR.longitude + 1), "longitude labels"),
        (SST, SST.rename("u"), "holds 'u', but IncrementalPCA is expecting 'sst'"),
        (SST, SST.assign_attrs(units="degC"), "is in 'degC'"),
        (SST.assign_coords(level=500), SST.assign_coords(level=850), "is at level 850"),
        (on_map("EPSG:32632"), on_map("EPSG:32633"), "another map projection"),
        (on_map("EPSG:32632"), on_map("EPSG:32632", "km"), "longitude of X is in 'km'"),
        (SST, SST.to_series().unstack(["latitude", "longitude"]).iloc[:, ::-1], "latitude of X"),
        (SST, SST.values.transpose(0, 2, 1), "on the grid"),
        (SST, SST.stack(z=["longitude", "latitude"]), "The latitude of X"),
        (curvilinear(SST), curvilinear(SST)[:, ::-1], "The nav_lat of X"),
        (curvilinear(SST), curvilinear(SST)[:, ::-1].rename(nav_lat="lat"), "The nav_lat of X"),
        (stacked(["u", "v"]), stacked(["u", "v"]).assign_coords(variable=["u", "w"]), "lacks 'v'"),
    ],
)
def test_anything_else_that_differs_is_refused(trained, other, message):
    with pytest.raises(InputError, match=message):
        fit(trained).transform(other)


def test_other_labels_than_the_axes_own_and_features_that_are_not_in_use():
    pca = fit(stacked(["u", "v"]))
    xr.testing.assert_allclose(
        pca.transform(stacked(["v", "u"])), pca.transform(stacked(["u", "v"]))
    )
    stations = xr.DataArray(sample(40, 3), {"name": ("station", ["a", "b", "c"])}, ("t", "station"))
    pca = fit(stations)
    xr.testing.assert_allclose(pca.transform(stations[:, ::-1]), pca.transform(stations))
    pca = fit(SST, columns=SST.latitude > 0)
    xr.testing.assert_allclose(pca.transform(SST[:, 1:]), pca.transform(SST))
    renamed = open_source(SST.to_dataset(name="forecast"), "forecast")
    np.testing.assert_array_equal(pca.transform(renamed), pca.transform(SST))


def test_files_of_a_job_are_aligned(cli):
    SST[:30].to_netcdf("1.nc")
    SST[30:, ::-1].transpose("longitude", "time", ...).to_zarr("2.zarr")
    cli("fit", "1.nc", "--model", "m.npz", "-k", 3)
    cli("update", "2.zarr", "--model", "m.npz")
    cli("run", "1.nc", "2.zarr", "--out", "out", "-k", 3)
    for model in ("m.npz", "out/model.npz"):
        assert_agrees(pca := streampca.load(model), REFERENCE)
    xr.testing.assert_allclose(xr.open_zarr("out/scores.zarr").scores, pca.transform(SST))
    assert cli("run", "1.nc", "2.zarr", "--out", "out", "-k", 3).outputs == []


def test_no_default_makes_rows_of_other_variables_maps_or_targets(cli):
    field("u").to_netcdf("u.nc"), field("v", 1).to_netcdf("v.nc")
    assert "holds 'v'" in cli("fit", "u.nc", "v.nc", "--model", "m.npz", code=2).err
    cli("fit", "u.nc", "--model", "m.npz")
    cli("update", "v.nc", "--model", "m.npz", code=2)
    for maps in (SST, curvilinear(SST), SST.rename(latitude="a", longitude="b")):
        for i in range(3):
            maps[i].to_netcdf(f"month{i}.nc")
        assert fit("month*.nc").n_samples_seen_ == 3
    SST[0].to_netcdf("one.nc")
    with pytest.raises(InputError, match="slice of one map"):
        fit("one.nc")
    assert fit("month*.nc", sample_axes="a").n_samples_seen_ == 15
    x = sample(40, 5)
    for pairs in ([(x, x + 1)], iter([(x, x + 1)]), iter([[x, x[:, 0]]]), zip(x, x, strict=True)):
        with pytest.raises(InputError, match="inputs and targets"):
            fit(pairs)


def test_masks_and_weights_go_by_their_labels():
    mask = (SST.longitude > 100) & (SST.latitude > 10)
    used = mask.values.T.ravel()
    for columns in (mask, mask[::-1], mask.rename(latitude="lat"), mask.values.T):
        assert_agrees(fit(SST, columns=columns), batch_pca(flat(SST)[:, used]), features=used)
    with pytest.raises(InputError, match="Transpose it"):
        fit(SST, columns=mask.values)
    frame = pd.DataFrame(sample(40, 4), columns=list("abcd"), index=np.arange(40) * 2)
    chosen = fit(frame, columns=pd.Series({"d": True, "c": True, "b": False, "a": True}))
    assert chosen.feature_mask_.tolist() == [True, False, True, True]
    with pytest.raises(InputError, match="lacks 'd'"):
        fit(frame, feature_weights=pd.Series({"a": 1, "b": 2, "c": 3, "z": 4}))
    weights = np.arange(1.0, 61)
    pca = IncrementalPCA(3).fit(frame, sample_weight=pd.Series(weights[:40], frame.index)[::-1])
    assert_agrees(pca, batch_pca(frame, weights=weights[:40]))
    by_time = xr.DataArray(weights, {"time": SST.time})
    for given_as in (by_time[::-1], by_time.to_series()[::-1], pd.Series(weights)):
        pca = IncrementalPCA(3).fit(SST, sample_weight=given_as)
        assert_agrees(pca, batch_pca(flat(SST), weights=weights))


def test_weights_may_be_nan_only_where_the_data_is(cli):
    sea = SST.where((SST.latitude > 0) | (SST.longitude > 100))
    weights = (SST.latitude + 30).where(sea[0].notnull())
    used = weights.notnull().values.ravel()
    reference = batch_pca(flat(sea)[:, used], feature_weights=weights.values.ravel()[used])
    fit(sea[:30], feature_weights=weights).save("m.npz")
    assert_agrees(streampca.load("m.npz").partial_fit(sea[30:]), reference, features=used)
    with pytest.raises(InputError, match="nan at position 0, where the data has values"):
        fit(SST, feature_weights=weights)


def test_the_real_latitude_beside_an_axis_of_that_name():
    degrees = np.linspace(50, 85, 30)
    real = (("lat", "lon"), degrees.reshape(5, 6), {"standard_name": "latitude"})
    coords = {"lat": np.arange(5), "lon": np.arange(6), "phi": real}
    pca = fit(xr.DataArray(SST.values, coords, ("time", "lat", "lon")), feature_weights="latitude")
    assert_agrees(pca, batch_pca(flat(SST), feature_weights=np.sqrt(np.cos(np.radians(degrees)))))


@pytest.mark.parametrize("path", ["raster.zarr", "raster.nc"])
@pytest.mark.parametrize("sample_axes", [["y", "x"], ["band"]])
def test_the_projection_and_the_units_reach_the_outputs(cli, path, sample_axes):
    coords = {"band": np.arange(5), "y": np.arange(4.0), "x": np.arange(6.0)}
    attrs = {"units": "W m-2", "grid_mapping": "crs"}
    raster = xr.DataArray(sample(5, 24).reshape(5, 4, 6), coords, attrs=attrs)
    projection = {"crs_wkt": "EPSG:32616", "standard_parallel": [25.0, 60.0]}
    dataset = xr.Dataset({"radiance": raster, "crs": ((), 0, projection)})
    (dataset.to_zarr if path.endswith("zarr") else dataset.to_netcdf)(path)
    jobs.fit(path, "m.npz", n_components=5, sample_axes=sample_axes)
    jobs.project(path, "m.npz", "scores.zarr")
    jobs.reconstruct("scores.zarr", "m.npz", "back.zarr")
    scores, back = xr.open_zarr("scores.zarr").scores, xr.open_zarr("back.zarr").reconstruction
    np.testing.assert_allclose(back, raster, atol=1e-8)
    assert (scores.attrs, back.attrs) == ({"grid_mapping": "crs"}, attrs)
    assert scores.crs.attrs == back.crs.attrs == projection
    assert streampca.load("m.npz").inverse_transform(scores).attrs == attrs


def test_labels_that_come_with_later_sources_count_too():
    bare, flipped = SST[:20].values, SST[40:, ::-1]
    assert_agrees(fit([bare, SST[20:40], flipped]), REFERENCE)
    assert_agrees(fit(iter([bare, SST[20:40], flipped])), REFERENCE)
    assert_agrees(fit(bare).partial_fit(SST[20:40]).partial_fit(flipped), REFERENCE)
    assert_agrees(fit([SST[:20], SST[20:].assign_attrs(units="kelvin")]), REFERENCE)
    with pytest.raises(InputError, match="is in 'degC'"):
        fit([SST.drop_attrs(), SST, SST.assign_attrs(units="degC")])


def test_labels_of_very_different_sizes_and_rows_that_are_series():
    levels = [1e-7, 1e-6, 1e-5, 10, 100, 1000]
    data = xr.DataArray(sample(40, 6), {"size": levels}, ("time", "size"))
    pca = fit(data)
    xr.testing.assert_allclose(pca.transform(data[:, [2, 1, 0, 3, 4, 5]]), pca.transform(data))
    frame = pd.DataFrame(data.values, columns=list("abcdef"))
    rows = [row[::-1] if i % 2 else row for i, row in frame.iterrows()]
    assert_agrees(pca := fit(rows), batch_pca(frame))
    scores = pca.set_output(transform="pandas").transform(frame)
    np.testing.assert_allclose(
        pca.inverse_transform(scores.iloc[:, ::-1]), pca.inverse_transform(scores)
    )


def test_masks_and_weights_as_files_store_them():
    mask = SST[0] > 0
    used = mask.values.ravel()
    for columns in (
        mask.astype("i1"),
        mask.where(mask),
        used.astype(int),
        np.ma.array(used, mask=~used),
    ):
        assert fit(SST, columns=columns).feature_mask_.tolist() == used.tolist()
    weights = SST[0] ** 2
    reference = batch_pca(flat(SST), feature_weights=weights.values.ravel())
    assert_agrees(fit(SST, feature_weights=weights.to_pandas()[::-1]), reference)
    with pytest.raises(InputError, match="nan at position"):
        fit(SST, feature_weights=np.ma.array(weights.values, mask=mask))
    with pytest.raises(InputError, match="nan at position 3"):
        IncrementalPCA().fit(SST, sample_weight=np.ma.masked_equal(np.arange(60), 3))


def test_an_update_takes_another_name_but_not_another_variable(cli):
    xr.Dataset({"sst": SST[:30], "ice": field(seed=1)[:30]}).to_netcdf("both.nc")
    SST[30:].rename("tos").to_netcdf("later.nc")
    cli("fit", "both.nc", "--variable", "sst", "--model", "m.npz", "-k", 3)
    cli("update", "both.nc", "--variable", "ice", "--model", "m.npz", code=2)
    cli("update", "later.nc", "--variable", "tos", "--model", "m.npz")
    assert_agrees(streampca.load("m.npz"), REFERENCE)
