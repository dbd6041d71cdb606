"""Bad input gets one clear message and exit code 2, and nothing is lost or left half-written."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

from streampca import InputError, open_source
from streampca.storage import schema
from tests.reference import sample, store


def files():
    """Every visible file below the working folder, with its content."""
    found = [
        path for path in Path().rglob("*") if path.is_file() and ".streampca" not in path.parts
    ]
    return {path: path.read_bytes() for path in found}


@pytest.fixture
def refused(cli):
    x = sample(100, 6)
    store("x.zarr", x, (20, 6))
    cli("fit", "x.zarr", "--model", "m.npz", "-k", 2)

    def check(command, *phrases):
        before = files()
        message = cli(*command.split(), "--quiet", code=2).err
        assert message.count("Error: ") == 1 and "Traceback" not in message
        assert all(phrase in message for phrase in phrases), message
        assert files() == before

    return check


@pytest.mark.parametrize(
    ("values", "phrases"),
    [
        (np.array([["a", "b"]]), ["<U1", "real numbers"]),
        (np.ones((3, 2), complex), ["complex128"]),
        (np.ones((0, 4)), ["no rows"]),
        (np.ones((4, 0)), ["0 feature(s)"]),
        (np.ones(5), ["(5,)", "Reshape"]),
        (np.full((5, 3), np.nan), ["No rows are left"]),
        (
            np.array([[1, 2], [3, np.nan], [5, 7]]),
            ["bad.npy has NaN at row 1, feature 1", "--missing drop"],
        ),
        (np.array([[1, 2], [3, 4], [-np.inf, 7]]), ["inf at row 2, feature 0"]),
        (np.array([[1e200, 2], [3, 4]]), ["overflow"]),
    ],
)
def test_unusable_values(refused, values, phrases):
    np.save("bad.npy", values)
    refused("run bad.npy --out out", *phrases)


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("run nowhere.zarr --out out", "nowhere.zarr does not exist"),
        ("run no*.zarr --out out", "Nothing matches"),
        ("run x.zarr ./x.zarr --out out", "twice"),
        ("info s3://id:secret@bucket/x", "s3://bucket/x was given with credentials"),
        ("fit x.zarr --model s3://bucket", "cannot be an output"),
        ("run x.zarr --out memory://run[1]", "*, ? or ["),
        ("run x.zarr", "Missing --out"),
        ("run x.zarr --out out -k 7", "-k 7 is more than"),
        ("run x.zarr --out out -k 0", "-k 0 is not valid"),
        ("run x.zarr --out out -k many", "-k many is not valid"),
        ("run x.zarr --out out --solver magic", "auto, covariance"),
        ("run x.zarr --out out --memory lots", "--memory 2GB"),
        ("run x.zarr --out out --memory 10MB", "would do"),
        ("run x.zarr --out out --workers 0", "--workers 0"),
        ("run x.zarr --out out --rows 5", "START:STOP"),
        ("run x.zarr --out out --rows 500:", "no rows"),
        ("run x.zarr --out out --columns 9", "6 features"),
        ("run x.zarr --out out --sample-axes time", "axes 0 to 1"),
        ("run x.zarr --out out --latitude-weights", "no latitude"),
        ("run x.zarr --out out --feature-weights none.npy", "none.npy"),
        ("run x.zarr --out out --variable v", "one array"),
        ("run x.zarr --out x.zarr", "overlaps the input"),
        ("run x.zarr --out x.zarr/c/out", "overlaps the input"),
        ("run x.zarr --out m.npz", "is a file"),
        ("fit x.zarr --model x.zarr/zarr.json", "overlaps the input"),
        ("project x.zarr --model m.npz --out x.zarr", "overlaps the input"),
        ("project x.zarr --model m.npz --out m.npz", "overlaps the input"),
        ("project x.zarr --model none.npz --out s.zarr", "no model at none.npz"),
        ("project x.zarr --model x.zarr --out s.zarr", "not a streampca model"),
        ("update x.zarr --model none.npz", "no model"),
        ("update x.zarr --model m.npz --standardize", "--standardize differs"),
        ("reconstruct x.zarr --model m.npz --out r.zarr", "2 components"),
    ],
)
def test_unusable_commands(refused, command, phrase):
    refused(command, phrase)


def test_a_group_of_several_arrays_lists_them(refused):
    group = zarr.create_group("g.zarr")
    for name in ("rain", "wind"):
        group.create_array(name, data=sample(9, 2))
    refused("run g.zarr --out out", "'rain', 'wind'", "--variable rain")
    refused("run g.zarr --out out --variable snow", "no array 'snow'")


def test_text_gets_the_conversion(refused):
    Path("t.csv").write_text("a,b\n1,2\n")
    refused("run t.csv --out out", "read_csv('t.csv'", "to_parquet")


def test_the_wrong_width(refused):
    store("narrow.zarr", sample(10, 5))
    for command in (
        "project narrow.zarr --out s",
        "report narrow.zarr --out s",
        "update narrow.zarr",
    ):
        refused(f"{command} --model m.npz", "5 features", "expecting 6")


@pytest.mark.parametrize("rows", [20, 30_000])
@pytest.mark.parametrize("damage", ["truncated", "garbled", "of another array"])
def test_a_damaged_chunk_is_named_and_earlier_results_stay(cli, refused, damage, rows):
    store("big.zarr", sample(3 * rows, 6), (rows, 6))
    cli("run", "big.zarr", "--out", "out", "-k", 2)
    chunk = Path("big.zarr/c/1/0")
    whole = chunk.read_bytes()
    other = Path(store("other.zarr", sample(7, 6), (7, 6)), "c/0/0").read_bytes()
    chunk.write_bytes({"truncated": whole[:-50], "garbled": whole[::-1]}.get(damage, other))
    refused("run big.zarr --out out -k 2", "Chunk c/1/0 of big.zarr")


def test_a_damaged_or_newer_model(refused, cli, monkeypatch):
    whole = Path("m.npz").read_bytes()
    middle = whole.index(b"model.components") + 200
    for damaged in (whole[:-300], whole[:middle] + b"12345678" + whole[middle + 8 :], b""):
        Path("bad.npz").write_bytes(damaged)
        refused("project x.zarr --model bad.npz --out s.zarr", "bad.npz", "damaged")
    with monkeypatch.context() as later:
        later.setattr(schema, "VERSION", 99)
        cli("fit", "x.zarr", "--model", "new.npz")
    refused("info new.npz", "format 99", "upgrade")


def test_someone_elses_data_is_never_replaced(refused):
    store("theirs.zarr", sample(5, 2))
    np.savez("theirs.npz", values=[1])
    Path("folder").mkdir()
    Path("folder/thesis.tex").write_text("precious")
    refused("project x.zarr --model m.npz --out theirs.zarr", "not a streampca output")
    refused("project x.zarr --model m.npz --out folder", "not a streampca output")
    refused("fit x.zarr --model theirs.npz", "not a streampca output")
    refused("run x.zarr --out theirs.zarr", "is a Zarr store")
    refused("run x.zarr --out folder", "thesis.tex")
    Path("folder/report.json").write_text("{}")
    refused("run x.zarr --out folder", "report.json")


def test_what_was_added_to_an_output_is_not_lost(cli, refused):
    cli("run", "x.zarr", "--out", "out", "-k", 2)
    Path("out/scores.zarr/notes.txt").write_text("precious")
    refused("run x.zarr --out out -k 3", "'notes.txt'")


def test_scores_of_another_model(cli, refused):
    cli("run", "x.zarr", "--out", "out", "-k", 2, "--standardize")
    refused("reconstruct out/scores.zarr --model m.npz --out r.zarr", "was made by model")


def test_a_config_file(cli, refused):
    Path("job.toml").write_text(
        'source = "x.zarr"\nout = "out"\nmodel = "unused"\nn-components = 2\nwhiten = true'
    )
    assert cli("run", "--config", "job.toml", "-k", 3).components == 3
    assert cli("info", "out/model.npz").options == {"n_components": 3, "whiten": True}
    Path("job.toml").write_text("n_componets = 2")
    refused("run x.zarr --out out --config job.toml", "'n_componets'")


def test_the_real_command(tmp_path):
    def run(*words):
        command = [sys.executable, "-X", "importtime", "-m", "streampca", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    helped, demo, failed = run("--help"), run("demo"), run("info", "nothing")
    assert (helped.returncode, demo.returncode, failed.returncode) == (0, 0, 2)
    assert " zarr" not in helped.stderr and "sklearn" not in demo.stderr
    worst = json.loads((tmp_path / "streampca-demo/report.json").read_text())["worst_rows"]
    assert {row["row"] for row in worst[:5]} == {777, 12_345, 23_456, 34_567, 45_678}
    assert "keeping 95%" in run("fit", "streampca-demo/data.zarr", "--model", "m.npz").stderr


def test_a_variable_is_refused_where_there_is_only_one_array(tmp_path):
    np.save(tmp_path / "x.npy", sample(20, 3))
    for source in (tmp_path / "x.npy", open_source(tmp_path / "x.npy")):
        with pytest.raises(InputError, match="one array"):
            open_source(source, variable="v")
