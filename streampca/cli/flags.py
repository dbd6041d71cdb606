"""The jobs' options as flags."""

from __future__ import annotations

import ast
import re
import shlex

import click

from streampca.jobs.settings import FIELDS
from streampca.location import redact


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
