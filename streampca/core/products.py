"""The products of a block with a model: scores, residuals and reconstructions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streampca.core import sparse, threads
from streampca.core.blocks import Block, dense, is_sparse, shifted_tiles
from streampca.core.model import Model

# A mean is taken off after the product if it is no larger than an ordinary centred row, or if its
# square is within this many times the least variance. It then adds little to the scores' rounding.
_MEAN_WITHIN = {np.float32: 1e2, np.float64: 1e6}


@dataclass(frozen=True)
class Scored:
    """Results for one block. A skipped row has NaN throughout and is in none of the sums."""

    scores: np.ndarray  # (rows, k), not whitened
    errors: np.ndarray  # (rows,) squared distance from the reconstruction
    feature_errors: np.ndarray  # (features in use,) sum of squared residuals
    feature_sums: np.ndarray  # (features in use,) sum of the centred, scaled rows


#: The most values in a tile. Wider rows are taken a strip of columns at a time.
TILE_VALUES = 2**20
_ROWS = 512


def _pieces(height: int, model_shape: tuple[int, ...]) -> list[slice]:
    """All the rows of a block, or those of a very large one in parts that threads can share."""
    k, width = model_shape
    if height * width <= 2**22:
        return [slice(0, height)]
    worthwhile = min(max(2 * k, 192), _ROWS)  # Enough to repay reading the model.
    return threads.spans(height, max(2**21 // width, worthwhile))


def in_pieces(
    function: Callable[[Block, int], Any], model_shape: tuple[int, ...], block: Block, start: int
) -> list[Any]:
    """`function(rows, their start)` for each piece of a block, on the threads that are allowed."""
    spans = _pieces(block.shape[0], model_shape)
    return threads.each(lambda span: function(block[span], start + span.start), spans)


def _strips(height: int, width: int) -> list[slice]:
    rows = min(height, _ROWS)
    if rows * width <= TILE_VALUES:
        return [slice(0, width)]
    return threads.spans(width, TILE_VALUES // 4 // rows)


class Products:
    """A model's arrays in one precision. Blocks hold only the features in use, and no gaps."""

    def __init__(self, model: Model, precision: Any) -> None:
        self.model, self.precision = model, precision
        self.subtracted, scaling = model.in_use(model.subtracted), model.in_use(model.scaling)
        self.scaling = scaling if (scaling != 1).any() else None
        self.complete = len(model.variances) == len(scaling)

    @cached_property
    def components(self) -> np.ndarray:
        return self.model.in_use(self.model.components).astype(self.precision, copy=False)

    @cached_property
    def _forward(self) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
        """`(shift, axes, offset)` such that the scores are `(block - shift) @ axes - offset`."""
        scaling = 1 if self.scaling is None else self.scaling
        axes = self.components
        if self.scaling is not None:
            axes = (self.model.in_use(self.model.components) * scaling).astype(self.precision)
        small = self.model.total_variance + _MEAN_WITHIN[self.precision] * self.model.variances[-1]
        # Without a shift, a block is multiplied where it lies.
        shift = None if np.square(self.subtracted * scaling).sum() < small else self._shift
        rest = self.subtracted if shift is None else self.subtracted - shift
        return shift, axes.T, np.einsum("ij,j->i", axes, rest).astype(self.precision)

    @cached_property
    def _shift(self) -> np.ndarray:
        return self.subtracted.astype(self.precision, copy=False)

    @cached_property
    def _backward(self) -> np.ndarray:
        """The mean rides along as one more component, which saves a pass over the result."""
        model = self.model
        axes = np.vstack([model.components, model.subtracted], dtype=self.precision)
        if model.whiten:
            axes[:-1] *= np.sqrt(model.variances)[:, None]
        if self.scaling is not None:
            axes[:-1] /= np.where(model.scaling > 0, model.scaling, np.inf)
        return axes

    def project(self, block: Block) -> np.ndarray:
        if is_sparse(block):
            return self._sparse_rows(block)[2]
        shift, axes, offset = self._forward
        if shift is None and block.dtype == self.precision:
            scores = block @ axes
        else:
            scores = np.empty((block.shape[0], len(offset)), self.precision)
            for span, strip, tile in self._tiles(block, shift):
                if strip.start:
                    scores[span] += tile @ axes[strip]
                else:
                    np.matmul(tile, axes[strip], out=scores[span])
        scores -= offset
        return scores

    def reconstruct(self, scores: Block, dtype: np.dtype) -> np.ndarray:
        """From scores as users have them to all features, in the input's units."""
        axes, scores = self._backward, dense(scores)
        result = np.empty((len(scores), axes.shape[1]), dtype)

        def piece(span: slice) -> None:
            rows = np.ones((span.stop - span.start, len(axes)), self.precision)
            rows[:, :-1] = scores[span]
            np.matmul(rows, axes, out=result[span])

        threads.each(piece, _pieces(len(scores), axes.shape))
        return result

    def score(self, block: Block, by_residual: bool = False) -> Scored:
        """A sparse block's errors are differences of norms, unless they are asked `by_residual`."""
        if is_sparse(block) and not by_residual:
            return self._score_sparse(block)
        (height, width), components, precision = block.shape, self.components, self.precision
        # A strip's residuals need the scores of the whole row, so those are then taken first.
        whole = len(_strips(height, width)) == 1
        scores = np.empty((height, len(components)), precision) if whole else self.project(block)
        squared, (feature_errors, feature_sums) = np.zeros(height), np.zeros((2, width))
        # With one component, matmul would not reach BLAS.
        expand, fitted = np.multiply if len(components) == 1 else np.matmul, np.empty(0)
        for span, strip, z in self._tiles(block, self._shift):
            if self._remainder is not None:
                z -= self._remainder[strip]
            if self.scaling is not None:
                z *= self.scaling[strip].astype(precision, copy=False)
            if whole:
                np.matmul(z, components.T, out=scores[span])
            feature_sums[strip] += np.ones(len(z), precision) @ z
            if not self.complete:
                # The residual itself: a difference of squared norms would lose a small error.
                fitted = fitted if fitted.shape == z.shape else np.empty_like(z)
                z -= expand(scores[span], components[:, strip], out=fitted)
                z *= z
                squared[span] += z @ np.ones(z.shape[1], precision)
                feature_errors[strip] += np.ones(len(z), precision) @ z
        return Scored(scores, squared, feature_errors, feature_sums)

    @cached_property
    def _remainder(self) -> np.ndarray | None:
        """What rounding cut from the mean, if the mean so dwarfs the spread that it matters."""
        lost, model = self.subtracted - self._shift, self.model
        spread = min(model.variances[-1], model.residual_variances[0] or np.inf)
        matters = np.square(lost * model.in_use(model.scaling)).sum() > 1e-11 * spread
        return lost.astype(self.precision) if matters else None

    def _tiles(
        self, block: Block, shift: np.ndarray | None
    ) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Each tile of `block - shift`, with its rows and its columns."""
        strips, rows = _strips(*block.shape), min(max(2**18 // block.shape[1], _ROWS), 4096)
        for strip in strips:
            part = block if len(strips) == 1 else block[:, strip]
            part_shift = None if shift is None else shift[strip]
            for span, tile in shifted_tiles(part, part_shift, self.precision, rows):
                yield span, strip, tile

    def _sparse_rows(self, block: Block) -> tuple[Block, np.ndarray, np.ndarray]:
        """The fitted space's rows as `y - rest`, with `y` as sparse as the block; the scores."""
        y, shift = sparse.shifted(block, self.subtracted)
        rest = self.subtracted - shift
        if self.scaling is not None:
            y.data *= self.scaling[y.indices]
            rest *= self.scaling
        return y, rest, y @ np.ascontiguousarray(self.components.T) - self.components @ rest

    def _score_sparse(self, block: Block) -> Scored:
        (height, width), components = block.shape, self.components
        y, rest, scores = self._sparse_rows(block)
        sums = np.ones(height) @ y - height * rest
        if self.complete:
            return Scored(scores, np.zeros(height), np.zeros(width), sums)
        stored = sparse.with_data(y, y.data * (y.data - 2 * rest[y.indices]))
        squared = stored @ np.ones(width) + rest @ rest - np.einsum("ij,ij->i", scores, scores)
        cross = scores.T @ y - np.outer(scores.sum(axis=0), rest)
        fitted = (components * (2 * cross - scores.T @ scores @ components)).sum(axis=0)
        feature_errors = np.maximum(np.ones(height) @ stored + height * rest**2 - fitted, 0)
        return Scored(scores, squared, feature_errors, sums)
