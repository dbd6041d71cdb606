"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streampca.location import Location


@contextmanager
def replacing(location: Location) -> Iterator[Any]:
    """A file that takes the place of `location` only once it is whole."""
    if not location.local:
        import io

        yield (buffer := io.BytesIO())
        location.fs.pipe_file(location.path, buffer.getvalue())  # One request, so all or nothing.
        return
    os.makedirs(location.parent.url, exist_ok=True)
    partial = location.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial.url, location.url)
    finally:
        partial.remove()
