"""From a block and a model to scores, errors and reconstructions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streampca.core import missing, sparse
from streampca.core.blocks import Block, dense, is_coarse, is_sparse, shifted_tiles, tile_rows
from streampca.core.model import Model
from streampca.core.options import Options

# A squared error below this share of its row's squared norm is redone more carefully.
_RESOLVED = 1e-5


@dataclass(frozen=True)
class Scored:
    """Results for one block. A skipped row has NaN throughout and is in none of the sums."""

    scores: np.ndarray  # (rows, k), not whitened
    errors: np.ndarray  # (rows,) squared distance from the reconstruction
    feature_errors: np.ndarray  # (features in use,) sum of squared residuals
    feature_sums: np.ndarray  # (features in use,) sum of the centred, scaled rows


def score_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if is_coarse(dtype) else np.float64)


def scoring_rows(width: int, k: int) -> int:
    """Rows in a tile: half the usual, as there are two buffers, or enough to repay reading the
    components."""
    return max(tile_rows(width) // 2, min(2 * k, 512))


class Scorer:
    """A model's arrays, cut to the features in use and laid out for products."""

    def __init__(self, model: Model) -> None:
        self.model = model
        used = None if model.mask.all() else np.flatnonzero(model.mask)
        self.options = Options(missing=model.missing, columns=used)
        self.mean = self.options.select(model.mean)
        self.centre = self.mean if model.center else np.zeros_like(self.mean)
        self.scaling = self.options.select(model.scaling)
        self.scaled = bool((self.scaling != 1).any())
        self.components = self.options.select(model.components)
        self.complete = len(self.components) == len(self.mean)
        # float32 products are good to about 1e-7 of a row's norm, which must be small beside the
        # least component, and must not overflow.
        least, total = model.variances[-1], model.total_variance
        sizes = np.abs(np.log10(self.scaling[self.scaling > 0]))
        in_range = 1e-20 < total < 1e20 and sizes.max(initial=0) < 15
        self.single = (
            self.components.astype(np.float32) if in_range and least > 1e-5 * total else None
        )

    def project(self, block: Block, start: int = 0) -> np.ndarray:
        """Scores, whitened if the model says so."""
        return self.finish(self._score(block, start, False).scores, block.dtype)

    def finish(self, scores: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Raw scores as users get them."""
        if self.model.whiten:
            scores = scores * self.model.inverse_deviations
        return scores.astype(score_dtype(dtype), copy=False)

    def score(self, block: Block, start: int = 0) -> Scored:
        """Scores and errors together."""
        return self._score(block, start, True)

    def errors(self, block: Block, start: int = 0) -> np.ndarray:
        return self.score(block, start).errors

    def t2(self, block: Block, start: int = 0) -> np.ndarray:
        return self.t2_of(self._score(block, start, False).scores)

    def t2_of(self, scores: np.ndarray) -> np.ndarray:
        """Hotelling's T²: the squared length of the whitened scores."""
        return np.square(scores, dtype=np.float64) @ self.model.inverse_deviations**2

    def log_likelihood(self, block: Block, start: int, noise: float) -> np.ndarray:
        """Each row's log density under probabilistic PCA, in the space that was fitted."""
        scored, rest = self.score(block, start), len(self.mean) - len(self.components)
        variances = np.maximum(self.model.variances, noise)
        with np.errstate(divide="ignore", invalid="ignore"):
            cost = np.square(scored.scores, dtype=np.float64) @ (1 / variances)
            cost += np.log(variances).sum() + len(self.mean) * np.log(2 * np.pi)
            if rest:
                cost += scored.errors / noise + rest * np.log(noise)
        # A model without variance in some direction gives every real row a density of 0.
        return np.where(np.isnan(cost) & ~np.isnan(scored.errors), -np.inf, -cost / 2)

    def reconstruct(self, scores: Block, start: int = 0) -> np.ndarray:
        """Rows in the input's units, with NaN at features that are not in use."""
        model, dtype = self.model, score_dtype(scores.dtype)
        precision = np.float64 if self.single is None else dtype
        rows = dense(scores).astype(precision, copy=False)
        if model.whiten:
            rows = rows * np.sqrt(model.variances).astype(precision)
        axes = model.components
        if self.scaled:
            axes = np.divide(axes, model.scaling, out=np.zeros_like(axes), where=model.scaling > 0)
        # The mean rides along as one more component, which saves a pass over the result.
        mean = model.mean if model.center else 0 * model.mean
        ones = np.ones((len(rows), 1), precision)
        result = np.hstack([rows, ones]) @ np.vstack([axes, mean], dtype=precision)
        return result.astype(dtype, copy=False)

    def fitted_space(self, block: Block) -> np.ndarray:
        """A few rows, centred and scaled in float64, with gaps at the mean."""
        rows = dense(self.options.select(block))
        return (np.where(np.isnan(rows), self.mean, rows) - self.centre) * self.scaling

    def _score(self, block: Block, start: int, errors: bool) -> Scored:
        block = self.options.select(block)
        with np.errstate(all="ignore"):
            scored = self._finite(block, errors, careful=False)
            # NaN and inf spread to the scores, so clean data is never scanned for them.
            if np.isfinite(scored.scores.sum() + scored.errors.sum()):
                return scored
            height, width = block.shape
            gaps = missing.find_gaps(block, np.arange(start, start + height), self.options)
            per_row = missing.per_row(gaps)
            partial = (per_row > 0) & (per_row < width)
            if partial.any() and self.model.missing == "error":
                row = int(partial.argmax())
                raise missing.gap_error(start + row, int(dense(gaps[[row]]).argmax()), self.options)
            keep = per_row < (width if self.model.missing == "mean" else 1)
            kept = self._finite(missing.filled(block, gaps, self.mean)[keep], errors, careful=True)
        scores, squared = np.full(scored.scores.shape, np.nan), np.full(height, np.nan)
        scores[keep], squared[keep] = kept.scores, kept.errors
        return Scored(scores, squared, kept.feature_errors, kept.feature_sums)

    def _finite(self, block: Block, errors: bool, careful: bool) -> Scored:
        """The fast way for the block's kind, or dense float64 if `careful`."""
        if is_sparse(block) and not careful:
            scored = self._sparse(block, errors)
        else:
            if self.single is None or not is_coarse(block.dtype) or careful:
                return self._dense(block, errors, self.components)
            scored = self._dense(block, errors, self.single)
        if errors and not self.complete:
            norms = np.einsum("ij,ij->i", scored.scores, scored.scores)
            if (lost := scored.errors < _RESOLVED * norms).sum() > len(lost) / 100:
                return self._finite(block, errors, careful=True)
            if lost.any():
                scored.errors[lost] = self._finite(block[lost], errors, careful=True).errors
        return scored

    def _dense(self, block: Block, errors: bool, components: np.ndarray) -> Scored:
        (height, width), precision = block.shape, components.dtype
        scores, squared = np.empty((height, len(components)), precision), np.zeros(height)
        feature_errors, feature_sums = np.zeros(width), np.zeros(width)
        fitted = None
        for span, z in self._tiles(block, precision):
            np.matmul(z, components.T, out=scores[span])
            if not errors:
                continue
            feature_sums += np.ones(len(z), precision) @ z
            if not self.complete:
                # The residual itself: a difference of squared norms would lose a small error.
                fitted = np.empty_like(z) if fitted is None else fitted[: len(z)]
                z -= np.matmul(scores[span], components, out=fitted)
                z *= z
                squared[span] = z @ np.ones(width, precision)
                feature_errors += np.ones(len(z), precision) @ z
        return Scored(scores, squared, feature_errors, feature_sums)

    def _tiles(self, block: Block, precision: np.dtype) -> Iterator[tuple[slice, np.ndarray]]:
        shift = self.centre.astype(precision, copy=False)
        remainder = None
        if precision != np.float64:
            # What rounding cut from the mean matters only if the mean dwarfs the spread.
            lost = (self.centre - shift) * self.scaling
            spread = min(self.model.variances[-1], self.model.residual_variances[0] or np.inf)
            if lost @ lost > 1e-11 * spread:
                remainder = (self.centre - shift).astype(precision)
        height, width = block.shape
        rows = scoring_rows(width, len(self.components))
        tiles = (
            [(slice(None), dense(block) - shift)]  # Skips the set-up, which one row would feel.
            if height <= 16
            else shifted_tiles(block, shift, precision, rows)
        )
        for span, z in tiles:
            if remainder is not None:
                z -= remainder
            if self.scaled:
                z *= self.scaling.astype(precision, copy=False)
            yield span, z

    def _sparse(self, block: Block, errors: bool) -> Scored:
        """The same sums with `z = y - rest` left unformed, where `y` is as sparse as the block."""
        (height, width), components = block.shape, self.components
        y, shift = sparse.shifted(block, self.centre)
        if self.scaled:
            y.data *= self.scaling[y.indices]
        rest = (self.centre - shift) * self.scaling
        scores = y @ np.ascontiguousarray(components.T) - components @ rest
        squared, feature_errors, sums = np.zeros(height), np.zeros(width), np.zeros(width)
        if errors:
            sums = np.ones(height) @ y - height * rest
        if errors and not self.complete:
            stored = sparse.with_data(y, y.data * (y.data - 2 * rest[y.indices]))
            squared = stored @ np.ones(width) + rest @ rest - np.einsum("ij,ij->i", scores, scores)
            cross = scores.T @ y - np.outer(scores.sum(axis=0), rest)
            fitted = (components * (2 * cross - scores.T @ scores @ components)).sum(axis=0)
            feature_errors = np.maximum(np.ones(height) @ stored + height * rest**2 - fitted, 0)
        return Scored(scores, squared, feature_errors, sums)
