"""The sums and products of some finite rows. Nearly all of a fit's arithmetic happens here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core import sparse
from streampca.core.blocks import (
    GOLDEN,
    Block,
    dense,
    is_sparse,
    rough_mean,
    shifted_tiles,
    tile_rows,
)
from streampca.core.forms import Factor, Form, Product, Scatter
from streampca.core.linalg import with_outer
from streampca.core.options import Options

#: How far a BLAS product may be off, as a share of its diagonal. Rounding is worst for columns
#: with few distinct values, where it does not cancel; this is four deviations of that case.
ROUNDING = {"float32": 1.2e-5, "float64": 2.3e-14}


# Above this share of stored values, dense products beat sparse ones.
_SPARSE_BELOW = 0.2


@dataclass(frozen=True)
class Recipe:
    """How to summarise: the solver's form of the scatter, and the dtype of the products."""

    solver: str = "covariance"
    precision: str = "float64"
    rank: int | None = None  # svd: truncate to this many directions.
    probe: np.ndarray | None = None  # krylov: the rows to multiply by the scatter.
    means: np.ndarray | None = None  # What fills scattered NaN.

    def piece_rows(self, width: int) -> int:
        """Rows that share one shift. A larger block is summarised in pieces."""
        if self.solver == "covariance":
            return max(2**23 // width, 8 * width) if width > 256 else max(2**19 // width, 2**15)
        if self.solver == "krylov":
            return min(max(2**21 // width, 256), max(2**24 // width, 32), 8192)
        if self.rank:
            return 4 * self.rank
        return max(2**18 // width, min(4 * width, 2**24 // width), 1)


def stays_sparse(block: Block) -> bool:
    return is_sparse(block) and block.nnz < _SPARSE_BELOW * block.shape[0] * block.shape[1]


@dataclass(frozen=True)
class Sums:
    weight: float
    shift: np.ndarray
    offset: np.ndarray  # The mean of the shifted rows.
    squares: np.ndarray  # Of the shifted rows.
    form: Form  # Centred.


def sums_of(
    block: Block, weights: np.ndarray | None, start: int, options: Options, recipe: Recipe
) -> Sums | None:
    """Shift, multiply, and correct for the rest of the mean. None if anything is not finite."""
    height, width = block.shape
    weight = float(height if weights is None else weights.sum())
    # Shift first: X'X - n * mean**2 cancels to nothing when the mean dwarfs the spread.
    shift, spread = rough_mean(block, weights)
    if not np.isfinite(spread).all():
        return None
    if recipe.solver == "svd":
        return _factor(block, weights, weight, shift, recipe.rank)

    if recipe.probe is None:
        # Repeating data would round the same way in every piece. A shift that varies with the
        # position makes those errors independent, so that they grow as a square root.
        shift += spread * (start * GOLDEN % 1 - 0.5) / 4
    tiles: Iterable[tuple[slice, Block]]
    if stays_sparse(block):
        tile, shift = sparse.shifted(block, shift)
        tiles = [(slice(None), tile)]
    else:
        shift = shift.astype(np.result_type(block.dtype, recipe.precision))
        rows = max(tile_rows(width), 4 * width) if recipe.probe is None else height
        tiles = shifted_tiles(block, shift, recipe.precision, rows)
    total = np.zeros(width)
    weighted = _weighted(tiles, weights, total)
    if recipe.probe is None:
        product, squares = _gram(weighted)
    else:
        [(tile, roots)] = weighted
        product, squares = _probed(tile, roots, recipe.probe, weight)
    if not (np.isfinite(total).all() and np.isfinite(squares).all()):
        return None
    if recipe.precision == "float32" and _underflows(block, shift, squares, options):
        return None

    offset = total / (weight or 1)
    form: Form
    if recipe.probe is None:
        root = offset * np.sqrt(weight)
        form = Scatter(with_outer(product, -root, root))
    else:
        form = Product(recipe.probe, product)
    return Sums(weight, shift.astype(np.float64), offset, squares, form)


def _weighted(
    tiles: Iterable[tuple[slice, Block]], weights: np.ndarray | None, total: np.ndarray
) -> Iterator[tuple[Block, np.ndarray]]:
    """Scale each row by the root of its weight, and add the weighted column sums to `total`."""
    for span, tile in tiles:
        roots = np.ones(tile.shape[0], tile.dtype)
        if weights is not None:
            roots[:] = np.sqrt(weights[span])
            if is_sparse(tile):
                tile.data *= np.repeat(roots, np.diff(tile.indptr))
            else:
                tile *= roots[:, None]
        total += roots @ tile
        yield tile, roots


def _gram(tiles: Iterable[tuple[Block, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    total: Any = None
    for tile, _ in tiles:
        product = sparse.gram(tile) if is_sparse(tile) else tile.T @ tile
        total = product if total is None else np.add(total, product, dtype=np.float64)
    return total, total.diagonal().astype(np.float64)


def _probed(
    tile: Block, roots: np.ndarray, probe: np.ndarray, weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """The probe times the tile's scatter. Centring the narrow middle factor centres the whole."""
    scores = tile @ probe.T.astype(tile.dtype, copy=False)
    # A sparse tile is not shifted, so what rounding leaves of its mean must be taken out too.
    for _ in range(2 if is_sparse(tile) else 1):
        scores -= np.outer(roots, roots @ scores / (weight or 1))
    if is_sparse(tile):
        squares = np.bincount(tile.indices, tile.data**2, tile.shape[1])
    else:
        squares = np.einsum("ij,ij->j", tile, tile).astype(np.float64)
    # No entry of the product exceeds the sum of the squares, so this tells if it overflows.
    overflows = not squares.sum() < np.finfo(tile.dtype).max / 16
    return scores.T @ tile, squares * (np.inf if overflows else 1)


def _factor(
    block: Block, weights: np.ndarray | None, weight: float, shift: np.ndarray, rank: int | None
) -> Sums | None:
    """The centred rows are their own factor."""
    rows = np.subtract(dense(block), shift, dtype=np.float64)
    offset = (np.ones(len(rows)) if weights is None else weights) @ rows / (weight or 1)
    rows -= offset
    if weights is not None:
        rows *= np.sqrt(weights)[:, None]
    squares = np.einsum("ij,ij->j", rows, rows) + weight * offset**2
    if not np.isfinite(squares).all():
        return None
    return Sums(weight, shift, offset, squares, Factor(rows, rank, np.zeros(len(shift))))


def _underflows(block: Block, shift: np.ndarray, squares: np.ndarray, options: Options) -> bool:
    """Whether a column that matters has values whose squares vanished in float32."""
    tiny = squares < 1e-20
    rescaled = options.standardize or options.feature_weights is not None
    if not tiny.any() or not (rescaled or squares.max() < 1e-5):
        return False
    if is_sparse(block):
        return bool((block.data != shift[block.indices])[tiny[block.indices]].any())
    return bool((block[:, tiny] != shift[tiny]).any())
