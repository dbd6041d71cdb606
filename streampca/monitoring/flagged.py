"""flagged.csv: each flagged row, with where it is and what is to blame."""

from __future__ import annotations

import csv
import io
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.core import threads
from streampca.monitoring.gates import Evidence
from streampca.sources.axes import Axes
from streampca.storage.places import FLAGGED_HEAD

_ROWS_AT_ONCE = 2**14
# A spreadsheet takes a cell that begins so for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write(file: Any, evidence: Evidence, is_learned: np.ndarray) -> None:
    rows, flagged = evidence.arrivals.rows, np.flatnonzero(evidence.excess > 1)
    samples, suspects = rows.samples, np.concatenate(evidence.watched.suspects)
    label_names = [name for name, labels in samples.coords.items() if labels.dims]
    # With the mark of its encoding, Excel shows names in any script.
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    table = csv.writer(text)
    blamed = [f"feature_{rank + 1}" for rank in range(suspects.shape[1])]
    table.writerow([*FLAGGED_HEAD, "learned", *map(_as_text, label_names), *blamed])
    for span in threads.spans(len(flagged), _ROWS_AT_ONCE):
        some = flagged[span]
        places = [rows.locate(row) for row in some]
        columns = [
            [_as_text(part.source.name) for part, _ in places],
            [row for _, row in places],
            *([f"{value:.6g}" for value in each[some]] for each in (evidence.errors, evidence.t2)),
            np.where(is_learned[some], "true", "false"),
            *(_labels(samples, name, some) for name in label_names),
            *(map(_as_text, evidence.names(features)) for features in suspects[span].T),
        ]
        table.writerows(zip(*columns, strict=True))
    text.detach()


def _labels(samples: Axes, name: str, rows: np.ndarray) -> list[str]:
    labels, places = samples.coords[name], np.unravel_index(rows, samples.shape)
    values = labels.values[tuple(places[samples.dims.index(dim)] for dim in labels.dims)]
    texts = replace(labels, dims=("row",), values=values).texts(digits=15)
    return list(map(_as_text, texts)) if values.dtype.kind == "U" else texts


def _as_text(text: str) -> str:
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text
