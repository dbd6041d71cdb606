"""The model file's schema: the name in the file of every value, and upgrades of older formats.

The names here are a promise to users, and those in the code are not. After renaming a class or
a field, point its entry at the new name. To store something new, add it here and to an upgrade.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core.factor import Factor
from streampca.core.filling import Fills
from streampca.core.form import Spectrum
from streampca.core.model import Model
from streampca.core.options import Options
from streampca.core.pairs import Pairs
from streampca.core.scatter import Scatter
from streampca.core.shifting import BIAS, ROUNDING
from streampca.core.solvers import svd
from streampca.core.summary import Summary
from streampca.fitted.fit import Fit
from streampca.fitted.layout import Layout
from streampca.fitted.limits import Limits
from streampca.fitted.record import Stretch
from streampca.sources.annotations import Roles
from streampca.sources.axes import Axes, Coordinate
from streampca.sources.formats import cf
from streampca.storage import archive
from streampca.storage.archive import Kind

VERSION = 2

KINDS = (
    Kind.of(
        "Fit",
        Fit,
        "options layout summary solver spectrum limits record set_aside is_weighted "
        "sample_weights merged_from",
        model="solved_model",
    ),
    Kind.of(
        "Options",
        Options,
        "n_components whiten center standardize solver tol missing missing_values preprocess "
        "sample_axes columns exclude feature_weights half_life rotation random_state",
    ),
    Kind.of("Layout", Layout, "features sample_axes sample_dims variable roles"),
    Kind.of("Roles", Roles, "index weight"),
    Kind.of("Axes", Axes, "shape dims coords named variable attrs members"),
    Kind.of("Coordinate", Coordinate, "dims values attrs"),
    Kind.of(
        "Summary",
        Summary,
        "weight origin offset form seen rounding bias precision fills",
        rows="n_rows",
        used="n_used",
        count="n_samples",
        first="first_row",
        squares="diagonal",
        coarse="fits_float32",
    ),
    Kind.of("Fills", Fills, "weight mean scatter outdated"),
    Kind.of("Scatter", Scatter, "matrix"),
    Kind.of("Pairs", Pairs, "weight origin weights offsets squares products"),
    Kind.of("Factor", Factor, "rows rank dropped uncertain"),
    Kind.of("Spectrum", Spectrum, "vectors errors rest_norm", squares="eigenvalues"),
    Kind.of(
        "Model",
        Model,
        "components variances variance_errors mean scaling weight total_variance "
        "residual_variances floor center whiten rotation",
        optimism="error_inflation",
    ),
    Kind.of("Limits", Limits, "squared_error t2 confidence method"),
    Kind.of("Stretch", Stretch, "source start stop listing content opening ctimes labels objects"),
)
SCHEMA = archive.Kinds(KINDS)

# Version 1 did not count the gaps that it filled. They are taken to be half of all values.
_SHARE_OF_GAPS = 0.5


def decode(header: dict[str, Any], arrays: Any, to_apply: bool) -> Fit:
    """From a file of any version. A fit that is only `to_apply` leaves the large arrays unread."""
    content, is_version_1 = header["content"]["fields"], header["version"] < 2
    summary = content["summary"]["fields"]
    if is_version_1:
        _upgrade_fields(content)
    if to_apply:
        summary["form"] = content["spectrum"] = content["sample_weights"] = None
    fit = archive.decode(header["content"], arrays, SCHEMA)
    return _upgrade_values(fit, summary["imputed"]) if is_version_1 else fit


def _upgrade_fields(fit: dict[str, Any]) -> None:
    layout, summary = fit["layout"]["fields"], fit["summary"]["fields"]
    features, variable = layout["features"]["fields"], layout["variable"]
    if not features["named"] or features["dims"] == ["feature"]:
        variable = None  # A plain array's name, or a table column's, says nothing of its values.
    elif features["dims"] != ["var"]:  # AnnData's matrices go by their whole key.
        variable = cf.quantity(variable)
    features |= {"variable": variable, "attrs": {"fields": {}}, "members": {"fields": {}}}
    layout["roles"] = {"type": "Roles", "fields": {"index": [], "weight": None}}
    for stretch in [*(fit["record"] or ()), *fit["set_aside"]]:
        stretch["fields"] |= {"ctimes": None, "labels": None, "objects": None}
    is_weighted = summary["count"] != summary["used"]
    fit |= {"spectrum": None, "is_weighted": is_weighted, "sample_weights": None, "merged_from": []}
    fit["options"]["fields"] |= dict.fromkeys(
        ["missing_values", "preprocess", "exclude", "rotation"]
    )
    fit["model"]["fields"]["rotation"] = None
    summary |= {"fills": None, "bias": None}
    if summary["form"]["type"] == "Factor":
        summary["form"]["fields"]["uncertain"] = 0.0
    if summary["form"]["type"] == "Spectrum":
        summary["form"]["fields"]["rest_norm"] = None
        fit["spectrum"], summary["form"] = summary["form"], None


def _upgrade_values(fit: Fit, has_filled_gaps: bool) -> Fit:
    summary = fit.summary
    bias = BIAS * ROUNDING[summary.precision] * summary.diagonal * (summary.rounding > 0)
    summary = replace(summary, bias=bias)
    if has_filled_gaps:
        gaps = _SHARE_OF_GAPS * summary.weight * summary.seen
        summary = replace(summary, fills=Fills.of(gaps, summary.mean))
    if (
        fit.spectrum is not None
    ):  # A wide fit kept only its components, from which a factor follows.
        tol, _ = fit.options.tolerance(summary.fits_float32)
        residual = np.sqrt(tol) if fit.solver == "krylov" else tol
        summary = svd.from_spectrum(summary, fit.options, fit.spectrum, residual)
    return replace(fit, summary=summary)
