"""The report's numbers against NumPy, its alarms against planted faults, and its page."""

import doctest
import json
import shutil
from pathlib import Path

import matplotlib.figure
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import streampca
from streampca import IncrementalPCA, jobs, plots
from tests.reference import read, sample, store, with_spectrum


def strict(folder):
    return json.loads(Path(folder, "report.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("as_sparse", [False, True])
def test_every_figure_on_new_data(cli, small_blocks, as_sparse):
    from scipy import sparse

    train, x = sample(2000, 20), 1.2 * sample(3000, 20, seed=1)
    pca = IncrementalPCA(4, standardize=True, whiten=True).fit(train)
    pca.save("m.npz")
    jobs.report(sparse.csr_array(x) if as_sparse else store("x.zarr", x), "m.npz", "out")
    report, close = strict("out"), np.testing.assert_allclose
    z, v = (x - train.mean(0)) / train.std(0, ddof=1), pca.components_
    residuals = z - z @ v.T @ v
    errors, t2 = (residuals**2).sum(1), ((z @ v.T) ** 2 / pca.explained_variance_).sum(1)

    assert (report["rows"], report["features"], report["components"]) == (3000, 20, 4)
    close(report["explained_variance_ratio"], pca.explained_variance_ / 20)
    close(read("out/errors.zarr", "squared_error"), errors)
    close(read("out/errors.zarr", "t2"), t2)
    close(report["reconstruction_error"]["max"], errors.max())
    for key, values in (("reconstruction_error", errors), ("t2", t2)):
        close(report[key]["mean"], values.mean())
        for share, value in report[key]["quantiles"].items():
            close(value, np.quantile(values, float(share), method="inverted_cdf"), rtol=0.002)
    close(
        report["error_by_components"],
        [((z - z @ v[:k].T @ v[:k]) ** 2).sum(1).mean() for k in (1, 2, 3, 4)],
    )
    close(report["feature_rmse"], np.sqrt((residuals**2).mean(0)) * pca.scale_)
    assert report["worst_features"][0]["feature"] == (residuals**2).sum(0).argmax()
    assert [row["row"] for row in report["worst_rows"]] == np.argsort(-errors)[:20].tolist()
    worst, at = report["worst_rows"][0], errors.argmax()
    assert [f["feature"] for f in worst["features"]] == np.argsort(-np.abs(residuals[at]))[
        :5
    ].tolist()
    close(report["profiles"]["values"][0], x[at])
    close(report["profiles"]["reconstructions"][0], x[at] - residuals[at] * pca.scale_)
    close(report["error_along_rows"]["mean"], errors.reshape(200, 15).mean(1))
    close(report["error_along_rows"]["max"], errors.reshape(200, 15).max(1))
    close(report["sample"]["scores"], (z @ v.T)[report["sample"]["row"], :2], atol=1e-9)
    assert sum(report["error_histogram"]["counts"]) == 3000
    limits, drift = report["limits"], report["drift"]
    assert (
        report["flagged_rows"] == ((errors > limits["squared_error"]) | (t2 > limits["t2"])).sum()
    )
    close(drift["mean_shift"], np.linalg.norm(z.mean(0)) / np.sqrt(20))
    close(drift["variance_retained"], 1 - errors.sum() / (z**2).sum())
    close(drift["error_ratio"], errors.mean() / pca.reconstruction_error(train).mean())


def test_an_error_that_is_tiny_beside_its_row():
    x = (with_spectrum(3000, 30, [5e3, 4e3]) + 1e-4 * sample(3000, 30)).astype(np.float32)
    pca = IncrementalPCA(2).fit(x)
    z = x - pca.mean_
    expected = ((z - z @ pca.components_.T @ pca.components_) ** 2).sum(axis=1)
    np.testing.assert_allclose(pca.reconstruction_error(x), expected, rtol=1e-5)


@pytest.mark.parametrize(("skewed", "job"), [(False, "fit"), (False, "run"), (True, "run")])
def test_false_alarms_on_held_out_rows(cli, skewed, job):
    x = sample(80_000, 15)
    x = np.exp((x - x.mean(0)) / 4) if skewed else x
    store("x.zarr", x[:30_000], (10_000, 15))
    getattr(jobs, job)("x.zarr", "out" if job == "run" else "out/model.npz", n_components=4)
    np.save("more.npy", x[30_000:40_000])
    for _ in ("as fitted", "after an update"):
        report = jobs.report(x[40_000:], "out/model.npz", "new").report
        assert report["limits"]["method"] == ("calibrated" if job == "run" else "theory")
        assert 0.007 < report["flagged"]["squared_error"] / 40_000 < 0.014
        assert 0.007 < report["flagged"]["t2"] / 40_000 < 0.014
        jobs.update("more.npy", "out/model.npz")


@pytest.mark.parametrize("job", ["fit", "run"])
def test_false_alarms_with_only_ten_rows_a_feature(cli, job):
    x = np.random.default_rng(0).standard_normal((7000, 200)) * np.linspace(3, 1, 200)
    getattr(jobs, job)(x[:2000], "out" if job == "run" else "out/model.npz")
    assert jobs.report(x[2000:], "out/model.npz", "new").report["flagged"]["share"] < 0.03


def test_planted_faults_trip_the_right_limit_and_the_gates(cli):
    jobs.run(sample(5000, 20), "out", n_components=12)
    pca = streampca.load("out/model.npz")
    new = np.tile(pca.mean_, (4, 1))
    new[1, 7] += 2
    new[2] += 100 * pca.components_[0]
    np.save("new.npy", new)
    command = ["report", "new.npy", "--model", "out/model.npz", "--out", "r"]
    assert cli(*command, "--max-flagged", 0.5, "--max-error", 10).flagged_rows == 2
    limits = strict("r")["limits"]
    assert np.flatnonzero(
        read("r/errors.zarr", "squared_error") > limits["squared_error"]
    ).tolist() == [1]
    assert np.flatnonzero(read("r/errors.zarr", "t2") > limits["t2"]).tolist() == [2]
    assert strict("r")["worst_rows"][0]["features"][0]["feature"] == 7
    for gate in ("max_flagged", "max_error"):
        assert cli(*command, f"--{gate.replace('_', '-')}", 0.01, code=3).failed_gates == [gate]
        assert strict("r")["gates"]["failed"] == [gate]


@pytest.mark.parametrize(
    ("x", "k", "phrase"),
    [
        (sample(300, 5), 1, "1 component keeps"),
        (sample(300, 5), 5, "reconstructed exactly"),
        (np.full((30, 4), 7.0), 0.95, "no variance"),
        (sample(1, 4), 0.95, "no variance"),
        (sample(60, 1), 1, "100.0%"),
        (sample(12, 300_000, dtype="f4").reshape(12, 500, 600), 3, "Component 3"),
    ],
    ids=["k=1", "k=d", "constant", "one row", "one feature", "large grid"],
)
@pytest.mark.figures
def test_edge_cases_give_a_sensible_page(tmp_path, x, k, phrase):
    jobs.run(x, tmp_path, n_components=k)
    text = (tmp_path / "report.html").read_text()
    assert phrase in text and len(text) < 2e6
    assert not any(word in text for word in (">nan", " nan", "None"))
    assert strict(tmp_path)["flagged"]["share"] < 0.05


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.figures
def test_the_page_in_a_browser(tmp_path):
    names = ["<script>alert(1)</script>", r"$\broken{$", "</svg><img src=x>", "温度", "a&b"]
    jobs.run(pd.DataFrame(sample(300, 5), columns=names), tmp_path, n_components=2)
    events = []
    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for kind in ("console", "pageerror", "dialog"):
            tab.on(kind, lambda event: events.append(event))
        tab.on(
            "request", lambda request: request.url.startswith("data:") or events.append(request.url)
        )
        tab.set_viewport_size({"width": 360, "height": 700})
        tab.goto(address := (tmp_path / "report.html").as_uri())
        assert events == [address]
        assert all(name in tab.inner_text("body") for name in names)
        assert tab.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 11
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("width", [2, 3])
def test_plots_draw_on_the_axes_given(cli, width):
    def axes(**keywords):
        return matplotlib.figure.Figure().add_subplot(**keywords)

    x = sample(50, width)
    report, pca = jobs.run(x, "out", n_components=1).report, streampca.load("out/model.npz")
    for name in set(plots.__all__) - {"component", "principal_axes", "reconstruction"}:
        assert getattr(plots, name)(report, ax=(ax := axes())) is ax and ax.has_data()
    assert len(plots.component(pca, 0, axes()).patches) == width
    projection, data = ("3d", "get_data_3d") if width == 3 else (None, "get_data")
    line = plots.principal_axes(pca, x, axes(projection=projection)).lines[-1]
    step = 2 * np.sqrt(pca.explained_variance_) * pca.components_[0]
    np.testing.assert_allclose(np.transpose(getattr(line, data)()), [pca.mean_, pca.mean_ + step])
    line = plots.reconstruction(pca, x, axes(projection=projection)).lines[-1]
    np.testing.assert_allclose(
        np.transpose(getattr(line, data)()), pca.inverse_transform(pca.transform(x))
    )


@pytest.mark.parametrize("name", plots.__all__)
def test_each_plot_has_an_example_that_runs(cli, name):
    plt.switch_backend("Agg")
    text = getattr(plots, name).__doc__
    for heading in ("Parameters", "Returns", "Examples"):
        assert f"{heading}\n" in text
    assert f"plots.{name}(" in text
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    outcome = doctest.DocTestRunner(verbose=False).run(example)
    plt.close("all")
    assert outcome.attempted and not outcome.failed


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.figures
def test_a_monitors_pages_in_a_browser(tmp_path):
    names = ["<script>alert(1)</script>" * 3, "b", "c", "d", "e"]
    for day in range(3):
        times = pd.date_range(f"2027-01-0{day + 1}", periods=300, freq="min")
        x = sample(300, 5, seed=day) + [9 * (day == 2), 0, 0, 0, 0]
        pd.DataFrame(x, times, names).to_parquet(tmp_path / f"{day}.parquet")
        result = jobs.monitor(tmp_path / "*.parquet", tmp_path / "watch", n_components=4)
    events = []
    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for kind in ("console", "pageerror", "dialog"):
            tab.on(kind, lambda event: events.append(event))
        tab.set_viewport_size({"width": 360, "height": 700})
        tab.goto((tmp_path / "watch/history.html").as_uri())
        for heading in ("Run 3 failed", "How do the leading scores move?"):
            assert heading in tab.inner_text("body") and result.reasons[0] in tab.inner_text("body")
            assert tab.evaluate("document.documentElement.scrollWidth") <= 360
            assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            if link := tab.query_selector("table a"):
                link.click()
    assert not events
