"""Pack what the installed release stores, for later releases to be tested on.

    python tests/stored/make.py /srv/pca tests/stored/COMMIT.tar.gz

Run it once for each release, from a checkout of that release, and never write the archive again.
The folder must be new. Its path goes into the models, and the tests replace it with their own.
"""

import os
import sys
import tarfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from scipy import sparse

from streampca import jobs


def rows(count, width=6):
    """By a formula, since a random generator's stream may change between NumPy releases."""
    i, j = np.ogrid[:count, :width]
    return 100 + np.sin(i * (j + 1)) * 2.0 ** -(j % 6) + np.cos(i / 7)


def settle():
    """Whole seconds, which an archive keeps exactly."""
    for path in Path("data").rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))


def write_data():
    os.mkdir("data")
    zarr.create_array("data/rows.zarr", data=rows(250), chunks=(100, 6))
    zarr.create_array("data/wide.zarr", data=rows(30, 300), chunks=(20, 300))
    np.save("data/rows.npy", rows(50))
    pd.DataFrame(rows(50), columns=list("abcdef")).to_parquet("data/table.parquet")
    coords = {"time": pd.date_range("2020", periods=40), "lat": [0.0, 30], "lon": [1, 2, 3]}
    grid = xr.DataArray(rows(40).reshape(40, 2, 3), coords, name="sst", attrs={"units": "K"})
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 100.0, "_FillValue": -32768}
    grid.to_zarr("data/grid.zarr", encoding={"sst": packing | {"chunks": (16, 2, 3)}})
    grid.to_netcdf("data/grid.nc", encoding={"sst": packing})
    cells = anndata.AnnData(sparse.csr_matrix(np.maximum(rows(50) - 100.5, 0)))
    cells.write_zarr("data/cells.zarr")
    cells.write_h5ad("data/cells.h5ad")


def write_results():
    for name in ("rows.npy", "table.parquet", "grid.nc", "cells.zarr", "cells.h5ad"):
        jobs.fit(f"data/{name}", f"models/{name}.npz", n_components=2)
    jobs.fit("data/wide.zarr", "models/wide.zarr.npz", n_components=2, solver="krylov")
    options = {"feature_weights": "latitude", "columns": [0, 1, 3, 5], "whiten": True}
    jobs.fit("data/grid.zarr", "models/grid.zarr.npz", n_components=4, **options)
    jobs.project("data/grid.zarr", "models/grid.zarr.npz", "outputs/scores.zarr")
    jobs.reconstruct("outputs/scores.zarr", "models/grid.zarr.npz", "outputs/back.zarr")
    jobs.run("data/rows.zarr", "run", n_components=3)


def write_nights():
    """A first night, a sound one, and one whose rows are set aside."""
    array = zarr.create_array("data/nights.zarr", shape=(0, 6), chunks=(100, 6), dtype="f8")
    fault = rows(360)[320:] + [0, 0, 0, 0, 0, 9]
    for new, passes in ((rows(250), True), (rows(320)[250:], True), (fault, False)):
        array.append(new)
        settle()
        assert jobs.monitor("data/nights.zarr", "nightly", n_components=3).passed == passes


def main():
    folder, archive = sys.argv[1], os.path.abspath(sys.argv[2])
    os.makedirs(folder)
    os.chdir(folder)
    write_data()
    settle()
    write_results()
    write_nights()
    with tarfile.open(archive, "w:gz") as packed:
        for name in sorted(os.listdir()):
            packed.add(name)


if __name__ == "__main__":
    main()
