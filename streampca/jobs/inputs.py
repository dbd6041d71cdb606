"""What every job begins with: its data, its model, its machine and the place of its output."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.options import DEFAULT_SHARE, Options
from streampca.engine.machine import Machine, scheduler_at
from streampca.errors import InputError
from streampca.fitted import inputs
from streampca.fitted.checking import Checker
from streampca.fitted.fit import Fit
from streampca.jobs.settings import Settings
from streampca.location import Location, PathLike
from streampca.sources.base import Source
from streampca.sources.opening import open_sources
from streampca.sources.paths import is_path
from streampca.sources.roles import with_roles
from streampca.sources.rows import Rows
from streampca.storage import model_file
from streampca.storage.checkpoints import Checkpoints
from streampca.storage.locks import HIDDEN
from streampca.storage.outputs import Outputs, finish_commits

log = logging.getLogger("streampca")


def sources_of(data: Any, settings: Settings, usual: Any = None) -> list[Source]:
    sources = open_sources(
        data, settings.variable, settings.unwritten, usual, settings.storage_options
    )
    return with_roles(sources, settings.roles)


def place(path: PathLike | Location, source: Any, settings: Settings) -> Location:
    """A model or an output, with the storage options if they can be meant for it too.

    They cannot if they are for another kind of store, or if they are anonymous: nobody writes so.
    """
    options = settings.storage_options or {}
    first = source[0] if isinstance(source, list | tuple) and source else source
    theirs = Location.of(first).protocol if is_path(first) else None
    is_meant = theirs in (None, Location.of(path).protocol) and not options.get("anon")
    return Location.of(path, options if is_meant else None)


def for_fitting(data: Any, given: dict[str, Any], settings: Settings) -> tuple[Rows, Options]:
    """The rows, and the options bound to their features."""
    if "n_components" not in given:
        log.info("No number of components was given: keeping 95% of the variance.")
    sources = sources_of(data, settings)
    return inputs.first_rows(sources, replace(Options(DEFAULT_SHARE), **given), settings.span)


def for_model(
    data: Any, fit: Fit, given: dict[str, Any], settings: Settings, needed: np.ndarray | None
) -> Rows:
    """The rows, arranged as the model's training data was. They must have the `needed` features."""
    sources = sources_of(data, settings, fit.layout.variable)
    return inputs.rows_for(
        sources, fit, needed, "the model", given.get("sample_axes"), settings.span
    )


def model_to_apply(
    model: Location, given: dict[str, Any], settings: Settings, folder: Location, *names: str
) -> Fit:
    """For a job that will write `names` in `folder`, where a killed job may have left the model."""
    if not settings.dry_run:
        finish_commits(folder, names)
    fit = model_file.load(model, to_apply=True)
    options = {name: value for name, value in given.items() if name != "sample_axes"}
    return fit.with_options(replace(fit.options, **options))


def checker_for(machine: Machine, outputs: Outputs | None) -> Checker:
    """One that remembers what it finds beside the outputs, and discards their work if it must."""
    if outputs is None:
        return Checker(machine)
    memory = Checkpoints(outputs.folder / HIDDEN / "checked", outputs.names)
    return Checker(machine, memory, outputs.discard)


@contextmanager
def machine_for(settings: Settings) -> Iterator[Machine]:
    with scheduler_at(settings.scheduler):
        machine = Machine.current(settings.memory, settings.workers, wait=not settings.dry_run)
        yield machine.on(settings.device)


def locations(rows: Rows) -> list[Location | None]:
    """Where the data is, with the group around an array, which is not ours to write in either."""
    sources = [source for part in rows.parts for source in part.source.members]
    groups = [
        source.location.parent
        for source in sources
        if source.location and getattr(source, "group", None) is not None and not source.variable
    ]
    return [*(source.location for source in sources), *groups]


def file_in_folder(target: Location) -> tuple[Location, str]:
    """An output's folder, named as the user would, and its name there."""
    if not target.base or target.is_bucket:
        raise InputError(f"{target} cannot be an output. Give a path with a name.")
    name = target.name.rstrip("/").rpartition("/")[0] or "."
    return replace(target.parent, name=name), target.base
