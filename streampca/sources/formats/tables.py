"""What frames and Parquet files share: how columns become features.

A column of numbers is one feature, and a column of vectors is one for each entry. Any other column
keeps its place, as NaN, so that it can be refused by name or left out.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from streampca.core.blocks import fits_float32
from streampca.errors import InputError
from streampca.sources.axes import Coordinate

# The names of ids, and those under which pandas and its relatives write an index as a column.
_ID = re.compile(
    r"(?i:(.*[_ .-])?u?u?id|idx|index|row[_ ]?(id|nr|no|num|number)|level_\d+"
    r"|unnamed: [\d.]+|__.*__)|.*[a-z]I[dD]|"
)


@dataclass(frozen=True)
class Column:
    name: Any
    dtype: np.dtype | None  # Of its numbers; None if it holds something else.
    kind: Any  # Its type in its own library, for messages.
    length: int | None = None  # Of its vectors, if it holds those.

    @property
    def width(self) -> int:
        return 1 if self.length is None or self.dtype is None else self.length

    @property
    def holds_vectors(self) -> bool:
        return self.dtype is not None and self.length is not None

    def check_lengths(self, lengths: np.ndarray, source: str, first_row: int) -> None:
        odd = np.flatnonzero(lengths != self.length)
        if odd.size:
            raise InputError(
                f"Column {self.name!r} of {source} has {lengths[odd[0]]} values at row "
                f"{first_row + odd[0]:,}, but {self.length} in its first. "
                "Vectors must be equally long."
            )


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]

    @cached_property
    def spans(self) -> list[slice]:
        """The features of each column."""
        ends = list(accumulate(column.width for column in self.columns))
        return [slice(end - each.width, end) for each, end in zip(self.columns, ends, strict=True)]

    @property
    def width(self) -> int:
        return self.spans[-1].stop if self.columns else 0

    @property
    def usable(self) -> list[int]:
        return [i for i, column in enumerate(self.columns) if column.dtype is not None]

    @cached_property
    def dtype(self) -> np.dtype:
        dtypes = {column.dtype for column in self.columns}
        coarse = all(dtype is None or fits_float32(dtype) for dtype in dtypes)
        return np.dtype(np.float32 if coarse else np.float64)

    @property
    def has_vectors(self) -> bool:
        return any(column.holds_vectors for column in self.columns)

    def empty(self, rows: int) -> np.ndarray:
        """An array in which each column can be written in one piece."""
        values = np.empty((rows, self.width), self.dtype, order="C" if self.has_vectors else "F")
        for column, span in zip(self.columns, self.spans, strict=True):
            if column.dtype is None:
                values[:, span] = np.nan
        return values

    def labels(self) -> dict[str, Coordinate]:
        """Numbers are not feature names, as in scikit-learn, but they too are labels."""
        names: list[Any] = []
        for column in self.columns:
            entries = (f"{column.name}[{i}]" for i in range(column.width))
            names += entries if column.holds_vectors else [column.name]
        if not all(isinstance(name, int | float | np.number) for name in names):
            names = [str(name) for name in names]
        return {"feature": Coordinate.of(["feature"], names)}

    def facts(self) -> dict[str, Any]:
        """What a `Source` says of its columns."""
        placed = list(zip(self.columns, self.spans, strict=True))
        unusable = {span.start: str(column.kind) for column, span in placed if column.dtype is None}
        doubtful = [self.spans[i] for i in self._doubtful()]
        return {
            "dims": ("row", "feature"),
            "unusable": unusable,
            "doubtful": tuple(i for span in doubtful for i in range(span.start, span.stop)),
        }

    def _doubtful(self) -> list[int]:
        """Beside a column of vectors, any other is likely a label. So is one named as an id."""
        vectors = [i for i, column in enumerate(self.columns) if column.holds_vectors]
        if vectors:
            return [i for i in self.usable if i != vectors[0]]
        return [i for i in self.usable if _ID.fullmatch(str(self.columns[i].name))]
