"""One job at a time for each output: a file lock on a disk, and a lease in an object store."""

from __future__ import annotations

import errno
import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from filelock import FileLock, Timeout

from streampca import transfers
from streampca.errors import InputError
from streampca.location import Location
from streampca.storage import files
from streampca.storage.lease import Lease, busy, renewed

#: The folder beside the outputs that holds locks and work in progress.
HIDDEN = ".streampca"
# Of all the reasons why a lock cannot be made, those that a retry would meet again.
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT)
_S3_UNWRITABLE = ("NoSuchBucket", "AccessDenied")
# More than one, since retries may fail between a kill and the job that takes the lease over.
_HOLDERS_KEPT = 16


@contextmanager
def locked(folder: Location, names: Sequence[str]) -> Iterator[Lease]:
    """Hold `names` in `folder` against all other jobs, or raise BusyError."""
    lease = Lease()
    with ExitStack() as held:
        if folder.local:
            for name in names:
                held.enter_context(_lock_on_disk(folder, name))
        else:
            for name in names:
                held.enter_context(_lock(_on_this_machine(folder / name, "lock"), folder / name))
            held.enter_context(renewed(lease))
            # Of two jobs with the same outputs, the one that gets the first gets them all.
            _take(lease, folder, names[0])
            transfers.each(partial(_take, lease, folder), names[1:])
        yield lease


def _lock(file: Location, output: Location) -> AbstractContextManager[Any]:
    """The system frees the lock when its process dies, so a dead job blocks nobody."""
    try:
        return FileLock(file.url).acquire(timeout=0)
    except Timeout:
        raise busy(output) from None


def _lock_on_disk(folder: Location, name: str) -> AbstractContextManager[Any]:
    try:
        files.make_folder(folder / HIDDEN)
        return _lock(folder / HIDDEN / f"{name}.lock", folder / name)
    except OSError as error:
        if error.errno in _UNWRITABLE:
            raise _unwritable(folder, error.strerror) from None
        raise


def _take(lease: Lease, folder: Location, name: str) -> None:
    # Earlier jobs on this machine had the lock that we have now, so they have ended.
    holders = _on_this_machine(folder / name, "holders")
    earlier = (holders.content() or b"").decode().split()
    lease.dead_holders.update(earlier)
    with files.replacing(holders) as file:
        file.write(" ".join([lease.holder, *earlier][:_HOLDERS_KEPT]).encode())
    try:
        lease.take(folder / name, folder / HIDDEN / f"{name}.lease")
    except OSError as error:
        # s3fs raises the same PermissionError for an expired token, which a retry does cure.
        answer = getattr(error.__cause__, "response", None)
        if isinstance(answer, dict) and answer.get("Error", {}).get("Code") in _S3_UNWRITABLE:
            raise _unwritable(folder, str(error)) from None
        raise


def _on_this_machine(output: Location, suffix: str) -> Location:
    """A temporary file for an output. Each user has their own, being unable to write another's."""
    user = os.getuid() if hasattr(os, "getuid") else ""
    key = hashlib.sha256(f"{user} {output.identity}".encode()).hexdigest()[:24]
    return Location.of(tempfile.gettempdir()) / f"streampca-{key}.{suffix}"


def _unwritable(folder: Location, reason: str | None) -> InputError:
    return InputError(f"{folder} cannot be written ({reason}). Choose another.")
