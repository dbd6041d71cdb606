"""The jobs' options as flags and as keys of a config file."""

from __future__ import annotations

import ast
import re
import shlex
import tomllib
from contextlib import suppress
from functools import reduce
from typing import Any

import click

from streampca.errors import InputError
from streampca.jobs.settings import FIELDS
from streampca.location import redact

_LISTS = ("sample_axes", "columns")
# These stay text even where they look like numbers.
_TEXTS = ("variable", "scheduler", "rows", "feature_weights", "memory")
_PATHS = ("source", "model", "out")


def parse(name: str, text: Any) -> Any:
    """A flag's text as the value that Python callers would pass. The jobs check it."""
    if not isinstance(text, str) or name in _TEXTS:
        return text
    if name == "storage_options":
        return _pairs(text)
    if name in _LISTS:
        return [_number_or_text(item.strip(), int) for item in text.split(",")]
    if name == "n_components" and text == "all":
        return None
    return _number_or_text(text, int, float)


def _pairs(text: str) -> dict[str, Any]:
    """`a=1,b.c=true` as nested values. No message quotes them, since they may be secrets."""
    found: dict[str, Any] = {}
    for pair in text.split(","):
        name, equals, value = pair.strip().partition("=")
        if not (name and equals):
            raise InputError("`storage_options` takes NAME=VALUE pairs, such as anon=true.")
        *outer, name = name.split(".")
        table = reduce(lambda table, key: table.setdefault(key, {}), outer, found)
        table[name] = {"true": True, "false": False}.get(value.lower(), value)
    return found


def _number_or_text(text: str, *kinds: type[int | float]) -> int | float | str:
    for kind in kinds:
        with suppress(ValueError):
            return kind(text)
    return text


def flag_for(name: str) -> click.Option:
    """The flag for one of the jobs' keywords. Its default is None, which means "not given"."""
    field = FIELDS[name]
    dashed = name.replace("_", "-")
    about = field.metadata["help"]
    if isinstance(field.default, bool):
        return click.Option([f"--{dashed}/--no-{dashed}"], default=None, help=about)
    flags = ["-k", f"--{dashed}"] if name == "n_components" else [f"--{dashed}"]
    last_word = name.split("_")[-1]
    metavar = "|".join(field.metadata["choices"]) or last_word.upper()
    return click.Option(flags, metavar=metavar, help=about)


def read_config(path: str) -> dict[str, Any]:
    """The values in a TOML file, checked and parsed. One file can serve several jobs."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise InputError(f"The config {path} cannot be read: {error}") from None
    values = {key.replace("-", "_"): value for key, value in table.items()}
    _check_config(path, values)
    return {key: value if key in _PATHS else parse(key, value) for key, value in values.items()}


def _check_config(path: str, values: dict[str, Any]) -> None:
    """Check what the jobs cannot: the keys, and the values that are not theirs to check."""
    unknown = sorted(values.keys() - {*FIELDS, *_PATHS})
    if unknown:
        raise InputError(
            f"The config {path} has the unknown key {unknown[0]!r}. "
            f"The keys are: {', '.join((*_PATHS, *FIELDS))}."
        )
    for key in values.keys() & set(_PATHS):
        value = values[key]
        items = value if key == "source" and isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise InputError(f"The config {path} has {key} = {value}. Give a path in quotes.")


def _as_flag(match: re.Match[str]) -> str:
    name, value = match.groups()
    if name not in FIELDS:
        return match[0]
    flag = "-k" if name == "n_components" else "--" + name.replace("_", "-")
    try:
        parsed = ast.literal_eval(value or "")
    except (ValueError, SyntaxError):
        return f"{flag} {value or ''}".strip()
    items = parsed if isinstance(parsed, list | tuple) else [parsed]
    return f"{flag} {shlex.quote(','.join(map(str, items)))}"


def in_flags(message: str) -> str:
    """A message with its `name=value` options spelled as flags."""
    return redact(re.sub(r"`(\w+)(?:=([^`]*))?`", _as_flag, message))
