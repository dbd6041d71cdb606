"""Following data whose folder has been moved, so that its rows do not count as new."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from streampca.errors import InputError
from streampca.fitted.record import Stretch
from streampca.monitoring.ledger import Ledger
from streampca.sources.base import Source
from streampca.sources.opening import is_gone


def heir_of(
    old: str, sources: Sequence[Source], storage_options: Mapping[str, Any] | None
) -> Source | None:
    """If the source `old` is gone, the one whose path ends most like its own did."""
    heir = max(sources, key=lambda each: len(_ending(old, each.identity or "")), default=None)
    if heir is None or not _ending(old, heir.identity or ""):
        return None
    try:
        return heir if is_gone(old, storage_options) else None
    except InputError:  # Its store cannot be reached from here, so it may still be there.
        return None


def followed(ledger: Ledger, old: str, new: str, is_named: Callable[[str], bool]) -> Ledger:
    """With the paths changed as `old` has become `new`, but for those that are still named."""
    ending = _ending(old, new)
    old_folder, new_folder = old.removesuffix(ending), new.removesuffix(ending)

    def moved(stretch: Stretch) -> Stretch:
        if not stretch.source.startswith(old_folder) or is_named(stretch.source):
            return stretch
        return replace(stretch, source=new_folder + stretch.source.removeprefix(old_folder))

    batches = (replace(batch, record=tuple(map(moved, batch.record))) for batch in ledger.batches)
    return replace(ledger, batches=tuple(batches))


def _ending(first: str, second: str) -> str:
    """The last names that two paths share."""
    shared = commonprefix([first.split("/")[::-1], second.split("/")[::-1]])
    return "/".join(shared[::-1])
