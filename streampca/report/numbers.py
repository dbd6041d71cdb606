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
FEW_FEATURES = 12
_WORST_FEATURES = 10
_PROFILES = 3
_HISTOGRAM_BINS = 60


def build(
    fit: Fit,
    rows: Rows,
    statistics: Statistics,
    limits: Limits,
    flagged: tuple[int, int, int],
    gates: dict[str, float | None],
    training: bool,
) -> dict[str, Any]:
    """`flagged` counts rows past the error limit, the T² limit and either."""
    model, count, step = fit.model, statistics.scored, course_step(rows.shape[0])
    used = np.flatnonzero(model.mask)
    counts, sums = statistics.course
    mean, largest = sums.sum() / count, statistics.peaks.max()
    score_means = statistics.score_squares / count
    # The error with fewer components is the error with all plus the scores left out.
    by_components = mean + np.append(np.cumsum(score_means[:0:-1])[::-1], 0)
    scaling = model.scaling[used]
    with np.errstate(divide="ignore", invalid="ignore"):
        rmse = np.full(len(model.mean), np.nan)
        rmse[used] = np.sqrt(statistics.feature_errors / count) / np.where(
            scaling > 0, scaling, np.nan
        )
        course = sums / counts
    blamed = np.argsort(-statistics.feature_errors, kind="stable")[:_WORST_FEATURES]
    failed = {"max_error": mean, "max_flagged": flagged[2] / count}
    sample = statistics.sample
    content = {
        "streampca": __version__,
        "schema_version": SCHEMA_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "model_id": model.id,
        "source": rows.name,
        "training": training,
        "rows": rows.shape[0],
        "skipped_rows": rows.shape[0] - count,
        "features": len(model.mean),
        "features_used": len(used),
        "components": len(model.variances),
        "explained_variance": model.variances,
        "explained_variance_ratio": model.variance_ratios,
        "reconstruction_error": {
            "mean": mean,
            "max": largest,
            "quantiles": _quantiles(statistics.errors, largest),
        },
        "t2": {
            "mean": score_means @ model.inverse_deviations**2,
            "max": statistics.t2.quantile(1),
            "quantiles": _quantiles(statistics.t2, np.inf),
        },
        "error_by_components": by_components,
        "limits": asdict(limits),
        "flagged_rows": flagged[2],
        "flagged": {"squared_error": flagged[0], "t2": flagged[1], "share": flagged[2] / count},
        "gates": gates
        | {"failed": [k for k, v in failed.items() if (gate := gates[k]) is not None and v > gate]},
        "drift": _drift(fit, statistics, mean, training),
        "worst_rows": _worst_rows(fit, rows, statistics),
        "worst_features": [
            {
                "feature": used[i],
                "label": label,
                "rmse": rmse[used[i]],
                "share": _ratio(statistics.feature_errors[i], mean * count),
            }
            for i, label in zip(blamed, fit.layout.features.labels(used[blamed]), strict=True)
        ],
        "model": {
            "rows": fit.summary.used,
            "solver": fit.solver,
            "precision": fit.summary.precision,
            "within_tolerance": fit.accurate,
            "options": options_in_words(fit.options),
        },
        "feature_rmse": rmse,
        "error_along_rows": {
            "first_rows": _numbers(rows, np.arange(len(counts)) * step),
            "mean": course,
            "max": np.where(counts > 0, statistics.peaks, np.nan),
        },
        "error_histogram": _histogram(statistics.errors),
        "sample": {
            "row": _numbers(rows, sample[:, 0]),
            "squared_error": sample[:, 1],
            "t2": sample[:, 2],
            "scores": sample[:, 3:],
        },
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
    values = {
        name: getattr(options, name) for name in options.differences(Options()) if name != "memory"
    }
    return _plain(
        {
            k: f"{v.size:,} values" if isinstance(v, np.ndarray) and v.size > 8 else v
            for k, v in values.items()
        }
    )


def _quantiles(histogram: Histogram, largest: float) -> dict[str, float]:
    return {str(share): min(histogram.quantile(share), largest) for share in QUANTILES}


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


def _drift(fit: Fit, statistics: Statistics, mean_error: float, training: bool) -> dict[str, Any]:
    model, count = fit.model, statistics.scored
    kept = statistics.score_squares.sum() / count
    usual = model.residual_variances[0] * fit.summary.freedom / model.weight
    shift = statistics.feature_sums / count
    if not model.center:
        shift = shift - (model.mean * model.scaling)[model.mask]
    spread = fit.summary.squares @ fit.summary.scaling(fit.options) ** 2 / fit.summary.freedom
    # Rounding is all there is to compare when the components explain everything.
    resolved = usual > (10 * model.floor) ** 2 * model.total_variance
    return {
        "mean_shift": _ratio(np.sqrt(shift @ shift), np.sqrt(spread)),
        "variance_retained": _ratio(kept, kept + mean_error),
        "training_variance_retained": model.variance_ratios.sum(),
        "error_ratio": mean_error / usual if resolved else None,
        "expected_error_ratio": 1.0 if training else model.optimism,
    }


def _worst_rows(fit: Fit, rows: Rows, statistics: Statistics) -> list[dict[str, Any]]:
    model, worst = fit.model, statistics.worst
    used = np.flatnonzero(model.mask)
    scaling = np.where(model.scaling > 0, model.scaling, np.nan)
    entries = []
    for i, label in enumerate(rows.samples.labels(worst.rows)):
        part, row = rows.locate(int(worst.rows[i]))
        if part.source is not rows.parts[-1].source or part.offset:
            label = f"{label} " * bool(label) + f"({part.source.name}, row {row:,})"
        features = used[worst.features[i]]
        blame = zip(features, fit.layout.features.labels(features), worst.residuals[i], strict=True)
        entries.append(
            {
                "row": part.offset + row,
                "label": label,
                "squared_error": worst.errors[i],
                "t2": worst.t2[i],
                "features": [
                    {
                        "feature": j,
                        "label": name,
                        "residual": r / scaling[j],
                        "share": _ratio(r**2, worst.errors[i]),
                    }
                    for j, name, r in blame
                ],
            }
        )
    return entries


def _profiles(fit: Fit, statistics: Statistics) -> dict[str, Any]:
    """The few worst rows and their reconstructions, in the input's units."""
    model, grid = fit.model, fit.layout.features.picture(PROFILE_POINTS)
    if grid.ndim == 1:
        grid = grid[model.mask[grid]]
    kept = statistics.worst.profiles[:_PROFILES]
    values = np.full((len(kept), 2, *grid.shape), np.nan)
    values[..., model.mask[grid]] = kept
    scaling = np.where(model.scaling > 0, model.scaling, np.nan)
    values = values / scaling[grid] + model.subtracted[grid]
    few = grid.ndim == 1 and len(grid) <= FEW_FEATURES
    variances = derived.per_feature(
        derived.variance, fit.summary, fit.options, len(scaling), np.nan
    )
    return {
        "features": grid,
        "values": values[:, 0],
        "reconstructions": values[:, 1],
        "mean": model.mean[grid] if few else None,
        "deviation": np.sqrt(variances[grid]) if few else None,
        "labels": fit.layout.features.labels(grid) if few else None,
    }


def _numbers(rows: Rows, positions: np.ndarray) -> np.ndarray:
    """Positions among the rows scored, as row numbers of the data that was given."""
    index = np.searchsorted(rows.starts, positions, "right") - 1
    firsts = np.array([part.offset + part.start for part in rows.parts])
    return (firsts[index] + positions - rows.starts[index]).astype(np.int64)


def _histogram(histogram: Histogram) -> dict[str, Any]:
    values = histogram.values()
    positive = values[values > 0]
    high = positive.max(initial=0) or 1.0
    low = max(min(histogram.quantile(0.001) or high, high / 2), high * 1e-12)
    edges = np.geomspace(
        low, high, min(_HISTOGRAM_BINS, int(2 * histogram.counts.sum() ** 0.5)) + 1
    )
    counts, _ = np.histogram(np.clip(values, low, high), edges, weights=histogram.counts)
    return {"edges": edges, "counts": counts * bool(len(positive))}


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN or inf, so those become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return np.where(np.isfinite(value), value, None).tolist()  # type: ignore[call-overload]
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return None if isinstance(value, float) and not np.isfinite(value) else value
