"""The solvers. To add one, write a file here that has the functions of `Solver`, and put its name
in `SOLVERS` in core/options.py.

A solver says how rows become a `Form` of the scatter (its `Method`), what a fit would cost, and
which passes to make. It may use the form of another, or define its own. A form that is new to the
model file also needs its entry in storage/schema.py.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from streampca.core.blocks import Block
from streampca.core.devices import Device
from streampca.core.form import Spectrum
from streampca.core.options import Options
from streampca.core.shifting import Sums
from streampca.core.summary import Summary
from streampca.errors import InputError

FLOAT64_BYTES = 8
# Costs are in float32 operations, roughly as measured. They only have to rank the routes.
#: Of copying one value.
COPY_COST = 200
#: Of decomposing a symmetric matrix, for each unit of its width cubed.
EIGEN_COST = 25


@dataclass(frozen=True)
class Problem:
    """A fit as a solver sees it before any read. If it is transposed, rows are its features."""

    n_rows: int
    width: int
    n_components: int  # As far as it can be foreseen.
    options: Options
    density: float | None = None  # The share of values stored, if blocks are sparse.
    may_use_float32: bool = False
    is_transposed: bool = False
    prior: Summary | None = None  # The rows that these are added to.
    spare_bytes: int = 0  # Of the budget, beyond the least that the fit needs.

    def work_share(self, slowdown: float) -> float:
        """A product's work as a share of a dense one's, if a stored value costs so much more."""
        return 1 if self.density is None else min(1, slowdown * self.density)


@dataclass(frozen=True)
class Needs:
    """The bytes that some work needs besides the blocks themselves."""

    result: int = 0  # One task's.
    scratch: int = 0  # What a task uses to get it.
    copied: int = 0  # And besides for each row of a block, up to as many as are worthwhile.
    output: int = 0  # What a task writes for each row of a block.
    shared: int = 0  # What the caller holds during the pass...
    after: int = 0  # ...and afterwards.
    worthwhile_rows: int = 0  # A block of fewer rows would spend its time merging.
    prepares: bool = False  # Whether a task makes a copy of its block as floats, to change them.


@dataclass(frozen=True)
class Attempt:
    """One way in which a solver could do a fit."""

    solver: str
    cost: float
    needs: Needs
    precision: str = "float64"  # Of the products, at first.
    passes: int = 1  # Expected.
    rank: int | None = None  # The most directions that it holds; None for all.
    keeps_all: bool = True  # Whether its summary takes more rows exactly.


class Method(Protocol):
    """How one pass summarises rows. It is a frozen dataclass, and travels to the workers."""

    @property
    def precision(self) -> str: ...

    @property
    def rounding(self) -> float:
        """How far its scatter may be off, as a share of the diagonal."""

    def piece_rows(self, block: Block) -> int:
        """The most rows that share one shift."""

    def sums(
        self,
        block: Block,
        weights: np.ndarray | None,
        shift: np.ndarray,
        spread: np.ndarray,
        first_row: int,
    ) -> Sums:
        """`shift` and `spread` are the rows' rough mean and deviation."""


class Passes(Protocol):
    """The data, as the engine offers it to a solver."""

    @property
    def n_blocks(self) -> int: ...

    @property
    def start(self) -> np.ndarray | None:
        """The components of an earlier fit of much the same rows, if there was one."""

    @property
    def device(self) -> Device:
        """Where to keep large state between passes."""

    @property
    def patience(self) -> float:
        """How many passes of this attempt would cost as much as the whole of the next one."""

    def components_foreseen(self) -> int:
        """Roughly how many the fit will keep. For a share of the variance, a sample tells."""

    def summary(self, method: Method) -> Summary:
        """One pass over all rows, merged with any prior."""

    def sample(self, n_rows: int) -> Summary:
        """Of some early rows, with the rows themselves as its factor."""


@dataclass(frozen=True)
class Solution:
    summary: Summary
    # Given if the passes have found it more accurately than the summary holds it.
    spectrum: Spectrum | None = None


class Outgrown(InputError):
    """The data turned out to need more room or more passes than an attempt is worth."""


class Solver(Protocol):
    """What each file here provides."""

    def attempts(self, problem: Problem) -> list[Attempt]:
        """The ways in which it could do the fit; none if it does not apply."""

    def would_miss(self, passes: Passes, attempt: Attempt, problem: Problem) -> bool:
        """Whether a look at some rows shows that the attempt is not worth making."""

    def solve(self, passes: Passes, attempt: Attempt, options: Options) -> Solution: ...


def named(name: str) -> Solver:
    module: Any = import_module(f"{__name__}.{name}")
    return module
