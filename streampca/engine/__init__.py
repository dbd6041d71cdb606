"""The plan of a job, and the only code that builds Dask graphs."""
