"""What a block goes through before any product: steps, selection, weights, gaps and scaling.

Each rule is written here once. Fitting, streaming and scoring all call it, on blocks of rows and
on blocks of columns.

NaN means one of three things. A feature that is always NaN is masked, a row that is all NaN is
skipped, and any other is a gap, which `missing` decides.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core import kernels, preprocessing
from streampca.core.blocks import Block
from streampca.core.devices import dtype_of
from streampca.core.filling import Filler
from streampca.core.options import Options
from streampca.core.steps import count_on_whole_rows
from streampca.errors import InputError


def features(
    block: Block, options: Options, first_row: int = 0, first_column: int | None = None
) -> Block:
    """The values to fit or score, from those that were read.

    `first_row` places errors. `first_column` is given for a block of columns.
    """
    columns, steps = options.columns, options.preprocess or ()
    if columns is not None and first_column is not None:
        columns = selected(options, first_column, block.shape[1]) - first_column
    if options.missing_values:
        block = preprocessing.without_codes(block, options.missing_values)

    early = count_on_whole_rows(steps)
    block = _after(steps[:early], block, first_row, None)
    if columns is not None:
        block = kernels.of(block).take_columns(block, columns)
    return _after(steps[early:], block, first_row, columns)


def _after(steps: tuple[str, ...], block: Block, first_row: int, columns: Any) -> Block:
    try:
        return preprocessing.with_steps(block, steps) if steps else block
    except preprocessing.Negative as error:
        step, value, row, column = error.args
        raise BadValue(
            f"has a negative value, {value:g}, at {_place(column, columns)}, where `preprocess` "
            f"takes {step}. Give the raw values, or if it is a code, give `missing_values`.",
            first_row + row,
        ) from None


def selected(options: Options, first_column: int, width: int) -> np.ndarray:
    """The numbers of the features that `features` keeps of some adjacent columns."""
    numbers = np.arange(first_column, first_column + width)
    return numbers if options.columns is None else numbers[np.isin(numbers, options.columns)]


def row_weights(
    n_rows: int, sample_weights: np.ndarray | None, options: Options, n_later: int = 0
) -> np.ndarray | None:
    """Each row's weight once `n_later` rows have followed these. None if all are 1."""
    if not options.half_life:
        return sample_weights
    ages = np.arange(n_later + n_rows - 1, n_later - 1, -1)
    remaining = 0.5 ** (ages / options.half_life)
    return remaining if sample_weights is None else remaining * sample_weights


def degrees_of_freedom(weight: float) -> float:
    """The divisor of variances: n - 1, or 1 for a single row."""
    return weight - 1 if weight > 1 else 1.0


def scale(diagonal: np.ndarray, weight: float, options: Options) -> np.ndarray:
    """What `standardize` divides by, from the scatter's diagonal; 1 for a constant column."""
    if not options.standardize:
        return np.ones(len(diagonal))
    return np.where(diagonal > 0, np.sqrt(diagonal / degrees_of_freedom(weight)), 1.0)


def scaling(
    diagonal: np.ndarray,
    weight: float,
    seen: np.ndarray,
    options: Options,
    numbers: np.ndarray | None,
) -> np.ndarray:
    """What takes the centred features with these `numbers`, or all, to the space that is fitted."""
    weights = np.ones(len(seen))
    if options.feature_weights is not None:
        weights = options.feature_weights if numbers is None else options.feature_weights[numbers]
        undefined = np.flatnonzero(np.isnan(weights) & seen)
        if len(undefined):
            feature = undefined[0] if numbers is None else numbers[undefined[0]]
            raise InputError(
                f"`feature_weights` is nan at position {feature:,}, where the data has values. "
                "Give that feature a weight, or leave it out with `columns`."
            )
    return np.where(seen, weights, 0.0) / scale(diagonal, weight, options)


def fills_gaps(options: Options) -> bool:
    """Whether a row with gaps is kept."""
    return options.missing in ("mean", "estimate")


def rows_to_keep(
    n_gaps: np.ndarray, n_features: int, options: Options, locate: Callable[[int], tuple[int, int]]
) -> np.ndarray:
    """The rule for gaps, from each row's number of NaN among the features that are not masked.

    `locate(i)` gives the row number and the column of a gap in the i-th row.
    """
    has_values = n_gaps < n_features
    has_gaps = has_values & (n_gaps > 0)
    if fills_gaps(options):
        return has_values
    if options.missing == "error" and has_gaps.any():
        row, column = locate(int(has_gaps.argmax()))
        raise BadValue(
            f"has NaN at {_place(column, options.columns)}, which has values in other rows. "
            "Use `missing='estimate'` to fit what was observed. Otherwise `missing='drop'` leaves "
            "such rows out, and `missing='mean'` fills them in.",
            row,
        )
    return has_values & ~has_gaps


@dataclass(frozen=True)
class Complete:
    """What is left of a block once its gaps are seen to."""

    block: Block  # Finite, unless gaps were kept with no filler. Masked features are constant.
    keep: np.ndarray  # For each row that there was, whether it is still there.
    seen: np.ndarray  # False for a masked feature.
    gaps: Block | None  # True where these rows had NaN; None if only at masked features.
    n_gaps: np.ndarray  # In each of these rows.


def without_gaps(
    block: Block, row_numbers: np.ndarray, options: Options, filler: Filler | None
) -> Complete:
    """The `filler` knows which features are masked. Without one, this block decides."""
    kind, (n_rows, width) = kernels.of(block), block.shape
    gaps = find_gaps(block, row_numbers, options)
    seen = gaps.sum(axis=0, dtype=np.int32) < n_rows if filler is None else ~np.isnan(filler.means)
    n_nan = gaps.sum(axis=1, dtype=np.int32)
    n_gaps = n_nan - (width - seen.sum())

    def locate(i: int) -> tuple[int, int]:
        return row_numbers[i], int((kernels.to_dense(gaps[[i]])[0] & seen).argmax())

    keep = rows_to_keep(n_gaps, int(seen.sum()), options, locate)
    if not keep.all():
        block, gaps = kind.take_rows(block, keep), kernels.of(gaps).take_rows(gaps, keep)
    has_gaps = n_gaps[keep].any()
    if n_nan[keep].any() and filler is not None:
        block = filler.fill(block, gaps)
    elif n_nan[keep].any() and not has_gaps:
        block = kind.fill(block, gaps, np.zeros(width, dtype_of(block)))
    return Complete(block, keep, seen, gaps if has_gaps else None, n_gaps[keep])


def all_finite(block: Block) -> bool:
    return kernels.of(block).all_finite(block)


def find_gaps(block: Block, row_numbers: np.ndarray, options: Options) -> Block:
    """A block that is True at NaN. An inf is refused."""
    kind = kernels.of(block)
    gaps = kind.find_gaps(block)
    infinity = kind.find_infinity(block, gaps)
    if infinity is not None:
        row, column = infinity
        raise BadValue(
            f"has inf at {_place(column, options.columns)}. Replace it with a number or with NaN, "
            "or leave the feature out with `columns`.",
            row_numbers[row],
        )
    return gaps


class BadValue(InputError):
    """A value that cannot be used, in a row that callers may restate in their own terms."""

    def __init__(self, problem: str, row: int, name: str = "The data") -> None:
        super().__init__(problem, int(row), name)

    def __str__(self) -> str:
        problem, row, name = self.args
        return f"{name} {problem.format(row=f'{row:,}')}"


def _place(column: int, columns: np.ndarray | None) -> str:
    feature = column if columns is None else columns[column]
    return f"row {{row}}, feature {feature:,}"
