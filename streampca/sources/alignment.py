"""Taking labelled things to a model's features: new data, further files, models, masks, weights.

Labels decide wherever both sides have them, and position only where one side has none. What
cannot be matched is refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.options import listed
from streampca.errors import InputError
from streampca.sources.axes import Axes, Coordinate, is_vertical
from streampca.sources.labels import (
    ABSENT,
    are_same,
    comparable,
    find,
    same_projection,
    same_units,
    tolerances,
)

# Enough to show how two labels differ that are not the same.
_DIGITS = 9


def align(
    given: Axes,
    wanted: Axes,
    name: str,
    expecting: str,
    needed: np.ndarray | None = None,
    *,
    broadcast: bool = False,
) -> np.ndarray | None:
    """For each flat position of `wanted`, the one in `given` that has its labels.

    Returns None if both are in the same order. `given` may have more labels, and may lack those
    that are not among the `needed` positions, for which any position is returned. With
    `broadcast`, it may lack whole axes too. `name` and `expecting` are the two sides in messages.
    """
    if given.members and (wanted.members or wanted.named):
        return _by_member(given, wanted, name, expecting, needed)
    if wanted.members and given.named:
        raise _other_variables(given, wanted, name, expecting)
    return _Alignment(given, wanted, name, expecting, broadcast).positions(needed)


def _by_member(
    given: Axes, wanted: Axes, name: str, expecting: str, needed: np.ndarray | None
) -> np.ndarray | None:
    if not wanted.members or wanted.members.keys() - given.members.keys():
        raise _other_variables(given, wanted, name, expecting)
    starts = {key: span.start for key, span, _ in given.spans()}
    positions = np.empty(wanted.size, np.intp)
    for key, span, ours in wanted.spans():
        inside = None if needed is None else needed[(needed >= span.start) & (needed < span.stop)]
        own = None if inside is None else inside - span.start
        found = align(given.members[key], ours, f"{key!r} of {name}", expecting, own)
        positions[span] = starts[key] + (np.arange(ours.size) if found is None else found)
    return None if np.array_equal(positions, np.arange(given.size)) else positions


def _other_variables(given: Axes, wanted: Axes, name: str, expecting: str) -> InputError:
    theirs, ours = (
        listed(list(each.members) or [each.variable or "one variable"]) for each in (given, wanted)
    )
    return InputError(f"{name} holds {theirs}, but {expecting} is expecting {ours}. Give those.")


def completed(features: Axes, other: Axes) -> Axes:
    """With what an aligned `other` says and they do not, so that later data is held against it."""
    if other.coords and not (features.coords or features.named) and features.shape == other.shape:
        features = replace(features, dims=other.dims, coords=other.coords, named=other.named)
    if (features.variable or not other.variable) and other.attrs.keys() <= features.attrs.keys():
        return features
    variable = features.variable or other.variable
    return replace(features, variable=variable, attrs=other.attrs | features.attrs)


@dataclass(frozen=True)
class _Alignment:
    given: Axes
    wanted: Axes
    name: str
    expecting: str
    broadcast: bool

    def positions(self, needed: np.ndarray | None) -> np.ndarray | None:
        self._check_quantity()
        if self.given.is_copy_of(self.wanted):  # The usual case, which takes microseconds.
            return None
        size = self.wanted.size
        needed = np.arange(size) if needed is None else needed
        partners = self._partners()
        positions = np.arange(size) if partners is None else self._by_axis(partners, needed)
        self._check_other_labels(positions, needed)
        in_order = self.given.size == size and (positions == np.arange(size)).all()
        return None if in_order else positions

    def _check_quantity(self) -> None:
        theirs, ours = self.given.variable, self.wanted.variable
        if theirs and ours and theirs != ours:
            raise InputError(
                f"{self.name} holds {theirs!r}, but {self.expecting} is expecting {ours!r}. If "
                f"they are the same quantity, give them one name, or ask for `variable={theirs!r}`"
                f". For joint features, give `variable={[ours, theirs]!r}`. The estimator takes "
                "either through streampca.open_source."
            )
        if not same_units(self.given.attrs, self.wanted.attrs):
            raise self._other_units(self.name, self.given.attrs, self.wanted.attrs)
        for key, their_labels, our_labels in self._shared_labels():
            if not our_labels.is_time and not same_units(their_labels.attrs, our_labels.attrs):
                raise self._other_units(
                    f"The {key} of {self.name}", their_labels.attrs, our_labels.attrs
                )
        self._check_place()

    def _check_place(self) -> None:
        """Labels without an axis say where the whole grid is: at what height, and on what map."""
        given, wanted = self.given, self.wanted
        maps = [axes.coords.get(axes.attrs.get("grid_mapping", "")) for axes in (given, wanted)]
        if (
            maps[0]
            and maps[1]
            and len(wanted.shape) > 1
            and not same_projection(maps[0].attrs, maps[1].attrs)
        ):
            raise InputError(
                f"{self.name} has another map projection than {self.expecting} is expecting. "
                "Put it on that grid."
            )
        for key, ours in wanted.coords.items():
            theirs = given.coords.get(key)
            if theirs is None or theirs.dims or ours.dims or not is_vertical(key, ours):
                continue
            if theirs.texts() != ours.texts():
                raise InputError(
                    f"{self.name} is at {key} {theirs.texts()[0]}, but {self.expecting} is "
                    f"expecting {ours.texts()[0]}. If that is meant, drop its {key} coordinate."
                )

    def _other_units(self, what: str, theirs: dict[str, Any], ours: dict[str, Any]) -> InputError:
        return InputError(
            f"{what} is in {theirs['units']!r}, but {self.expecting} is expecting "
            f"{ours['units']!r}. Convert the values if need be, and set their units attribute."
        )

    def _partners(self) -> dict[int, int] | None:
        """The given axis for each wanted one. None if one side is the other flattened."""
        given, wanted = self.given, self.wanted
        partners: dict[int, int] = {}

        def unpaired() -> tuple[list[int], list[int]]:
            ours = [axis for axis in range(len(wanted.shape)) if axis not in partners]
            return ours, [axis for axis in range(len(given.shape)) if axis not in partners.values()]

        for belong_together in (self._same_name, self._same_direction, self._same_labels):
            for ours in unpaired()[0]:
                fitting = [theirs for theirs in unpaired()[1] if belong_together(theirs, ours)]
                if fitting:
                    partners[ours] = ours if ours in fitting else fitting[0]
        our_rest, their_rest = unpaired()
        if len(our_rest) != len(their_rest):  # An axis of length 1 may have been squeezed out.
            our_rest = [axis for axis in our_rest if wanted.shape[axis] != 1]
            their_rest = [axis for axis in their_rest if given.shape[axis] != 1]
        if len(our_rest) == len(their_rest):
            return partners | dict(zip(our_rest, their_rest, strict=True))
        if self.broadcast and not their_rest:
            return partners
        if given.size == wanted.size and 1 in (len(given.shape), len(wanted.shape)):
            return None
        raise self._other_shape()

    def _same_name(self, theirs: int, ours: int) -> bool:
        named = self.given.named and self.wanted.named
        return named and self.given.dims[theirs] == self.wanted.dims[ours]

    def _same_direction(self, theirs: int, ours: int) -> bool:
        return (self.given.dims[theirs], self.wanted.dims[ours]) in self._horizontal_pairs()

    def _same_labels(self, theirs: int, ours: int) -> bool:
        their_labels, our_labels = self.given.index(theirs), self.wanted.index(ours)
        if their_labels is None or our_labels is None:
            return False
        values = comparable(their_labels, our_labels)
        same_length = self.given.shape[theirs] == self.wanted.shape[ours]
        return same_length and values is not None and ABSENT not in find(*values)

    def _horizontal_pairs(self) -> list[tuple[str, str]]:
        """The two sides' names for latitude and for longitude."""
        pairs = [
            (self.given.horizontal(direction), self.wanted.horizontal(direction))
            for direction in ("latitude", "longitude")
        ]
        return [(theirs, ours) for theirs, ours in pairs if theirs and ours]

    def _shared_labels(self) -> Iterator[tuple[str, Coordinate, Coordinate]]:
        """The coordinates that both sides have, each with its name in `wanted`."""
        names = {key: key for key in self.wanted.coords if key in self.given.coords}
        names |= {ours: theirs for theirs, ours in self._horizontal_pairs()}
        for ours, theirs in names.items():
            if self.wanted.coords[ours].dims and self.given.coords[theirs].dims:
                yield ours, self.given.coords[theirs], self.wanted.coords[ours]

    def _by_axis(self, partners: dict[int, int], needed: np.ndarray) -> np.ndarray:
        given, wanted = self.given, self.wanted
        places = np.unravel_index(np.arange(wanted.size), wanted.shape)
        their_places = [np.zeros(wanted.size, np.intp) for _ in given.shape]
        for ours, theirs in partners.items():
            along = self._along(theirs, ours, np.unique(places[ours][needed]))
            their_places[theirs] = along[places[ours]]
        return np.ravel_multi_index(their_places, given.shape)

    def _along(self, theirs: int, ours: int, needed: np.ndarray) -> np.ndarray:
        """For each position on a wanted axis, the one on its partner."""
        labels = self._labels_of(theirs, ours)
        values = None if labels is None else comparable(*labels)
        if labels is None or values is None:
            if self.given.shape[theirs] != self.wanted.shape[ours]:
                raise self._other_shape()
            return np.arange(self.wanted.shape[ours])
        found = find(*values)
        lacking = needed[found[needed] == ABSENT]
        if len(lacking):
            raise self._other_labels(self.wanted.dims[ours], *labels, lacking)
        return np.where(found == ABSENT, 0, found)

    def _labels_of(self, theirs: int, ours: int) -> tuple[Coordinate, Coordinate] | None:
        """What names the positions on both axes: their own labels, or such as a station's name."""
        their_index, our_index = self.given.index(theirs), self.wanted.index(ours)
        if their_index is not None and our_index is not None:
            return their_index, our_index
        dims = ((self.given.dims[theirs],), (self.wanted.dims[ours],))
        for _, their_labels, our_labels in self._shared_labels():
            distinct = len(np.unique(our_labels.values)) == our_labels.values.size
            if distinct and (their_labels.dims, our_labels.dims) == dims:
                return their_labels, our_labels
        return None

    def _check_other_labels(self, positions: np.ndarray, needed: np.ndarray) -> None:
        """Those that did not decide the order must agree with it, 2-D coordinates among them."""
        for key, theirs, ours in self._shared_labels():
            values = comparable(theirs, ours)
            if values is None:
                continue
            their_values = self.given.spread(values[0], theirs.dims)[positions[needed]]
            our_values = self.wanted.spread(values[1], ours.dims)[needed]
            tolerance = self.wanted.spread(tolerances(values[1]), ours.dims)[needed]
            differing = np.flatnonzero(~are_same(their_values, our_values, tolerance))
            if len(differing):
                at = differing[0]
                raise InputError(
                    f"The {key} of {self.name} is {their_values[at]} at position {needed[at]:,}, "
                    f"where {self.expecting} is expecting {our_values[at]}. Put it on that grid."
                )

    def _other_shape(self) -> InputError:
        given, wanted = self.given, self.wanted
        if given.size != wanted.size and not self.broadcast:
            return InputError(
                f"{self.name} has {given.size} features, but {self.expecting} is expecting "
                f"{wanted.size} features as input. Check that it is the same kind of data."
            )
        return InputError(
            f"{self.name} is on the grid {given}, but {self.expecting} is expecting {wanted}. "
            "Put it on that grid."
        )

    def _other_labels(
        self, dim: str, theirs: Coordinate, ours: Coordinate, lacking: np.ndarray
    ) -> InputError:
        their_texts, our_texts = theirs.texts(_DIGITS), ours.texts(_DIGITS)
        missed = [our_texts[i] for i in lacking]
        problem = f"lacks {listed(missed)}"
        if set(missed) <= set(their_texts):
            problem = f"repeats {listed(missed)}, or has them slightly off"
        elif added := sorted(set(their_texts) - set(our_texts)):
            problem += f" and adds {listed(added)}"
        return InputError(
            f"The {dim} labels of {self.name} are not those that {self.expecting} is expecting: "
            f"it {problem}. Give it the same labels, in any order."
        )
