"""Between zarr's stores and our locations: opening a node, and finding where an open one is."""

from __future__ import annotations

import asyncio
from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, StorePath, WrapperStore

from streampca import transfers
from streampca.errors import InputError, is_outage
from streampca.location import Location
from streampca.sources.base import ZARR_METADATA, is_zarr
from streampca.sources.formats import anndata, zarr_objects

# AnnData keeps these matrices one group further in than their labels.
_INNER_GROUPS = ("layers", "obsm", "raw")


class _ZippedStore(MemoryStore):
    def __init__(self, location: Location) -> None:
        super().__init__(zarr_objects.ZipEntries(location), read_only=True)  # type: ignore[arg-type]
        self.location = location


class _RemoteStore(WrapperStore[FsspecStore]):
    """zarr reads metadata and labels through our requests, which may have been sent already."""

    def __init__(self, location: Location) -> None:
        options = dict(location.options)
        super().__init__(FsspecStore.from_url(location.url, options, read_only=True))
        self.location = location

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if byte_range is not None:
            return await super().get(key, prototype, byte_range)
        reply = await asyncio.wrap_future(transfers.reply_to((self.location / key).request()))
        return reply and prototype.buffer.from_bytes(bytes(reply[0]))


def _store_at(location: Location) -> Any:
    if location.is_web:
        return FsspecStore.from_url(location.url, dict(location.options), read_only=True)
    return location.url if location.local else _RemoteStore(location)


def open_at(location: Location) -> Any:
    return open_node(_store_at(location))


def open_node(store: Any) -> Any:
    """Without consolidated metadata, which goes stale when an array grows."""
    try:
        return zarr.open_array(store, mode="r")
    except (FileNotFoundError, zarr.errors.NodeTypeValidationError, zarr.errors.ContainsGroupError):
        return zarr.open_group(store, mode="r", use_consolidated=False)


def open_zip(location: Location) -> Any:
    if not location.local:
        raise InputError(f"{location} is a remote zip file. Download it, or unpack it there.")
    entries = zarr_objects.ZipEntries(location)
    # People zip the store's folder as often as its contents.
    paths = (key.rpartition("/") for key in entries if not key.startswith("__MACOSX/"))
    nodes = {folder for folder, _, name in paths if name in ZARR_METADATA}
    if not nodes:
        raise InputError(
            f"{location} is a zip file that holds no Zarr store. Unpack it, and give the data in "
            "it; an .npz file unpacks to .npy files."
        )
    roots = [node for node in nodes if not node or node.rpartition("/")[0] not in nodes]
    if len(roots) > 1 and "" not in roots:
        raise InputError(f"{location} holds several Zarr stores. Unpack it, and give one of them.")
    return open_node(StorePath(_ZippedStore(location), min(roots, key=len)))


def _innermost(store: Any) -> Any:
    while isinstance(store, WrapperStore):
        store = next(inner for inner in vars(store).values() if isinstance(inner, Store))
    return store


def locate(node: Any) -> Location | None:
    store = _innermost(node.store)
    if isinstance(store, LocalStore):
        return Location.of(store.root / node.path)
    if isinstance(store, FsspecStore) and not store.fs.storage_options.keys() - {"asynchronous"}:
        # With settings of its own, the URL alone might lead somewhere else.
        return Location.of(store.fs.unstrip_protocol(f"{store.path}/{node.path}"))
    return None


def objects_of(array: zarr.Array, place: Location | None) -> zarr_objects.Objects:
    """The fastest way to an array's objects, which are at `place` if that is known."""
    if place is not None and type(array.store) is LocalStore:
        return zarr_objects.Folder(place)
    if isinstance(array.store, _ZippedStore):
        return zarr_objects.Zipped(array.store.location, array.path)
    is_plain = type(array.store) in (_RemoteStore, FsspecStore)
    if is_plain and place is not None and not (place.local or place.is_web):
        return zarr_objects.Remote(place)
    return zarr_objects.Store(array.store_path, place)


def is_remote(objects: zarr_objects.Objects) -> bool:
    if isinstance(objects, zarr_objects.Store):
        return isinstance(_innermost(objects.store_path.store), FsspecStore | ObjectStore)
    return isinstance(objects, zarr_objects.Remote)


def enclosing(node: Any, location: Location | None) -> tuple[zarr.Group | None, str]:
    """The group around an array that was named directly, if there is one, and its key there."""
    on_its_own = location is None or isinstance(node.store, _ZippedStore)
    path = node.path if location is None or on_its_own else location.url
    folder, _, key = path.rpartition("/")

    def group_at(folder: str) -> zarr.Group | None:
        if location is None or on_its_own:
            return _group(StorePath(node.store, folder))
        place = Location.of(folder or "/", location.options)
        return None if place.local and not is_zarr(place) else _group(_store_at(place))

    top, _, inner = folder.rpartition("/")
    if inner in _INNER_GROUPS:
        group = group_at(top)
        if group is not None and anndata.is_anndata(group):
            return group, f"{inner}/{key}"
    group = group_at(folder) if key else None
    return group, "" if group is None else key


def _group(store: Any) -> zarr.Group | None:
    try:
        return zarr.open_group(store, mode="r", use_consolidated=False)
    except (OSError, ValueError) as error:
        # Credentials may reach no further than the array.
        if is_outage(error) and not isinstance(error, FileNotFoundError | PermissionError):
            raise
        return None
