"""A matrix in each format, written by that format's own library."""

import os
import shutil
import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from scipy import sparse


def _zarr(**settings):
    def write(path, x):
        zarr.create_array(path, data=x, chunks=(50, x.shape[1]), overwrite=True, **settings)

    return write


def _zip(path, x):
    _zarr()("unzipped", x)
    os.replace(shutil.make_archive("zipped", "zip", "unzipped"), path)


def _hdf5(path, x):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, chunks=(50, x.shape[1]))


def _netcdf(kind):
    def write(path, x):
        xr.Dataset({"v": (("time", "cell"), x)}).to_netcdf(path, format=kind, engine="netcdf4")

    return write


def _parquet(path, x):
    frame = pd.DataFrame(x).rename(columns="f{}".format)
    frame.to_parquet(path, row_group_size=50, compression=None)


def _cells(matrix, method):
    def write(path, x):
        with warnings.catch_warnings(action="ignore"):
            getattr(anndata.AnnData(matrix(x)), method)(path)

    return write


WRITERS = {
    "x.zarr": _zarr(),
    "raw.zarr": _zarr(compressors=None),
    "shards.zarr": lambda path, x: _zarr(shards=(200, x.shape[1]), compressors=None)(path, x),
    "columns.zarr": _zarr(zarr_format=2, order="F", compressors=None),
    "x.zip": _zip,
    "x.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "x.h5": _hdf5,
    "x.nc": _netcdf("NETCDF4"),
    "classic.nc": _netcdf("NETCDF3_64BIT"),
    "x.parquet": _parquet,
    "csr.h5ad": _cells(sparse.csr_matrix, "write_h5ad"),
    "csc.h5ad": _cells(sparse.csc_matrix, "write_h5ad"),
    "cells.zarr": _cells(sparse.csr_matrix, "write_zarr"),
}


def write(path, x):
    WRITERS[path](path, x)
    return path
