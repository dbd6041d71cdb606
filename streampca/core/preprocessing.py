"""Changing values as `missing_values` and `preprocess` ask.

Each step takes 0 to 0, so a sparse block stays sparse.
"""

from __future__ import annotations

import numpy as np

from streampca.core import kernels
from streampca.core.blocks import Block, is_sparse
from streampca.errors import InputError


class Negative(Exception):
    """A step met a value below 0. Its arguments are the step, the value, its row and its column."""


def without_codes(block: Block, codes: tuple[float, ...]) -> Block:
    """With NaN in place of each code."""
    if 0 in codes and is_sparse(block):
        raise InputError(
            "`missing_values=0` would make nearly all of a sparse matrix missing. If that is "
            "meant, give the data as a dense array."
        )
    kind = kernels.of(block)
    stored = kind.stored_values(block)
    block = kind.float_copy(block)
    with np.errstate(over="ignore"):
        # A float32 column of a table is widened if another column is float64.
        rounded = [float(np.float32(code)) for code in codes if isinstance(code, float)]
        for code in {*codes, *rounded}:
            kind.stored_values(block)[stored == code] = np.nan
    return block


def with_steps(block: Block, steps: tuple[str, ...]) -> Block:
    """A copy with each step applied in turn. NaN stays NaN, and counts for nothing in a row."""
    kind = kernels.of(block)
    block = kind.float_copy(block)
    values = kind.stored_values(block)
    for step in steps:
        name, _, total = step.partition(":")
        if name == "total":
            _scale_rows(block, kind.row_sums(block, power=1), float(total))
        elif name == "l2":
            _scale_rows(block, np.sqrt(kind.row_sums(block, power=2)), 1.0)
        else:
            _check_not_negative(block, name)
            getattr(np, name)(values, out=values)
    return block


def _scale_rows(block: Block, sizes: np.ndarray, goal: float) -> None:
    """A row of size 0 stays as it is. So does one with an inf, which is refused later."""
    has_size = np.isfinite(sizes) & (sizes != 0)
    factors = np.divide(goal, sizes, out=np.ones(len(sizes)), where=has_size)
    kernels.of(block).scale_rows(block, factors)


def _check_not_negative(block: Block, step: str) -> None:
    if (kernels.of(block).stored_values(block) < 0).any():
        rows, columns = (block < 0).nonzero()
        row, column = int(rows[0]), int(columns[0])
        raise Negative(step, float(block[row, column]), row, column)
