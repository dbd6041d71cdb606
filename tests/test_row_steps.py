"""`preprocess`, `missing_values`, `exclude`, and masks and weights by name."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

import streampca
from streampca import IncrementalPCA, InputError
from streampca.core.kernels import sparse_loops
from tests.reference import assert_agrees, batch_pca, read, sample, store

STEPS = ["total:1e4", "log1p"]


def counts(rows=300, genes=40, seed=0):
    random = np.random.default_rng(seed)
    rates = np.exp(random.normal(size=(rows, 3)) @ random.normal(size=(3, genes)) / 2 - 2)
    x = random.poisson(rates).astype(float)
    x[7] = 0
    return x


def normalised(x, total=1e4):
    sums = x.sum(axis=1, keepdims=True)
    return x * total / np.where(sums > 0, sums, 1)


def cells(x):
    genes = pd.DataFrame(index=[f"g{i}" for i in range(x.shape[1])])
    genes["variable"], genes["mt"] = np.arange(len(genes)) % 2 == 0, np.arange(len(genes)) < 4
    genes["length"] = 1.0 + np.arange(len(genes)) % 3
    about = pd.DataFrame(index=[f"c{i}" for i in range(len(x))])
    about["batch"], about["w"] = (
        pd.Categorical(["a", "b"] * (len(x) // 2)),
        1 + np.arange(len(x)) % 3,
    )
    return anndata.AnnData(sparse.csr_matrix(x), about, genes)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array, lambda x: x.astype(np.int16)])
@pytest.mark.parametrize(
    "steps, by_hand",
    [
        (STEPS, lambda x: np.log1p(normalised(x))),
        (["sqrt", "l2"], lambda x: np.sqrt(normalised(x, 1))),
        (["log1p"], np.log1p),
    ],
)
def test_steps_see_whole_rows_and_apply_to_new_data(kind, steps, by_hand):
    x, new, columns = counts(), counts(seed=1), np.arange(3, 30)
    given = kind(x)
    pca = IncrementalPCA(4, preprocess=steps, columns=columns).fit(given)
    reference = batch_pca(by_hand(x)[:, columns])
    if given.dtype == np.float64:  # Otherwise the steps themselves round, in float32.
        assert_agrees(pca, reference, features=columns)
    np.testing.assert_allclose(pca.explained_variance_, reference.variances[:4], rtol=1e-5)
    expected = (by_hand(new)[:, columns] - reference.mean) @ pca.components_[:, columns].T
    np.testing.assert_allclose(pca.transform(kind(new)), expected, atol=1e-4)
    assert (sparse.csr_array(given) != sparse.csr_array(x)).nnz == 0

    stream = IncrementalPCA(4, preprocess=steps, columns=columns)
    for start in range(0, 300, 70):
        stream.partial_fit(kind(x[start : start + 70]))
    np.testing.assert_allclose(stream.components_, pca.components_, atol=1e-4)


def test_wide_data_in_column_chunks_is_preprocessed_by_rows(cli):
    x = counts(60, 900)
    cli(
        "run",
        store("x.zarr", x, (60, 50)),
        "--out",
        "out",
        "-k",
        3,
        "--preprocess",
        "total:1e4,log1p",
    )
    pca = streampca.load("out/model.npz")
    assert_agrees(pca, batch_pca(np.log1p(normalised(x))))
    np.testing.assert_allclose(read("out/scores.zarr", "scores"), pca.transform(x), atol=1e-9)


def test_reconstructions_are_in_the_preprocessed_space_and_say_so():
    x = xr.DataArray(counts(), dims=("cell", "gene"), attrs={"units": "counts"})
    pca = IncrementalPCA(preprocess=STEPS).fit(x)
    back = pca.inverse_transform(pca.transform(x))
    np.testing.assert_allclose(back, np.log1p(normalised(x.values)), atol=1e-9)
    assert back.attrs == {"preprocess": "total:10000,log1p"}


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_raw_counts_become_a_result_for_scanpy(cli, suffix):
    x = counts()
    adata, path = cells(x), f"raw.{suffix}"
    getattr(adata, f"write_{suffix}")(path)
    flags = ["--preprocess", "total:1e4,log1p", "--columns", "variable", "--exclude", "mt,g10"]
    flags += ["--index", "batch", "--sample-weight", "w", "--feature-weights", "length"]
    cli("run", path, "--out", "out", "-k", 3, *flags)
    assert cli("run", path, "--out", "out", "-k", 3, *flags).outputs == []

    used = np.setdiff1d(np.arange(4, 40, 2), [10])
    weights = {"weights": adata.obs["w"], "feature_weights": adata.var["length"].iloc[used]}
    pca = streampca.load("out/model.npz")
    assert_agrees(pca, batch_pca(np.log1p(normalised(x))[:, used], **weights), features=used)
    assert list(xr.open_zarr("out/scores.zarr").batch.values) == list(adata.obs["batch"])

    some = adata[::-3, ::-2].copy()
    pca.to_anndata(some, "out/scores.zarr")
    pca.to_anndata(adata)
    np.testing.assert_allclose(some.obsm["X_pca"], adata.obsm["X_pca"][::-3], atol=1e-9)
    np.testing.assert_array_equal(some.varm["PCs"], pca.components_.T[::-2])
    np.testing.assert_array_equal(adata.uns["pca"]["variance"], pca.explained_variance_)


def test_a_mask_by_name_outlasts_set_params():
    adata = cells(counts())
    pca = IncrementalPCA(2, columns="variable", exclude="mt").fit(adata[:200])
    pca.set_params(n_components=3).partial_fit(adata[200:])
    used = np.arange(4, 40, 2)
    assert_agrees(pca, batch_pca(adata.X[:, used]), features=used)


def test_a_total_needs_the_features_that_are_not_in_use():
    frame = pd.DataFrame(counts(), columns=[f"g{i}" for i in range(40)]).assign(name="cell")
    pca = IncrementalPCA(2, preprocess=STEPS, exclude=["name", "g0"]).fit(frame)
    assert_agrees(pca, batch_pca(np.log1p(normalised(counts()))[:, 1:]), features=slice(1, 40))
    with pytest.raises(InputError, match="lacks 'g0'"):
        pca.transform(frame.drop(columns="g0"))


def test_weights_go_by_column_name():
    x = sample(100, 3)
    pca = IncrementalPCA(2, feature_weights={"c": 3}).fit(pd.DataFrame(x, columns=list("abc")))
    assert_agrees(pca, batch_pca(x, feature_weights=[1, 1, 3]))


@pytest.mark.parametrize("dtype, code", [("i1", -1), ("f2", -9999), ("f4", -999.9), ("f8", 1e20)])
def test_a_code_is_the_same_as_nan(cli, dtype, code):
    x = counts().astype(dtype)
    x[::9, 3] = code
    np.save("x.npy", x)
    result = cli(
        "run", "x.npy", "--out", "out", "-k", 2, f"--missing-values={code}", "--missing", "drop"
    )
    assert result.rows_skipped == len(x[::9])
    assert_agrees(streampca.load("out/model.npz"), batch_pca(np.delete(x, np.s_[::9], 0)), dtype)
    assert (
        "row 0, feature 3"
        in cli("fit", "x.npy", "--model", "m.npz", f"--missing-values={code}", code=2).err
    )


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("step", ["log1p", "sqrt"])
def test_a_negative_value_is_refused_with_its_place(kind, step):
    x = counts()
    pca = IncrementalPCA(2, preprocess=[step], exclude=[0]).fit(kind(x))
    x[123, 5] = -0.5
    for method in (pca.transform, pca.partial_fit, pca.fit):
        with pytest.raises(InputError, match=f"-0.5, at row 123, feature 5.*{step}"):
            method(kind(x))


@pytest.mark.parametrize(
    "options, words",
    [
        ({"preprocess": ["log"]}, "unknown step 'log'"),
        ({"preprocess": ["total:0"]}, "unknown step"),
        ({"missing_values": "NA"}, "give a number"),
        ({"exclude": ["nope"]}, "`exclude` names 'nope'"),
        ({"exclude": range(40)}, "leaves no features"),
        ({"columns": "length"}, "no such feature or mask"),
        ({"feature_weights": "nope"}, "not a file, nor"),
        ({"missing_values": 0}, "sparse"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        IncrementalPCA(2, **options).fit(cells(counts()))


def test_models_with_other_steps_do_not_merge():
    first, second = (IncrementalPCA(2, preprocess=[s]).fit(counts()) for s in ("sqrt", "log1p"))
    with pytest.raises(InputError, match="preprocess"):
        first.merge(second)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sparse_loops_on_rows_are_the_same_as_dense(monkeypatch, compiled, dtype):
    monkeypatch.setattr(sparse_loops, "_WORTH_COMPILING", 0 if compiled else np.inf)
    x = counts().astype(dtype)
    x[3, 5], x[-1] = np.nan, 0
    block = sparse.csr_array(x)
    for power in (1, 2):
        np.testing.assert_array_equal(sparse_loops.row_sums(block, power), np.nansum(x**power, 1))
    for columns in ([], [0], [2, 5, 39], range(40), [5, 2], [2, 2]):
        taken = sparse_loops.take_columns(block, np.array(columns, int))
        np.testing.assert_array_equal(taken.toarray(), x[:, columns])
    factors = np.linspace(0.5, 2, len(x))
    sparse_loops.scale_rows(block, factors)
    np.testing.assert_array_equal(block.toarray(), (x * factors[:, None]).astype(dtype))
