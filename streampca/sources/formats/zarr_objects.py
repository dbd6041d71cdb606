"""The stored objects of a Zarr array, chunks or shards: listing them, and fetching their bytes.

Nothing here decodes, so a failure here is never a sign of damage. A zip file is the exception.
"""

from __future__ import annotations

import asyncio
import os
import zipfile
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.buffer import cpu, default_buffer_prototype
from zarr.storage import MemoryStore, ZipStore

from streampca import transfers
from streampca.location import Location, Reply, Version
from streampca.sources.base import file_bytes
from streampca.sources.failures import reading
from streampca.sources.receipt import changed
from streampca.transfers import Request, Span

#: An object's key, the bytes wanted of it, and its size if that is known.
Wanted = tuple[str, Span, int]

# Each open one holds a descriptor and its table of contents, which is slow to read again.
_OPEN_ZIP_FILES = 4


class Objects(Protocol):
    def listing(self, splits: Sequence[str]) -> Iterator[tuple[str, Version]] | None:
        """None if the store cannot be listed. `splits` are as in `Location.versions`."""

    def fetch(self, requests: Sequence[Wanted], with_tags: bool) -> Iterator[Reply]:
        """`with_tags` asks for full versions, as of the end of each read, at a request more."""


class _Empty(MemoryStore):
    """A store that notes the event loop on which zarr calls it."""

    async def get(self, *_: Any, **__: Any) -> None:  # type: ignore[override]
        self.loop = asyncio.get_running_loop()


@lru_cache(maxsize=1)
def _loop_of_zarr(process: int) -> asyncio.AbstractEventLoop:
    store = _Empty(read_only=True)
    with suppress(FileNotFoundError):
        zarr.open_array(store, mode="r", zarr_format=3)
    return store.loop


def _run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """On zarr's own event loop, to which the connections of its stores are tied."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop_of_zarr(os.getpid())).result()


def _span(wanted: Span, size: int) -> tuple[int, int]:
    start, length = wanted or (0, size)
    start = max(size + start, 0) if start < 0 else start
    return start, max(min(length, size - start), 0)


@dataclass(frozen=True)
class Folder:
    """Files on a local disk, read without zarr's event loop."""

    location: Location

    def listing(self, splits: Sequence[str]) -> Iterator[tuple[str, Version]]:
        return self.location.versions()

    def fetch(self, requests: Sequence[Wanted], with_tags: bool) -> Iterator[Reply]:
        for key, wanted, _ in requests:
            try:
                with open(f"{self.location.url}/{key}", "rb", buffering=0) as file:
                    status = os.fstat(file.fileno())
                    data = file_bytes(file, *_span(wanted, status.st_size))
                    if with_tags:  # Once more, so that a write in the middle of the read shows.
                        status = os.fstat(file.fileno())
                reply = data, Version.of_status(status)
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                reply = None
            yield reply


@dataclass(frozen=True)
class Store:
    """Any store of zarr's."""

    store_path: Any
    location: Location | None  # Where it is, if that is known.

    def listing(self, splits: Sequence[str]) -> Iterator[tuple[str, Version]] | None:
        store, path = self.store_path.store, self.store_path.path
        protocols = getattr(getattr(store, "fs", None), "protocol", ())
        if "http" in protocols or not store.supports_listing:
            return None
        if self.location is not None:
            return self.location.versions()
        if isinstance(store, ZipStore):
            return Zipped(Location.of(store.path), path).listing(splits)
        prefix = f"{path}/" if path else ""

        async def keys() -> list[str]:
            return [key async for key in store.list_prefix(prefix) if key.startswith(prefix)]

        return ((key[len(prefix) :], Version(None, 0, "")) for key in _run(keys()))

    def request(self, key: str, span: Span, size: int) -> Request:
        name = (id(self.store_path), key)
        return Request(name, span, partial(self._get, key, span), span[1] if span else size)

    def fetch(self, requests: Sequence[Wanted], with_tags: bool) -> Iterator[Reply]:
        place = self.location
        has_tags = place is not None and (place.local or (with_tags and not place.is_web))
        return _fetched(self, requests, place if has_tags else None)

    def _get(self, key: str, span: Span) -> Reply:
        wanted: Any = None
        if span is not None:
            start, size = span
            wanted = SuffixByteRequest(size) if start < 0 else RangeByteRequest(start, start + size)
        data = _run((self.store_path / key).get(default_buffer_prototype(), wanted))
        if data is None:
            return None
        return data.as_numpy_array().data, Version(None if span else len(data), 0, "")


@dataclass(frozen=True)
class Remote:
    """Objects at a URL, read without zarr's event loop."""

    location: Location

    def listing(self, splits: Sequence[str]) -> Iterator[tuple[str, Version]]:
        return self.location.versions(splits)

    def request(self, key: str, span: Span, size: int) -> Request:
        return (self.location / key).request(span, size)

    def fetch(self, requests: Sequence[Wanted], with_tags: bool) -> Iterator[Reply]:
        return _fetched(self, requests, self.location if with_tags else None)


def _fetched(
    objects: Store | Remote, requests: Sequence[Wanted], tags_at: Location | None
) -> Iterator[Reply]:
    """With a tag from `tags_at` for each reply that has none."""
    replies = transfers.fetch([objects.request(*wanted) for wanted in requests])
    for (key, _, _), reply in zip(requests, replies, strict=True):
        if reply is not None and tags_at is not None and not reply[1].tag:
            version = (tags_at / key).version()
            reply = version and (reply[0], version)
        yield reply


@dataclass(frozen=True)
class Zipped:
    """The entries of a local zip file below a path in it."""

    location: Location
    path: str

    @property
    def _prefix(self) -> str:
        return f"{self.path}/" if self.path else ""

    def listing(self, splits: Sequence[str]) -> Iterator[tuple[str, Version]]:
        for entry in zip_file(self.location).infolist():
            if entry.filename.startswith(self._prefix):
                yield entry.filename[len(self._prefix) :], _zip_version(entry)

    def fetch(self, requests: Sequence[Wanted], with_tags: bool) -> Iterator[Reply]:
        try:
            archive = zip_file(self.location)
        except zipfile.BadZipFile as error:
            raise changed(self.location.name, "has been cut short") from error
        for key, wanted, _ in requests:
            try:
                entry = archive.getinfo(self._prefix + key)
            except KeyError:
                yield None
                continue
            start, size = _span(wanted, entry.file_size)
            with reading(f"{key} in {self.location}", decoding=True), archive.open(entry) as file:
                file.seek(start)
                data = memoryview(file.read(size))
            yield data, _zip_version(entry)


def _zip_version(entry: zipfile.ZipInfo) -> Version:
    return Version(entry.file_size, 1 + entry.CRC, str(entry.CRC))


def zip_file(location: Location) -> zipfile.ZipFile:
    version = location.version()
    if version is None:
        raise changed(location.name, "has gone")
    return _open_zip(location.url, version, os.getpid())


@lru_cache(maxsize=_OPEN_ZIP_FILES)
def _open_zip(path: str, version: Version, process: int) -> zipfile.ZipFile:
    """For each process anew, since a forked one would share its position in the file."""
    return zipfile.ZipFile(path)


@dataclass(frozen=True, eq=False)
class ZipEntries(Mapping[str, Any]):
    """A zip file for zarr to read metadata and labels from. Its ZipStore would stay open."""

    location: Location

    def __getitem__(self, key: str) -> Any:
        return cpu.Buffer.from_bytes(zip_file(self.location).read(key))

    def __iter__(self) -> Iterator[str]:
        return (key for key in zip_file(self.location).namelist() if not key.endswith("/"))

    def __len__(self) -> int:
        return sum(1 for _ in self)
