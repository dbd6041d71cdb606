"""The settings of a run, beyond the options that define a model, and which job takes which."""

from __future__ import annotations

import inspect
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from streampca.core.options import (
    UNWRITTEN,
    Options,
    between,
    check_choices,
    listed,
    option,
    refuse,
)
from streampca.errors import InputError

if TYPE_CHECKING:
    from streampca.sources.annotations import Roles


@dataclass(frozen=True, repr=False)  # They may hold secrets.
class Settings:
    """What to read, where to run, and when to raise an alarm."""

    variable: Any = option(None, "The array to use, or several as joint features, such as u,v.")
    index: Any = option(None, "Columns that label the rows in the outputs, such as id,time.")
    sample_weight: str | None = option(None, "The column that has each row's weight.")
    unwritten: str = option("error", "What rows without a stored chunk mean.", UNWRITTEN)
    storage_options: Any = option(None, "For the object store, such as anon=true.")
    rows: Any = option(None, "Use only rows START:STOP, counted over all sources.")
    latitude_weights: bool = option(False, "Weight the features by sqrt(cos(latitude)).")
    memory: Any = option(None, "Peak memory of the whole process, such as 2GB.")
    device: Any = option(None, "Where the dense products run, such as cuda.")
    workers: int | None = option(None, "Threads to use, at most. By default, all cores.")
    scheduler: str | None = option(None, "The address of a dask.distributed scheduler.")
    dry_run: bool = option(False, "Print the plan, and read and write nothing.")
    confidence: float | None = option(None, "The share of ordinary rows within each limit (0.99).")
    max_error: float | None = option(None, "Exit with code 3 if the mean squared error is higher.")
    max_flagged: float | None = option(
        None, "Exit with code 3 if a larger share of rows is flagged (monitor: 0.1)."
    )
    max_skipped: float = option(0.2, "Exit with code 3 if a larger share of rows is skipped (0.2).")
    max_stuck: int = option(0, "Exit with code 3 if more features are dead or frozen (0).")
    max_drift: float = option(1.0, "Exit with code 3 if the mean stays more deviations off (1).")
    accept: bool = option(False, "Make the rows that failed last the new baseline.")
    revert: bool = option(False, "Go back to the model before the last run that learned.")
    new_only: bool = option(False, "Report only the rows that the model has not seen.")
    components: Any = option(None, "Use only these components, counted from 0, such as 0,2.")
    set_aside: bool = option(False, "Record the new rows as seen without learning from them.")

    def __post_init__(self) -> None:
        check_choices(self)
        if self.confidence is not None and not between(self.confidence, 0, 1):
            refuse(self, "confidence", "a share between 0 and 1")
        for name in ("max_error", "max_stuck", "max_drift", "max_flagged", "max_skipped"):
            value, is_share = getattr(self, name), name in ("max_flagged", "max_skipped")
            ends = (0, 1 if is_share else math.inf)
            is_absent = value is None and name in ("max_error", "max_flagged")
            if not (is_absent or value in ends or between(value, *ends)):
                refuse(self, name, "a share from 0 to 1" if is_share else "a number from 0")
        for name in ("sample_weight", "scheduler"):
            if not isinstance(getattr(self, name), str | None):
                refuse(self, name, "text")
        if not isinstance(self.storage_options, Mapping | None):  # Its value may be a secret.
            raise InputError("`storage_options` must be names with values, such as anon=true.")
        _ = self.span

    @property
    def roles(self) -> Roles:
        from streampca.sources.annotations import Roles

        return Roles.of(self.index, self.sample_weight)

    @property
    def span(self) -> slice:
        """`rows` as a slice. It may be one already, a pair, or text."""
        rows = self.rows
        match = re.fullmatch(r"(-?\d+)?:(-?\d+)?", str(rows).replace("_", ""))
        if isinstance(rows, str) and match:
            rows = [int(end) if end else None for end in match.groups()]
        if isinstance(rows, list | tuple) and len(rows) == 2:
            rows = slice(*rows)
        if rows is not None and not (
            isinstance(rows, slice)
            and rows.step in (None, 1)
            and all(end is None or hasattr(end, "__index__") for end in (rows.start, rows.stop))
        ):
            refuse(self, "rows", "START:STOP")
        return slice(None) if rows is None else rows


FIELDS = {entry.name: entry for entry in (*fields(Options), *fields(Settings))}


# The keywords of each job. Editors and mypy read these, and so do the command line and `split`.


class _Choosing(TypedDict, total=False):
    n_components: int | float | str | None
    whiten: bool


class _Shaping(TypedDict, total=False):
    center: bool
    standardize: bool
    solver: str
    tol: float | None
    preprocess: Sequence[str] | None
    columns: Any
    exclude: Any
    sample_weight: str | None
    feature_weights: Any
    latitude_weights: bool
    half_life: float | None
    random_state: int | None


class _Reaching(TypedDict, total=False):
    storage_options: Mapping[str, Any] | None


class InfoKeywords(_Reaching, total=False):
    sample_axes: Any
    variable: str | Sequence[str] | None
    index: str | Sequence[str] | None


class ExportKeywords(_Reaching, total=False):
    rotation: str | None


class _Running(_Reaching, total=False):
    rows: str | slice | tuple[int | None, int | None] | None
    memory: str | int | None
    device: Any
    workers: int | None
    scheduler: str | None
    dry_run: bool


class ReconstructKeywords(_Running, ExportKeywords, total=False):
    components: Sequence[int] | None


class ReadingKeywords(InfoKeywords, _Running, total=False):
    missing: str
    missing_values: float | Sequence[float] | None
    unwritten: str


class ProjectKeywords(ReadingKeywords, ExportKeywords, total=False):
    pass


class _Gates(TypedDict, total=False):
    max_error: float | None
    max_flagged: float | None


class FitKeywords(_Choosing, _Shaping, ReadingKeywords, total=False):
    confidence: float | None


class UpdateKeywords(_Choosing, _Shaping, ReadingKeywords, total=False):
    set_aside: bool


class RunKeywords(FitKeywords, total=False):
    max_error: float | None


class MonitorKeywords(FitKeywords, _Gates, total=False):
    max_skipped: float
    max_stuck: int
    max_drift: float
    accept: bool
    revert: bool


class MergeKeywords(_Choosing, _Reaching, total=False):
    memory: str | int | None
    confidence: float | None


class ReportKeywords(ReadingKeywords, _Gates, total=False):
    confidence: float | None
    new_only: bool


_KEYWORDS: dict[str, Any] = {
    "run": RunKeywords,
    "fit": FitKeywords,
    "update": UpdateKeywords,
    "merge": MergeKeywords,
    "project": ProjectKeywords,
    "reconstruct": ReconstructKeywords,
    "report": ReportKeywords,
    "monitor": MonitorKeywords,
    "readable": ReadingKeywords,
    "export": ExportKeywords,
    "info": InfoKeywords,
}
TAKES: dict[str, tuple[str, ...]] = {"demo": ()} | {
    job: tuple(name for name in FIELDS if name in keywords.__annotations__)
    for job, keywords in _KEYWORDS.items()
}
_OPTIONS = {entry.name for entry in fields(Options)}

Job = TypeVar("Job", bound=Callable[..., Any])


def with_keywords(job: Job) -> Job:
    """Show a job's keywords to `help`: in its signature, and where its docstring has {keywords}."""
    signature, names = inspect.signature(job), TAKES[job.__name__]
    parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    lines = []
    for name in names:
        entry, kind = FIELDS[name], _KEYWORDS[job.__name__].__annotations__[name].__forward_arg__
        # Some defaults depend on the job, or are the model's own.
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=..., annotation=kind)
        )
        choices = entry.metadata["choices"]
        shown = "{" + ", ".join(map(repr, choices)) + "}" if choices else kind
        lines += [f"{name} : {shown}, optional", f"    {entry.metadata['help']}"]
    job.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    text = textwrap.indent("\n".join(lines), "    ").lstrip()
    job.__doc__ = (job.__doc__ or "").replace("{keywords}", text)
    return job


def split(job: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], Settings]:
    """The model's options among a job's keywords, checked, and the settings."""
    if job == "run" and "max_flagged" in given:
        raise InputError(
            "run does not take `max_flagged`: it sets its limits on the rows that it judges, so "
            "that gate could not fail. Use `streampca monitor`, which judges rows before it learns "
            "them."
        )
    if unknown := [name for name in given if name not in TAKES[job]]:
        raise InputError(
            f"{job} does not take {listed(unknown)}. It takes {', '.join(TAKES[job])}."
        )
    options = {name: value for name, value in given.items() if name in _OPTIONS}
    settings = Settings(**{name: value for name, value in given.items() if name not in options})
    if settings.latitude_weights:
        if options.get("feature_weights") is not None:
            raise InputError("Give `latitude_weights` or `feature_weights`, not both.")
        options["feature_weights"] = "latitude"
    Options(**options)
    return options, settings
