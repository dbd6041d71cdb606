"""The arithmetic on blocks. Each kind of block has one file, with the functions of `Kernels`.

The rest of the core asks `of(block)` for them, and never what kind a block is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from streampca.core.blocks import Block
from streampca.core.kernels import dense, sparse

if TYPE_CHECKING:
    from streampca.core.projection import Projection, Scored


class Kernels(Protocol):
    """What a kind of block provides. Results are small NumPy arrays, but for blocks and products.

    The block itself must have `shape`, `dtype` and slices of rows.
    """

    def holds(self, block: Block) -> bool:
        """Whether a block is of this kind."""

    def to_dense(self, block: Block) -> Block:
        """It stays where it is."""

    def join(self, blocks: Sequence[Block], axis: int) -> Block: ...
    def copy(self, block: Block) -> Block: ...
    def float_copy(self, block: Block) -> Block:
        """In float32 if that holds its values, and otherwise in float64."""

    def take_rows(self, block: Block, keep: np.ndarray) -> Block:
        """By a mask, or by their numbers."""

    def take_columns(self, block: Block, columns: np.ndarray) -> Block: ...

    def stored_values(self, block: Block) -> np.ndarray:
        """All values that may not be 0, in any order."""

    def all_finite(self, block: Block) -> bool: ...

    def find_gaps(self, block: Block) -> Block:
        """A block on the host that is True at NaN and at inf."""

    def find_infinity(self, block: Block, gaps: Block) -> tuple[int, int] | None:
        """The row and column of an inf, if there is one."""

    def fill(self, block: Block, gaps: Block, values: np.ndarray) -> Block:
        """A copy with each gap replaced by its column's value."""

    def is_one_tile(self, block: Block) -> bool:
        """Whether its products are fastest when it is not cut."""

    def shifted_tiles(
        self, block: Block, shift: np.ndarray, precision: Any, rows: int
    ) -> tuple[np.ndarray, Iterator[tuple[slice, Block]]]:
        """The shift as far as it can be applied, and `(span, block[span] - shift)` for each tile.

        The caller may write to a tile, but must not keep it.
        """

    def scale_rows(self, tile: Block, factors: np.ndarray) -> None: ...

    def gram(self, tile: Block) -> np.ndarray:
        """`tile.T @ tile`."""

    def times(self, tile: Block, narrow: np.ndarray) -> np.ndarray:
        """`tile @ narrow`."""

    def times_from_left(self, tile: Block, narrow: np.ndarray) -> np.ndarray:
        """`narrow.T @ tile`."""

    def column_sums(self, tile: Block, factors: np.ndarray | None) -> np.ndarray:
        """With each row times its factor."""

    def column_squares(self, tile: Block) -> np.ndarray: ...

    def row_sums(self, block: Block, power: int) -> np.ndarray:
        """Of the values to the power 1 or 2, in float64 and without NaN."""

    def precision_for(self, block: Block) -> type:
        """The cheapest dtype in which to score it without losing its own digits."""

    def project(self, block: Block, projection: Projection) -> np.ndarray:
        """The scores, not whitened."""

    def row_squares(self, block: Block, projection: Projection) -> np.ndarray:
        """Each row's squared length in the space that was fitted."""

    def score(
        self, block: Block, projection: Projection, known: np.ndarray | None = None
    ) -> Scored:
        """The scores and the errors, the fastest way. Those of some columns need scores `known`."""


_KINDS: tuple[Kernels, ...] = (dense, sparse)


def of(block: Block) -> Kernels:
    for kind in _KINDS:
        if kind.holds(block):
            return kind
    raise TypeError(f"There are no kernels for a {type(block).__name__}.")


def to_dense(block: Block) -> Block:
    return of(block).to_dense(block)


def join(blocks: Sequence[Block], axis: int) -> Block:
    """Blocks of different kinds are joined as dense ones."""
    if len(blocks) == 1:
        return blocks[0]
    kind = of(blocks[0])
    if all(map(kind.holds, blocks)):
        return kind.join(blocks, axis)
    return dense.join([to_dense(block) for block in blocks], axis)
