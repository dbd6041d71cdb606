"""Chunks taken straight from their files are what zarr reads, and damage never passes."""

import os
from pathlib import Path

import dask
import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, TransposeCodec, ZstdCodec

from streampca import IncrementalPCA, InputError, open_source
from streampca.core.threads import allowing
from streampca.sources.formats.zarr_source import as_stored
from streampca.sources.receipt import Receipt
from tests.reference import assert_agrees, batch_pca, sample, store


def random_array(path, random):
    def one_of(*choices):
        return choices[random.integers(len(choices))]

    ndim = random.integers(1, 4)
    shape, chunks = (random.integers(1, most, ndim).tolist() for most in (14, 6))
    dtype = one_of("?", "u1", "<i2", "<f2", "<f4", "<f8", ">f4", ">i8")
    if random.random() < 0.3:
        compressor = one_of(None, numcodecs.Zstd(), numcodecs.Blosc(), numcodecs.Zlib())
        settings = {"zarr_format": 2, "order": one_of("C", "F"), "compressors": compressor}
        settings["chunk_key_encoding"] = {"name": "v2", "separator": one_of(".", "/")}
    else:
        dtype = dtype.replace(">", "<")
        settings = {
            "filters": one_of(None, [TransposeCodec(order=random.permutation(ndim).tolist())]),
            "serializer": BytesCodec(endian=one_of("little", "big")),
            "compressors": one_of(None, ZstdCodec(checksum=True), BloscCodec(), GzipCodec()),
            "shards": one_of(None, (random.integers(1, 4, ndim) * chunks).tolist()),
        }
    array = zarr.create_array(
        path, shape=shape, chunks=chunks, dtype=dtype, fill_value=one_of(0, 1), **settings
    )
    written = random_box(shape, random) if random.random() < 0.5 else ...
    array[written] = random.integers(0, 100, shape).astype(dtype)[written]
    return zarr.open_array(path, mode="r")


def random_box(shape, random):
    return tuple(slice(*sorted(random.choice(n + 1, 2, replace=False).tolist())) for n in shape)


@pytest.mark.parametrize("seed", range(60))
def test_any_box_of_any_layout_is_what_zarr_reads(tmp_path, seed):
    array = random_array(tmp_path / "x", random := np.random.default_rng(seed))
    if seed % 2:  # Through the store's own interface.
        array = zarr.open_array(zarr.storage.WrapperStore(array.store), mode="r")
    source, unusual = as_stored(array), any(n in repr(array.metadata) for n in ("Gzip", "Zlib"))
    assert (source.reader.decoder.by_zarr is not None) == unusual
    boxes = [tuple(slice(0, n) for n in array.shape)]
    for box in boxes + [random_box(array.shape, random) for _ in range(6)]:
        np.testing.assert_array_equal(source.read(box, Receipt()), array[box])


@pytest.mark.parametrize("shards", [None, (1200, 300)])
@pytest.mark.parametrize("compressor", [None, ZstdCodec(), BloscCodec()])
def test_large_chunks_are_read_alike_on_threads(tmp_path, compressor, shards):
    x = sample(2000, 600)
    array = zarr.create_array(
        tmp_path / "x", data=x, chunks=(600, 300), shards=shards, compressors=compressor
    )
    with allowing(3):
        values = as_stored(array).read(np.s_[5:2000, 0:600], Receipt())
    np.testing.assert_array_equal(values, x[5:])


@pytest.mark.parametrize("damage", ["cut", "emptied", "of a smaller array"])
@pytest.mark.parametrize("shards", [None, (200, 8)])
@pytest.mark.parametrize("compressor", [None, ZstdCodec(), BloscCodec()])
def test_a_damaged_chunk_is_named(tmp_path, compressor, shards, damage):
    def stored(name, width):
        settings = {"shards": shards and (200, width), "compressors": compressor}
        zarr.create_array(tmp_path / name, data=sample(400, width), chunks=(100, width), **settings)
        return Path(tmp_path, name, "c/1/0")

    file, other = stored("x", 8), stored("y", 7)
    contents = {"cut": file.read_bytes()[:-64], "emptied": b""}
    file.write_bytes(contents.get(damage, other.read_bytes()))
    with pytest.raises(InputError, match="Chunk c/1/0 of"):
        IncrementalPCA().fit(tmp_path / "x")


def test_a_dask_array_is_bypassed_only_if_it_does_nothing_but_read(tmp_path):
    x = sample(500, 6)
    lazy = da.from_zarr(store(tmp_path / "x", x, (100, 6)))
    assert open_source(lazy).lazy is None
    edited = lazy.copy()
    edited[:100] = 0
    cases = [(lazy, x), (2 * lazy, 2 * x), (lazy[:300], x[:300]), (edited, edited.compute())]
    for given, values in [*cases, (lazy.persist(), x)]:
        assert_agrees(IncrementalPCA().fit(given), batch_pca(values))


@pytest.mark.parametrize("kind", ["zarr", "npy", "small npy files"])
def test_files_are_not_held_open(tmp_path, kind):
    resource = pytest.importorskip("resource")
    x = np.tile(np.clip(10 * sample(1024, 2048) + 128, 0, 255).astype("u1"), (40, 1))
    if kind == "zarr":
        path = store(tmp_path / "x", x, (1024, 2048), compressors=None)
    elif kind == "npy":
        np.save(path := tmp_path / "x.npy", x)
    else:
        path, x = tmp_path / "*.npy", x[:600, :20]
        for i, rows in enumerate(np.split(x, 60)):
            np.save(tmp_path / f"{i}.npy", rows)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 12, limits[1]))
    try:
        with dask.config.set(num_workers=2):
            assert IncrementalPCA(2, solver="krylov").fit(path).n_samples_seen_ == len(x)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_an_uncompressed_sparse_store_may_have_unsorted_indices(tmp_path):
    x = sample(50, 4)
    attributes = {"encoding-type": "csr_matrix", "shape": x.shape}
    group = zarr.create_group(tmp_path / "x", attributes=attributes)
    parts = {"data": x[:, ::-1].ravel(), "indices": np.tile([3, 2, 1, 0], 50)}
    for name, values in (parts | {"indptr": np.arange(0, 201, 4)}).items():
        group.create_array(name, data=values, chunks=values.shape, compressors=None)
    assert_agrees(IncrementalPCA().fit(tmp_path / "x"), batch_pca(x))


@pytest.mark.parametrize("index_location", ["start", "end"])
@pytest.mark.parametrize("where", ["folder", "memory"])
def test_unwritten_chunks_within_a_shard_are_not_taken_for_data(tmp_path, where, index_location):
    x, shards = sample(1000, 6), {"shape": (800, 6), "index_location": index_location}
    target = tmp_path / "x" if where == "folder" else {}
    array = zarr.create_array(target, shape=(1550, 6), dtype="f8", chunks=(100, 3), shards=shards)
    array[:1000] = x
    with pytest.raises(InputError, match="no chunk stored for rows 1,000 to 1,549"):
        IncrementalPCA().fit(array)
    assert_agrees(IncrementalPCA().fit(open_source(array, unwritten="skip")), batch_pca(x))
