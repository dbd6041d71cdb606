"""What jobs keep: the model file, the record of rows read, checkpoints and Zarr outputs."""
