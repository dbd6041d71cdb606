"""Telling sources which of their columns label or weigh the rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from streampca.core.options import listed
from streampca.errors import InputError
from streampca.sources.annotations import Roles
from streampca.sources.base import Source


def with_roles(sources: Sequence[Source], roles: Roles) -> list[Source]:
    """As the user has asked, so every source must have those columns."""
    if not roles.names:
        return list(sources)
    for source in sources:
        _check(source, "index", roles.index)
        _check(source, "sample_weight", [] if roles.weight is None else [roles.weight])
    return [
        each.with_roles(Roles(roles.index or each.roles.index, roles.weight or each.roles.weight))
        for each in sources
    ]


def _check(source: Source, option: str, names: Sequence[str]) -> None:
    known = _columns(source)
    if option == "index" and source.annotations is None and source.dims and names:
        known = list(source.coordinates(range(len(source.shape))))  # Outputs have these anyway.
    absent = [name for name in names if name not in known]
    if absent:
        have = f"It has {listed(known, 20)}." if known else "Only tables and AnnData have any."
        raise InputError(
            f"`{option}` names {listed(absent)}, which is no column of {source.name}. {have}"
        )


def with_usual_roles(sources: Sequence[Source], usual: Roles) -> list[Source]:
    """Those of a model's training data, as far as a source has the columns and no other roles.

    A table's first file may count its rows from 0, which is no index, while later ones count on.
    """
    pandas_index = next((each.own_index for each in sources if each.own_index), ())
    if not (usual.names or pandas_index):
        return list(sources)
    found = []
    for source in sources:
        known, own = _columns(source), source.roles
        if not source.own_index and set(pandas_index) <= set(known):
            source = replace(source, own_index=pandas_index)
        index = own.index or tuple(name for name in usual.index if name in known)
        weight = own.weight or (usual.weight if usual.weight in known else None)
        found.append(source.with_roles(Roles(index, weight)))
    # Outputs have only the labels that all rows have. A monitor goes on without them.
    wanted = list(dict.fromkeys(name for source in found for name in source.roles.index))
    for source in found:
        if source.annotations is not None and not source.is_lenient:
            _check(source, "index", wanted)
    return found


def _columns(source: Source) -> list[str]:
    return [] if source.annotations is None else source.annotations.names(0)
