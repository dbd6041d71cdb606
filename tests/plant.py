"""A simulated plant whose sensors are stored night by night, and a monitor on it."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import zarr
from scipy.signal import lfilter

import streampca
from streampca import jobs
from tests.reference import assert_agrees, batch_pca

WIDTH, K = 16, 3
_POPULATION = np.random.default_rng(7)
MIXING = _POPULATION.standard_normal((K, WIDTH)) * [[3], [2], [1]]
LEVELS = _POPULATION.uniform(10, 100, WIDTH)
NAMES = [f"s{i}" for i in range(WIDTH)]


def readings(n_rows, seed, kind="gaussian"):
    random = np.random.default_rng(seed)
    shocks = random.standard_normal((n_rows, K + WIDTH))
    if kind == "heavy-tailed":  # Student's t with 4 degrees of freedom, in all sensors at once.
        shocks /= np.sqrt(random.chisquare(4, (n_rows, 1)) / 4)
    if kind == "autocorrelated":
        shocks = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], shocks, axis=0)
    return LEVELS + shocks[:, :K] @ MIXING + 0.3 * shocks[:, K:]


class Plant:
    """`layout` is "zarr", one growing array, or "parquet", a file for each night."""

    def __init__(self, layout, n_rows=480, **options):
        self.layout, self.n_rows, self.nights = layout, n_rows, []
        self.options = {"n_components": K} | options
        self.source = "x.zarr" if layout == "zarr" else "days/*.parquet"
        if layout == "zarr":
            zarr.create_array(
                "x.zarr", shape=(0, WIDTH), chunks=(2 * n_rows - 70, WIDTH), dtype="f8"
            )
        else:
            os.mkdir("days")

    def healthy(self):
        return readings(self.n_rows, len(self.nights))

    def add(self, x=None):
        self.nights.append(self.healthy() if x is None else x)
        if self.layout == "zarr":
            zarr.open_array("x.zarr").append(self.nights[-1])
        else:
            self.write(len(self.nights) - 1, self.nights[-1])

    def write(self, night, x):
        self.nights[night] = x
        if self.layout == "zarr":
            start = sum(map(len, self.nights[:night]))
            zarr.open_array("x.zarr")[start : start + len(x)] = x
            return
        day = pd.Timestamp("2027-01-01") + pd.Timedelta(days=night)
        times = pd.date_range(day, day + pd.Timedelta(days=1), len(x) + 1, name="time")[:-1]
        pd.DataFrame(x, times, NAMES).to_parquet(self.file(night))

    def file(self, night):
        return Path(f"days/{night:04}.parquet")

    def delete_before(self, night):
        if self.layout == "parquet":
            old = [self.file(each) for each in range(night)]
        else:
            chunks = night * self.n_rows // zarr.open_array("x.zarr").chunks[0]
            old = [Path(f"x.zarr/c/{chunk}/0") for chunk in range(chunks)]
        for file in old:
            file.unlink(missing_ok=True)

    def monitor(self, **settings):
        return jobs.monitor(self.source, "watch", **self.options | settings)

    def night(self, x=None, **settings):
        self.add(x)
        return self.monitor(**settings)

    def run_in(self, nights=5):
        assert all(self.night().passed for _ in range(nights))
        return self

    def sensor(self, number):
        return repr(NAMES[number] if self.layout == "parquet" else f"feature {number}")

    def assert_model_is_of(self, *parts):
        """Each part is the number of a night, or some rows."""
        x = np.vstack([self.nights[part] if np.ndim(part) == 0 else part for part in parts])
        pca = streampca.load("watch/model.npz")
        assert pca.n_samples_seen_ >= len(x)
        np.testing.assert_allclose(pca.mean_, x.mean(axis=0), rtol=1e-12)
        assert_agrees(pca, batch_pca(x))


def history():
    return [json.loads(line) for line in Path("watch/history.jsonl").read_text().splitlines()]
