"""Writes a data set in its layout, and reads it back through that layout's own library.

Libraries are imported where they are used, so that they add nothing to other contenders' memory.
"""

import os
import shutil
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.dataset import Dataset, Region, generate, grid_shape

VARIABLE = "x"
JOINT_VARIABLES = ["u", "v"]
ID = "id"


def _whole(dataset: Dataset) -> np.ndarray:
    x = np.empty((dataset.rows, dataset.features), dataset.dtype, order=dataset.order)
    for region in dataset.regions():
        x[region] = generate(dataset, region)
    return x


def _write_zarr(dataset: Dataset, path: Path) -> None:
    import zarr
    from zarr.codecs import BloscCodec, TransposeCodec

    height, width = dataset.chunks
    settings = {
        "zstd": {},
        "none": {"compressors": None},
        "blosc": {"compressors": BloscCodec(cname="lz4", shuffle="shuffle")},
        "shards": {"shards": (dataset.chunks_in_a_shard * height, width)},
    }[dataset.codec]
    array = zarr.create_array(
        path,
        shape=(dataset.rows, dataset.features),
        chunks=dataset.chunks,
        dtype=dataset.dtype,
        filters=[TransposeCodec(order=(1, 0))] if dataset.order == "F" else None,
        **settings,
    )
    for region in dataset.regions():
        array[region] = generate(dataset, region)

    if dataset.repeats > 1:
        array.resize((dataset.rows * dataset.repeats, dataset.features))
        count = dataset.rows // height
        copy = os.link if dataset.linked else shutil.copyfile
        for i in range(count, count * dataset.repeats):
            shutil.copytree(path / f"c/{i % count}", path / f"c/{i}", copy_function=copy)


def _write_zip(dataset: Dataset, path: Path) -> None:
    store = path.with_suffix("")
    _write_zarr(dataset, store)
    with zipfile.ZipFile(path, "w") as archive:
        for file in filter(Path.is_file, sorted(store.rglob("*"))):
            archive.write(file, file.relative_to(store))
    shutil.rmtree(store)


def _write_npy(dataset: Dataset, path: Path) -> None:
    np.save(path, _whole(dataset))


def _write_netcdf(dataset: Dataset, path: Path) -> None:
    import xarray as xr

    data = xr.Dataset({VARIABLE: (("sample", "feature"), _whole(dataset))})
    data.to_netcdf(path, engine="h5netcdf", encoding={VARIABLE: {"chunksizes": dataset.chunks}})


def _write_parquet(dataset: Dataset, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    vectors = pa.FixedSizeListArray.from_arrays(_whole(dataset).ravel(), dataset.features)
    table = pa.table({VARIABLE: vectors})
    pq.write_table(table, path, row_group_size=dataset.chunks[0], use_dictionary=False)


def _write_documents(dataset: Dataset, path: Path) -> None:
    """A folder of Parquet files with ids and vectors, written with pyarrow's defaults."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    path.mkdir()
    for number, region in enumerate(dataset.regions()):
        ids = [f"document-{row:09}" for row in range(region[0].start, region[0].stop)]
        values = generate(dataset, region).ravel()
        vectors = pa.FixedSizeListArray.from_arrays(values, dataset.features)
        pq.write_table(pa.table({ID: ids, VARIABLE: vectors}), path / f"part-{number:05}.parquet")


def _write_h5ad(dataset: Dataset, path: Path) -> None:
    import anndata

    anndata.AnnData(_whole(dataset)).write_h5ad(path)


def _write_anndata(dataset: Dataset, path: Path) -> None:
    import anndata
    from scipy import sparse

    blocks = [sparse.csr_matrix(generate(dataset, region)) for region in dataset.regions()]
    anndata.AnnData(sparse.vstack(blocks, format="csr")).write_zarr(path)


def _write_grid(dataset: Dataset, path: Path, names: Sequence[str] = (VARIABLE,)) -> None:
    """The features are shared out among the variables, which have one grid and one coast."""
    import xarray as xr

    shape = grid_shape(replace(dataset, features=dataset.features // len(names)))
    lat, lon = np.linspace(-89, 89, shape[0]), np.linspace(0, 359, shape[1])
    fields = _whole(dataset)[:, : len(names) * lat.size * lon.size].reshape(-1, len(names), *shape)
    land = np.outer(np.cos(np.radians(2 * lat)), np.sin(np.radians(3 * lon))) > 0.3
    fields[:, :, land] = np.nan
    data = xr.Dataset(
        {name: (("time", "lat", "lon"), fields[:, i]) for i, name in enumerate(names)},
        coords={"time": np.arange(dataset.rows), "lat": lat, "lon": lon},
    )
    packing = {"dtype": "int16", "scale_factor": np.float32(0.002), "_FillValue": -32768}
    encoding = {name: {**packing, "chunks": (dataset.chunks[0], *shape)} for name in names}
    data.to_zarr(path, encoding=encoding, consolidated=False)


WRITERS: dict[str, tuple[str, Callable[[Dataset, Path], None]]] = {
    "zarr": ("data.zarr", _write_zarr),
    "zip": ("data.zarr.zip", _write_zip),
    "npy": ("data.npy", _write_npy),
    "netcdf": ("data.nc", _write_netcdf),
    "parquet": ("data.parquet", _write_parquet),
    "h5ad": ("data.h5ad", _write_h5ad),
    "anndata": ("data.zarr", _write_anndata),
    "grid": ("data.zarr", _write_grid),
    "joint": ("data.zarr", partial(_write_grid, names=JOINT_VARIABLES)),
    "documents": ("documents", _write_documents),
    "virtual": ("data", lambda _, path: path.touch()),
}


def stored(dataset: Dataset, cache: Path) -> Path:
    """The path of the data set under `cache`, written first if it is not there."""
    filename, write = WRITERS[dataset.layout]
    folder = cache / dataset.name
    if not folder.exists():
        draft = folder.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        write(dataset, draft / filename)
        draft.rename(folder)
    return folder / filename


def reader(dataset: Dataset, path: Path) -> Callable[[Region], np.ndarray]:
    """A thread-safe function that decodes one region into a dense array, less masked features."""
    match dataset.layout:
        case "zarr" | "zip":
            import zarr

            store = zarr.storage.ZipStore(path) if dataset.layout == "zip" else path
            return zarr.open_array(store, mode="r").__getitem__
        case "npy":
            mapped = np.load(path, mmap_mode="r")
            return lambda region: np.array(mapped[region])
        case "netcdf" | "h5ad":
            import h5py

            return h5py.File(path)["X" if dataset.layout == "h5ad" else VARIABLE].__getitem__
        case "parquet":
            import pyarrow.parquet as pq

            def read_groups(region: Region) -> np.ndarray:
                rows, height = region[0], dataset.chunks[0]
                groups = range(rows.start // height, -(-rows.stop // height))
                column = pq.ParquetFile(path).read_row_groups(groups)[VARIABLE]
                values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
                return values.flatten().to_numpy().reshape(-1, dataset.features)

            return read_groups
        case "anndata":
            import anndata

            counts = anndata.read_zarr(path).X
            return lambda region: counts[region].toarray()
        case "documents":
            import pyarrow.parquet as pq

            values = pq.read_table(path)[VARIABLE].combine_chunks().flatten()
            return values.to_numpy().reshape(-1, dataset.features).__getitem__
        case "grid" | "joint":
            import xarray as xr

            fields = list(xr.open_zarr(path, chunks=None, consolidated=False).values())
            sea = fields[0][0].notnull().to_numpy()
            return lambda region: np.hstack([each[region[0]].to_numpy()[:, sea] for each in fields])
    raise ValueError(f"The {dataset.layout} layout has no stored values.")


def load(dataset: Dataset, path: Path) -> np.ndarray:
    """One repeat of the data set in memory, in the type that it decodes to."""
    return reader(dataset, path)((slice(0, dataset.rows), slice(0, dataset.features)))
