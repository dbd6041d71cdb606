"""Changing values as `missing_values` and `preprocess` ask.

Each step takes 0 to 0, so a sparse block stays sparse.
"""

from __future__ import annotations

import numpy as np

from streampca.core import kernels
from streampca.core.blocks import Block, is_sparse
from streampca.core.devices import dtype_of, namespace, to_host
from streampca.errors import InputError

_ROUNDING = 2 * float(np.finfo(np.float32).eps)


class Negative(Exception):
    """A step met a value below 0. Its arguments are the step, the value, its row and its column."""


def without_codes(block: Block, codes: tuple[float, ...]) -> Block:
    """With NaN in place of each code."""
    if 0 in codes and is_sparse(block):
        raise InputError(
            "`missing_values=0` would make nearly all of a sparse matrix missing. If that is "
            "meant, give the data as a dense array."
        )
    is_half = dtype_of(block) == np.float16
    block = kernels.of(block).float_copy(block)
    values = kernels.of(block).stored_values(block)
    with np.errstate(over="ignore"):
        for code in np.array(codes, np.float16 if is_half else np.float64).tolist():
            # Unless it is an integer, it may have been rounded to float32, or unpacked.
            slack = 0 if code.is_integer() and abs(code) < 2**63 else _ROUNDING * abs(code)
            values[(values >= code - slack) & (values <= code + slack)] = np.nan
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
            values[...] = getattr(namespace(values), name)(values)
    return block


def _scale_rows(block: Block, sizes: np.ndarray, goal: float) -> None:
    """A row of size 0 stays as it is. So does one with an inf, which is refused later."""
    has_size = np.isfinite(sizes) & (sizes != 0)
    factors = np.divide(goal, sizes, out=np.ones(len(sizes)), where=has_size)
    kernels.of(block).scale_rows(block, factors)


def _check_not_negative(block: Block, step: str) -> None:
    values = kernels.of(block).stored_values(block)
    if namespace(values).any(values < 0):
        block = to_host(block)
        rows, columns = (block < 0).nonzero()
        row, column = int(rows[0]), int(columns[0])
        raise Negative(step, float(block[row, column]), row, column)
