"""Between zarr's stores and our locations: opening a node, and finding where an open one is."""

from __future__ import annotations

from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore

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


def locate(node: Any) -> Location | None:
    store = node.store
    while isinstance(store, WrapperStore):
        store = next(inner for inner in vars(store).values() if isinstance(inner, Store))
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
    return zarr_objects.Store(array.store_path, place)


def enclosing(node: Any, location: Location | None) -> tuple[zarr.Group | None, str]:
    """The group around an array that was named directly, if there is one, and its key there."""
    on_its_own = location is None or isinstance(node.store, _ZippedStore)
    path = node.path if location is None or on_its_own else location.url
    folder, _, key = path.rpartition("/")

    def group_at(folder: str) -> zarr.Group | None:
        return _group(StorePath(node.store, folder) if on_its_own else folder or "/")

    top, _, inner = folder.rpartition("/")
    if inner in _INNER_GROUPS:
        group = group_at(top)
        if group is not None and anndata.is_anndata(group):
            return group, f"{inner}/{key}"
    group = group_at(folder) if key else None
    return group, "" if group is None else key


def _group(store: Any) -> zarr.Group | None:
    if isinstance(store, str) and "://" not in store and not is_zarr(Location.of(store)):
        return None
    try:
        return zarr.open_group(store, mode="r", use_consolidated=False)
    except (OSError, ValueError) as error:
        # Credentials may reach no further than the array.
        if is_outage(error) and not isinstance(error, FileNotFoundError | PermissionError):
            raise
        return None
