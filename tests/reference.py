"""The independent answer, a float64 SVD, and data to compare on."""

from types import SimpleNamespace

import numpy as np
import zarr
from zarr.storage import WrapperStore


def batch_pca(x, *, center=True, standardize=False, feature_weights=None, weights=None):
    x = np.asarray(x.toarray() if hasattr(x, "toarray") else x, dtype=np.float64)
    w = np.ones(len(x)) if weights is None else np.asarray(weights, dtype=np.float64)
    z = x - x[np.argmax(w)]  # Exact for a large offset, and for a constant column.
    offset = w @ z / w.sum()
    z -= offset
    z -= w @ z / w.sum()
    freedom = max(w.sum() - 1, 1) if weights is None else w.sum() - 1
    deviation = np.sqrt(w @ z**2 / freedom)
    scaling = np.ones(x.shape[1]) if feature_weights is None else np.array(feature_weights, float)
    if standardize:
        scaling /= np.where(deviation > 0, deviation, 1)
    z = (z if center else x) * scaling
    _, s, vt = np.linalg.svd(np.sqrt(w)[:, None] * z, full_matrices=False)
    mean = x[np.argmax(w)] + offset
    return SimpleNamespace(s=s, vt=vt, variances=s**2 / freedom, mean=mean, z=z, scaling=scaling)


def tolerance(dtype):
    dtype = np.dtype(dtype)
    coarse = dtype.itemsize <= (4 if dtype.kind == "f" else 2)
    return (1e-5, 1e-7) if coarse else (1e-8, 1e-13)


def assert_bound_holds(pca, reference):
    """`variance_error_` covers the true error, give or take the reference's own."""
    k, s = pca.n_components_, reference.s
    own = 2e-14 * s[0] * (2 * s[:k] + 2e-14 * s[0]) * reference.variances[0] / (s[0] ** 2 or 1)
    off = np.abs(pca.explained_variance_ - reference.variances[:k])
    assert (off <= pca.variance_error_ + own).all(), (off / (pca.variance_error_ + own)).max()


def assert_agrees(pca, reference, dtype=np.float64, features=slice(None)):
    """The documented promise: values, orthonormal components, and each where its gap allows."""
    (tol, floor), k, s = tolerance(dtype), pca.n_components_, reference.s
    slack = tol * s[:k] + floor * s[0]
    off = np.abs(pca.singular_values_ - s[:k])
    assert (off <= slack).all(), (off / slack).max()
    assert_bound_holds(pca, reference)
    components = pca.components_[:, features]
    np.testing.assert_allclose(components @ components.T, np.eye(k), atol=1e-9)
    reach = np.sqrt(tol) * s[:k] + floor * s[0] if pca.solver_ == "krylov" else slack
    for i in range(k):
        gap = np.abs(np.delete(s, i) - s[i]).min(initial=s[i])
        if gap > 100 * reach[i]:
            sign = np.sign(components[i] @ reference.vt[i])
            assert np.linalg.norm(components[i] - sign * reference.vt[i]) <= 2 * reach[i] / gap


def with_spectrum(rows, width, values, seed=0):
    """A matrix whose centred singular values are `values`."""
    random = np.random.default_rng(seed)
    left = random.standard_normal((rows, len(values)))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    return left * values @ np.linalg.qr(random.standard_normal((width, len(values))))[0].T


def sample(rows, width, seed=0, dtype=np.float64):
    """Some strong directions, noise and offsets. Every seed draws from the same population."""
    population, random = np.random.default_rng(1234), np.random.default_rng(seed)
    rank = min(width, 12)
    axes = np.linalg.qr(population.standard_normal((width, rank)))[0].T
    x = random.standard_normal((rows, rank)) * 10 / np.arange(1, rank + 1) @ axes
    x += 0.05 * random.standard_normal((rows, width)) + 5 * population.standard_normal(width)
    return x.astype(dtype)


def store(path, x, chunks=None, **settings):
    chunks = chunks or (max(len(x) // 7, 1), *x.shape[1:])
    zarr.create_array(str(path), data=x, chunks=chunks, overwrite=True, **settings)
    return str(path)


def read(group, name):
    return zarr.open_array(f"{group}/{name}", mode="r")[:]


class Counting(WrapperStore):
    """Notes every read of a chunk."""

    reads: list

    async def get(self, key, prototype, byte_range=None):
        if key.startswith("c/"):
            Counting.reads.append(key)
        return await self._store.get(key, prototype, byte_range)


def counted(path):
    """The array at `path`, and the list of the chunks that are read from it."""
    Counting.reads = []
    wrapped = Counting(zarr.storage.LocalStore(path, read_only=True))
    return zarr.open_array(wrapped, mode="r"), Counting.reads
