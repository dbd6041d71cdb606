"""Each format gives the rows and values that its own library gives."""

import os
import tracemalloc
import zipfile
from datetime import date
from pathlib import Path

import anndata
import dask.dataframe as dd
import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from scipy import sparse

from streampca import IncrementalPCA, InputError, jobs, open_source
from streampca.core.options import Options
from streampca.sources import joining
from tests.events import web_server
from tests.reference import assert_agrees, batch_pca, sample
from tests.writers import WRITERS, write

pytestmark = [pytest.mark.usefixtures("cli"), pytest.mark.filterwarnings("ignore::UserWarning")]
X = sample(200, 4)


def assert_fits(data, x, **options):
    pca = IncrementalPCA(2, **options).fit(data)
    assert pca.n_samples_seen_ == len(x)
    assert_agrees(pca, batch_pca(x), x.dtype, pca.feature_mask_)
    return pca


def values_of(source):
    rows = joining.for_new_model([open_source(source)], Options())
    return rows.read(0, 0, rows.shape[0])


def put(path, x):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(x, columns=list("abcd")).to_parquet(path)


@pytest.mark.parametrize("path", WRITERS)
@pytest.mark.parametrize("name", ["blob", "data.h5", "data.zip"])
def test_a_format_is_known_by_its_content(path, name):
    os.rename(write(path, X), name)
    os.symlink(name, "link.nc")
    assert_fits("link.nc", X)


@pytest.mark.parametrize("path", ["x.npy", "x.h5", "x.nc", "classic.nc", "x.parquet", "csr.h5ad"])
def test_a_file_that_is_cut_short_is_called_damaged(path):
    with web_server() as server:
        assert_fits(f"{server.url}/{write(path, X)}", X)
    os.truncate(path, os.path.getsize(path) - 8)
    with pytest.raises(InputError, match="is damaged"):
        IncrementalPCA().fit(path)


def test_a_whole_file_is_never_called_damaged():
    np.savez("arrays.npz", x=X)
    Path("pointer.npy").write_text("version https://git-lfs.github.com/spec/v1\n")
    with h5py.File("filtered.h5", "w") as file:
        settings = {"compression": 32_999, "allow_unknown_filter": True, "chunks": X.shape}
        file.create_dataset("x", X.shape, "f8", **settings).id.write_direct_chunk((0, 0), b"abc")
    with h5py.File("matrix.mat", "w", userblock_size=512) as file:
        file["x"] = X.T
    with open("matrix.mat", "r+b") as file:
        file.write(b"MATLAB 7.3")
    causes = {"arrays.npz": ".npy", "pointer.npy": "lfs", "filtered.h5": "plug-in"}
    for path, cause in (causes | {"matrix.mat": "transposed"}).items():
        with pytest.raises(InputError, match=cause) as refusal:
            IncrementalPCA().fit(path)
        assert "damaged" not in str(refusal.value)


def test_a_container_with_several_candidates_asks():
    with h5py.File("scan.nxs", "w", userblock_size=1024) as file:
        file["entry/names"] = np.full((3, 3), b"text")
        file["entry/detector/data"] = X
    assert_fits("scan.nxs", X)
    with h5py.File("outer.h5", "w") as file:
        file["mask"], file["data"] = (
            np.ones((3, 3)),
            h5py.ExternalLink("scan.nxs", "entry/detector/data"),
        )
    xr.Dataset({"qc": (("a", "b"), X[:5])}).to_netcdf("swath.nc")
    xr.Dataset({"sst": (("time", "cell"), X)}).to_netcdf("swath.nc", "a", group="ocean")
    group = zarr.create_group("g.zarr")
    group.create_array("top", data=X[:5]), group.create_array("a/b/c/d/e/deep", data=X)
    for path, key in (
        ("outer.h5", "data"),
        ("swath.nc", "ocean/sst"),
        ("g.zarr", "a/b/c/d/e/deep"),
    ):
        with pytest.raises(InputError, match=f"several arrays.*'{key}'"):
            IncrementalPCA().fit(path)
        assert_fits(open_source(path, key), X)
    with zipfile.ZipFile("two.zip", "w") as archive:
        archive.writestr("a.zarr/zarr.json", "{}"), archive.writestr("b.zarr/zarr.json", "{}")
    with pytest.raises(InputError, match="several Zarr stores"):
        open_source("two.zip")


def test_a_parquet_folder_is_what_pandas_reads():
    put("run[1]/part-10.parquet", X[100:]), put("run[1]/000002_0", X[:100])
    put("run[1]/_temporary/0/part-10.parquet", X[100:]), put("run[1]/.staging/a.parquet", X[:9])
    put("run1/part-0.parquet", X[:7])
    Path("run[1]/_SUCCESS").touch()
    assert len(pd.read_parquet("run[1]")) == len(X)
    Path("run[1]/README.md").write_text("Not a part.")
    pca = assert_fits(open_source("run[1]"), X)
    np.testing.assert_allclose(pca.transform("run[1]"), pca.transform(X), atol=1e-10)
    os.rename("run[1]", "table")
    assert_fits("table/**/*.parquet", X[100:])


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/a", "metadata/v1.metadata.json"])
def test_a_table_with_a_log_is_refused(log):
    put("table/data/part-0.parquet", X)
    Path("table", log).parent.mkdir(), Path("table", log).touch()
    for path in ("table", "table/**/*.parquet"):
        with pytest.raises(InputError, match="deleted or replaced"):
            IncrementalPCA().fit(path)
    assert_fits(["table/data/part-0.parquet"], X)


@pytest.mark.parametrize("empty", [0, 2])
def test_parts_without_rows(empty):
    table = pa.table({"title": ["a"] * len(X), "embedding": list(X)})
    os.mkdir("table")
    pq.write_table(table, "table/1.parquet"), pq.write_table(table[:0], f"table/{empty}.parquet")
    assert_fits(open_source("table", "embedding"), X)


def test_many_columns_in_row_groups(small_blocks):
    x = sample(300, 70)
    pd.DataFrame(x).rename(columns=str).to_parquet("t.parquet", row_group_size=110)
    assert_fits("t.parquet", x)


FRAMES = {
    "pandas": lambda frame: frame,
    "pandas on Arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "Arrow": pa.table,
    "Arrow batch": lambda frame: pa.table(frame).to_batches()[0],
    "Parquet": lambda frame: frame.to_parquet("t.parquet") or "t.parquet",
}


@pytest.mark.parametrize("kind", [*FRAMES, "Dask"])
def test_a_frame_is_a_frame(kind):
    make = FRAMES.get(kind, lambda frame: dd.from_pandas(frame, 3))
    numbers = pd.DataFrame(X, columns=list("abcd"))
    labelled = numbers.assign(day=date(2020, 1, 1), name="text")
    with pytest.raises(InputError, match="not numbers: 'day', 'name'"):
        IncrementalPCA().fit(make(labelled))
    assert_fits(make(labelled), X, columns=list("abcd"))
    for name in ("id", "user_id", "Unnamed: 0"):
        with pytest.raises(InputError, match=f"'{name}'.*columns=\\['a', 'b', 'c', 'd'\\]"):
            IncrementalPCA().fit(make(numbers.assign(**{name: range(200)})))
    pca = assert_fits(make(numbers), X)
    assert list(pca.feature_names_in_) == list("abcd")
    later = make(labelled[::-1].reset_index(drop=True).iloc[:9, ::-1])
    np.testing.assert_allclose(pca.transform(later), pca.transform(X[::-1][:9]), atol=1e-10)
    gappy = numbers.assign(d=pd.array([None, *range(199)], "Int64"))
    assert_fits(make(gappy), np.c_[X[1:, :3], range(199)], missing="drop")


@pytest.mark.parametrize("kind", FRAMES)
def test_a_column_of_vectors_in_any_frame(kind):
    x = X.astype("f4")
    frame = pd.DataFrame({"label": range(201), "embedding": [None, *x]})
    with pytest.raises(InputError, match="'label'.*columns=\\['embedding'\\]"):
        IncrementalPCA().fit(FRAMES[kind](frame))
    pca = assert_fits(open_source(FRAMES[kind](frame), "embedding"), x)
    np.testing.assert_allclose(pca.transform(FRAMES[kind](frame))[1:], pca.transform(x), atol=1e-4)
    assert_fits(FRAMES[kind](frame), x, columns="embedding")
    if kind != "Parquet":
        assert_fits(FRAMES[kind](frame)["embedding"], x)
    with pytest.raises(InputError, match="3 values at row 1, but 4"):
        IncrementalPCA().fit(FRAMES[kind](pd.DataFrame({"v": [x[0], x[1, :3]]})))


def test_a_sparse_frame_stays_sparse():
    x = sparse.random_array((30_000, 100), density=0.002, format="csc", rng=0)
    columns = (pd.arrays.SparseArray(column.toarray(), fill_value=0.0) for column in x.T.tocsr())
    frame = pd.DataFrame(dict(enumerate(columns))).assign(dense=1.0)
    IncrementalPCA(2).fit(x)  # Imports are not counted.
    tracemalloc.start()
    pca = IncrementalPCA(2).fit(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * np.prod(x.shape) / 2
    assert_agrees(pca, batch_pca(x), features=slice(100))


@pytest.mark.parametrize("seed", range(40))
def test_netcdf_values_are_masked_as_netcdf4_masks_them(seed):
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    kind = one_of("NETCDF4", "NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA")
    dtype = np.dtype(one_of("f4", "f8", "i1", "i2", "i4", *["u1", "u2"] * (kind == "NETCDF4")))
    stored = random.integers(0, 20, (12, 5)).astype(dtype)
    stored[3, 3] = netCDF4.default_fillvals[dtype.str[1:]]
    attrs = one_of({}, {"missing_value": np.array([4, 5], dtype)})
    attrs |= one_of(
        {}, {"valid_range": np.array([2, 17], dtype)}, {"valid_min": 1.5}, {"valid_max": 9}
    )
    attrs |= one_of({}, {}, {"_Unsigned": "true"} if dtype.kind == "i" else {})
    attrs |= one_of({}, {"scale_factor": 0.5, "add_offset": 3.0})
    with netCDF4.Dataset("x.nc", "w", format=kind) as file:
        file.createDimension("time", one_of(12, None)), file.createDimension("cell", 5)
        fill = one_of(None, None, 7, False)
        variable = file.createVariable("v", dtype, ("time", "cell"), fill_value=fill)
        written = slice(0, 12 if fill is False else 10)
        variable[written] = stored[written]
        variable.setncatts(attrs)
    with netCDF4.Dataset("x.nc") as file, web_server() as server:
        expected = np.ma.filled(file["v"][:].astype("f8"), np.nan)
        for way in ("x.nc", f"{server.url}/x.nc", file, file["v"]):
            np.testing.assert_array_equal(values_of(way), expected)


def test_xarray_objects_give_the_values_that_they_stand_for():
    packed = np.round(100 * X).astype("i2")
    raw = xr.DataArray(packed, dims=("time", "cell"), attrs={"scale_factor": 0.01})
    with xr.set_options(keep_attrs=True):
        for data in (raw, raw * raw.scale_factor):
            np.testing.assert_array_equal(values_of(data), packed * 0.01)
    with netCDF4.Dataset("x.nc", "w") as file:
        file.createDimension("time", 250), file.createDimension("cell", 4)
        file.createVariable("v", "f8", ("time", "cell"))[:200] = X
    with xr.open_dataset("x.nc") as dataset:
        assert_fits(dataset, X)


def test_files_that_count_months_from_their_own_start():
    for year, part in zip((2000, 2001), np.split(X, 2), strict=True):
        time = ("time", np.arange(100.0), {"units": f"months since {year}-01-01"})
        xr.Dataset({"v": (("time", "cell"), part)}, {"time": time}).to_netcdf(f"{year}.nc")
    assert jobs.run("*.nc", "out", n_components=2).rows_scored == 200
    assert xr.open_zarr("out/scores.zarr").time[101] == "1.0 months since 2001-01-01"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", ["0.6", "0.7"])
def test_h5ad_of_old_versions(version):
    x = sparse.csr_matrix(X)
    with h5py.File("old.h5ad", "w") as file:
        for name in ("data", "indices", "indptr"):
            file[f"X/{name}"] = getattr(x, name)
        for name, size in zip(("obs", "var"), x.shape, strict=True):
            names = [f"{name}{i}" for i in range(size)]
            if version == "0.6":
                file[name] = np.array(names, [("index", "S8")])
                continue
            file[f"{name}/_index"] = np.array(names, h5py.string_dtype())
            about = {"encoding-type": "dataframe", "encoding-version": "0.1.0", "column-order": []}
            file[name].attrs.update(about | {"_index": "_index"})
        about = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": x.shape}
        older = {"h5sparse_format": "csr", "h5sparse_shape": x.shape}
        file["X"].attrs.update(older if version == "0.6" else about)
        file["obsm/X_umap"] = X[:, :2]
    cells = anndata.read_h5ad("old.h5ad")
    pca = assert_fits("old.h5ad", cells.X.toarray())
    assert list(pca.feature_names_in_) == list(cells.var_names)


@pytest.mark.parametrize("way", ["h5ad", "zarr", "memory", "backed"])
def test_each_matrix_of_anndata_has_its_own_names(way):
    cells = anndata.AnnData(X, var=pd.DataFrame(index=list("ABCD")), layers={"double": 2 * X})
    cells.raw = cells.copy()
    cells = cells[:, ::-1].copy()
    cells.write_h5ad("h5ad"), cells.write_zarr("zarr")
    data = {"memory": cells, "backed": anndata.read_h5ad("h5ad", backed="r")}.get(way, way)
    assert list(assert_fits(open_source(data, "raw/X"), X).feature_names_in_) == list("ABCD")
    pca = assert_fits(open_source(data, "double"), 2 * X[:, ::-1])
    np.testing.assert_allclose(pca.transform(data), pca.transform(2 * X[:, ::-1]), atol=1e-10)
    with pytest.raises(InputError, match="holds 'X', but .* expecting 'layers/double'"):
        pca.transform(anndata.AnnData(cells.X, var=cells.var))
    if way == "backed":
        data.layers["double"], data.var_names = X**2, list("wxyz")
        assert_fits(open_source(data, "double"), X**2)
        assert list(assert_fits(data, X[:, ::-1]).feature_names_in_) == list("wxyz")
        assert_fits(data[:50], X[:50, ::-1])


def test_open_files_have_their_labels():
    data = xr.DataArray(X, {"band": [1.0, 2, 3, 4]}, ("time", "band"), name="v")
    pca = IncrementalPCA(2).fit(data)
    data[:, ::-1].to_netcdf("x.nc")
    with h5py.File("x.h5", "w") as file:
        file["v"], file["band"] = X[:, ::-1], data.band[::-1]
        file["v"].dims[1].attach_scale(file["band"])
    with netCDF4.Dataset("x.nc") as dataset, h5py.File("x.h5", locking=False) as file:
        for way in (dataset, dataset["v"], file["v"]):
            np.testing.assert_allclose(pca.transform(way), pca.transform(X), atol=1e-10)


@pytest.mark.parametrize("packing", [{}, {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}])
def test_the_valid_range_holds_through_xarray(packing):
    limits = {"valid_range": np.array([-4, 6], packing.get("dtype", "f8"))}
    xr.DataArray(X, name="v", attrs=limits).to_netcdf("x.nc", encoding={"v": packing})
    with xr.open_dataarray("x.nc") as data:
        assert np.isnan(expected := values_of("x.nc")).any()
        np.testing.assert_array_equal(values_of(data), expected)


def test_files_that_would_be_read_in_part_or_the_wrong_way_round():
    with open("two.npy", "wb") as file:
        np.save(file, X), np.save(file, X)
    with h5py.File("cells.loom", "w") as file:
        file["matrix"] = X.T
        file.create_group("row_attrs"), file.create_group("col_attrs")
    put("linked/a.parquet", X), os.symlink("nowhere", "linked/b.parquet")
    put("delta/year=1/a.parquet", X), os.mkdir("delta/_delta_log")
    pd.DataFrame(X, columns=list("abcd")).assign(kind=pd.Categorical([1, 2] * 100)).to_parquet("t")
    causes = {"two.npy": "several arrays", "cells.loom": "sample_axes=1", "linked": "not exist"}
    for path, cause in (causes | {"delta/year=1": "Delta", "t": "'kind'"}).items():
        with pytest.raises(InputError, match=cause):
            IncrementalPCA().fit(path)
    assert_fits("cells.loom", X, sample_axes=1)


def test_tensor_columns_queries_and_folders_with_an_underscore():
    pq.write_table(pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(X)}), "t.parquet")
    assert_fits("t.parquet", X)
    with web_server() as server:
        assert_fits(f"{server.url}/t.parquet?download=1", X)
    for folder, part in zip(("2020", "_2021"), np.split(X, 2), strict=True):
        os.mkdir(folder), np.save(f"{folder}/x.npy", part)
    assert_fits(f"file://{os.getcwd()}/*/x.npy", X)


def test_save_replaces_only_a_model():
    pca = assert_fits(write("x.npy", X), X)
    with pytest.raises(InputError, match="not a streampca model"):
        pca.save("x.npy")
    Path("empty").touch()
    pca.save("empty"), pca.save("empty")
    np.testing.assert_array_equal(np.load("x.npy"), X)
