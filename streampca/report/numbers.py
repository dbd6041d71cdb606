"""The content of report.json. The page and the figures are made from it."""

from __future__ import annotations

import json
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import numpy as np

from streampca.core import derived
from streampca.core.options import Options
from streampca.fitted.fit import Fit
from streampca.fitted.limits import Limits
from streampca.report.statistics import PROFILE_POINTS, Histogram, Statistics, course_step
from streampca.sources.rows import Rows
from streampca.version import __version__

SCHEMA_VERSION = 1
QUANTILES = (0.5, 0.9, 0.95, 0.99, 0.999)
FEW_FEATURES = 12  # As many labelled bars as fit in one figure.
_WORST_FEATURES = 10  # Lines in the page's table; `feature_rmse` has every feature.
_PROFILES = 3  # Rows given in full. Each can add thousands of values to the file.
_LONGEST_OPTION = 8  # Values of an array option that still fit on a line.
_ROUNDING_MARGIN = 10  # Times the model's rounding floor, which is itself only an estimate.
_HISTOGRAM_BINS = 60  # At most, so that each stays a few pixels wide.
_HISTOGRAM_TAIL = 0.001  # The share of rows clipped into the first bin, lest they stretch the axis.
_HISTOGRAM_RANGE = 1e-12  # The least ratio of first edge to last, so that rounding gets no bins.


def build(
    fit: Fit,
    rows: Rows,
    statistics: Statistics,
    limits: Limits,
    flagged: tuple[int, int, int],
    gates: dict[str, float | None],
    training: bool,
) -> dict[str, Any]:
    """The report as plain values. `flagged` counts rows past the error limit, T²'s and either."""
    model = fit.model
    count = statistics.scored
    about = {
        "streampca": __version__,
        "schema_version": SCHEMA_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "model_id": model.id,
        "source": rows.name,
        "training": training,
        "rows": rows.shape[0],
        "skipped_rows": rows.shape[0] - count,
        "features": len(model.mean),
        "features_used": np.count_nonzero(model.mask),
        "components": len(model.variances),
    }
    if not count:  # Only a monitor reports this, as a failed gate.
        nothing = {"reconstruction_error": {"mean": None}, "flagged_rows": 0}
        return _plain(about | nothing | {"limits": asdict(limits)})
    past_error_limit, past_t2_limit, past_either = flagged
    flagged_share = past_either / count
    _, error_sums = statistics.course
    mean_error = error_sums.sum() / count
    largest_error = statistics.peaks.max()
    mean_squared_scores = statistics.score_squares / count
    rmse = _feature_rmse(fit, statistics)
    content = about | {
        "explained_variance": model.variances,
        "explained_variance_ratio": model.variance_ratios,
        "sampling_error": derived.sampling_errors(model.variances, model),
        "missing_share": statistics.n_gaps / (count * np.count_nonzero(model.mask)),
        "reconstruction_error": {
            "mean": mean_error,
            "max": largest_error,
            "quantiles": _quantiles(statistics.errors, largest_error),
        },
        "t2": {
            "mean": mean_squared_scores @ model.inverse_deviations**2,
            "max": statistics.t2.quantile(1),
            "quantiles": _quantiles(statistics.t2, np.inf),
        },
        "error_by_components": _error_by_components(mean_error, mean_squared_scores),
        "limits": asdict(limits),
        "flagged_rows": past_either,
        "flagged": {"squared_error": past_error_limit, "t2": past_t2_limit, "share": flagged_share},
        "gates": _gates(gates, {"max_error": mean_error, "max_flagged": flagged_share}),
        "drift": _drift(fit, statistics, mean_error, training),
        "worst_rows": _worst_rows(fit, rows, statistics),
        "worst_features": _worst_features(fit, statistics, rmse, mean_error * count),
        "model": {
            "rows": fit.summary.n_used,
            "solver": fit.solver,
            "precision": fit.summary.precision,
            "within_tolerance": fit.accurate,
            "options": options_in_words(fit.options),
        },
        "feature_rmse": rmse,
        "error_along_rows": _error_along_rows(rows, statistics),
        "error_histogram": _histogram(statistics.errors),
        "sample": _sample(rows, statistics),
        "profiles": _profiles(fit, statistics),
    }
    return _plain(content)


def dumps(content: dict[str, Any]) -> str:
    """One top-level key a line: readable at the top, and not a million lines below."""
    lines = [
        f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}"
        for key, value in content.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def options_in_words(options: Options) -> dict[str, Any]:
    """The options that differ from the defaults, with long arrays only counted."""
    values = {}
    for name in options.differences(Options()):
        value = getattr(options, name)
        is_long = isinstance(value, np.ndarray) and value.size > _LONGEST_OPTION
        values[name] = f"{value.size:,} values" if is_long else value
    return _plain(values)


def _quantiles(histogram: Histogram, largest: float) -> dict[str, float]:
    return {str(share): min(histogram.quantile(share), largest) for share in QUANTILES}


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


def _gates(gates: dict[str, float | None], measured: dict[str, float]) -> dict[str, Any]:
    failed = []
    for name, value in measured.items():
        gate = gates.get(name)
        if gate is not None and value > gate:
            failed.append(name)
    return {**gates, "failed": failed}


def _error_by_components(mean_error: float, mean_squared_scores: np.ndarray) -> np.ndarray:
    """The error with fewer components is the error with all plus the scores left out."""
    from_here_on = np.cumsum(mean_squared_scores[::-1])[::-1]
    left_out = np.append(from_here_on[1:], 0)
    return mean_error + left_out


def _divisors(fit: Fit) -> np.ndarray:
    """Dividing by these restores the input's units. NaN where the scaling erased a feature."""
    model = fit.model
    return np.where(model.scaling > 0, model.scaling, np.nan)


def _feature_rmse(fit: Fit, statistics: Statistics) -> np.ndarray:
    """In the input's units, with NaN for features that the model does not use."""
    model = fit.model
    rmse = np.full(len(model.mean), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        rmse[model.mask] = np.sqrt(statistics.feature_errors / statistics.scored)
        return rmse / _divisors(fit)


def _worst_features(
    fit: Fit, statistics: Statistics, rmse: np.ndarray, total_error: float
) -> list[dict[str, Any]]:
    order = np.argsort(-statistics.feature_errors, kind="stable")[:_WORST_FEATURES]
    errors = statistics.feature_errors[order]
    features = np.flatnonzero(fit.model.mask)[order]
    labels = fit.layout.features.labels(features)
    return [
        {
            "feature": feature,
            "label": label,
            "rmse": rmse[feature],
            "share": _ratio(error, total_error),
        }
        for feature, label, error in zip(features, labels, errors, strict=True)
    ]


def _error_along_rows(rows: Rows, statistics: Statistics) -> dict[str, Any]:
    counts, sums = statistics.course
    starts = np.arange(len(counts)) * course_step(rows.shape[0])
    with np.errstate(divide="ignore", invalid="ignore"):
        means = sums / counts
    return {
        "first_rows": _row_numbers(rows, starts),
        "first_times": rows.samples.times(starts),
        "mean": means,
        "max": np.where(counts > 0, statistics.peaks, np.nan),
    }


def _sample(rows: Rows, statistics: Statistics) -> dict[str, Any]:
    sample = statistics.sample
    return {
        "row": _row_numbers(rows, sample[:, 0]),
        "time": rows.samples.times(sample[:, 0]),
        "squared_error": sample[:, 1],
        "t2": sample[:, 2],
        "scores": sample[:, 3:],
    }


def _drift(fit: Fit, statistics: Statistics, mean_error: float, training: bool) -> dict[str, Any]:
    """How the rows scored differ from those that the model was fitted to."""
    model = fit.model
    count = statistics.scored
    kept = statistics.score_squares.sum() / count
    training_error = model.residual_variances[0] * fit.summary.degrees_of_freedom / model.weight
    shift = statistics.feature_sums / count
    if not model.center:
        shift = shift - (model.mean * model.scaling)[model.mask]
    spread = (
        fit.summary.diagonal
        @ fit.summary.scaling(fit.options) ** 2
        / fit.summary.degrees_of_freedom
    )
    # Rounding is all there is to compare when the components explain everything.
    resolved = training_error > (_ROUNDING_MARGIN * model.floor) ** 2 * model.total_variance
    return {
        "mean_shift": _ratio(np.sqrt(shift @ shift), np.sqrt(spread)),
        "variance_retained": _ratio(kept, kept + mean_error),
        "training_variance_retained": model.variance_ratios.sum(),
        "error_ratio": mean_error / training_error if resolved else None,
        "expected_error_ratio": 1.0 if training else model.error_inflation,
    }


def _worst_rows(fit: Fit, rows: Rows, statistics: Statistics) -> list[dict[str, Any]]:
    worst = statistics.worst
    used = np.flatnonzero(fit.model.mask)
    divisors = _divisors(fit)
    entries = []
    for i, label in enumerate(rows.samples.row_labels(worst.rows)):
        part, row = rows.locate(int(worst.rows[i]))
        if part.source is not rows.parts[-1].source or part.offset:
            # With several sources, the overall number does not say where to look.
            place = f"({part.source.name}, row {row:,})"
            label = f"{label} {place}" if label else place
        features = used[worst.features[i]]
        names = fit.layout.features.labels(features)
        blamed = [
            {
                "feature": feature,
                "label": name,
                "residual": residual / divisors[feature],
                "share": _ratio(residual**2, worst.errors[i]),
            }
            for feature, name, residual in zip(features, names, worst.residuals[i], strict=True)
        ]
        entries.append(
            {
                "row": part.offset + row,
                "label": label,
                "squared_error": worst.errors[i],
                "t2": worst.t2[i],
                "features": blamed,
            }
        )
    return entries


def _profiles(fit: Fit, statistics: Statistics) -> dict[str, Any]:
    """The few worst rows and their reconstructions, in the input's units."""
    model = fit.model
    grid = fit.layout.features.picture(PROFILE_POINTS)
    if grid.ndim == 1:
        grid = grid[model.mask[grid]]
    kept = statistics.worst.profiles[:_PROFILES]
    values = np.full((len(kept), 2, *grid.shape), np.nan)
    values[..., model.mask[grid]] = kept
    divisors = _divisors(fit)
    values = values / divisors[grid] + model.subtracted[grid]
    few = grid.ndim == 1 and len(grid) <= FEW_FEATURES
    variances = derived.per_feature(
        derived.variance, fit.summary, fit.options, len(divisors), np.nan
    )
    return {
        "features": grid,
        "values": values[:, 0],
        "reconstructions": values[:, 1],
        "mean": model.mean[grid] if few else None,
        "deviation": np.sqrt(variances[grid]) if few else None,
        "labels": fit.layout.features.labels(grid) if few else None,
    }


def _row_numbers(rows: Rows, positions: np.ndarray) -> np.ndarray:
    """Positions among the rows scored, as row numbers of the data that was given."""
    index = np.searchsorted(rows.starts, positions, "right") - 1
    firsts = np.array([part.offset + part.start for part in rows.parts])
    return (firsts[index] + positions - rows.starts[index]).astype(np.int64)


def _histogram(histogram: Histogram) -> dict[str, np.ndarray]:
    """The errors in few enough bins to draw, of equal width on a logarithmic axis."""
    values = histogram.values()
    positive = values[values > 0]
    high = positive.max(initial=0) or 1.0
    low = histogram.quantile(_HISTOGRAM_TAIL) or high
    low = min(low, high / 2)  # Errors that are all equal still need a range.
    low = max(low, high * _HISTOGRAM_RANGE)
    # Few rows in many bins would look like noise.
    bins = min(_HISTOGRAM_BINS, int(2 * histogram.counts.sum() ** 0.5))
    edges = np.geomspace(low, high, bins + 1)
    counts, _ = np.histogram(np.clip(values, low, high), edges, weights=histogram.counts)
    if not len(positive):
        counts = np.zeros_like(counts)  # Clipping must not make errors where there are none.
    return {"edges": edges, "counts": counts}


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN or inf, so those become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return np.where(np.isfinite(value), value, None).tolist()  # type: ignore[call-overload]
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and not np.isfinite(value):
        return None
    return value
