"""Whatever the dtype, chunking, order or worker count, the result is the batch one."""

from collections import Counter
from functools import reduce

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

from streampca import IncrementalPCA, jobs
from streampca.core.kernels.numpy_tiles import tiles
from tests.reference import assert_agrees, batch_pca, counted, read, sample, store

DTYPES = ["bool", "u1", "i1", "u2", ">i2", "i4", "u8", "f2", "f4", ">f4", "f8"]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_real_dtype(tmp_path, small_blocks, dtype, version):
    x = sample(700, 9)
    x = (x > x.mean(axis=0) if dtype == "bool" else 60 + 2 * x).astype(dtype)
    pca = IncrementalPCA().fit(store(tmp_path / "x", x, zarr_format=version))
    assert_agrees(pca, batch_pca(x), dtype)


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (10, 30)},
        {"chunks": (1003, 30)},
        {"chunks": (5000, 64)},
        {"chunks": (128, 7)},
        {"chunks": (1003, 1)},
        {"chunks": (50, 10), "shards": (200, 30)},
        {"chunks": (300, 16), "zarr_format": 2, "order": "F"},
        {"chunks": (300, 30), "compressors": None},
    ],
    ids=str,
)
def test_every_chunk_grid(tmp_path, small_blocks, layout):
    x = sample(1003, 30)
    x[:, -1] *= 100
    path = store(tmp_path / "x", x, **layout)
    pca, reference = IncrementalPCA(5).fit(path), batch_pca(x)
    assert_agrees(pca, reference)
    np.testing.assert_allclose(pca.transform(path), reference.z @ pca.components_.T, atol=1e-9)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("offset", [0, 1e3, 1e5])
@pytest.mark.slow(cases=3)
def test_float32_products_keep_the_tolerance(tmp_path, offset, version):
    x = (sample(70_000, 64) + offset).astype(np.float32)
    path = store(tmp_path / "x", x, (5000, 64), zarr_format=version)
    pca = IncrementalPCA(4).fit(path)
    assert pca._fit.summary.precision == "float32"
    assert_agrees(pca, reference := batch_pca(x), np.float32)
    scores = reference.z @ pca.components_.T
    np.testing.assert_allclose(pca.transform(path), scores, atol=1e-4)
    errors = ((reference.z - scores @ pca.components_) ** 2).sum(axis=1)
    np.testing.assert_allclose(pca.reconstruction_error(x), errors, rtol=1e-4)
    assert pca.partial_fit(x[:1000]).solver_ == "covariance"
    assert_agrees(pca, batch_pca(np.vstack([x, x[:1000]])), np.float32)


@st.composite
def split_matrices(draw):
    rows, width = draw(st.integers(2, 90)), draw(st.integers(1, 14))
    x = sample(rows, width, draw(st.integers(0, 99))) + draw(st.sampled_from([0, 1e4, 1e8]))
    x = x.astype(draw(st.sampled_from(["f4", "f8"])))
    return x, np.split(x, sorted(draw(st.lists(st.integers(0, rows), max_size=6))))


@given(split_matrices(), st.sampled_from(["auto", "svd"]))
def test_any_batching_gives_the_batch_result(case, solver):
    x, batches = case
    pca = IncrementalPCA(solver=solver)
    for batch in batches:
        pca.partial_fit(batch)
    assert_agrees(pca, batch_pca(x), x.dtype)
    assert_agrees(IncrementalPCA(solver=solver).fit(iter(batches)), batch_pca(x), x.dtype)


@given(split_matrices(), st.randoms())
def test_any_merge_order_gives_the_batch_result(case, random):
    x, batches = case
    parts = [IncrementalPCA().partial_fit(batch) for batch in batches]
    while len(parts) > 1:
        random.shuffle(parts)
        parts.append(parts.pop().merge(parts.pop()))
    assert_agrees(parts[0], batch_pca(x), x.dtype)


def test_every_kind_of_array(tmp_path, small_blocks):
    x = sample(900, 12)
    np.save(tmp_path / "x.npy", x)
    lazy = da.from_array(x, (100, 5))
    opened = zarr.open_array(store(tmp_path / "x", x))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for data in (x, np.asfortranarray(x), x.tolist(), mapped, opened, lazy, np.split(x, 3)):
        pca = IncrementalPCA(3).fit(data)
        assert_agrees(pca, batch_pca(x))
        scores = pca.transform(data)
        assert isinstance(scores, da.Array if data is opened or data is lazy else np.ndarray)
        np.testing.assert_allclose(scores, (x - x.mean(0)) @ pca.components_.T, atol=1e-10)
        np.testing.assert_allclose(
            pca.inverse_transform(scores), pca.inverse_transform(pca.transform(x)), atol=1e-10
        )


def test_the_arc_to_its_published_digits():
    random = np.random.RandomState(42)
    angle = 1.5 * np.pi * random.rand(60) - 0.5
    x = np.cos(angle) + np.sin(angle) / 2 + 0.05 * random.randn(60)
    y = 0.7 * np.sin(angle) + 0.05 * random.randn(60)
    arc = np.column_stack([x, y, 0.1 * x + 0.3 * y + 0.1 * random.randn(60)])
    pca = reduce(IncrementalPCA.partial_fit, np.split(arc, 10), IncrementalPCA(2))
    axes = [[0.95250178, 0.24902446, 0.17529172], [-0.29267159, 0.9076305, 0.30091563]]
    np.testing.assert_allclose(pca.mean_, [0.15681044, 0.17698876, 0.0862971], atol=5e-9)
    np.testing.assert_allclose(pca.components_, axes, atol=5e-9)
    np.testing.assert_allclose(np.abs(pca.transform(arc)[0]), [0.690074, 0.36150744], atol=5e-9)
    assert pca.reconstruction_error(arc).mean() == pytest.approx(0.009421417196957218, rel=1e-13)


def test_the_cross_to_its_published_digits():
    pca = IncrementalPCA().fit([(i, i) for i in range(11)] + [(i, 6 - i) for i in range(7)])
    np.testing.assert_allclose(pca.explained_variance_, [14.95424837, 3.29411765], atol=5e-9)
    np.testing.assert_allclose(pca.components_ * np.sqrt(2), [[1, 1], [1, -1]], atol=1e-12)


@pytest.mark.parametrize("rows", [2_003, 70_003])
def test_each_pass_reads_each_chunk_once(tmp_path, rows):
    array, reads = counted(store(tmp_path / "x", sample(rows, 64, dtype="f4"), (rows // 9, 32)))
    pca = IncrementalPCA(4).fit(array)
    assert len(reads) == len(set(reads)) == array.nchunks
    reads.clear()
    scores = pca.transform(array)
    assert not reads
    scores.compute()
    assert len(reads) == len(set(reads)) == array.nchunks
    reads.clear()
    jobs.run(array, tmp_path / "out", n_components=4)
    assert list(Counter(reads).values()) == [2] * array.nchunks


def test_a_dask_array_is_computed_once_and_transformed_lazily():
    calls = []
    x = da.from_array(sample(70_000, 64, dtype="f4"), (10_000, 64))
    x = x.map_blocks(lambda block: calls.append(1) or block, meta=x._meta)
    scores = IncrementalPCA(3).fit(x).transform(x)
    assert len(calls) == 7
    assert scores.compute().shape == (70_000, 3)


@pytest.mark.parametrize("chunks", [(3000, 64), (80_000, 64), (80_000, 8)])
@pytest.mark.slow(cases=1)
def test_the_same_bits_with_any_number_of_workers(tmp_path, chunks):
    path = store(tmp_path / "x", sample(80_000, 64, dtype="f4"), chunks)
    results = [jobs.run(path, tmp_path / f"{n}", n_components=5, workers=n) for n in (1, 2, 4)]
    assert [result.plan["workers"] for result in results] == [1, 2, 4]
    assert len({result.model_id for result in results}) == 1
    assert len({read(tmp_path / f"{n}/scores.zarr", "scores").tobytes() for n in (1, 2, 4)}) == 1
    assert len({result.mean_error for result in results}) == 1
    with dask.config.set(scheduler="synchronous"):
        assert IncrementalPCA(5).fit(path)._fit.model.id == results[0].model_id


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("shape", "dtype", "offset", "k"),
    [
        ((600, 8000), "f4", 0, 1),
        ((600, 8000), "f2", 0, 5),
        ((600, 8000), "f8", 1e7, 5),
        ((70_000, 70), "f4", 0, 5),
        ((70_000, 70), "f4", 1e4, 5),
    ],
)
@pytest.mark.slow(cases=5)
def test_a_large_block_is_scored_as_a_whole_would_be(tmp_path, shape, dtype, offset, k, order):
    """It is cut into pieces for threads, and wide rows into strips."""
    x = np.asarray(sample(*shape) + offset, dtype, order=order)
    x[-9] = np.nan
    pca = IncrementalPCA(k, feature_weights=np.linspace(1, 2, shape[1])).fit(x[:300])
    z = (x - pca.mean_) * pca.feature_weights
    fitted = (scores := z @ pca.components_.T) @ pca.components_
    within = 1e-11 if dtype == "f8" else 2e-5
    for data in (x, store(tmp_path / "x", x, shape, zarr_format=2, order=order, compressors=None)):
        found = np.asarray(pca.transform(data))
        np.testing.assert_allclose(found, scores, 0, within * np.nanstd(scores))
        errors = pca.reconstruction_error(data)
        np.testing.assert_allclose(errors, np.square(z - fitted).sum(axis=1), 10 * within)
    restored = fitted / pca.feature_weights + pca.mean_
    np.testing.assert_allclose(pca.inverse_transform(found), restored, within, within)


def test_every_float16_is_widened_exactly():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 64)
    for block in (x, x.T, x[::2, ::2]):
        [(_, tile)] = tiles(block, None, np.float32, len(block))
        np.testing.assert_array_equal(tile, block.astype(np.float32))


def test_blas_is_limited_inside_the_work_and_restored_after():
    def threads():
        return [lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"]

    inside, before = [], threads()
    x = da.from_array(sample(400, 5), (100, 5))
    IncrementalPCA().fit(x.map_blocks(lambda b: inside.extend(threads()) or b, meta=x._meta))
    assert set(inside) == {1}
    assert threads() == before
