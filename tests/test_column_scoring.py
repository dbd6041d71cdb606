"""Data that can only be read by columns gets the same scores, from a fixed number of reads."""

import anndata
import numpy as np
import pytest
import zarr
from scipy import sparse

import streampca
from streampca import IncrementalPCA, InputError, jobs
from streampca.engine import partition
from streampca.sources.formats import anndata as anndata_format
from tests.reference import counted, read, sample, store


@pytest.fixture
def by_columns(monkeypatch, tmp_path):
    """As if the rows did not fit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(partition, "BLOCK_BYTES", 2**12)
    monkeypatch.setattr(anndata_format, "_RUN", 500)

    def force():
        real = partition._columns_for_scoring

        def forced(rows, machine, shape, by_rows):
            return real(rows, machine, shape, partition.replace(by_rows, decodes=99))

        monkeypatch.setattr(partition, "_columns_for_scoring", forced)

    return force


def data(layout, gaps):
    x = sample(400, 300) * (np.random.default_rng(0).random((400, 300)) < 0.15)
    x[:, 7] += 1e6
    if gaps:
        x[:, 100:190], x[5], x[[9, 300], [3, 250]] = np.nan, np.nan, np.nan
    if layout == "dense":
        return x, store("x.zarr", x, (400, 16))
    anndata.AnnData(sparse.csc_matrix(x)).write_h5ad("x.h5ad")
    return x, "x.h5ad"


@pytest.mark.parametrize("layout", ["dense", "csc"])
@pytest.mark.parametrize(
    "options",
    [{}, {"missing": "drop", "standardize": True}, {"missing": "mean", "columns": range(2, 280)}],
)
def test_the_same_outputs_as_by_rows(by_columns, layout, options):
    x, path = data(layout, gaps=bool(options))
    by_rows = jobs.run(path, "rows", n_components=4, whiten=True, **options)
    by_columns()
    result = jobs.run(path, "columns", n_components=4, whiten=True, **options)
    assert "block_columns" in jobs.project(path, "rows/model.npz", "s.zarr").plan
    for group, name in (("scores", "scores"), ("errors", "squared_error"), ("errors", "t2")):
        ours, theirs = (read(f"{folder}/{group}.zarr", name) for folder in ("columns", "rows"))
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9)
    assert (result.rows_skipped, result.flagged_rows) == (
        by_rows.rows_skipped,
        by_rows.flagged_rows,
    )
    for ours, theirs in zip(result.report["worst_rows"], by_rows.report["worst_rows"], strict=True):
        assert ours["row"] == theirs["row"]
        assert [each["feature"] for each in ours["features"]] == [
            each["feature"] for each in theirs["features"]
        ]
    assert jobs.run(path, "columns", n_components=4, whiten=True, **options).outputs == ()

    pca = IncrementalPCA(4, **options).fit(x)
    for method in (pca.transform, pca.reconstruction_error, pca.score_samples):
        np.testing.assert_allclose(method(path).compute(), method(x), rtol=1e-7, atol=1e-8)
    assert pca.score(path) == pytest.approx(pca.score(x))


def test_a_gap_is_refused_with_its_place(by_columns):
    x, _ = data("dense", gaps=False)
    jobs.fit(x, "model.npz", n_components=3, columns=range(10, 300))
    x[33, 222] = np.nan
    by_columns()
    with pytest.raises(InputError, match="x.zarr has NaN at row 33, feature 222"):
        jobs.project(store("x.zarr", x, (400, 16)), "model.npz", "s.zarr")


def test_appended_rows_are_added(by_columns):
    x, path = data("dense", gaps=False)
    jobs.fit(path, "model.npz", n_components=3)
    by_columns()
    jobs.project(path, "model.npz", "s.zarr")
    zarr.open_array(path).append(x[:50])
    assert jobs.project(path, "model.npz", "s.zarr").rows_scored == 50
    expected = streampca.load("model.npz").transform(np.vstack([x, x[:50]]))
    np.testing.assert_allclose(read("s.zarr", "scores"), expected, atol=1e-8)


def test_each_chunk_is_decoded_twice_under_a_tight_budget(tmp_path):
    x = np.random.default_rng(0).integers(0, 3, (2000, 40_000), np.int8)
    jobs.fit(x[:50], tmp_path / "model.npz", n_components=2)
    array, reads = counted(store(tmp_path / "x.zarr", x, (2000, 500), compressors=None))
    jobs.report(array, tmp_path / "model.npz", tmp_path / "out", memory="340MB")
    assert len(reads) == 2 * 80


def test_tiny_errors_of_sparse_rows(by_columns):
    random = np.random.default_rng(0)
    x = 1e4 * random.random((200, 3)) @ (random.random((3, 300)) < 0.05)
    x += 1e-4 * random.random(x.shape) * (x != 0)
    anndata.AnnData(sparse.csc_matrix(x)).write_h5ad("x.h5ad")
    pca = IncrementalPCA(3).fit(x)
    by_columns()
    errors = pca.reconstruction_error("x.h5ad").compute()
    np.testing.assert_allclose(errors, pca.reconstruction_error(x), rtol=1e-5)
