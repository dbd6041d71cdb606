"""What earlier releases stored opens, whole, in this one, and can be carried on from.

tests/stored holds their files, which are never written again. make.py there says what is in them.
"""

import json
import tarfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import streampca
from streampca import jobs
from streampca.storage import schema
from tests.reference import assert_agrees, batch_pca, read
from tests.stored.make import rows

STORED = Path(__file__).with_name("stored")
MODELS = sorted(STORED.glob("*.npz"))
MADE_IN = "/srv/pca"


def test_the_schema_covers_every_field():
    for kind in schema.KINDS:
        assert sorted(kind.attributes.values()) == sorted(each.name for each in fields(kind.cls))


def test_there_is_a_file_for_each_solver():
    assert {streampca.load(path).solver_ for path in MODELS} == {"covariance", "svd", "krylov"}


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_stored_model_opens_and_goes_on(path):
    x, pca = rows(60), streampca.load(path)
    assert_agrees(pca, reference := batch_pca(x[:40], standardize=True))
    np.testing.assert_allclose(pca.transform(x[:40]), reference.z @ pca.components_.T, atol=1e-10)
    facts = streampca.jobs.info(path)
    assert facts["sources"] == ["memory:///rows.zarr"]
    assert facts["limits"]["confidence"] == 0.95
    if pca.solver_ != "krylov":
        assert_agrees(pca.partial_fit(x[40:]), batch_pca(x, standardize=True))


@pytest.fixture(params=sorted(STORED.glob("*.tar.gz")), ids=lambda path: path.name.split(".")[0])
def release(request, cli, tmp_path):
    """A release's data and results in the working folder, as if it had run there."""
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="data")
    here = str(tmp_path.resolve())
    for path in Path().rglob("*.npz"):
        entries = dict(np.load(path))
        entries["metadata"] = np.array(str(entries["metadata"]).replace(MADE_IN, here))
        np.savez(path, **entries)
    for path in Path().rglob("*.zarr/zarr.json"):
        if MADE_IN in path.read_text():
            path.write_text(path.read_text().replace(MADE_IN, here))


def test_models_know_their_sources_and_take_more_rows(cli, release):
    for model in Path("models").glob("*.npz"):
        assert cli("update", f"data/{model.stem}", "--model", model).outputs == []
    for name, width, held in (("wide.zarr", 300, 30), ("rows.zarr", 6, 250)):
        model = "run/model.npz" if name == "rows.zarr" else f"models/{name}.npz"
        x = rows(held + 20, width)
        zarr.open_array(f"data/{name}").append(x[held:])
        assert cli("update", f"data/{name}", "--model", model).rows_fitted == 20
        assert_agrees(streampca.load(model), batch_pca(x))
        assert cli("update", f"data/{name}", "--model", model).outputs == []
        zarr.open_array(f"data/{name}")[held - 1] = 0
        cli("update", f"data/{name}", "--model", model, code=2)


def test_outputs_are_read_and_replaced(cli, release):
    model = ("--model", "models/grid.zarr.npz")
    grid, scores = xr.open_zarr("data/grid.zarr").sst, xr.open_zarr("outputs/scores.zarr").scores
    np.testing.assert_allclose(streampca.load(model[1]).transform(grid), scores, atol=1e-8)
    before = read("outputs/back.zarr", "reconstruction")
    cli("reconstruct", "outputs/scores.zarr", *model, "--out", "outputs/back.zarr")
    np.testing.assert_allclose(read("outputs/back.zarr", "reconstruction"), before)
    cli("project", "data/grid.zarr", *model, "--out", "outputs/scores.zarr")
    np.testing.assert_array_equal(xr.open_zarr("outputs/scores.zarr").time, grid.time)


def test_a_run_folder_is_current_and_then_extended(cli, release):
    run = ("run", "data/rows.zarr", "--out", "run", "-k", 3)
    report = json.loads(Path("run/report.json").read_text())
    again = cli(*run)
    assert (again.outputs, again.model_id) == ([], report["model_id"])
    x = rows(400)
    zarr.open_array("data/rows.zarr").append(x[250:])
    assert cli(*run).rows_fitted == 150
    assert_agrees(pca := streampca.load("run/model.npz"), batch_pca(x))
    np.testing.assert_allclose(read("run/scores.zarr", "scores"), pca.transform(x), atol=1e-10)


def test_a_nightly_folder_keeps_its_rows_set_aside(release):
    def night():
        return jobs.monitor("data/nights.zarr", "nightly", n_components=3, max_flagged=0.1)

    assert night().failed_gates == night().failed_gates == ("max_flagged",)
    x = rows(450)
    zarr.open_array("data/nights.zarr").append(x[360:])
    assert night().passed
    assert_agrees(streampca.load("nightly/model.npz"), batch_pca(np.delete(x, np.s_[320:360], 0)))
    zarr.open_array("data/nights.zarr")[320:360] = x[320:360]
    assert night().passed
    assert_agrees(streampca.load("nightly/model.npz"), batch_pca(x))
