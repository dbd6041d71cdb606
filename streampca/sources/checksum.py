"""Checksums of the values in some rows, which come out the same however those are cut in blocks.

They tell a source that was only touched or copied from one that was changed. They are CRC-32,
which runs at the speed of memory and has a law for joining: crc(a + b) = shift(crc(a), len(b)) ^
crc(b). So each run of bytes is shifted to its place in the source, and all are joined by xor.
Models store them, so their formula is fixed.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from streampca.core.blocks import Block, is_sparse
from streampca.sources.digests import mixed

# A shift by this many bytes leaves a CRC-32 as it was.
_PERIOD = 2**32 - 1
# Bytes from the place of one column to that of the next, which must not depend on how many rows
# there are. Any large number would do, and one with few bits set is fast to shift by.
_COLUMN_STRIDE = 2**31 + 2**17 + 2**7


@dataclass(frozen=True)
class Checksum:
    """The `order` is the one in which blocks lie in memory, so that they need no copying."""

    order: str  # "rows", "columns" or "sparse"
    dtype: str
    crcs: tuple[int, ...]
    # Sparse values have no known place, so they keep their lengths in bytes and join in sequence.
    lengths: tuple[int, ...] = (0,)

    @classmethod
    def of_dense(cls, block: np.ndarray, row: int, column: int, width: int, order: str) -> Checksum:
        """Of a block whose first value is at `row` and `column` of rows that have this width."""
        if order == "columns":
            lines, first_line, skipped, stride = block.T, column, row, _COLUMN_STRIDE
        else:
            lines, first_line, skipped, stride = block, row, column, width * block.itemsize
        if lines.strides[1] != block.itemsize:
            lines = np.ascontiguousarray(lines)
        line_bytes = lines.shape[1] * block.itemsize
        if line_bytes == stride and lines.flags.c_contiguous:
            crc = crc32(lines.data)
        else:
            crc = 0
            for line in lines:
                crc = crc32_combine(crc, crc32(line), stride)
        end = (first_line + len(lines) - 1) * stride + skipped * block.itemsize + line_bytes
        return cls(order, block.dtype.name, (crc32_combine(crc, 0, -end % _PERIOD),))

    @classmethod
    def of_sparse(cls, block: Block) -> Checksum:
        counts = np.diff(block.indptr).astype(np.int32)
        indices = np.ascontiguousarray(block.indices, np.int32)
        arrays = (counts, indices, np.ascontiguousarray(block.data))
        crcs = tuple(crc32(array.data) for array in arrays)
        return cls("sparse", block.dtype.name, crcs, tuple(array.nbytes for array in arrays))

    @classmethod
    def of_entries(cls, block: Block, row: int, column: int) -> Checksum:
        """For sparse values that are read by rows or by columns. Each is hashed with its place."""
        rows = np.repeat(
            np.arange(row, row + block.shape[0], dtype=np.uint64), np.diff(block.indptr)
        )
        hashes = (rows << np.uint64(32)) + block.indices.astype(np.uint64) + np.uint64(column)
        hashes = mixed(mixed(hashes) ^ block.data.view(f"u{block.dtype.itemsize}"))
        return cls("columns", block.dtype.name, (int(np.bitwise_xor.reduce(hashes)) >> 32,))

    def as_its_dtype(self, block: Block) -> Block:
        """The block in this checksum's dtype, if that changes no value."""
        if block.dtype == self.dtype:
            return block
        with np.errstate(all="ignore"):
            cast = block.astype(self.dtype)
        before, after = (block.data, cast.data) if is_sparse(block) else (block, cast)
        return cast if np.array_equal(before, after, equal_nan=True) else block

    def merge(self, later: Checksum) -> Checksum:
        crcs = map(crc32_combine, self.crcs, later.crcs, later.lengths)
        lengths = map(sum, zip(self.lengths, later.lengths, strict=True))
        return Checksum(self.order, self.dtype, tuple(crcs), tuple(lengths))

    def __str__(self) -> str:
        numbers = (f"{number:x}" for number in self.crcs + self.lengths)
        return " ".join([self.order, self.dtype, *numbers])

    @classmethod
    def parse(cls, text: str | None) -> Checksum | None:
        """None for what model format 1 has in place of a checksum."""
        if text is None or " " not in text:
            return None
        order, dtype, *words = text.split(" ")
        numbers = tuple(int(word, 16) for word in words)
        half = len(numbers) // 2
        return cls(order, dtype, numbers[:half], numbers[half:])
