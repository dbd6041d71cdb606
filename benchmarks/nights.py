"""A monitor over many healthy nights: its false alarms, and what a night costs early and late.

Pages are left out, since they take the same time for any data.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import zarr
from scipy.signal import lfilter

from benchmarks import tables
from streampca import jobs

KINDS = ("Gaussian", "heavy-tailed", "autocorrelated")
DIRECTIONS = 5


def readings(kind: str, n_rows: int, width: int, seed: int) -> np.ndarray:
    """Heavy tails are Student's with 4 degrees of freedom. Neighbours correlate by 0.95."""
    random = np.random.default_rng(seed)
    shocks = random.standard_normal((n_rows, DIRECTIONS + width), dtype=np.float32)
    if kind == "heavy-tailed":
        shocks /= np.sqrt(random.chisquare(4, (n_rows, 1)) / 4)
    if kind == "autocorrelated":
        shocks = lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], shocks, axis=0)
    mixing = np.random.default_rng(0).standard_normal((DIRECTIONS, width), dtype=np.float32)
    return 50 + shocks[:, :DIRECTIONS] @ mixing + 0.3 * shocks[:, DIRECTIONS:]


def night(x: np.ndarray, number: int, layout: str) -> tuple[jobs.Result, float]:
    """Store one more night in the working folder, and monitor it."""
    if layout == "Parquet":
        pd.DataFrame(x).rename(columns=str).to_parquet(f"{number:05}.parquet")
    elif number:
        zarr.open_array("x.zarr").append(x)
    else:
        zarr.create_array("x.zarr", data=x, chunks=(min(len(x), 20_000), x.shape[1]))
    began = time.perf_counter()
    source = "*.parquet" if layout == "Parquet" else "x.zarr"
    return jobs.monitor(source, "watch", n_components=DIRECTIONS), time.perf_counter() - began


def false_alarms(kind: str, seed: int) -> list[str]:
    nights = np.split(readings(kind, 201 * 1440, 30, seed), 201)
    _, *results = (night(x, number, "Zarr")[0] for number, x in enumerate(nights))
    flagged = sum(each.flagged_rows for each in results) / sum(each.rows for each in results)
    failed = [gate for each in results for gate in each.failed_gates]
    return [kind, f"{flagged:.1%}", f"{sum(not each.passed for each in results)} {failed}"]


def beside_a_run() -> list[str]:
    for first in range(10):  # In parts, to stay within memory.
        x = readings("Gaussian", 200_000, 256, first)
        if first:
            zarr.open_array("x.zarr").append(x)
        else:
            zarr.create_array("x.zarr", data=x, chunks=(20_000, 256))
    jobs.monitor("x.zarr", "watch", n_components=DIRECTIONS)
    seconds = [night(readings("Gaussian", 20_000, 256, 10 + i), 1, "Zarr")[1] for i in range(5)]
    began = time.perf_counter()
    jobs.run("x.zarr", "run", n_components=DIRECTIONS)
    return [f"{statistics.median(seconds):.3f}", f"{time.perf_counter() - began:.2f}"]


def early_and_late(layout: str, count: int) -> list[str]:
    seconds = [night(readings("Gaussian", 1440, 30, i), i, layout)[1] for i in range(count)]
    return [layout, *(f"{statistics.median(some):.3f}" for some in (seconds[8:17], seconds[-9:]))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nights", description=__doc__)
    parser.add_argument("part", choices=["alarms", "cost", "growth"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--nights", type=int, default=1000, help="for growth")
    args = parser.parse_args()
    header, work = {
        "alarms": (
            ["200 nights", "rows flagged", "nights failed"],
            [lambda kind=kind: false_alarms(kind, args.seed) for kind in KINDS],
        ),
        "cost": (["seconds for 1% more rows", "for a full run"], [beside_a_run]),
        "growth": (
            ["seconds", "night 10", f"night {args.nights:,}"],
            [lambda each=each: early_and_late(each, args.nights) for each in ("Zarr", "Parquet")],
        ),
    }[args.part]
    rows = []
    with (
        mock.patch("streampca.report.page.render", return_value='"streampca'),
        mock.patch("streampca.report.page.picture", return_value=""),
    ):
        for each in work:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(Path(folder)):
                rows.append(each())
    print(tables.table(header, rows))


if __name__ == "__main__":
    main()
