"""Which array of a container to use. Where there is more than one candidate, the user says."""

from __future__ import annotations

from collections.abc import Sequence

from streampca.core.options import listed
from streampca.errors import InputError


class NoSuchVariable(InputError):
    """The array to use was not named, or is not there."""


def check_single(name: str, variable: str | None) -> None:
    """Refuse a `variable` for what holds only one array."""
    if variable is not None:
        raise NoSuchVariable(
            f"{name} is one array, so `variable={variable!r}` names nothing in it."
        )


def choose(name: str, candidates: Sequence[str], variable: str | None) -> str:
    """The array to use from a container of several."""
    if variable is not None and variable in candidates:
        return variable
    if variable is None and len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise NoSuchVariable(f"{name} holds no array of numbers with two or more axes.")
    problem = "holds several arrays" if variable is None else f"has no array {variable!r}"
    raise NoSuchVariable(
        f"{name} {problem}. Choose one of {listed(candidates, 20)}, "
        f"as in `variable={candidates[0]!r}`, or list several to fit them jointly. For the "
        "estimator, give that to streampca.open_source."
    )
