"""Data as people keep it gives the reference result, and results come back in its terms."""

import shutil

import anndata
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from scipy import sparse

import streampca
from streampca import IncrementalPCA, InputError, jobs
from streampca.core.kernels import sparse_loops
from tests.reference import assert_agrees, batch_pca, read, sample, store

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:.*Zarr V3 spec", "ignore:Writing zarr v2"
)


def chain(cli, source, *flags):
    """Run every step through the command line, and return the model."""
    cli("run", source, "--out", "out", *flags)
    cli("project", source, "--model", "out/model.npz", "--out", "scores.zarr")
    cli("reconstruct", "scores.zarr", "--model", "out/model.npz", "--out", "back.zarr")
    cli("report", source, "--model", "out/model.npz", "--out", "again")
    np.testing.assert_allclose(
        read("scores.zarr", "scores"), read("out/scores.zarr", "scores"), atol=1e-4
    )
    return streampca.load("out/model.npz")


@pytest.fixture
def sea():
    """A non-square grid with an asymmetric mask, and a time step that is missing."""
    values = 285 + sample(40, 6 * 11).reshape(40, 6, 11) / 3
    values[:, :2, :7] = values[:, 4, 5:] = values[17] = np.nan
    coords = {
        "time": pd.date_range("2020-01-01", periods=40),
        "lat": np.linspace(70, -30, 6),
        "lon": np.arange(11.0),
    }
    return xr.DataArray(values, coords, ["time", "lat", "lon"], name="sst")


def sea_reference(grid, **options):
    flat = np.delete(grid.values.reshape(40, -1), 17, axis=0)
    wet = ~np.isnan(flat[0])
    return batch_pca(flat[:, wet], **{key: value[wet] for key, value in options.items()}), wet


PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -32768}


@pytest.mark.parametrize(
    "encoding", [PACKED, {"dtype": "float32", "_FillValue": 1e20}], ids=["packed", "1e20"]
)
@pytest.mark.parametrize("kind", ["zarr 2", "zarr 3", "netcdf"])
def test_climate_files_give_what_xarray_shows(cli, sea, kind, encoding):
    if kind == "netcdf":
        sea.to_netcdf(path := "sea.nc", encoding={"sst": encoding})
        shown, ways = (
            xr.load_dataarray(path),
            [xr.open_dataset(path), xr.open_dataset(path, mask_and_scale=False)],
        )
    else:
        chunks = {"chunks": (40, 4, 5) if kind == "zarr 3" else (7, 6, 5)}
        sea.to_zarr(
            path := "sea.zarr", zarr_format=int(kind[-1]), encoding={"sst": encoding | chunks}
        )
        shown, ways = (
            xr.open_zarr(path).sst.load(),
            [f"{path}/sst", zarr.open_array(f"{path}/sst"), xr.open_zarr(path)],
        )
    reference, wet = sea_reference(shown)
    for source in ways:
        pca = IncrementalPCA(4).fit(source)
        assert_agrees(pca, reference, shown.dtype, wet)
        np.testing.assert_array_equal(pca.components_on_grid().lat, sea.lat)
    assert_agrees(chain(cli, path, "-k", "all"), reference, shown.dtype, wet)
    xr.testing.assert_allclose(xr.open_zarr("back.zarr").reconstruction, shown, atol=1e-3)
    scores = xr.open_zarr("scores.zarr").scores
    assert scores.dims == ("time", "component")
    np.testing.assert_array_equal(scores.time, sea.time)
    assert "is missing" in cli("info", path).decoding


@pytest.mark.parametrize("lazy", [False, True])
def test_xarray_in_gives_xarray_out(sea, lazy):
    data = sea.transpose("lat", "time", "lon")
    data = data.chunk({"time": 9, "lon": 4}) if lazy else data
    pca = IncrementalPCA(sample_axes="time", feature_weights="latitude").fit(data)
    weights = np.repeat(np.sqrt(np.cos(np.radians(sea.lat.values))), 11)
    reference, wet = sea_reference(sea, feature_weights=weights)
    assert_agrees(pca, reference, features=wet)
    scores = pca.transform(data)
    assert (scores.dims, scores.chunks is not None) == (("time", "component"), lazy)
    xr.testing.assert_allclose(pca.inverse_transform(scores), data)
    np.testing.assert_array_equal(pca.components_on_grid()[0].isnull(), sea[0].isnull())
    assert pca.reconstruction_error(sea).isnull().values.nonzero()[0].tolist() == [17]
    by_name = IncrementalPCA(
        sample_axes="time", feature_weights=np.sqrt(np.cos(np.radians(sea.lat)))
    )
    assert_agrees(by_name.fit(data), reference, features=wet)
    xr.testing.assert_allclose(pca.transform(data.sortby("lat")), scores)


@pytest.mark.figures
def test_files_with_their_own_time_origins_join(cli, sea):
    for number, days in ((2, slice(0, 25)), (10, slice(25, 40))):
        sea[days].to_netcdf(f"part-{number}.nc")
    cli("run", "part-*.nc", "--out", "out", "-k", 3, "--latitude-weights")
    np.testing.assert_array_equal(xr.open_zarr("out/scores.zarr").time, sea.time)


@pytest.mark.parametrize("axes", [(0, 1), (0, 2), (2,), (1, 3)])
@pytest.mark.parametrize("kind", ["zarr", "npy", "fortran npy", "dask", "memory"])
def test_any_sample_axes(tmp_path, small_blocks, axes, kind):
    x = sample(9 * 13, 7 * 3).reshape(9, 13, 7, 3)
    np.save(tmp_path / "x.npy", np.asfortranarray(x) if "fortran" in kind else x)
    data = {
        "zarr": store(tmp_path / "x", x, (4, 5, 7, 2)),
        "dask": da.from_array(x, 4),
        "memory": x,
    }.get(kind, tmp_path / "x.npy")
    moved = np.moveaxis(x, axes, range(len(axes)))
    samples = moved.shape[: len(axes)]
    pca, reference = (
        IncrementalPCA(sample_axes=axes).fit(data),
        batch_pca(moved.reshape(np.prod(samples), -1)),
    )
    assert_agrees(pca, reference)
    expected = (reference.z @ pca.components_.T).reshape(*samples, -1)
    np.testing.assert_allclose(pca.transform(data), expected, atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(data)), x, atol=1e-9)
    jobs.run(data, tmp_path / "out", n_components=None, sample_axes=axes)
    np.testing.assert_allclose(read(tmp_path / "out/scores.zarr", "scores"), expected, atol=1e-9)
    jobs.reconstruct(tmp_path / "out/scores.zarr", tmp_path / "out/model.npz", tmp_path / "back")
    np.testing.assert_allclose(read(tmp_path / "back", "reconstruction"), x, atol=1e-9)


def test_a_dask_array_with_unknown_sizes_and_an_empty_chunk():
    x = sample(500, 6)
    keep = (x[:, 0] > x[:, 0].mean()) & (np.arange(500) // 100 != 2)
    lazy = da.from_array(x, (100, 4))[da.from_array(keep, 100)]
    pca = IncrementalPCA().fit(lazy)
    assert_agrees(pca, batch_pca(x[keep]))
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(lazy)).compute(), x[keep])
    assert np.isnan(lazy.shape[0])


@pytest.mark.parametrize("kind", ["rows", "columns", "krylov", "masked", "sparse"])
@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
def test_scattered_gaps(small_blocks, route, kind, missing):
    x = sample(120, 300)
    x[[13, 40, 41, 119], [7, 299, 0, 7]] = x[:, 20] = np.nan
    data = {"masked": np.ma.masked_invalid(x), "sparse": sparse.csr_array(x)}.get(kind, x)
    route(kind == "columns")
    pca = IncrementalPCA(
        3, missing=missing, standardize=True, solver="krylov" if kind == "krylov" else "auto"
    )
    if missing == "error":
        with pytest.raises(InputError, match="NaN at row (13, feature 7|4.*|119.*), .*drop.*mean"):
            pca.fit(data)
        return
    rest = np.delete(x, 20, axis=1)
    complete = ~np.isnan(rest).any(axis=1)
    clean = (
        rest[complete] if missing == "drop" else np.where(np.isnan(rest), np.nanmean(rest, 0), rest)
    )
    assert_agrees(
        pca.fit(data),
        reference := batch_pca(clean, standardize=True),
        features=np.arange(300) != 20,
    )
    scores = pca.transform(data)
    kept = complete | (missing == "mean")
    np.testing.assert_allclose(
        scores[kept], reference.z @ np.delete(pca.components_, 20, 1).T, atol=1e-9
    )
    assert np.isnan(scores[~kept]).all()


def test_a_feature_missing_from_whole_blocks_is_a_gap_not_a_mask(small_blocks):
    x = sample(2000, 5)
    x[:1000, 3] = np.nan
    with pytest.raises(InputError, match="feature 3"):
        IncrementalPCA().fit(x)
    assert_agrees(IncrementalPCA(missing="drop").fit(x), batch_pca(x[1000:]))


def counts(rows, width, density=0.05):
    random = np.random.default_rng(0)
    x = sparse.random(
        rows, width, density, "csr", random_state=0, data_rvs=lambda n: 1.0 + random.poisson(2, n)
    )
    return sparse.csr_array(
        x @ sparse.diags(np.ceil(30 / np.arange(1, width + 1))), dtype=np.float32
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_untidy_csr_is_the_same_as_dense(monkeypatch, compiled):
    monkeypatch.setattr(sparse_loops, "_WORTH_COMPILING", 0 if compiled else np.inf)
    random = np.random.default_rng(0)
    indptr = np.cumsum([0, *random.integers(0, 5, 400)], dtype=np.int64)
    x = sparse.csr_matrix(
        (random.random(indptr[-1]), random.integers(0, 35, indptr[-1]), indptr), (400, 40)
    )
    before, dense = x.indices.copy(), x.toarray()
    lazy = da.from_array(dense, (90, 40)).map_blocks(sparse.csr_matrix)
    for data in (x, x.tocsc(), x.tocoo(), lazy, iter([x[:150], x[150:]])):
        assert_agrees(
            pca := IncrementalPCA(6, standardize=True).fit(data), batch_pca(dense, standardize=True)
        )
    np.testing.assert_array_equal(x.indices, before)
    for data in (x, lazy):
        np.testing.assert_allclose(pca.transform(data), pca.transform(dense), atol=1e-10)
        np.testing.assert_allclose(pca.reconstruction_error(data), pca.reconstruction_error(dense))


def test_thirty_thousand_sparse_columns():
    x = counts(300, 30_000, 0.01)
    pca = IncrementalPCA(3, memory="600MB").fit(x)
    assert pca.solver_ == "krylov"
    assert_agrees(pca, batch_pca(x), "f4")


@pytest.mark.parametrize("variable", [None, "csc", "layers/dense"])
@pytest.mark.parametrize("path", ["cells.zarr", "cells.h5ad"])
def test_anndata(cli, small_blocks, path, variable):
    x = counts(300, 60)
    cells = anndata.AnnData(x, layers={"csc": x.tocsc(), "dense": x.toarray()})
    cells.obs_names, cells.var_names = (
        [f"cell{i}" for i in range(300)],
        [f"gene{i}" for i in range(60)],
    )
    (cells.write_zarr if path.endswith("zarr") else cells.write_h5ad)(path)
    flags = ["--variable", variable] * bool(variable)
    pca = chain(cli, path, "-k", 3, "--standardize", "--columns", "gene9,gene0,gene4,gene7", *flags)
    assert_agrees(pca, batch_pca(x[:, [0, 4, 7, 9]], standardize=True), "f4", [0, 4, 7, 9])
    assert list(pca.feature_names_in_) == list(cells.var_names)
    assert xr.open_zarr("scores.zarr").obs.values.tolist() == list(cells.obs_names)
    assert_agrees(IncrementalPCA(3).fit(cells), batch_pca(x), "f4")


@pytest.fixture
def table():
    frame = pd.DataFrame(
        sample(200, 3), columns=["length", "depth", "mass"], index=np.arange(200) * 3
    )
    frame.insert(0, "species", pd.Categorical(["a", "b"] * 100))
    return frame.assign(year=pd.array([None, *range(199)], "Int64"), island="x")


def test_tables_never_drop_a_column_silently(cli, table):
    table.to_parquet("t.parquet", row_group_size=64)
    assert "'species', 'island'" in (
        message := cli("fit", "t.parquet", "--model", "m.npz", code=2).err
    )
    assert "--columns length,depth,mass,year" in message
    chosen = ["length", "mass", "year"]
    reference = batch_pca(table[chosen].dropna().astype(float))
    assert_agrees(
        chain(cli, "t.parquet", "-k", 2, "--columns", ",".join(chosen), "--missing", "drop"),
        reference,
        features=[1, 3, 4],
    )
    for frame in (table, dd.from_pandas(table, 3)):
        with pytest.raises(InputError, match="not numbers: 'species'"):
            IncrementalPCA().fit(frame)
        pca = IncrementalPCA(2, columns=chosen, missing="drop").fit(frame)
        assert_agrees(pca, reference, features=[1, 3, 4])
        np.testing.assert_allclose(
            np.asarray(pca.transform(frame))[1:], read("scores.zarr", "scores")[1:]
        )


@pytest.mark.parametrize("fixed", [False, True])
def test_a_parquet_column_of_vectors(cli, tmp_path, fixed):
    x = sample(90, 8, dtype="f4")
    (tmp_path / "parts").mkdir()
    for i, part in enumerate(np.split(x, 3)):
        vectors = pa.array(
            [*part] + [None] * (not fixed), pa.list_(pa.float32(), 8 if fixed else -1)
        )
        pq.write_table(pa.table({"id": ["a"] * len(vectors), "emb": vectors}), f"parts/{i}.parquet")
    assert_agrees(chain(cli, "parts", "-k", 3, "--variable", "emb"), batch_pca(x), "f4")
    cli("fit", "parts/*.parquet", "--model", "m.npz", "--columns", "emb")
    assert_agrees(streampca.load("m.npz"), batch_pca(x), "f4", slice(1, None))


def test_several_formats_as_one_data_set(cli):
    x = sample(400, 5)
    np.save("a.npy", x[:100].astype(">f8"))
    store("b.zarr", x[100:200])
    zarr.create_group("c.zarr").create_array("only", data=x[200:300])
    shutil.make_archive("c.zarr", "zip", ".", "c.zarr")
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("inner/values", data=x[300:], chunks=(30, 5))
    cli("run", "a.npy", "b.zarr", "c.zarr.zip", "d.h5", "--out", "out", "-k", 2)
    assert_agrees(pca := streampca.load("out/model.npz"), batch_pca(x))
    np.testing.assert_allclose(read("out/scores.zarr", "scores"), pca.transform(x), atol=1e-10)


def test_rows_without_a_stored_chunk(cli):
    x = sample(100, 6)
    x[:20, 3:] = 0  # Absent beside a stored chunk, so these are fill values.
    zarr.open_array(store("x.zarr", x, (20, 3))).resize((160, 6))
    assert "rows 100 to 159" in cli("fit", "x.zarr", "--model", "m.npz", code=2).err
    for flags, meant in (
        ("--unwritten skip", x),
        ("--unwritten fill", np.pad(x, ((0, 60), (0, 0)))),
        ("--rows :100", x),
    ):
        cli("fit", "x.zarr", "--model", "m.npz", *flags.split())
        assert_agrees(streampca.load("m.npz"), batch_pca(meant))
    assert_agrees(
        IncrementalPCA().fit(streampca.open_source("x.zarr", unwritten="skip")), batch_pca(x)
    )


def test_filling_and_forgetting_agree_on_every_route(route):
    x = sample(40, 400) + np.arange(40)[:, None]
    x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    weights = 0.5 ** (np.arange(40)[::-1] / 10)
    means = weights @ np.nan_to_num(x) / (weights @ ~np.isnan(x))
    reference = batch_pca(np.where(np.isnan(x), means, x), weights=weights)
    for side in (0, 1):
        route(side)
        assert_agrees(IncrementalPCA(2, missing="mean", half_life=10).fit(x), reference)


def test_labelled_weights_go_by_their_labels(sea):
    weights = sea.lat + 40
    expected = IncrementalPCA(2, feature_weights=weights.values[:, None]).fit(sea).components_
    np.testing.assert_array_equal(
        IncrementalPCA(2, feature_weights=weights[::-1]).fit(sea).components_, expected
    )
    with pytest.raises(InputError, match="lat labels of `feature_weights`.* lacks '70'"):
        IncrementalPCA(2, feature_weights=weights[1:]).fit(sea)
    with pytest.raises(InputError, match=r"shape \(5, 4\)"):
        IncrementalPCA(sample_axes=(0, 1)).fit(np.ones((4, 5, 3)), sample_weight=np.ones((5, 4)))
    frame = pd.DataFrame(sample(30, 2), columns=["a", "b"])
    pca = IncrementalPCA(feature_weights=pd.Series({"b": 5, "a": 1})).fit(frame)
    assert_agrees(pca, batch_pca(frame, feature_weights=[1, 5]))


def test_numbered_columns_are_not_taken_by_position_either():
    frame = pd.DataFrame(sample(30, 3))
    pca = IncrementalPCA().fit(frame)
    np.testing.assert_allclose(pca.transform(frame[[2, 1, 0]]), pca.transform(frame), atol=1e-12)


def test_sparse_rows_of_low_rank_leave_null_components():
    x = counts(5, 900, 0.02).astype(np.float64)[np.arange(2000) % 5]
    assert_agrees(IncrementalPCA(8, solver="krylov").fit(x), batch_pca(x))


def test_open_files_loaders_and_lists_of_masked_rows(tmp_path):
    x = counts(80, 30)
    anndata.AnnData(x, obsm={"e": x.toarray()}).write_h5ad(path := tmp_path / "cells.h5ad")
    masked = np.ma.masked_equal(np.pad(x.toarray(), ((0, 1), (0, 0)), constant_values=-9), -9)
    with h5py.File(path) as file:
        for data in (
            anndata.read_h5ad(path, backed="r"),
            streampca.open_source(anndata.read_h5ad(path), "obsm/e"),
            file,
            {1: x[:50], 2: x[50:]}.values(),
            list(masked),
        ):
            assert_agrees(IncrementalPCA(3).fit(data), batch_pca(x), "f4")


@pytest.mark.parametrize("kind", ["masked", "sparse"])
def test_small_masked_or_sparse_batches_are_gathered_before_a_product(kind):
    x, pca = counts(60, 30).toarray(), IncrementalPCA(3)
    for row in np.split(x, 60):
        pca.partial_fit(
            sparse.csr_array(row) if kind == "sparse" else np.c_[row, np.float32([np.nan])]
        )
    assert pca._state._stream.held_rows >= 59
    assert_agrees(pca, batch_pca(x), "f4", slice(30))
