"""The jobs' options as flags and as keys of a config file."""

from __future__ import annotations

import ast
import re
import shlex
import tomllib
from typing import Any

import click

from streampca.errors import InputError
from streampca.jobs.settings import FIELDS
from streampca.location import redact

_LISTS = ("sample_axes", "columns")


_TEXTS = ("variable", "scheduler", "rows", "feature_weights", "memory")


def parse(name: str, text: Any) -> Any:
    """A flag's text as the value that Python callers would pass. The jobs check it."""
    if not isinstance(text, str) or name in _TEXTS:
        return text
    if name in _LISTS:
        return [parse("", item.strip()) for item in text.split(",")]
    for kind in (int, float) if name else (int,):
        try:
            return kind(text)
        except ValueError:
            pass
    return None if text == "all" and name == "n_components" else text


def flag_for(name: str) -> click.Option:
    entry, flag = FIELDS[name], "--" + name.replace("_", "-")
    text, choices = entry.metadata["help"], entry.metadata["choices"]
    if isinstance(entry.default, bool):
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text)
    flags = ["-k", flag] if name == "n_components" else [flag]
    return click.Option(flags, metavar="|".join(choices) or name.split("_")[-1].upper(), help=text)


def read_config(path: str) -> dict[str, Any]:
    """The values in a TOML file, checked and parsed. One file can serve several jobs."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise InputError(f"The config {path} cannot be read: {error}") from None
    values = {key.replace("-", "_"): value for key, value in table.items()}
    paths = ("source", "model", "out")
    if unknown := sorted(values.keys() - {*FIELDS, *paths, "latitude_weights"}):
        raise InputError(
            f"The config {path} has the unknown key {unknown[0]!r}. "
            f"The keys are: {', '.join((*paths, *FIELDS))}."
        )
    for key in values.keys() & set(paths):
        several = key == "source" and isinstance(values[key], list)
        if not all(isinstance(each, str) for each in (values[key] if several else [values[key]])):
            raise InputError(f"The config {path} has {key} = {values[key]}. Give a path in quotes.")
    if not isinstance(latitude := values.pop("latitude_weights", False), bool):
        raise InputError(
            f"The config {path} has latitude_weights = {latitude!r}. Give true or false."
        )
    if latitude:
        values["feature_weights"] = "latitude"
    return {key: value if key in paths else parse(key, value) for key, value in values.items()}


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
