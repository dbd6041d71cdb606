"""What users should know of a fit to data with gaps."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from streampca.core.model import Model
from streampca.core.options import Options
from streampca.core.pairs import Pairs
from streampca.core.summary import Summary
from streampca.sources.axes import Axes


def doubts_about_gaps(
    summary: Summary, model: Model, options: Options, features: Axes
) -> Iterator[str]:
    if options.needs_all_features and summary.missing_share:
        yield (
            "`preprocess` scales rows by a total or a length that lacks their gaps, so such rows "
            "come out too large. `missing='drop'` leaves them out."
        )
    if not isinstance(summary.form, Pairs):
        return
    apart = summary.form.seldom_together()
    if len(apart):
        numbers = options.select(np.arange(features.size))[apart[0]]
        labels = zip(features.labels(numbers), numbers, strict=True)
        yield (
            f"The features {' and '.join(repr(text) if text else str(at) for text, at in labels)} "
            f"are seldom or never in the same row (such pairs: {len(apart):,}). A covariance from "
            "a few rows is a guess, and one from none is assumed to be 0. `exclude` rare features."
        )
    if summary.n_used < summary.seen.sum():
        yield (
            "With fewer rows than features, one pass estimates the gaps poorly. A `fit` of an "
            "array or a file with `solver='auto'` reads the rows again, and does better."
        )
