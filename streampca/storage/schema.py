"""The model file's schema: the name in the file of every value, and upgrades of older formats.

The names here are a promise to users, and those in the code are not. After renaming a class or
a field, point its entry at the new name. To store something new, add it here and to an upgrade.
"""

from __future__ import annotations

from typing import Any

from streampca.core.forms import Factor, Scatter, Spectrum
from streampca.core.model import Model
from streampca.core.options import Options
from streampca.core.summary import Summary
from streampca.fitted.fit import Fit, Layout
from streampca.fitted.limits import Limits
from streampca.fitted.record import Stretch
from streampca.sources.axes import Axes, Coordinate
from streampca.sources.formats import cf
from streampca.storage.archive import Kind

VERSION = 2

KINDS = (
    Kind.of("Fit", Fit, "options layout summary solver model limits record set_aside"),
    Kind.of(
        "Options",
        Options,
        "n_components whiten center standardize solver tol missing sample_axes columns "
        "feature_weights half_life memory random_state",
    ),
    Kind.of("Layout", Layout, "features sample_axes sample_dims variable"),
    Kind.of("Axes", Axes, "shape dims coords named variable attrs"),
    Kind.of("Coordinate", Coordinate, "dims values attrs"),
    Kind.of(
        "Summary",
        Summary,
        "rows first used count weight origin offset squares seen rounding precision coarse "
        "imputed form",
    ),
    Kind.of("Scatter", Scatter, "matrix"),
    Kind.of("Factor", Factor, "rows rank dropped"),
    Kind.of("Spectrum", Spectrum, "squares vectors errors"),
    Kind.of(
        "Model",
        Model,
        "components variances variance_errors mean scaling weight total_variance "
        "residual_variances optimism floor center whiten missing",
    ),
    Kind.of("Limits", Limits, "squared_error t2 confidence method"),
    Kind.of("Stretch", Stretch, "source start stop listing content opening ctimes labels objects"),
)


def upgrade(content: dict[str, Any], version: int) -> None:
    """Bring the JSON content of a file of that version up to the present one."""
    if version < 2:
        _from_version_1(content["fields"])


def _from_version_1(fit: dict[str, Any]) -> None:
    layout = fit["layout"]["fields"]
    features, variable = layout["features"]["fields"], layout["variable"]
    if not features["named"] or features["dims"] == ["feature"]:
        variable = None  # A plain array's name, or a table column's, says nothing of its values.
    elif features["dims"] != ["var"]:  # AnnData's matrices go by their whole key.
        variable = cf.quantity(variable)
    features |= {"variable": variable, "attrs": {"fields": {}}}
    for stretch in [*(fit["record"] or ()), *fit["set_aside"]]:
        stretch["fields"] |= {"ctimes": None, "labels": None, "objects": None}
