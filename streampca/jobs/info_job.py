"""What streampca understands of a model file or a source."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Unpack

import numpy as np

from streampca.core.options import Options
from streampca.jobs.settings import InfoKeywords, split, with_keywords
from streampca.location import Location
from streampca.report.numbers import options_in_words
from streampca.sources import joining
from streampca.sources.opening import open_sources
from streampca.sources.paths import is_path
from streampca.sources.roles import with_roles
from streampca.storage import model_file


@with_keywords
def info(path: Any, **keywords: Unpack[InfoKeywords]) -> dict[str, Any]:
    """Show what is understood of a model or of some data, without reading any values.

    Parameters
    ----------
    path : path, glob, array or a list of those
        A model's .npz file, or the data.
    {keywords}

    Returns
    -------
    dict
        For data, its shape, axes, coordinates and decoding. For a model, its variances, options,
        limits and sources.

    Examples
    --------
    >>> import numpy as np
    >>> info(np.zeros((10, 4, 3)), sample_axes=[0, 1])["rows"]
    40
    """
    given, settings = split("info", keywords)
    first = path[0] if isinstance(path, list | tuple) and len(path) == 1 else path
    place = Location.of(first, settings.storage_options) if is_path(first) else None
    if place is not None and place.version() and model_file.is_model(place):
        return _model(place)
    sources = open_sources(path, settings.variable, "fill", None, settings.storage_options)
    sources = with_roles(sources, settings.roles)
    default = (0,) if len(sources) == 1 else 0  # One map is shown, though a fit would refuse it.
    rows = joining.for_new_model(sources, Options(sample_axes=given.get("sample_axes", default)))
    part = rows.parts[0]
    source = part.source
    chunks = source.chunks and [
        int(np.diff(source.edges(a)).max(initial=0)) if isinstance(c, np.ndarray) else c
        for a, c in enumerate(source.chunks)
    ]
    names = rows.features.names
    return {
        "sources": [each.name for each in sources],
        "shape": list(source.shape),
        "dtype": str(source.dtype),
        "chunks": chunks,
        "sample_axes": list(part.axes[0]),
        "rows": rows.shape[0],
        "features": rows.shape[1],
        "row_axes": str(rows.samples),
        "feature_axes": str(rows.features),
        "coordinates": list(rows.samples.coords | rows.features.coords),
        "decoding": str(source.packing or "none"),
        "sparse": source.density is not None,
        "not_numeric": [i if names is None else str(names[i]) for i in source.unusable],
    }


def _model(place: Location) -> dict[str, Any]:
    fit = model_file.load(place)
    model = fit.model
    return {
        "model_id": model.id,
        "rows": fit.summary.n_used,
        "features": len(model.mean),
        "features_used": int(model.mask.sum()),
        "feature_axes": str(fit.layout.features),
        "components": len(model.variances),
        "variance_kept": float(model.variance_ratios.sum()),
        "explained_variance": model.shown.variances.tolist(),
        "solver": fit.solver,
        "can_merge": True,
        "merges_exactly": not fit.summary.is_truncated and fit.summary.fills is None,
        "options": options_in_words(fit.options),
        "limits": asdict(fit.control_limits()),
        "sources": list(dict.fromkeys(stretch.source for stretch in fit.record or ())),
        "source_rows": [fit.record[0].start, fit.record[-1].stop] if fit.record else None,
    }
