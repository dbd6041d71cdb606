"""Labels and weights of rows that are columns of the data, and scores as a Parquet table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import xarray as xr

import streampca
from streampca import IncrementalPCA, InputError, jobs, open_source
from streampca.engine import mapping
from tests.reference import assert_agrees, batch_pca, read, sample, store

X = sample(1200, 8, dtype=np.float32)


def table():
    return pd.DataFrame(
        {
            "id": 2**60 + np.random.default_rng(0).permutation(len(X)),
            "title": [f"=doc {i}" for i in range(len(X))],
            "embedding": list(X),
        }
    )


def in_parts(frame, folder="data", **settings):
    """So many that their order by name is not their order by number."""
    Path(folder).mkdir(exist_ok=True)
    for i in range(12):
        frame.iloc[100 * i : 100 * (i + 1)].to_parquet(
            f"{folder}/part-{i}.parquet", row_group_size=30, **settings
        )
    return folder


@pytest.fixture
def fitted(cli, small_blocks, monkeypatch):
    monkeypatch.setattr(mapping, "_RUN_BYTES", 1)
    cli("fit", in_parts(table()), "--model", "m.npz", "-k", 3, "--index", "id,title")
    return streampca.load("m.npz")


def project(cli, source="data", *flags, code=0):
    return cli("project", source, "--model", "m.npz", "--out", "s.parquet", *flags, code=code)


def test_each_vector_lands_beside_its_id(cli, fitted):
    assert_agrees(fitted, batch_pca(X), np.float32)
    assert project(cli).rows_scored == len(X)
    found = pd.read_parquet("s.parquet")
    pd.testing.assert_frame_equal(found[["id", "title"]], table()[["id", "title"]])
    assert list(found.columns) == ["id", "title", "scores"]

    weight, bias = fitted.as_linear()
    scores, queries = np.stack(found["scores"]), X[::50] @ weight.T + bias
    nearest = np.square(queries[:, None] - scores).sum(axis=2).argmin(axis=1)
    assert scores.dtype == np.float32 and list(found["id"][nearest]) == list(table()["id"][::50])

    cli("reconstruct", "s.parquet", "--model", "m.npz", "--out", "back.zarr")
    np.testing.assert_array_equal(read("back.zarr", "id"), table()["id"])
    np.testing.assert_allclose(
        read("back.zarr", "reconstruction"), fitted.inverse_transform(scores), atol=1e-5
    )


def test_the_table_is_rewritten_only_when_it_would_change(cli, fitted):
    project(cli)
    assert project(cli).outputs == []
    in_parts(table().assign(id=np.arange(len(X))))
    project(cli)
    assert list(pd.read_parquet("s.parquet")["id"]) == list(range(len(X)))


def test_a_failure_leaves_the_old_table_and_a_strangers_is_not_replaced(cli, fitted):
    project(cli)
    before, frame = Path("s.parquet").read_bytes(), table()
    frame.at[1150, "embedding"] = X[0] * np.inf
    assert "part-11.parquet has inf at row 50" in project(cli, in_parts(frame), code=2).err
    assert Path("s.parquet").read_bytes() == before

    ours = pq.read_table("s.parquet")
    for edited in (ours.append_column("cluster", ours["id"]), ours[:10], ours.sort_by("id")):
        pq.write_table(edited, "s.parquet")
        assert "not a streampca output" in project(cli, in_parts(table()), code=2).err


def test_ids_of_unlike_types_are_unified(cli, fitted):
    frame = table().astype({"title": "category"})
    frame[:5].assign(id=None, title=frame["title"][:5].cat.remove_unused_categories()).to_parquet(
        "a.parquet"
    )
    frame[5:].to_parquet("b.parquet")
    project(cli, "[ab].parquet")
    found = pq.read_table("s.parquet")
    assert found["id"].to_pylist() == [None] * 5 + list(frame["id"][5:])
    assert found["title"].to_pylist() == list(frame["title"])


def test_the_table_can_go_to_an_object_store(cli, fitted, s3):
    for outputs in (1, 0):
        result = cli("project", "data", "--model", "m.npz", "--out", "s3://bucket/s.parquet")
        assert len(result.outputs) == outputs
    with s3.open("bucket/s.parquet") as file:
        assert list(pd.read_parquet(file)["id"]) == list(table()["id"])


@pytest.mark.figures
def test_ids_reach_the_scores_the_errors_and_the_report(cli):
    frame = table()
    frame.at[700, "embedding"] = X[700] + 50 * np.eye(8, dtype="f4")[3]
    cli("run", in_parts(frame), "--out", "out", "-k", 2, "--index", "id", "--exclude", "title")
    for name in ("scores", "errors"):
        np.testing.assert_array_equal(xr.open_zarr(f"out/{name}.zarr")["id"], frame["id"])
    worst = json.loads(Path("out/report.json").read_text())["worst_rows"][0]
    assert f"id={frame['id'][700]}" in worst["label"]


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(len(X)),
        pd.Index([f"k{i}" for i in range(len(X))], name="key"),
        pd.date_range("2020", periods=len(X), freq="h", tz="UTC", name="time"),
        pd.MultiIndex.from_product([["a", "b"], range(len(X) // 2)], names=["site", "n"]),
    ],
    ids=["range", "text", "time", "levels"],
)
@pytest.mark.parametrize("is_stored", [True, False])
def test_a_pandas_index_is_carried(cli, index, is_stored):
    frame = pd.DataFrame(X, index, list("abcdefgh"))
    source = in_parts(frame) if is_stored else [frame[:500], frame[500:]]
    jobs.fit(source, "m.npz", n_components=2)
    jobs.project(source, "m.npz", "s.parquet")
    found = pd.read_parquet("s.parquet").drop(columns="scores")
    assert found.to_dict("list") == index.to_frame(index=False).rename(
        columns={0: "index"}
    ).to_dict("list")


def test_coordinates_of_a_grid_become_columns(cli):
    days = pd.date_range("2020", periods=30)
    cube = xr.DataArray(
        X.reshape(30, 40, 8), {"day": days, "x": np.arange(40) / 2}, ("day", "x", "band")
    )
    pca = IncrementalPCA(2, sample_axes=["day", "x"]).fit(cube)
    pca.save("m.npz")
    jobs.project(cube, "m.npz", "s.parquet")
    found = pd.read_parquet("s.parquet").set_index(["day", "x"])["scores"]
    np.testing.assert_allclose(found[days[3], 2.5], pca.transform(cube)[3, 5], rtol=1e-5)


@pytest.mark.parametrize("kind", [lambda frame: frame, pl.from_pandas])
def test_the_estimator_takes_columns_of_a_frame_as_index_and_weights(kind):
    frame = pd.DataFrame(X, columns=list("abcdefgh")).assign(
        id=np.arange(len(X)), w=np.arange(len(X)) % 4
    )
    reference = batch_pca(X, weights=frame["w"])
    pca = IncrementalPCA(3).fit(open_source(kind(frame), index="id"), sample_weight="w")
    assert_agrees(pca, reference, np.float32)
    assert pca.transform(kind(frame)).dtype == np.float32
    chunks = (
        kind(frame.drop(columns="id")[start : start + 500]) for start in range(0, len(X), 500)
    )
    assert_agrees(IncrementalPCA(3).fit(chunks, sample_weight="w"), reference, np.float32)


def test_jobs_keep_to_a_column_of_weights(cli):
    frame = pd.DataFrame(X, columns=list("abcdefgh")).assign(w=np.arange(len(X)) % 4)
    frame[:700].to_parquet("a.parquet"), frame[700:].to_parquet("b.parquet")
    cli("fit", "a.parquet", "--model", "m.npz", "-k", 3, "--sample-weight", "w")
    frame[700:].drop(columns="w").to_parquet("c.parquet")
    assert (
        "weighted by the column 'w'" in cli("update", "c.parquet", "--model", "m.npz", code=2).err
    )
    cli("update", "b.parquet", "--model", "m.npz")
    assert_agrees(streampca.load("m.npz"), batch_pca(X, weights=frame["w"]), np.float32)

    for weights in (frame["w"], frame["w"] + 1):
        frame.assign(w=weights).to_parquet("d.parquet")
        cli("run", "d.parquet", "--out", "out", "-k", 3, "--sample-weight", "w")
        assert_agrees(streampca.load("out/model.npz"), batch_pca(X, weights=weights), np.float32)


def test_the_refusal_of_labels_suggests_flags_that_work(cli):
    error = cli("fit", in_parts(table()), "--model", "m.npz", code=2).err
    assert "--index id,title" in error and "--exclude id,title" in error
    assert cli("fit", "data", "--model", "m.npz", "--exclude", "id,title").features_used == 8
    assert "'id'" in cli("fit", "data", "--model", "m.npz", "--exclude", "title", code=2).err


def test_an_id_never_counts_in_a_rows_length(cli):
    flags = ["--model", "m.npz", "--preprocess", "l2", "--exclude", "id,title"]
    assert "--index id" in cli("fit", in_parts(table()), *flags, code=2).err


def test_a_file_without_the_remembered_index_is_refused(cli, fitted):
    table()[:9].drop(columns="id").to_parquet("data/part-12.parquet")
    assert "no column of data/part-12.parquet" in project(cli, code=2).err


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(
    "ids, expected",
    [
        (pd.array([2**60 + 1, None, 2**60 + 2], "Int64"), [str(2**60 + 1), "", str(2**60 + 2)]),
        (["a", None, "b"], ["a", "", "b"]),
        ([b"\xff\x00", b"\xff\x01", b"a"], ["ff00", "ff01", "61"]),
    ],
)
def test_odd_ids_stay_apart_in_zarr(cli, ids, expected, is_stored):
    frame = pd.DataFrame(X[:3], columns=list("abcdefgh")).assign(key=ids)
    frame.to_parquet("t.parquet")
    jobs.run("t.parquet" if is_stored else frame, "out", n_components=1, index="key")
    assert read("out/scores.zarr", "key").tolist() == expected


def test_absent_or_unfit_columns_are_refused(cli):
    in_parts(table())
    error = cli("fit", "data", "--model", "m.npz", "--index", "key", code=2).err
    assert "'key'" in error and "'id', 'title'" in error
    flags = ["--index", "id", "--sample-weight", "title"]
    assert "not a column of numbers" in cli("fit", "data", "--model", "m.npz", *flags, code=2).err
    with pytest.raises(InputError, match="Only tables"):
        open_source(store("x.zarr", X), index="id")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"whiten": True},
        {"standardize": True, "exclude": [1]},
        {"center": False},
        {"rotation": "varimax"},
    ],
)
def test_the_linear_map_is_transform_and_is_finite_for_null_components(options):
    x = sample(100, 4)
    x = np.column_stack([x, x[:, 0], np.ones(100)])
    pca = IncrementalPCA(**options).fit(x)
    weight, bias = pca.as_linear()
    np.testing.assert_allclose(x @ weight.T + bias, pca.transform(x), atol=1e-9, equal_nan=False)
