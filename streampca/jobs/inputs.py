"""Opening a job's data, for a new model or against one that exists."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.options import Options
from streampca.engine.machine import Machine, scheduler_at
from streampca.errors import InputError
from streampca.fitted.fit import Fit
from streampca.jobs.settings import Settings
from streampca.location import Location
from streampca.sources import joining
from streampca.sources.base import Source
from streampca.sources.binding import bind
from streampca.sources.failures import reading
from streampca.sources.opening import open_sources
from streampca.sources.paths import is_path
from streampca.sources.rows import Rows

log = logging.getLogger("streampca")

DEFAULT_SHARE = 0.95


def for_fitting(data: Any, given: dict[str, Any], settings: Settings) -> tuple[Rows, Options]:
    """The rows, and the options bound to their features."""
    if "n_components" not in given:
        log.info("No number of components was given: keeping 95% of the variance.")
    options = replace(Options(DEFAULT_SHARE), **given)
    sources = open_sources(data, settings.variable, settings.unwritten)
    return first_rows(sources, options, settings.span)


def first_rows(
    sources: Sequence[Source], options: Options, span: slice = slice(None)
) -> tuple[Rows, Options]:
    """The rows that give a new model its features, and the options bound to those."""
    rows = joining.for_new_model(sources, options.sample_axes, options.columns)
    options = bound(rows, options)
    rows.check_meant(options.columns)
    return joining.snapshot_of(rows, span), options


def bound(rows: Rows, options: Options) -> Options:
    weights = options.feature_weights
    if is_path(weights) and weights != "latitude":
        what, place = f"`feature_weights={str(weights)!r}`", Location.of(weights)
        if place.version() is None:
            raise InputError(f"{what} is not a file. Give the path of a .npy file.")
        with reading(what), place.open() as file:
            options = replace(options, feature_weights=np.load(file, allow_pickle=False))
    return bind(options, rows)


def for_model(
    data: Any, fit: Fit, given: dict[str, Any], settings: Settings, needed: np.ndarray | None
) -> Rows:
    """The rows, arranged as the model's training data was. They must have the `needed` features."""
    layout = fit.layout
    sources = open_sources(data, settings.variable, settings.unwritten, layout.variable)

    def sample_axes_of(source: Source) -> Any:
        return given["sample_axes"] if "sample_axes" in given else layout.sample_axes_of(source)

    rows = joining.for_model(sources, sample_axes_of, layout.features, needed, "the model")
    return joining.snapshot_of(rows, settings.span)


def locations(rows: Rows) -> list[Location | None]:
    """Where the data is, with the group around an array, which is not ours to write in either."""
    found = [part.source.location for part in rows.parts]
    groups = [
        place.parent
        for place, part in zip(found, rows.parts, strict=True)
        if place and getattr(part.source, "group", None) is not None and not part.source.variable
    ]
    return [*found, *groups]


def file_in_folder(path: Any) -> tuple[Location, str]:
    """An output's folder, named as the user would, and its name there."""
    target = Location.of(path)
    if not target.base or target.is_bucket:
        raise InputError(f"{target} cannot be an output. Give a path with a name.")
    return Location(
        target.parent.url, target.name.rstrip("/").rpartition("/")[0] or "."
    ), target.base


@contextmanager
def machine_for(given: dict[str, Any], settings: Settings) -> Iterator[Machine]:
    with scheduler_at(settings.scheduler):
        yield Machine.current(given.get("memory"), settings.workers, wait=not settings.dry_run)
