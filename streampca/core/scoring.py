"""What a model says of a block's rows, whatever their dtype and their gaps."""

from __future__ import annotations

import numpy as np

from streampca.core import missing, threads
from streampca.core.blocks import Block, dense, fits_float32, is_sparse, kept_rows, tile_rows
from streampca.core.model import Model
from streampca.core.options import Options
from streampca.core.products import Products, Scored

# A squared error below this share of its row's squared norm is redone more carefully.
_RESOLVED = 1e-5


def score_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if fits_float32(dtype) else np.float64)


class Scorer:
    """`start` is always the number of the block's first row, which errors need."""

    def __init__(self, model: Model) -> None:
        self.model, self.mean = model, model.in_use(model.mean)
        self.options = Options(missing=model.missing, columns=model.used)
        self.exact = Products(model, np.float64)
        # float32 products are good to about 1e-7 of a row's norm, which must be small beside the
        # least component, and must not overflow.
        least, total, sizes = model.variances[-1], model.total_variance, model.scaling
        in_range = 1e-20 < total < 1e20 and ((sizes == 0) | (sizes > 1e-15) & (sizes < 1e15)).all()
        self._coarse = Products(model, np.float32) if in_range and least > 1e-5 * total else None

    def project(self, block: Block, start: int = 0) -> np.ndarray:
        """Scores, whitened if the model says so."""
        return self.finish(self._scores(block, start), block.dtype)

    def finish(self, scores: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Raw scores as users get them."""
        if self.model.whiten:
            scores = scores * self.model.inverse_deviations.astype(scores.dtype)
        return scores.astype(score_dtype(dtype), copy=False)

    def score(self, block: Block, start: int = 0) -> Scored:
        """Scores and errors together."""
        block = self.options.select(block)
        with np.errstate(all="ignore"):
            scored = self._resolved(block)
            if np.isfinite(scored.scores.sum() + scored.errors.sum()):
                return scored
            block, keep = self._without_gaps(block, start)
            kept = self._careful(block)
        scores, errors = _among(kept.scores, keep), _among(kept.errors, keep)
        return Scored(scores, errors, kept.feature_errors, kept.feature_sums)

    def errors(self, block: Block, start: int = 0) -> np.ndarray:
        return self.score(block, start).errors

    def t2(self, block: Block, start: int = 0) -> np.ndarray:
        return self.t2_of(self._scores(block, start))

    def t2_of(self, scores: np.ndarray) -> np.ndarray:
        """Hotelling's T²: the squared length of the whitened scores."""
        return _squared_norms(scores, self.model.inverse_deviations**2)

    def log_likelihood(self, block: Block, start: int, noise: float) -> np.ndarray:
        """Each row's log density under probabilistic PCA, in the space that was fitted."""
        scored, variances = self.score(block, start), np.maximum(self.model.variances, noise)
        with np.errstate(divide="ignore", invalid="ignore"):
            cost = _squared_norms(scored.scores, 1 / variances)
            cost += np.log(variances).sum() + len(self.mean) * np.log(2 * np.pi)
            if rest := len(self.mean) - len(variances):
                cost += scored.errors / noise + rest * np.log(noise)
        # A model without variance in some direction gives every real row a density of 0.
        return np.where(np.isnan(cost) & ~np.isnan(scored.errors), -np.inf, -cost / 2)

    def reconstruct(self, scores: Block, start: int = 0) -> np.ndarray:
        """Rows in the input's units, with NaN at features that are not in use."""
        return self._for(scores).reconstruct(scores, score_dtype(scores.dtype))

    def fitted_space(self, block: Block) -> np.ndarray:
        """A few rows, centred and scaled in float64, with gaps at the mean."""
        rows, exact = dense(self.options.select(block)), self.exact
        centred = np.where(np.isnan(rows), self.mean, rows) - exact.subtracted
        return centred if exact.scaling is None else centred * exact.scaling

    def _for(self, block: Block) -> Products:
        coarse = self._coarse if fits_float32(block.dtype) and not is_sparse(block) else None
        return coarse or self.exact

    def _scores(self, block: Block, start: int) -> np.ndarray:
        block = self.options.select(block)
        with np.errstate(all="ignore"):
            # NaN and inf spread to the scores, so clean data is never scanned for them.
            if np.isfinite((scores := self._for(block).project(block)).sum()):
                return scores
            block, keep = self._without_gaps(block, start)
            return _among(self.exact.project(block), keep)

    def _resolved(self, block: Block) -> Scored:
        """The fast way for the block's kind, with any error that it may have blurred done again."""
        scored = (products := self._for(block)).score(block)
        if products.complete or (products is self.exact and not is_sparse(block)):
            return scored
        lost = scored.errors < _RESOLVED * np.einsum("ij,ij->i", scored.scores, scored.scores)
        if lost.sum() > len(lost) / 100:
            return self._careful(block)
        if lost.any():
            scored.errors[lost] = self._careful(block[lost]).errors
        return scored

    def _careful(self, block: Block) -> Scored:
        return self.exact.score(block, by_residual=True)

    def _without_gaps(self, block: Block, start: int) -> tuple[Block, np.ndarray]:
        """The rows that `missing` keeps, with gaps at the mean, and their mask."""
        height, width = block.shape
        gaps = missing.find_gaps(block, np.arange(start, start + height), self.options)
        per_row = missing.per_row(gaps)
        partial = (per_row > 0) & (per_row < width)
        if partial.any() and self.model.missing == "error":
            row = int(partial.argmax())
            raise missing.gap_error(start + row, int(dense(gaps[[row]]).argmax()), self.options)
        keep = per_row < (width if self.model.missing == "mean" else 1)
        if per_row[keep].any():
            block = missing.filled(block, gaps, self.mean)
        return kept_rows(block, keep), keep


def _among(values: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """The values of the rows that were kept, with NaN for the others."""
    full = np.full((len(keep), *values.shape[1:]), np.nan)
    full[keep] = values
    return full


def _squared_norms(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's weighted sum of squares in float64, a tile at a time so as to stay in cache."""
    tiles = threads.spans(len(scores), tile_rows(len(weights)) // 2)
    return np.concatenate([np.square(scores[span], dtype=np.float64) @ weights for span in tiles])
