"""From a block of rows to its summary."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from streampca.core import kernels, prepare, threads
from streampca.core.blocks import Block, fits_float32, rows_in
from streampca.core.devices import dtype_of
from streampca.core.filling import Filler, Fills
from streampca.core.options import Options
from streampca.core.pairs import Pairs
from streampca.core.shifting import BIAS, Sums, rough_mean
from streampca.core.solvers import Method
from streampca.core.summary import Summary, merge

# float32 loses squares below this. That matters if all are under the second, or are scaled up.
_VANISHING_SQUARE, _SMALL_SQUARE = 1e-20, 1e-5
# If the mean has more than this share of a column's squares, float32 loses over two digits of it.
_MOSTLY_MEAN = 0.99


def summarize(
    block: Block,
    first_row: int,
    sample_weights: np.ndarray | None,
    options: Options,
    method: Method,
    filler: Filler | None = None,
) -> Summary:
    """`first_row` is the block's place in the data. Without a `filler`, gaps go by pairs.

    A large block is taken in pieces, each with a shift of its own, which idle cores can share.
    """
    block = prepare.features(block, options, first_row)
    spans = threads.spans(block.shape[0], max(method.piece_rows(block), 1))

    def of_piece(span: slice) -> Summary:
        piece = block if len(spans) == 1 else rows_in(block, span)
        weights = None if sample_weights is None else sample_weights[span]
        return _summarize_piece(piece, first_row + span.start, weights, options, method, filler)

    return threads.fold(of_piece, spans, partial(merge, options=options, same_pass=True))


def _summarize_piece(
    block: Block,
    first_row: int,
    sample_weights: np.ndarray | None,
    options: Options,
    method: Method,
    filler: Filler | None,
) -> Summary:
    n_rows, width = block.shape
    empty = replace(Summary.empty(width, n_rows), fits_float32=fits_float32(dtype_of(block)))
    all_weights = prepare.row_weights(n_rows, sample_weights, options)
    used = np.arange(n_rows)
    if sample_weights is not None and not sample_weights.all():
        used = np.flatnonzero(sample_weights)
        block = kernels.of(block).take_rows(block, sample_weights > 0)
    if not len(used):
        return Summary.empty(width, n_rows)
    weights = None if all_weights is None else all_weights[used]

    # The sums reveal NaN and inf, so clean data is never scanned for them.
    sums = _sums(block, weights, first_row, options, method)
    seen, fills, sums_of = np.ones(width, bool), None, _sums
    if sums is None and not prepare.all_finite(block):
        complete = prepare.without_gaps(block, first_row + used, options, filler)
        block, used, seen = complete.block, used[complete.keep], complete.seen
        if not len(used):
            return replace(Summary.empty(width, n_rows), seen=seen)
        weights = None if all_weights is None else all_weights[used]
        if complete.gaps is not None and filler is not None:
            in_gaps = complete.gaps.sum(axis=0) if weights is None else weights @ complete.gaps
            fills = Fills.of(np.where(seen, in_gaps, 0.0), filler.means)
        elif complete.gaps is not None:
            sums_of = _sums_by_pairs
        sums = sums_of(block, weights, first_row, options, method)
    if sums is None and method.precision == "float32":  # Its range or its digits do not do.
        method = replace(method, precision="float64")  # type: ignore[type-var]
        sums = sums_of(block, weights, first_row, options, method)
    if sums is None:
        problem = "has values from row {row} on whose squares overflow float64. Rescale them."
        raise prepare.BadValue(problem, first_row)

    weight = float(len(used) if weights is None else weights.sum())
    summary = replace(
        empty,
        weight=weight,
        origin=sums.shift.astype(np.float64),
        offset=sums.offset,
        diagonal=np.maximum(sums.squares - weight * sums.offset**2, 0),
        form=sums.form if weight else None,
        n_used=len(used),
        n_samples=float(len(used) if sample_weights is None else sample_weights[used].sum()),
        first_row=first_row + int(used[0]),
        seen=seen,
        rounding=method.rounding * sums.squares,
        bias=BIAS * method.rounding * sums.squares,
        precision=method.precision,
        fills=fills,
    )
    return summary.with_pairs(summary.form) if isinstance(summary.form, Pairs) else summary


def _sums_by_pairs(
    block: Block, weights: np.ndarray | None, first_row: int, options: Options, method: Method
) -> Sums | None:
    """As `_sums`, for a block that still has its gaps."""
    with np.errstate(all="ignore"):
        pairs = Pairs.of_rows(block, weights, method.precision)
        offset = pairs.offsets.diagonal()
        sums = Sums(pairs.origin, offset, pairs.diagonal + pairs.weight * offset**2, pairs)
    underflows = method.precision == "float32" and _underflows(block, sums, options)
    return sums if np.isfinite(pairs.squares).all() and not underflows else None


def _sums(
    block: Block, weights: np.ndarray | None, first_row: int, options: Options, method: Method
) -> Sums | None:
    """None if a value is not finite, or if the squares are beyond the method's precision."""
    with np.errstate(all="ignore"):
        shift, spread = rough_mean(block, weights)
        if not np.isfinite(spread).all():
            return None
        sums = method.sums(block, weights, shift, spread, first_row)
    if not (np.isfinite(sums.offset).all() and np.isfinite(sums.squares).all()):
        return None
    if method.precision == "float32" and (
        _underflows(block, sums, options) or _cancels(sums, block, weights)
    ):
        return None
    return sums


def _cancels(sums: Sums, block: Block, weights: np.ndarray | None) -> bool:
    """Whether a mean that was not shifted away, as in a sparse column, dwarfs the spread."""
    weight = block.shape[0] if weights is None else weights.sum()
    return bool((weight * sums.offset**2 > _MOSTLY_MEAN * sums.squares).any())


def _underflows(block: Block, sums: Sums, options: Options) -> bool:
    """Whether a column that matters has values whose squares vanished in float32."""
    vanishing = np.flatnonzero(sums.squares < _VANISHING_SQUARE)
    rescaled = options.standardize or options.feature_weights is not None
    if not len(vanishing) or not (rescaled or sums.squares.max() < _SMALL_SQUARE):
        return False
    columns = kernels.to_dense(kernels.of(block).take_columns(block, vanishing))
    return bool((np.abs(columns - sums.shift[vanishing]) > 0).any())
