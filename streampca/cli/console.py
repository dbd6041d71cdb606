"""What the command line shows: progress and warnings on stderr, a summary on stdout."""

from __future__ import annotations

import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from streampca.cli.flags import in_flags

if TYPE_CHECKING:
    from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10  # Often enough to show life, without flooding a scheduler's log.
_MOST_ITEMS = 10  # Of a list, so that it takes about one line.
_BAR_FORMAT = "{desc:11} {percentage:3.0f}% |{bar}| {elapsed}, {remaining} left"


class _Progress(logging.Handler):
    """A bar on a terminal, and an occasional plain line anywhere else."""

    def __init__(self) -> None:
        super().__init__()
        self.bar: tqdm | None = None
        self.last_line_time = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if progress is None:
            print(record.getMessage(), file=sys.stderr, flush=True)
            return
        label, done, total = progress
        if sys.stderr.isatty():
            self._advance_bar(label, done, total)
        elif done == total or time.monotonic() - self.last_line_time > _SECONDS_BETWEEN_LINES:
            self.last_line_time = time.monotonic()
            print(time.strftime("%H:%M:%S"), record.getMessage(), file=sys.stderr, flush=True)

    def _advance_bar(self, label: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if self.bar is None:
            self.bar = tqdm(
                desc=label, total=total, initial=done, leave=False, bar_format=_BAR_FORMAT
            )
        self.bar.update(done - self.bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None


@contextmanager
def showing_progress(quiet: bool) -> Iterator[None]:
    """The package's log on stderr; if `quiet`, only its warnings."""
    log = logging.getLogger("streampca")
    handler = _Progress()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        handler.close()
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def showing_warnings(reword: Callable[[str], str]) -> Iterator[None]:
    """Warnings as one line each, without the source code."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        print(f"Warning: {reword(str(message))}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def summary(facts: dict[str, Any]) -> str:
    """A job's result, a plan or a description, in a few lines."""
    if "job" not in facts:
        return _table(facts)
    if facts["model_id"] is None:
        if facts["plan"]:
            return _table({"rows": facts["rows"], **facts["plan"]})
        return "No new rows."
    lines = [
        f"{facts['rows']:,} rows x {facts['features_used']:,} features; {facts['components']:,} "
        f"components keep {facts['variance_kept']:.1%} of the variance ({facts['solver']} solver)."
    ]
    if facts["job"] == "monitor" and not facts["rows"]:
        lines = ["No rows were judged."]
    elif facts["job"] == "monitor" or 0 < facts["rows_fitted"] < facts["rows"]:
        lines.append(f"Added {facts['rows_fitted']:,} rows to the model.")
    if facts["rows_skipped"]:
        lines.append(f"Left out {facts['rows_skipped']:,} rows that were missing or had gaps.")
    if facts["missing_share"]:
        lines.append(f"{facts['missing_share']:.1%} of the values were missing.")
    if facts["absent_chunks"]:
        lines.append(f"Read {facts['absent_chunks']:,} absent chunks as the fill value.")
    if facts["mean_error"] is not None:
        lines.append(
            f"Mean squared error {facts['mean_error']:.4g}; {facts['flagged_rows']:,} rows flagged."
        )
    flags = [f"--{gate.replace('_', '-')}." for gate in facts["failed_gates"]]
    lines += [f"Gate failed: {in_flags(reason)}" for reason in facts["reasons"] or flags]
    lines += [f"Note: {in_flags(note)}" for note in facts["notes"]]
    lines += [f"Wrote {path}" for path in facts["outputs"]]
    if not facts["outputs"]:
        lines.append("Nothing new; nothing was written.")
    return "\n".join(lines)


def _table(facts: dict[str, Any]) -> str:
    width = max(map(len, facts))
    lines = []
    for key, value in facts.items():
        if value is not None and value != []:
            label = key.replace("_", " ")
            lines.append(f"{label:{width}}  {_text(key, value)}")
    return "\n".join(lines)


def _text(key: str, value: Any) -> str:
    if key in ("projected_peak", "memory", "device_peak"):
        return f"{value / 1e6:,.0f} MB"
    if isinstance(value, dict):
        return ", ".join(f"{k}={_text(k, v)}" for k, v in value.items())
    if isinstance(value, list | tuple):
        shown = ", ".join(_text(key, item) for item in value[:_MOST_ITEMS])
        hidden = len(value) - _MOST_ITEMS
        return f"{shown} and {hidden:,} more" if hidden > 0 else shown
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.7g}" if isinstance(value, float) else str(value)
