"""Files on a disk or in an object store: looking at them, and changing them safely.

Only a file that is not there counts as absent. `os.path.exists` and fsspec's `exists` also answer
"no" in an outage, which would let a job write over what it could not see.
"""

from __future__ import annotations

import errno
import glob
import io
import os
import re
import stat
import uuid
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

from streampca import transfers
from streampca.location import Location

_ABSENT = (FileNotFoundError, NotADirectoryError)
# How `replacing` and zarr end the name of a file that they are still writing.
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial$")
# Flushes that wait at the same time share one commit of the file system's journal.
_FLUSHES_AT_ONCE = 32
_ACCESS_LIST = "system.posix_acl_access"


def kind(location: Location) -> Literal["file", "folder", "link"] | None:
    """What is at this place, if anything."""
    if not location.local:
        version, names = transfers.together(location.version, partial(names_in, location))
        return "file" if version else "folder" if names else None
    try:
        mode = os.lstat(location.url).st_mode
    except _ABSENT:
        return None
    if stat.S_ISLNK(mode):
        return "link"
    return "folder" if stat.S_ISDIR(mode) else "file"


def names_in(folder: Location) -> list[str]:
    """The names directly in a folder, hidden ones too."""
    try:
        if folder.local:
            return sorted(os.listdir(folder.url))
        return sorted(folder.all_names())
    except _ABSENT:
        return []


def paths_below(folder: Location) -> set[str]:
    """Everything in a folder at any depth. As in `ls -F`, folders end in / and links in @."""
    if not folder.local:
        try:
            return {path for path, _ in folder.versions()} - {""}
        except _ABSENT:
            return set()
    found, pending = set(), [""]
    while pending:
        inner = pending.pop()
        with suppress(*_ABSENT), os.scandir(f"{folder.url}/{inner}") as entries:
            for entry in entries:
                path = inner + entry.name
                if entry.is_symlink():
                    path += "@"
                elif entry.is_dir():
                    path += "/"
                    pending.append(path)
                found.add(path)
    return found


def folders_of(paths: Iterable[str]) -> set[str]:
    """The folders that lead to these relative paths, each ending in /."""
    folders = set()
    for path in paths:
        parent = os.path.dirname(path)
        while parent and f"{parent}/" not in folders:
            folders.add(f"{parent}/")
            parent = os.path.dirname(parent)
    return folders


def is_partial(path: str) -> bool:
    return _PARTIAL.search(path) is not None


def remove(folder: Location, paths: Collection[str]) -> None:
    """Delete just these files in a folder, and those of these folders that are then empty."""
    named = [path for path in paths if not path.endswith("/")]
    if folder.local:
        for path in named:
            with suppress(FileNotFoundError):
                os.unlink(f"{folder.url}/{path}")
        for path in sorted(set(paths) - set(named), reverse=True):
            remove_if_empty(folder / path)
        return
    fs, root = folder.fs, folder.path
    keys = {f"{root}/{path}" for path in named}
    # `rm` deletes many keys in one request, but takes *, ? and [ for patterns.
    patterns = set(filter(glob.has_magic, keys))
    for key in patterns:
        fs.rm_file(key)
    if keys - patterns:
        fs.rm(sorted(keys - patterns))


def remove_if_empty(folder: Location) -> None:
    try:
        os.rmdir(folder.url)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise


def make_folder(folder: Location) -> None:
    """Create a local folder and those above it, so that they survive a power cut."""
    if kind(folder) is None:
        make_folder(folder.parent)
        with suppress(FileExistsError):
            os.mkdir(folder.url)
        flush(folder.parent.url)


def flush(path: str) -> None:
    """Wait until a local file's content, or the names in a folder, are on the disk."""
    try:
        # Windows flushes only what is open for writing.
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    except PermissionError:
        if os.path.isdir(path):  # Windows opens no folders, and a drop box cannot be read.
            return
        raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # The file system has no flush.
            raise
    finally:
        os.close(descriptor)


def flush_all(paths: Iterable[str]) -> None:
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
        list(pool.map(flush, paths))


def write_unflushed(path: str, content: Any) -> None:
    """Replace a local file. The system begins to write it out, so that `flush` has little to do."""
    draft = f"{path}.{uuid.uuid4().hex}.partial"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(draft, "xb") as file:
        file.write(content)
        file.flush()
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # It is only advice.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    os.replace(draft, path)


def copy_access(old: str, new: str) -> None:
    """Let those use `new` who may use `old`, and nobody else."""
    status = os.stat(old)
    mode = stat.S_IMODE(status.st_mode)
    if hasattr(os, "chown"):
        for owner in (-1, status.st_uid):  # Only root can give a file away.
            with suppress(OSError):
                os.chown(new, owner, status.st_gid)
    if os.stat(new).st_gid != status.st_gid:
        # The old group's rights must not pass to another, which gets what everyone has.
        mode = (mode & ~stat.S_IRWXG) | ((mode & stat.S_IRWXO) << 3)
    elif hasattr(os, "getxattr"):
        with suppress(OSError):  # Most files have no such list.
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    set_mode(new, mode)


def set_mode(path: str, mode: int) -> None:
    """Set permissions, unless the file system has none or the file is another user's."""
    try:
        os.chmod(path, mode)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise


@contextmanager
def replacing(location: Location) -> Iterator[Any]:
    """A file that takes the place and permissions of `location` once it is whole and on disk."""
    if not location.local:
        buffer = io.BytesIO()
        yield buffer
        location.write(buffer.getbuffer())
        return
    make_folder(location.parent)
    draft = f"{location.parent.url}/.{uuid.uuid4().hex}.partial"
    inherits = kind(location) == "file"
    # Private at first: whoever opened it now could read all that is written to it later.
    mode = 0o600 if inherits else 0o666
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            if inherits:
                copy_access(location.url, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, location.url)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
    flush(location.parent.url)
