"""What an adapter for a format provides: an N-d array that can be read a box at a time."""

from __future__ import annotations

import hashlib
import io
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampca.core.blocks import Block
from streampca.core.options import listed
from streampca.errors import InputError
from streampca.location import Location, redact
from streampca.sources.axes import Coordinate
from streampca.sources.packing import Packing

Box = tuple[slice, ...]
#: The shape of a cell, and a value for each of the cells that cover an array.
Grid = tuple[tuple[int, ...], np.ndarray]

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")


@dataclass(kw_only=True, eq=False)
class Source:
    """An array with its labels. Which axes are rows is decided later, by `sample_axes`."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype  # As stored.
    # For each axis, a chunk's length or the positions where chunks meet. None: any box is cheap.
    chunks: tuple[int | np.ndarray, ...] | None = None
    chunk_bytes: int = 0  # What a read needs besides the block itself.
    dims: tuple[str, ...] | None = None
    packing: Packing | None = None
    density: float | None = None  # The share of values stored, if blocks are sparse.
    unusable: dict[int, str] = field(default_factory=dict)  # Columns that are not numbers.
    location: Location | None = None
    variable: str | None = None
    unwritten: str = "fill"
    resident: bool = False  # In memory, so that results are too.
    lazy: Any = None  # The Dask array, if that is what this is.

    def __repr__(self) -> str:
        return f"<Source {self.name}: {self.shape} {self.dtype}>"

    def read(self, box: Box) -> Block:
        raise NotImplementedError

    def coordinates(self, axes: Sequence[int]) -> dict[str, Coordinate]:
        """The labels that vary along these axes only. Those of the rows can be large."""
        return {}

    def stamps(self) -> Grid | None:
        """The shape of a stored object, and a grid of numbers that change when one is rewritten.

        An object that is absent has 0. None means that the source cannot tell.
        """
        if self.location is None:
            return None
        whole = stamp(sorted(self.location.listing().items()))
        return self.shape, np.full((1,) * len(self.shape), whole, np.uint64)

    def written(self, stamps: Grid) -> Grid:
        """The shape of a chunk, and a grid that is True where one is stored."""
        return stamps[0], stamps[1] > 0

    @property
    def identity(self) -> str | None:
        """The same for every way of naming this array."""
        if self.location is None:
            return None
        return self.location.identity + (f"/{self.variable}" if self.variable else "")

    def edges(self, axis: int) -> np.ndarray:
        """The positions along an axis where chunks meet, from 0 to its length."""
        step, length = 1 if self.chunks is None else self.chunks[axis], self.shape[axis]
        if isinstance(step, np.ndarray):
            return step
        enough = 2**12 if self.chunks is None else 2**22
        step *= 1 + length // step // enough
        return np.append(np.arange(0, length, step), length)


def is_zarr(location: Location) -> bool:
    return any((location / name).exists() for name in ZARR_METADATA)


def file_bytes(file: Any, start: int, size: int) -> memoryview:
    """Part of an open file. A large one is mapped, which spares a copy and its fresh pages.

    A mapping holds a file descriptor, so what is kept for long must be copied.
    """
    if size >= 2**20 and isinstance(getattr(file, "raw", None), io.FileIO):
        skip = start % mmap.ALLOCATIONGRANULARITY
        with suppress(OSError):  # Some mounts cannot map.
            span = {"length": skip + size, "offset": start - skip, "access": mmap.ACCESS_READ}
            return memoryview(mmap.mmap(file.fileno(), **span))[skip:]
    file.seek(start)
    return memoryview(file.read(size))


def distinct(ascending: np.ndarray) -> np.ndarray:
    """np.unique for sorted values, which is a hundred times faster for a million."""
    return ascending[np.append(True, ascending[1:] != ascending[:-1])]


def stamp(value: Any) -> int:
    """A non-zero 64-bit digest of a value's repr."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest()) | 1


class NoSuchVariable(InputError):
    """The array to use was not named, or is not there."""


def check_single(name: str, variable: str | None) -> None:
    """Refuse a `variable` for what holds only one array."""
    if variable is not None:
        raise NoSuchVariable(
            f"{name} is one array, so `variable={variable!r}` names nothing in it."
        )


def choose(name: str, plausible: Sequence[str], variable: str | None, present: bool) -> str:
    """The array to use from a container of several."""
    if variable is not None and present:
        return variable
    if variable is None and len(plausible) == 1:
        return plausible[0]
    if not plausible:
        raise InputError(f"{name} holds no array of numbers with two or more axes.")
    problem = "holds several arrays" if variable is None else f"has no array {variable!r}"
    raise NoSuchVariable(
        f"{name} {problem}. Choose one of {listed(plausible, 20)}, "
        f"as in `variable={plausible[0]!r}`."
    )


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn a library's failure to decode into a message that names the place.

    Failures of the system, such as a lost connection, are not bad input and pass through.
    """
    try:
        yield
    except (InputError, MemoryError, ConnectionError, TimeoutError):
        raise
    except Exception as error:
        if type(error).__module__.partition(".")[0] in ("botocore", "aiohttp", "aiobotocore"):
            raise
        reason = redact(str(error) or type(error).__name__).splitlines()[0][:300]
        raise InputError(
            f"{what} cannot be read ({reason}). If it is damaged, restore it or write it again."
        ) from error
