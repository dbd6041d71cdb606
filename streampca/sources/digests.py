"""Digests of a few rows' values, which are the same for any dtype and any row of any source.

They are many times slower than checksums. Models store them, so their formula is fixed.
"""

from __future__ import annotations

import numpy as np

from streampca.core.blocks import Block, is_sparse

WRAP = 2**64
#: The rows by which a source is known under another name.
OPENING_ROWS = tuple(2**i - 1 for i in range(11))


def block_digest(block: Block, row: int, column: int) -> int:
    """The sum of each value's bits times a number for its row and one for its column.

    Being a sum, it comes out the same however the rows and columns are cut into blocks.
    """
    if is_sparse(block):
        block = block.toarray()
    total, (height, width) = 0, block.shape
    # As float64, so that the digest does not depend on the dtypes of the sources beside this one.
    weights = _scatter(column, width, 1)
    for first in range(0, height, step := max(2**16 // width, 1)):
        bits = block[first : first + step].astype(np.float64).view(np.uint64)
        bits ^= bits >> np.uint64(32)  # Sums forget the top bits, where floats keep the most.
        total += int(np.einsum("ij,j->i", bits, weights) @ _scatter(row + first, len(bits), 2))
    return total % WRAP


def _scatter(start: int, count: int, salt: int) -> np.ndarray:
    """Odd 64-bit numbers without a pattern, one for each position."""
    values = np.arange(start + salt * 2**56, start + salt * 2**56 + count, dtype=np.uint64)
    return mixed(values) | np.uint64(1)


def mixed(values: np.ndarray) -> np.ndarray:
    """64-bit numbers scrambled in place, so that each bit depends on all."""
    for _ in range(3):
        values *= np.uint64(0x9E3779B97F4A7C15)
        values ^= values >> np.uint64(29)
    return values
