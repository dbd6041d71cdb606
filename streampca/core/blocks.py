"""A block is some whole rows, or some whole columns, of the data."""

from __future__ import annotations

from typing import Any

import numpy as np

from streampca.core.devices import is_tensor

#: A 2-D array of any real dtype, NumPy's or on a device, or a canonical SciPy CSR array.
#: It is never written to.
Block = Any

#: The two sides along which data can be cut into blocks.
ROWS, COLUMNS = 0, 1
#: Its multiples, modulo 1, spread evenly without locking on to any period in the data.
GOLDEN = 0.6180339887498949

#: A device has no cache to stay in. It needs this many values at once to repay starting the work.
DEVICE_TILE_VALUES = 2**25
# A tile of 2 MB in float32 stays in a core's cache...
_TILE_VALUES = 2**19
# ...but BLAS needs this many rows to reach its speed, as long as the tile stays under 16 MB.
_BLAS_ROWS, _LARGEST_TILE_VALUES = 128, 2**22
_FEWEST_TILE_ROWS, _MOST_TILE_ROWS = 16, 8192


def is_sparse(block: Block) -> bool:
    return hasattr(block, "indptr")


def rows_in(block: Block, span: slice) -> Block:
    """`block[span]`, in the one spelling that the array API allows."""
    return block[slice(*span.indices(block.shape[0])), :]


def rows_worth_a_piece(block: Block) -> int:
    """The fewest, where the block is."""
    return DEVICE_TILE_VALUES // block.shape[1] if is_tensor(block) else 1


def is_by_column(block: Block) -> bool:
    """Whether the values of a column lie side by side in memory."""
    return isinstance(block, np.ndarray) and abs(block.strides[0]) < abs(block.strides[1])


def fits_float32(dtype: np.dtype) -> bool:
    """Whether float32 holds every value of this dtype."""
    return dtype.itemsize <= (4 if dtype.kind == "f" else 2)


def tile_rows(width: int) -> int:
    """Rows in a tile, which is the part of a block that is multiplied at once."""
    wanted = max(_TILE_VALUES // width, _BLAS_ROWS)
    affordable = max(_LARGEST_TILE_VALUES // width, _FEWEST_TILE_ROWS)
    return min(wanted, affordable, _MOST_TILE_ROWS)
