"""What jobs keep: the model file, checkpoints and Zarr outputs."""
