"""Opening a job's data, for a new model or against one that exists."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.options import Options
from streampca.engine.machine import Machine, scheduler_at
from streampca.errors import InputError
from streampca.jobs.settings import Settings
from streampca.location import Location
from streampca.sources.base import reading
from streampca.sources.opening import is_path, open_sources
from streampca.sources.rows import Rows
from streampca.storage.fit import Fit, Layout

log = logging.getLogger("streampca")

DEFAULT_SHARE = 0.95


def for_fitting(data: Any, given: dict[str, Any], settings: Settings) -> tuple[Rows, Options]:
    """The rows, and the options bound to their features."""
    if "n_components" not in given:
        log.info("No number of components was given: keeping 95% of the variance.")
    options = replace(Options(DEFAULT_SHARE), **given)
    sources = open_sources(data, settings.variable, settings.unwritten)
    rows = Rows.of(sources, options.sample_axes, settings.span)
    return rows, bound(rows, options)


def bound(rows: Rows, options: Options) -> Options:
    weights = options.feature_weights
    if is_path(weights) and weights != "latitude":
        with reading(f"`feature_weights={str(weights)!r}`"), Location.of(weights).open() as file:
            options = replace(options, feature_weights=np.load(file, allow_pickle=False))
    return rows.bind(options)


def for_model(data: Any, fit: Fit, given: dict[str, Any], settings: Settings) -> Rows:
    """The rows, arranged as the model's training data was."""
    sources = open_sources(data, settings.variable, settings.unwritten, fit.layout.variable)
    axes = given.get("sample_axes", fit.layout.sample_axes_of)
    return matching(Rows.of(sources, axes, settings.span), fit.layout, fit.options, "the model")


def matching(rows: Rows, layout: Layout, options: Options, expecting: str) -> Rows:
    layout.features.check_same(rows.features, rows.name, expecting)
    rows.check_usable(options.columns)
    return rows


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
