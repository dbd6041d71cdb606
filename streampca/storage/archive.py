"""Frozen dataclasses as an .npz file of plain arrays and one JSON text. Nothing is pickled."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np

from streampca.location import Location


def write(file: Any, header: dict[str, Any], content: Any) -> None:
    arrays: dict[str, Any] = {}
    text = json.dumps(header | {"content": encode(content, "", arrays)})
    np.savez(file, metadata=np.array(text), **arrays)


def read_header(archive: Any) -> dict[str, Any]:
    return json.loads(str(archive["metadata"]))


def decode(content: Any, archive: Any, types: tuple[type, ...]) -> Any:
    """Rebuild a header's content. Only the classes in `types` can be made."""
    classes, array = {cls.__name__: cls for cls in types}, cache(lambda key: archive[key])

    def rebuilt(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(rebuilt, value))
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return array(value["array"])
        items = {key: rebuilt(item) for key, item in value["fields"].items()}
        return classes[value["type"]](**items) if "type" in value else items

    result = rebuilt(content)
    array.cache_clear()  # `rebuilt` refers to itself, so it would hold them until a collection.
    return result


def encode(value: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """The value as JSON, with its arrays moved into `arrays`."""
    if isinstance(value, np.ndarray):
        if twins := [key for key, array in arrays.items() if array is value]:
            return {"array": twins[0]}
        key = path.lstrip(".")
        key += "_" * len(arrays) * (key in arrays)
        arrays[key] = value
        return {"array": key}
    if isinstance(value, list | tuple):
        return [encode(item, f"{path}.{i}", arrays) for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {"fields": {k: encode(item, f"{path}.{k}", arrays) for k, item in value.items()}}
    if is_dataclass(value):
        items = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"type": type(value).__name__} | encode(items, path, arrays)
    return value.item() if isinstance(value, np.generic) else value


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
