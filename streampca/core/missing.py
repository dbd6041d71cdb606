"""What NaN means: a masked feature, a skipped row, or a gap that `missing` decides."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streampca.core.blocks import Block, dense, is_by_column, is_sparse, kept_rows, tile_rows
from streampca.core.options import Options
from streampca.core.sparse import with_data
from streampca.errors import InputError


class BadValue(InputError):
    """A value that cannot be used, in a row that callers may restate in their own terms."""

    def __init__(self, problem: str, row: int, name: str = "The data") -> None:
        super().__init__(problem, int(row), name)

    def __str__(self) -> str:
        problem, row, name = self.args
        return f"{name} {problem.format(row=f'{row:,}')}"


def gap_error(row: int, column: int, options: Options) -> BadValue:
    """The error for a NaN in a feature that has values elsewhere."""
    fill = (
        "`missing='mean'` needs the means first, so it works only in a fit of rereadable data"
        if options.missing == "mean"
        else "`missing='mean'` fills them in"
    )
    return BadValue(
        f"has NaN at {_place(column, options)}, which has values in other rows. "
        f"`missing='drop'` leaves such rows out; {fill}.",
        row,
    )


def infinity_error(row: int, column: int, options: Options) -> BadValue:
    return BadValue(
        f"has inf at {_place(column, options)}. Replace it with a number or with NaN, "
        "or leave the feature out with `columns`.",
        row,
    )


def _place(column: int, options: Options) -> str:
    feature = column if options.columns is None else options.columns[column]
    return f"row {{row}}, feature {feature:,}"


def all_finite(block: Block) -> bool:
    values = block.data if is_sparse(block) else block
    return values.dtype.kind != "f" or not _not_finite(values).any()


def _not_finite(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.float16:  # NumPy tests these one at a time, several times slower.
        return values.view(np.uint16) & 0x7C00 == 0x7C00
    return np.logical_not(finite := np.isfinite(values), out=finite)


def find_gaps(block: Block, rows: np.ndarray, options: Options) -> Block:
    """The mask of NaN, sparse if the block is. `rows` numbers the rows, to place an inf."""
    if is_sparse(block):
        gaps, suspects = with_data(block, _not_finite(block.data)), block.data
    else:
        gaps = _not_finite(block)
        suspects = block[few] if (few := gaps.any(axis=1)).mean() < 0.1 else block
    if np.isinf(suspects).any():
        infinite = with_data(block, np.isinf(block.data)) if is_sparse(block) else np.isinf(block)
        row, column = (axis[0] for axis in infinite.nonzero())
        raise infinity_error(rows[row], column, options)
    return gaps


def per_row(gaps: Block) -> np.ndarray:
    """How many gaps each row has."""
    if is_sparse(gaps) or gaps.shape[1] < 1024 or is_by_column(gaps):
        return gaps.sum(axis=1, dtype=np.int32)
    return np.array([np.count_nonzero(row) for row in gaps], np.int64)  # Ten times faster.


def filled(block: Block, gaps: Block, values: np.ndarray) -> Block:
    """A copy with each gap replaced by its column's value."""
    if is_sparse(block):
        return with_data(block, np.where(gaps.data, values[block.indices], block.data))
    return np.where(gaps, values, block)


def clean(
    block: Block, rows: np.ndarray, options: Options, means: np.ndarray | None
) -> tuple[Block, np.ndarray, np.ndarray]:
    """Return a finite block, the mask of rows that it kept, and the mask of features seen.

    Features without any value become constant. `means` fills the other gaps, if given.
    """
    gaps = find_gaps(block, rows, options)
    height, width = block.shape
    counts = per_row(gaps)
    keep, seen = counts < width, gaps.sum(axis=0) < height if is_sparse(gaps) else ~gaps.all(axis=0)
    if means is not None:
        seen, values = ~np.isnan(means), np.nan_to_num(means)
    else:
        values = np.zeros(width, block.dtype)
        partial = keep & (counts > width - seen.sum())
        if partial.any() and options.missing != "drop":
            row = partial.argmax()
            raise gap_error(rows[row], int((dense(gaps[[row]])[0] & seen).argmax()), options)
        keep &= ~partial
    if counts[keep].any():
        block = filled(block, gaps, values)
    return kept_rows(block, keep), keep, seen


@dataclass(frozen=True)
class Census:
    """Mergeable sums for the mean of each feature's values, which `missing="mean"` needs first."""

    weight: np.ndarray
    total: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, block: Block, weights: np.ndarray) -> Census:
        height, width = block.shape
        census = cls(*np.zeros((2, width)), *np.full((2, width), np.nan))
        for start in range(0, height, step := tile_rows(width)):
            w = weights[start : start + step]
            tile = dense(block[start : start + step])[w > 0].astype(np.float64)
            w, there = w[w > 0], np.isfinite(tile)
            low, high = (f.reduce(tile, axis=0, initial=np.nan) for f in (np.fmin, np.fmax))
            census = census.merge(cls(w @ there, w @ np.where(there, tile, 0), low, high))
        return census

    def merge(self, other: Census) -> Census:
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return Census(self.weight + other.weight, self.total + other.total, low, high)

    def means(self) -> np.ndarray:
        """NaN for a feature without values. The clip keeps a constant feature exactly constant."""
        with np.errstate(invalid="ignore"):
            return np.clip(self.total / self.weight, self.low, self.high)
