"""Merging two fits of different rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from streampca.core.options import SHAPING, Options
from streampca.core.summary import Summary, merge
from streampca.errors import InputError
from streampca.fitted import copies, record
from streampca.fitted.fit import Fit
from streampca.sources.alignment import align, completed


def merged(first: Fit, second: Fit, names: tuple[str, str]) -> Fit:
    """The rows of one fit followed by those of another, with the first one's features."""
    options, ours, theirs = first.options, first.layout.features, second.layout.features
    other, more = second.options, second.summary
    positions = align(theirs, ours, names[1], names[0], options.columns)
    if positions is not None:
        other, more = _reordered(other, more, positions, options, names)
    if differing := [option for option in options.differences(other) if option in SHAPING]:
        raise _differing(differing[0], names)

    both = None
    if first.record is not None and second.record is not None:
        copies.check_disjoint(first.record, second.record)
        both = first.record + second.record
    fit = first.with_rows(merge(first.summary, more, options), both)
    # Rows that one fit set aside and the other learned are in the merged one. Stretches cannot be
    # cut without their source, so one stays for as long as any of its rows is not.
    set_aside = [
        stretch
        for stretch in first.set_aside + second.set_aside
        if not record.covers(both or (), stretch)
    ]
    is_weighted = first.is_weighted or second.is_weighted
    return replace(
        fit,
        layout=replace(first.layout, features=completed(ours, theirs)),
        set_aside=tuple(set_aside),
        is_weighted=is_weighted,
        sample_weights=_joined_weights(first, second) if is_weighted and both else None,
        merged_from=first.fingerprints + second.fingerprints,
    )


@dataclass
class Lineage:
    """The fits that enter one merge. It refuses a retry, also of fits whose rows have no record."""

    # Fingerprints, each with the name of the fit that it came with.
    whole: dict[str, str] = field(default_factory=dict)  # Of those fits and of their parts.
    parts: dict[str, str] = field(default_factory=dict)  # Of their parts alone.

    def admit(self, fit: Fit, name: str) -> None:
        # Two separate fits may be alike by chance, so a match counts only if one side is a part.
        sharing = [self.whole[each] for each in fit.merged_from if each in self.whole]
        sharing += [self.parts[each] for each in fit.fingerprints if each in self.parts]
        if sharing:
            raise InputError(
                f"{name} and {sharing[0]} hold rows of the same earlier fit, and those would count "
                "twice. If this is a retry, the merge has already succeeded."
            )
        self.whole |= dict.fromkeys(fit.fingerprints, name)
        self.parts |= dict.fromkeys(fit.merged_from, name)


def _joined_weights(first: Fit, second: Fit) -> np.ndarray | None:
    ours, theirs = first.weights_to_reread(), second.weights_to_reread()
    return None if ours is None or theirs is None else np.concatenate([ours, theirs])


def _differing(option: str, names: tuple[str, str]) -> InputError:
    return InputError(
        f"{names[1]} and {names[0]} differ in `{option}`, so they cannot be merged. "
        "Fit them with the same options."
    )


def _reordered(
    theirs: Options, summary: Summary, positions: np.ndarray, ours: Options, names: tuple[str, str]
) -> tuple[Options, Summary]:
    """Another fit's options and summary, for our features, which are at `positions` among its."""
    selected = np.arange(summary.width) if theirs.columns is None else theirs.columns
    wanted = ours.select(positions)
    if not np.array_equal(np.sort(wanted), selected):
        raise _differing("columns", names)
    weights = theirs.feature_weights
    if weights is not None and ours.feature_weights is not None:
        weights = weights[positions]
        if np.array_equal(ours.select(weights), ours.select(ours.feature_weights), equal_nan=True):
            weights = ours.feature_weights
    options = replace(theirs, columns=ours.columns, feature_weights=weights)
    return options, summary.reordered(np.searchsorted(selected, wanted))
