"""The plan of a job, and the passes that carry it out with Dask."""
