"""Which of a Zarr array's chunks are stored, and whether they have changed."""

from __future__ import annotations

import asyncio
import math
import re
import zipfile
from itertools import islice
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import ZipStore

from streampca.sources.base import Grid, stamp
from streampca.sources.zarr_files import ABSENT

_REQUESTS_AT_ONCE = 64


def keys(array: zarr.Array) -> dict[str, str]:
    """The listing of a store that is not a folder. Only a zip file can mark its entries."""
    prefix = f"{array.path}/" if array.path else ""

    async def unmarked() -> dict[str, str]:
        return {key: "" async for key in array.store.list_prefix(prefix)}

    if isinstance(array.store, ZipStore):
        with zipfile.ZipFile(array.store.path) as archive:
            marks = {entry.filename: str(entry.CRC) for entry in archive.infolist()}
    else:
        marks = sync(unmarked())
    return {key[len(prefix) :]: mark for key, mark in marks.items() if key.startswith(prefix)}


def stamps(array: zarr.Array, listing: dict[str, str], packing: Any) -> Grid:
    """A stamp for each chunk, or each shard, in the listing; 0 for the others."""
    stored = array.shards or array.chunks
    grid = np.zeros(_counts(array.shape, stored), np.uint64)
    # Whatever else decides the values is stamped into each chunk.
    meaning = stamp((str(array.dtype), stored, str(array.fill_value), packing))
    pattern = re.escape(array.metadata.encode_chunk_key((0,) * array.ndim))
    is_chunk = re.compile(pattern.replace("0", r"(\d+)")).fullmatch
    for key, mark in listing.items():
        if match := is_chunk(key):
            index = tuple(map(int, match.groups()))
            if all(map(int.__lt__, index, grid.shape)):
                grid[index] = stamp((meaning, key, mark))
    return stored, grid


def within_shards(array: Any, stored: np.ndarray) -> np.ndarray:
    """True for each chunk that the index of its shard lists. `stored` says which shards exist."""
    per_shard = _counts(array.shards, array.chunks)
    codec, size = array.metadata.codecs[0].to_dict()["configuration"], 16 * math.prod(per_shard)
    length = size + 4 * any(each["name"] == "crc32c" for each in codec["index_codecs"])
    at_end = codec["index_location"] == "end"
    request = SuffixByteRequest(length) if at_end else RangeByteRequest(0, length)
    written = np.zeros(np.multiply(stored.shape, per_shard), bool)

    async def look(shard: list[int]) -> None:
        place = array.store_path / array.metadata.encode_chunk_key(tuple(shard))
        index = await place.get(default_buffer_prototype(), request)
        box = tuple(slice(i * n, (i + 1) * n) for i, n in zip(shard, per_shard, strict=True))
        written[box] = True  # If the shard is damaged, reading it will say so.
        if index is not None and len(index) == length:
            starts = np.frombuffer(index.to_bytes()[:size], np.uint64)[::2]
            written[box] = starts.reshape(per_shard) != ABSENT

    async def look_at_all() -> None:
        shards = iter(np.argwhere(stored).tolist())
        while batch := list(islice(shards, _REQUESTS_AT_ONCE)):
            await asyncio.gather(*map(look, batch))

    sync(look_at_all())
    return written[tuple(map(slice, _counts(array.shape, array.chunks)))]


def _counts(shape: tuple[int, ...], cell: tuple[int, ...]) -> list[int]:
    return [-(-length // size) for length, size in zip(shape, cell, strict=True)]
