"""Arrays that Python already holds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.blocks import Block
from streampca.core.devices import HOST, Device, device_of, dtype_of, is_tensor, namespace, to_host
from streampca.errors import InputError
from streampca.sources.base import Box, Source
from streampca.sources.packing import Packing


@dataclass(kw_only=True, eq=False, repr=False)
class ArraySource(Source):
    """Anything that slices like a NumPy array."""

    array: Any

    def values(self, box: Box) -> Block:
        if self.lazy is not None:  # This is one task among others, so it takes no more threads.
            return as_block(self.lazy[box].compute(num_workers=1))
        whole = all(span.stop - span.start == n for span, n in zip(box, self.shape, strict=True))
        return as_block(self.array if whole and self.resident else self.array[box])


def as_block(values: Any) -> Block:
    """A plain array with NaN where it was masked, or canonical CSR. The input is not changed."""
    if type(values) is np.ndarray:
        return values
    if is_tensor(values):
        if _working_device(values) == HOST:
            return to_host(values)
        return values.float() if "float8" in str(values.dtype) else values  # Few kernels take it.
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    if not hasattr(values, "tocsr"):
        return np.asarray(values)
    from scipy.sparse import csr_array

    block = csr_array(values.tocsr())
    if not block.has_canonical_format:
        block = block.copy()
        block.sum_duplicates()
    return block


def _working_device(tensor: Any) -> Device:
    """NumPy can work in the memory of a tensor that is on the CPU, and in float32."""
    return HOST if str(tensor.device) == "cpu" else device_of(tensor)


def _from_tensor(tensor: Any, name: str, **labels: Any) -> ArraySource:
    if str(getattr(tensor, "layout", "torch.strided")) != "torch.strided" or getattr(
        tensor, "is_nested", False
    ):
        raise InputError(
            f"{name} is a sparse or nested tensor. Give a dense one, with any padding masked by "
            "`sample_weight`, or a SciPy sparse array."
        )
    if getattr(tensor, "is_quantized", False):
        raise InputError(f"{name} is a quantized tensor. Give its `dequantize()`.")
    if str(tensor.device) == "meta":
        raise InputError(f"{name} is on the meta device, and has no values. Give a real tensor.")
    if getattr(tensor.device, "id", 0):
        raise InputError(
            f"{name} is on {tensor.device}. With CuPy, use GPU 0, and choose it with "
            "CUDA_VISIBLE_DEVICES."
        )
    tensor = tensor.detach() if hasattr(tensor, "detach") else tensor
    labels |= {"resident": True, "device": _working_device(tensor), "dtype": dtype_of(tensor)}
    return ArraySource(name=name, array=tensor, shape=tuple(tensor.shape), **labels)


def check_codes(source: Source, codes: tuple[float, ...]) -> None:
    """bfloat16 rounds a code such as -9999, and once read as float32 it would pass for a value."""
    tensor: Any = getattr(source, "array", None)
    if not str(getattr(tensor, "dtype", "")).startswith(("torch.bfloat16", "torch.float8")):
        return
    for code in codes:
        stored = tensor.new_tensor(code).item()
        if math.isfinite(stored) and stored not in codes:
            raise InputError(
                f"{source.name} is {tensor.dtype}, which stores the code {code:g} as {stored!r}. "
                f"Add that to `missing_values`, or mark the gaps with NaN."
            )


def from_array(array: Any, name: str = "X", **labels: Any) -> ArraySource:
    """A NumPy, SciPy, Dask or lazily loaded array, a tensor, or nested lists."""
    if is_tensor(array):
        return _from_tensor(array, name, **labels)
    if isinstance(array, list | tuple) and array and is_tensor(array[0]):
        if not all(is_tensor(row) and row.shape == array[0].shape for row in array):
            raise InputError(f"The rows of {name} differ in shape or type. Give one tensor.")
        return _from_tensor(namespace(array[0]).stack(array), name, **labels)
    if hasattr(array, "dask") and hasattr(array, "_meta"):
        return _from_dask(array, name, **labels)
    if hasattr(array, "tocsr"):
        array = array.tocsr()
        counts = np.diff(array.indptr[:: max(array.shape[0] // 64, 1)], append=array.nnz)
        fullest = counts.max() / max(array.shape[0] // 64, 1) / max(array.shape[-1], 1)
        labels |= {"density": float(fullest), "resident": True}
    elif hasattr(array, "attrs") and hasattr(array, "shape") and hasattr(array, "dtype"):
        chunks = labels.setdefault("chunks", getattr(array, "chunks", None))
        labels["chunk_bytes"] = 2 * math.prod(chunks or (0,)) * array.dtype.itemsize
        labels.setdefault("packing", Packing.of(array.attrs, array.dtype))
    else:
        array, labels["resident"] = _numbers(array, name), True
    dtype = as_block(array[:0]).dtype if isinstance(array, np.ma.MaskedArray) else array.dtype
    return ArraySource(name=name, array=array, shape=tuple(array.shape), dtype=dtype, **labels)


def _numbers(array: Any, name: str) -> np.ndarray:
    try:
        if isinstance(array, list | tuple) and any(map(np.ma.isMaskedArray, array)):
            array = np.ma.stack(array)
        array = array if isinstance(array, np.ndarray) else np.asarray(array)
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    except ValueError as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from error


def _from_dask(array: Any, name: str, **labels: Any) -> ArraySource:
    if np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    meta = as_block(array._meta)
    # Only a sparse array's first chunk can tell how much memory the others will need.
    first = as_block(array.blocks[(0,) * array.ndim].compute()) if hasattr(meta, "nnz") else None
    values = math.prod(array.chunksize) if first is None else 2 * first.nnz
    return ArraySource(
        name=name,
        array=None,
        lazy=array,
        device=device_of(meta),
        shape=tuple(array.shape),
        dtype=dtype_of(meta),
        chunks=tuple(np.unique(np.cumsum((0, *sizes))) for sizes in array.chunks),
        chunk_bytes=2 * values * meta.dtype.itemsize,
        density=None if first is None else first.nnz / max(math.prod(first.shape), 1),
        **labels,
    )
