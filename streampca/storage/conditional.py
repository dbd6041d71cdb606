"""Writes that an object store carries out only if nobody else has written first."""

from __future__ import annotations

import errno
import logging
from functools import cache
from typing import Any

from streampca.location import Location
from streampca.storage import files

log = logging.getLogger("streampca")


def create(location: Location, content: bytes) -> bool:
    """Write an object unless it exists, and tell whether it now holds `content`."""
    try:
        _put(location, content, mode="create")
    except OSError:
        # Stores report a lost race in many ways, and a request that is repeated after its answer
        # was lost fails against its own first try. What is there now settles both.
        found = location.content()
        if found is None:
            raise
        return found == content
    return True


def version(location: Location) -> str | None:
    """What `replace` needs to tell that an object is unchanged. Only S3 offers it."""
    if not location.is_s3:
        return None
    try:
        return location.fs.info(location.path).get("ETag")
    except FileNotFoundError:
        return None


def replace(location: Location, content: bytes, expected: str | None) -> None:
    """Write a file. If a version is `expected`, any other one makes it an OSError."""
    if expected is not None:
        _put(location, content, IfMatch=expected)
        return
    with files.replacing(location) as file:
        file.write(content)


def _put(location: Location, content: bytes, **condition: Any) -> None:
    try:
        location.fs.pipe_file(location.path, content, **condition)
    except OSError as error:
        if error.errno != errno.ENOSYS:  # How s3fs reports "501 Not Implemented".
            raise
        _warn_once()
        location.fs.pipe_file(location.path, content)


@cache
def _warn_once() -> None:
    log.warning(
        "This object store has no conditional writes, so two jobs that start in the same instant "
        "may both write one output. Let your scheduler prevent overlaps."
    )
