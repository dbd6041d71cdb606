"""Frozen dataclasses as an .npz file of plain arrays and one JSON text. Nothing is pickled."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from streampca.core.devices import to_host


@dataclass(frozen=True)
class Kind:
    """How one class is stored."""

    name: str
    cls: type
    attributes: dict[str, str]  # For each name in the file, the attribute that holds its value.

    @classmethod
    def of(cls, name: str, stored: type, names: str, **renamed: str) -> Kind:
        """`names` are the same in the file and the code. `renamed` are given as file=code."""
        return cls(name, stored, {key: key for key in names.split()} | renamed)

    @classmethod
    def as_declared(cls, stored: type) -> Kind:
        names = {each.name: each.name for each in fields(stored)}
        return cls(f"{stored.__module__}:{stored.__qualname__}", stored, names)


class Kinds:
    """The classes that a file may hold."""

    def __init__(self, kinds: Sequence[Kind]) -> None:
        self._by_class = {kind.cls: kind for kind in kinds}
        self._by_name = {kind.name: kind for kind in kinds}

    def of(self, cls: type) -> Kind:
        return self._by_class[cls]

    def named(self, name: str) -> Kind:
        return self._by_name[name]


class AsDeclared(Kinds):
    """The results of passes, with whatever fields they have. No other release reads them."""

    def __init__(self) -> None:
        super().__init__(())

    def of(self, cls: type) -> Kind:
        return Kind.as_declared(cls)

    def named(self, name: str) -> Kind:
        module, _, cls = name.partition(":")
        if not module.startswith(("streampca.core.", "streampca.report.", "streampca.sources.")):
            raise KeyError(name)
        return Kind.as_declared(getattr(import_module(module), cls))


def write(file: Any, header: dict[str, Any], content: Any, kinds: Kinds) -> None:
    tree, arrays = encode(content, kinds)
    text = json.dumps(header | {"content": tree})
    np.savez(file, metadata=np.array(text), **arrays)


def read_header(archive: Any) -> dict[str, Any]:
    return json.loads(str(archive["metadata"]))


def encode(content: Any, kinds: Kinds) -> tuple[Any, dict[str, Any]]:
    """The content as a JSON tree, and the arrays that the tree refers to."""
    arrays: dict[str, Any] = {}
    return _encoded(content, "", kinds, arrays), arrays


def _encoded(value: Any, path: str, kinds: Kinds, arrays: dict[str, Any]) -> Any:
    value = to_host(value)
    if isinstance(value, np.ndarray):
        return {"array": _key_for(value, path.lstrip("."), arrays)}
    if isinstance(value, list | tuple):
        return [_encoded(item, f"{path}.{i}", kinds, arrays) for i, item in enumerate(value)]
    if isinstance(value, dict):
        items = {key: _encoded(item, f"{path}.{key}", kinds, arrays) for key, item in value.items()}
        return {"fields": items}
    if is_dataclass(value):
        kind = kinds.of(type(value))
        items = {key: getattr(value, attribute) for key, attribute in kind.attributes.items()}
        return {"type": kind.name} | _encoded(items, path, kinds, arrays)
    return value.item() if isinstance(value, np.generic) else value


def _key_for(array: np.ndarray, key: str, arrays: dict[str, Any]) -> str:
    """Add an array, unless it is there already under another key."""
    for known, twin in arrays.items():
        if twin is array:
            return known
    while key in arrays:  # A coordinate's name may hold dots, and so repeat another's path.
        key += "_"
    arrays[key] = array
    return key


def decode(tree: Any, archive: Any, kinds: Kinds) -> Any:
    """Rebuild what `encode` took apart. Only the classes in `kinds` can be made."""
    return _decoded(tree, cache(lambda key: archive[key]), kinds)


def _decoded(node: Any, array: Any, kinds: Kinds) -> Any:
    if isinstance(node, list):
        return tuple(_decoded(item, array, kinds) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return array(node["array"])
    items = {key: _decoded(item, array, kinds) for key, item in node["fields"].items()}
    if "type" not in node:
        return items
    kind = kinds.named(node["type"])
    return kind.cls(**{attribute: items[key] for key, attribute in kind.attributes.items()})
