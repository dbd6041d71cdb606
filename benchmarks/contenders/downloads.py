"""What users do with an array in an object store, short of streampca."""

import os

import numpy as np

from benchmarks.contenders import plain_dask
from benchmarks.trial import Trial


def by_zarr(trial: Trial) -> None:
    """Download and decode it all, with zarr's defaults."""
    import zarr

    with trial.timed():
        zarr.open_array(trial.source(), mode="r")[:]


def by_obstore(trial: Trial) -> None:
    """The same through obstore, with 64 requests in flight."""
    import obstore.store
    import zarr

    settings = {"endpoint": os.environ["AWS_ENDPOINT_URL"], "client_options": {"allow_http": True}}
    store = zarr.storage.ObjectStore(obstore.store.from_url(trial.source(), **settings))
    with zarr.config.set({"async.concurrency": 64}), trial.timed():
        zarr.open_array(store, mode="r")[:]


def dask_on_32_threads(trial: Trial) -> np.ndarray:
    """The fit in plain Dask, with a task for each stored object."""
    import dask
    import dask.array as da

    with dask.config.set(num_workers=32), trial.timed():
        return plain_dask.solve(da.from_zarr(trial.source()), trial.case.k).variances
