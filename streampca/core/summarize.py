"""From a block of rows to its summary, in pieces, with gaps and weightless rows set aside."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from streampca.core import missing, threads
from streampca.core.blocks import (
    Block,
    fits_float32,
    kept_rows,
)
from streampca.core.options import Options
from streampca.core.summary import Summary, merge
from streampca.core.sums import ROUNDING, Recipe, Sums, stays_sparse, sums_of


def summarize(
    block: Block, start: int, weights: np.ndarray | None, options: Options, recipe: Recipe
) -> Summary:
    """Summarise a block whose first row is row `start` of the data."""
    block = options.select(block)
    height, width = block.shape
    step = recipe.piece_rows(width)
    if stays_sparse(block) and recipe.solver != "svd":
        step = max(height, 1)

    def piece(span: slice) -> Summary:
        rows = block if height <= step else block[span]
        counts = None if weights is None else weights[span]
        return _piece(rows, start + span.start, counts, options, recipe)

    both = partial(merge, options=options, independent=True)
    return threads.fold(piece, threads.spans(height, step), both)


def _piece(
    block: Block, start: int, weights: np.ndarray | None, options: Options, recipe: Recipe
) -> Summary:
    """Set aside rows without weight or values, then take the sums of the rest."""
    height, width = block.shape
    rows, seen, coarse = np.arange(start, start + height), np.ones(width, bool), block.dtype
    counts, imputed = weights, False
    if options.half_life:
        weights = options.decay(height) * (1 if counts is None else counts)
    if counts is not None and not counts.all():
        block, rows = kept_rows(block, counts > 0), rows[counts > 0]
    if not len(rows):
        return Summary.empty(width, height)

    def attempt(recipe: Recipe) -> Sums | None:
        kept = None if weights is None else weights[rows - start]
        with np.errstate(all="ignore"):
            return sums_of(block, kept, start, options, recipe)

    # The sums reveal NaN and inf, so clean data is never scanned for them.
    if (sums := attempt(recipe)) is None and not missing.all_finite(block):
        block, keep, seen = missing.clean(block, rows, options, recipe.means)
        rows, imputed = rows[keep], recipe.means is not None
        if not len(rows):
            return replace(Summary.empty(width, height), seen=seen)
        sums = attempt(recipe)
    if sums is None:  # The squares are out of float32's range.
        sums = attempt(recipe := replace(recipe, precision="float64"))
    if sums is None:
        raise missing.BadValue(
            "has values from row {row} on whose squares overflow float64. Rescale them.", start
        )
    return Summary(
        rows=height,
        first=int(rows[0]),
        used=len(rows),
        count=float(len(rows) if counts is None else counts[rows - start].sum()),
        weight=sums.weight,
        origin=sums.shift,
        offset=sums.offset,
        squares=np.maximum(sums.squares - sums.weight * sums.offset**2, 0),
        seen=seen,
        rounding=sums.squares * (0 if recipe.solver == "svd" else ROUNDING[recipe.precision]),
        precision=recipe.precision,
        coarse=fits_float32(coarse),
        imputed=imputed,
        form=sums.form if sums.weight else None,
    )
