"""A config file's values, for the command line and for scripts."""

from __future__ import annotations

import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from streampca.errors import InputError
from streampca.jobs.settings import FIELDS, TAKES

_LISTS = ("sample_axes", "columns", "exclude", "components", "missing_values")
_LISTS_OF_NAMES = ("variable", "index")
# These stay text even where they look like numbers.
_TEXTS = ("device", "sample_weight", "preprocess", "scheduler", "rows", "feature_weights", "memory")
_PATHS = ("source", "model", "out")


@dataclass(frozen=True)
class Config:
    """The values of a TOML file, which can serve several jobs.

    Attributes
    ----------
    values : dict
        By the names of the jobs' keywords, and `source`, `model` and `out`.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("job.toml").write_text('source = "x.npy"\\nn_components = 2\\nmemory = "1GB"')
    >>> config = Config.read("job.toml", memory="2GB")
    >>> config.source, config.keywords("project")
    ('x.npy', {'memory': '2GB'})
    """

    values: dict[str, Any] = field(repr=False)  # They may hold secrets.

    @classmethod
    def read(cls, path: str | None, **overrides: Any) -> Config:
        """Read a file, if one is given.

        Parameters
        ----------
        path : str or None
            The TOML file.
        **overrides
            Values to take instead, such as a script's flags. None or an empty list is not given.

        Returns
        -------
        Config

        Examples
        --------
        >>> Config.read(None, out="results", source=[]).values
        {'out': 'results'}
        """
        given = {key: value for key, value in overrides.items() if value not in (None, [], ())}
        return cls((_read(path) if path else {}) | given)

    @property
    def source(self) -> Any:
        """The data. It is an error if none was given."""
        return self._needed("source")

    @property
    def out(self) -> str:
        """The output. It is an error if none was given."""
        return self._needed("out")

    def _needed(self, name: str) -> Any:
        if name not in self.values:
            raise InputError(f"No {name} was given. Give it as an argument, or in the config file.")
        return self.values[name]

    def keywords(self, job: str) -> dict[str, Any]:
        """The values that one job takes by keyword.

        Parameters
        ----------
        job : str
            Its name.

        Returns
        -------
        dict

        Examples
        --------
        >>> Config({"n_components": 2, "workers": 1}).keywords("project")
        {'workers': 1}
        """
        return {name: value for name, value in self.values.items() if name in TAKES[job]}


def parse(name: str, text: Any) -> Any:
    """A flag's text as the value that Python callers would pass. The jobs check it."""
    if not isinstance(text, str) or name in _TEXTS:
        return text
    if name == "storage_options":
        return _pairs(text)
    if name in _LISTS:
        kinds = (int, float) if name == "missing_values" else (int,)
        return [_number_or_text(item.strip(), *kinds) for item in text.split(",")]
    if name in _LISTS_OF_NAMES:
        return [item.strip() for item in text.split(",")] if "," in text else text
    if (name, text) in (("n_components", "all"), ("rotation", "none")):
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


def _read(path: str) -> dict[str, Any]:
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
