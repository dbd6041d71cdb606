"""The form in which a summary holds its scatter. Each solver defines one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from streampca.core.devices import Array, PickledOnHost


@dataclass(frozen=True)
class Wanted:
    """How many eigenvectors are."""

    count: Callable[[np.ndarray], int]  # Given all the eigenvalues.
    known: int | None  # The same, if it does not depend on them.


@dataclass(frozen=True)
class Spectrum:
    """The leading eigenpairs of the scatter in the space that is fitted."""

    eigenvalues: np.ndarray  # (m,) the squared singular values, descending; m >= k
    vectors: np.ndarray  # (k, features) orthonormal rows
    errors: np.ndarray  # (k,) how far each eigenvalue may be off
    # The norm of the other eigenvalues, if a whole scatter has given only these.
    rest_norm: float | None = None


class Form(PickledOnHost):
    """The centred scatter `S = sum(w * outer(x - mean, x - mean))`, or enough of it.

    Its large arrays stay where the rows were multiplied.
    The defaults are those of a form that loses nothing and has a fixed size.
    """

    solver = ""  # The name of the one that decomposes it.

    def plus(self, decay: float, other: Self, row: np.ndarray) -> Self:
        """`decay * S + S_other + outer(row, row)`: the scatter's part of the merge law."""
        raise NotImplementedError

    def zero(self) -> Self:
        """The same form of a scatter that is 0."""
        raise NotImplementedError

    def eigenpairs(
        self, live: np.ndarray, scaling: np.ndarray, mean_row: np.ndarray | None, wanted: Wanted
    ) -> Spectrum:
        """Of the `live` columns, each times its `scaling`, plus `outer(mean_row, mean_row)`."""
        raise NotImplementedError

    def reordered(self, order: np.ndarray) -> Self:
        """With column `order[i]` as column i."""
        raise NotImplementedError

    def as_factor(self) -> tuple[Form, np.ndarray | float]:
        """As the svd solver's, in which unlike forms merge, and the rounding that this adds."""
        raise NotImplementedError

    def as_matrix(self) -> Array | None:
        """`S` itself. None if only part of it is kept."""
        return None

    def compact(self, scaling: Callable[[], np.ndarray], varying: np.ndarray) -> Self:
        """Back to its usual size after a merge."""
        return self

    @property
    def max_rank(self) -> int | None:
        """The directions that it is truncated to as it grows; None if it keeps all."""
        return None

    @property
    def is_truncated(self) -> bool:
        return False

    def truncation_error(self, scaling: np.ndarray, unexplained: float) -> float:
        """How far any eigenvalue may be off for what was dropped, which is `unexplained` in all."""
        return 0.0
