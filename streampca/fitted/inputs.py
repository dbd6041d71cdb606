"""From opened sources to rows: for a new model, against one that exists, or as its scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.model import Model
from streampca.core.options import Options
from streampca.errors import InputError
from streampca.fitted.fit import Fit
from streampca.location import Location
from streampca.sources import joining
from streampca.sources.base import Source
from streampca.sources.binding import bind
from streampca.sources.failures import reading
from streampca.sources.formats.arrays import check_codes
from streampca.sources.opening import open_sources
from streampca.sources.paths import is_path
from streampca.sources.roles import with_usual_roles
from streampca.sources.rows import Rows


def first_rows(
    sources: Sequence[Source], options: Options, span: slice = slice(None)
) -> tuple[Rows, Options]:
    """The rows that give a new model its features, and the options bound to those."""
    _check_codes(sources, options)
    rows = joining.for_new_model(sources, options)
    bound = bind(with_weights_loaded(options), rows)
    if options.columns is None:
        rows.check_meant(bound.columns)
    if options.needs_all_features:
        rows.check_no_labels_in_totals(bound.columns)
    return joining.snapshot_of(rows, span), bound


def _check_codes(sources: Sequence[Source], options: Options) -> None:
    if options.missing_values:
        for source in sources:
            for member in source.members:
                check_codes(member, options.missing_values)


def with_weights_loaded(options: Options) -> Options:
    """`feature_weights` may be the path of a .npy file."""
    weights = options.feature_weights
    if not is_path(weights) or weights == "latitude":
        return options
    what, place = f"`feature_weights={str(weights)!r}`", Location.of(weights)
    if place.version() is None:
        if isinstance(weights, str):
            return options  # It may be a name in the data.
        raise InputError(f"{what} is not a file. Give the path of a .npy file.")
    with reading(what), place.open() as file:
        return replace(options, feature_weights=np.lib.format.read_array(file))


def rows_for(
    sources: Sequence[Source],
    fit: Fit,
    needed: np.ndarray | None,
    expecting: str,
    sample_axes: Any = None,
    span: slice = slice(None),
) -> Rows:
    """Arranged and aligned as the fit's data was. The features `needed` must be there."""
    _check_codes(sources, fit.options)
    layout = fit.layout

    def sample_axes_of(source: Source) -> Any:
        return layout.sample_axes_of(source) if sample_axes is None else sample_axes

    sources = with_usual_roles(sources, layout.roles)
    present = None if fit.options.needs_all_features else needed
    rows = joining.for_model(sources, sample_axes_of, layout.features, present, expecting)
    rows.check_usable(needed)
    return joining.snapshot_of(rows, span)


def open_scores(
    path: Any, model: Model, span: slice, storage_options: Mapping[str, Any] | None = None
) -> Rows:
    """Scores as rows, if they can be this model's."""
    source, *others = open_sources(path, storage_options=storage_options)
    if others:
        raise InputError(f"{source.name} is one of {len(others) + 1:,} files. Give one of scores.")
    if source.model_id not in (None, model.id):
        raise InputError(
            f"{source.name} was made by model {source.model_id}, not by this one ({model.id}). "
            "Give that model, with any `rotation` that the scores had, or project the data again."
        )
    if source.shape[-1] != len(model.variances):
        raise InputError(
            f"{source.name} has {source.shape[-1]:,} values a row, but the model has "
            f"{len(model.variances):,} components. Give scores that this model made."
        )
    rows = joining.for_new_model([source], Options(sample_axes=tuple(range(len(source.shape) - 1))))
    return joining.snapshot_of(rows, span)
