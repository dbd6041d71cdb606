"""What a model says of a block's rows, whatever their kind, their dtype and their gaps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from streampca.core import kernels, prepare, threads
from streampca.core.blocks import (
    Block,
    fits_float32,
    is_sparse,
    rows_in,
    rows_worth_a_piece,
    tile_rows,
)
from streampca.core.devices import (
    Array,
    Device,
    cast,
    device_of,
    dtype_of,
    is_tensor,
    like,
    namespace,
    to_host,
)
from streampca.core.filling import Filler
from streampca.core.imputing import Imputer, error_factors
from streampca.core.model import Model
from streampca.core.options import Options
from streampca.core.projection import Projection, Scored
from streampca.errors import InputError

Result = TypeVar("Result")

#: A squared error below this share of its row's squared norm may be lost in rounding.
RESOLVED = 1e-5
# If more than this share of a block's errors may be, then all of it is scored again.
_FEW = 0.01
# float32 is good to 1e-7 of a row's norm, so the least component must have this share of variance.
_LEAST_SHARE_FOR_FLOAT32 = 1e-5
# The variances and scalings whose products float32 holds.
_FLOAT32_VARIANCE, _FLOAT32_SCALING = 1e20, 1e15
# A block of more values is cut into pieces of half as many, which idle cores can share...
_LARGE_BLOCK_VALUES = 2**22
# ...each with enough rows to repay reading the model.
_FEWEST_PIECE_ROWS, _MOST_PIECE_ROWS = 192, 512


def score_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if fits_float32(dtype) else np.float64)


class Scorer:
    """`start` is always the number of the block's first row, which errors need.

    It multiplies on the `device`, by default where each block is. Scores and reconstructions come
    back to where the block was, and what is one number a row comes to the host.
    """

    def __init__(
        self, model: Model, options: Options, device: Callable[[], Device] | None = None
    ) -> None:
        self._device = device  # Asked only once there is a block, which may be on a worker.
        self._on_devices: dict[Device, Projection] = {}
        self.model, self.mean = model, model.in_use(model.mean)
        self.options = replace(options, columns=model.used, feature_weights=None)
        self.exact = Projection(model, np.float64)
        self._single = Projection(model, np.float32) if _suits_float32(model) else self.exact
        self._is_used: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_devices": {}}

    def project(self, block: Block, start: int = 0) -> Array:
        """Scores, whitened if the model says so."""
        return like(self.finish(self._scores(block, start), dtype_of(block)), block)

    def finish(self, scores: Array, dtype: np.dtype) -> Array:
        """Raw scores as users get them."""
        return cast(self.model.to_shown(scores), score_dtype(dtype))

    def score(self, block: Block, start: int = 0) -> Scored:
        """Scores and errors together."""
        block = prepare.features(self._placed(block), self.options, start)
        with np.errstate(all="ignore"):
            scored = self._score_fast(block)
            if np.isfinite(scored.scores.sum() + scored.errors.sum()):
                return scored
            complete = self._without_gaps(block, start)
            kept = self._score_exactly(complete.block)
        errors = kept.errors
        if self.options.missing == "estimate":
            errors = errors * error_factors(complete.n_gaps, self.model)
        scores, errors = among(kept.scores, complete.keep), among(errors, complete.keep)
        return replace(kept, scores=scores, errors=errors, n_gaps=int(complete.n_gaps.sum()))

    def errors(self, block: Block, start: int = 0) -> np.ndarray:
        return self.score(block, start).errors

    def t2(self, block: Block, start: int = 0) -> np.ndarray:
        return self.t2_of(to_host(self._scores(block, start)))

    def t2_of(self, scores: np.ndarray) -> np.ndarray:
        """Hotelling's T²: the squared length of the whitened scores."""
        return _squared_norms(scores, self.model.inverse_deviations**2)

    def log_likelihood(self, block: Block, start: int, noise: float) -> np.ndarray:
        """Each row's log density under probabilistic PCA, in the space that was fitted."""
        scored, variances = self.score(block, start), np.maximum(self.model.variances, noise)
        n_discarded = len(self.mean) - len(variances)
        with np.errstate(divide="ignore", invalid="ignore"):
            cost = _squared_norms(scored.scores, 1 / variances)
            cost += np.log(variances).sum() + len(self.mean) * np.log(2 * np.pi)
            if n_discarded:
                cost += scored.errors / noise + n_discarded * np.log(noise)
        # A model without variance in some direction gives every real row a density of 0.
        return np.where(np.isnan(cost) & ~np.isnan(scored.errors), -np.inf, -cost / 2)

    def reconstruct(self, scores: Block, start: int = 0) -> Array:
        """From scores as users have them to preprocessed rows, with NaN where not in use."""
        values, dtype = self._placed(kernels.to_dense(scores)), score_dtype(dtype_of(scores))
        projection = self._projection_for(values)
        axes, precision = projection.backward, projection.precision

        def with_mean(piece: Array) -> Array:
            piece = cast(piece, precision)
            if self._is_used is not None:
                piece = piece * like(self._is_used.astype(precision), piece)
            return kernels.join([piece, np.ones((piece.shape[0], 1), precision)], 1)

        if is_tensor(values):
            return like(cast(with_mean(values) @ axes, dtype), scores)
        # Each core writes its pieces straight into the result, which can be most of the memory.
        result = np.empty((len(values), axes.shape[1]), dtype)

        def fill(piece: np.ndarray, first: int) -> None:
            np.matmul(with_mean(piece), axes, out=result[first : first + len(piece)])

        in_pieces(fill, axes.shape, values, 0)
        return like(result, scores)

    def of_components(self, chosen: Any) -> Scorer:
        """One that reconstructs from these components alone, as if the other scores were 0."""
        if chosen is None:
            return self
        k, numbers = len(self.model.variances), np.ravel(chosen)
        if numbers.size and (
            numbers.dtype.kind not in "iu" or not np.isin(numbers, range(k)).all()
        ):
            raise InputError(
                f"`components={chosen!r}` is not valid: give numbers from 0 to {k - 1}."
            )
        scorer = Scorer(self.model, self.options, self._device)
        scorer._is_used = np.isin(range(k), numbers)
        return scorer

    def fitted_space(self, block: Block) -> np.ndarray:
        """A few rows, centred and scaled in float64, with their gaps filled."""
        rows, exact = kernels.to_dense(prepare.features(to_host(block), self.options)), self.exact
        centred = self._filler.fill(rows, np.isnan(rows)) - exact.subtracted
        return centred if exact.scaling is None else centred * exact.scaling

    def _placed(self, block: Block) -> Block:
        return block if self._device is None or not block.shape[0] else self._device().put(block)

    def _projection_for(self, block: Block) -> Projection:
        is_narrow = kernels.of(block).precision_for(block) is np.float32
        return self._single if is_narrow else self._exact_for(block)

    def _exact_for(self, block: Block) -> Projection:
        if not is_tensor(block):
            return self.exact
        device = device_of(block)
        if device not in self._on_devices:
            self._on_devices[device] = Projection(self.model, np.float64, device)
        return self._on_devices[device]

    def _scores(self, block: Block, start: int) -> Array:
        block = prepare.features(self._placed(block), self.options, start)
        kind = kernels.of(block)
        with np.errstate(all="ignore"):
            # NaN and inf spread to the scores, so clean data is never scanned for them.
            scores = kind.project(block, self._projection_for(block))
            if math.isfinite(namespace(scores).sum(scores)):
                return scores
            complete = self._without_gaps(block, start)
            scores = kernels.of(complete.block).project(complete.block, self._exact_for(block))
            return among(to_host(scores), complete.keep)

    def _score_fast(self, block: Block) -> Scored:
        """The fast way for the block's kind, with any error that it may have blurred done again."""
        projection = self._projection_for(block)
        scored = kernels.of(block).score(block, projection)
        if scored.is_exact or projection.is_complete:
            return scored
        blurred = scored.errors < RESOLVED * np.einsum("ij,ij->i", scored.scores, scored.scores)
        if blurred.sum() > _FEW * len(blurred):
            return self._score_exactly(block)
        if blurred.any():
            scored.errors[blurred] = self._score_exactly(block[blurred]).errors
        return scored

    def _score_exactly(self, block: Block) -> Scored:
        """From dense residuals in float64, a tile at a time."""
        spans = threads.spans(
            block.shape[0], max(tile_rows(block.shape[1]), rows_worth_a_piece(block))
        )
        tiles = (kernels.to_dense(rows_in(block, span)) for span in spans)
        return Scored.joined(
            [kernels.of(tile).score(tile, self._exact_for(tile)) for tile in tiles]
        )

    def _without_gaps(self, block: Block, start: int) -> prepare.Complete:
        numbers = np.arange(start, start + block.shape[0])
        return prepare.without_gaps(block, numbers, self.options, self._filler)

    @cached_property
    def _filler(self) -> Filler:
        if self.options.missing == "estimate":
            return Imputer.of(self.model, self.model.in_use, len(self.model.variances))
        return Filler(self.mean)


def in_pieces(
    function: Callable[[Block, int], Result], model_shape: tuple[int, ...], block: Block, start: int
) -> list[Result]:
    """`function(rows, their start)` for each piece of a block, on the threads that are allowed."""
    n_rows, (k, width) = block.shape[0], model_shape
    if is_sparse(block):  # Its work goes by the values that are stored.
        width = max(block.nnz // max(n_rows, 1), k)
    if n_rows * width <= _LARGE_BLOCK_VALUES or is_tensor(block):
        return [function(block, start)]
    worthwhile = min(max(2 * k, _FEWEST_PIECE_ROWS), _MOST_PIECE_ROWS)
    spans = threads.spans(n_rows, max(_LARGE_BLOCK_VALUES // 2 // width, worthwhile))
    return threads.each(lambda span: function(block[span], start + span.start), spans)


def _suits_float32(model: Model) -> bool:
    total, scaling = model.total_variance, model.scaling[model.scaling > 0]
    in_range = 1 / _FLOAT32_VARIANCE < total < _FLOAT32_VARIANCE
    scaling_in_range = ((scaling > 1 / _FLOAT32_SCALING) & (scaling < _FLOAT32_SCALING)).all()
    return bool(
        in_range and scaling_in_range and model.variances[-1] > _LEAST_SHARE_FOR_FLOAT32 * total
    )


def among(values: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """The values of the rows that were kept, with NaN for the others."""
    full = np.full((len(keep), *values.shape[1:]), np.nan)
    full[keep] = values
    return full


def _squared_norms(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's weighted sum of squares in float64, a tile at a time so as to stay in cache."""
    spans = threads.spans(len(scores), tile_rows(len(weights)) // 2)
    return np.concatenate([np.square(scores[span], dtype=np.float64) @ weights for span in spans])
