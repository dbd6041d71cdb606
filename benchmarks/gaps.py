"""Hide 30% of complete data in patches, and see how much `missing="estimate"` recovers."""

import argparse
import math
from collections.abc import Sequence

import numpy as np

from benchmarks import tables
from benchmarks.dataset import MISSING_SHARE
from streampca import IncrementalPCA

LEADING = 3


def read(path: str, variable: str | None) -> np.ndarray:
    """A .npy file, a Zarr array, or a variable of anything that xarray opens."""
    if variable:
        import xarray as xr

        return xr.open_dataset(path)[variable].to_numpy()
    if path.endswith(".npy"):
        return np.load(path)

    import zarr

    return zarr.open_array(path, mode="r")[...]


def patches(has_value: np.ndarray, shape: Sequence[int], seed: int) -> np.ndarray:
    """A mask of the values to hide. Patches may overlap, and hang over the edges."""
    random = np.random.default_rng(seed)
    hidden = np.zeros_like(has_value)
    still_to_hide = MISSING_SHARE * has_value.sum()
    while still_to_hide > 0:
        corner = random.integers(1 - np.array(shape), has_value.shape)
        patch = tuple(slice(max(at, 0), at + size) for at, size in zip(corner, shape, strict=True))
        still_to_hide -= has_value[patch].sum() - hidden[patch].sum()
        hidden[patch] = has_value[patch]
    return hidden


def as_rows(x: np.ndarray, sample_axes: Sequence[int]) -> np.ndarray:
    """With the sample axes flattened into rows, and the others into columns."""
    n_rows = math.prod(x.shape[axis] for axis in sample_axes)
    return np.moveaxis(x, sample_axes, range(len(sample_axes))).reshape(n_rows, -1)


def recovery(x: np.ndarray, hidden: np.ndarray, k: int) -> dict[str, dict[str, np.ndarray]]:
    """For each way with gaps: the leading variances' and amplitudes' errors, and the fill's."""
    centred = x[:, ~np.isnan(x).all(axis=0)]
    centred -= centred.mean(axis=0)
    variances = np.linalg.svd(centred, compute_uv=False)[:LEADING] ** 2 / (len(x) - 1)

    gappy, found = np.where(hidden, np.nan, x), {}
    for missing in ("estimate", "mean"):
        pca = IncrementalPCA(k, missing=missing)
        scores = pca.fit_transform(gappy)
        amplitudes = np.nanstd(scores[:, :LEADING], axis=0, ddof=1)
        # A row or a feature that is wholly hidden is NaN for both ways, and is left out.
        misses = (pca.inverse_transform(scores) - x)[hidden]
        found[missing] = {
            "variances": pca.explained_variance_[:LEADING] / variances - 1,
            "amplitudes": amplitudes / np.sqrt(variances) - 1,
            "fill": np.sqrt(np.nanmean(misses**2)),
        }
    return found


def _percentages(errors: np.ndarray) -> str:
    return " ".join(f"{error:+.1%}" for error in errors)


def _integers(text: str) -> list[int]:
    return [int(each) for each in text.split(",")]


def main() -> None:
    """Print a row for each seed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gaps", description=__doc__)
    add = parser.add_argument
    add("path", help="data without gaps; features that are always NaN are fine")
    add("--variable", help="in a NetCDF file or a Zarr group")
    add("--sample-axes", type=_integers, default=[0], metavar="0,1")
    add("--patch", type=_integers, required=True, metavar="8,8,20", help="a length for each axis")
    add("-k", type=int, default=10, help="the number of components")
    add("--seeds", type=int, default=5, help="how many sets of patches to try")
    args = parser.parse_args()
    data = read(args.path, args.variable).astype(np.float64)
    if len(args.patch) != data.ndim or min(args.patch) < 1:
        parser.error(f"--patch needs a positive length for each axis of the shape {data.shape}")
    if args.k < LEADING:
        parser.error(f"-k must be at least {LEADING}")

    rows = []
    for seed in range(args.seeds):
        hidden = patches(~np.isnan(data), args.patch, seed)
        found = recovery(as_rows(data, args.sample_axes), as_rows(hidden, args.sample_axes), args.k)
        estimate, mean = found["estimate"], found["mean"]
        rows.append([
            str(seed),
            _percentages(estimate["variances"]),
            _percentages(estimate["amplitudes"]),
            f"{mean['fill'] / estimate['fill']:.1f}",
            _percentages(mean["variances"]),
        ])  # fmt: skip
    header = ["seed", "variances", "amplitudes", "times closer", 'variances with "mean"']
    print(tables.table(header, rows))


if __name__ == "__main__":
    main()
