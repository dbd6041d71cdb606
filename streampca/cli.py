"""The command line: arguments in, exit codes out."""

from __future__ import annotations

import ast
import json
import os
import re
import shlex
import signal
import sys
import tomllib
from typing import Any

import click

from streampca import console, jobs
from streampca.errors import BusyError, InputError
from streampca.jobs.settings import FIELDS, TAKES
from streampca.location import redact
from streampca.version import __version__

# Each command's argument, its paths, and its help.
_MODEL, _NEW_MODEL = (
    ("model", "FILE", "The model to use."),
    ("model", "FILE", "The model to write."),
)
_FOLDER, _GROUP = (
    ("out", "DIR", "The folder to write."),
    ("out", "ZARR", "The Zarr group to write."),
)
_COMMANDS: dict[str, tuple[str | None, list[tuple[str, str, str]], str]] = {
    "demo": (None, [_FOLDER], "Make sample data and run the chain on it."),
    "run": ("SOURCE...", [_FOLDER], "Fit, project and report; a rerun does only what is needed."),
    "fit": ("SOURCE...", [_NEW_MODEL], "Fit a new model."),
    "update": ("SOURCE...", [_MODEL], "Add the rows that a model has not seen."),
    "merge": ("FILE...", [_NEW_MODEL], "Merge models of different rows."),
    "project": ("SOURCE...", [_MODEL, _GROUP], "Write the scores of some data."),
    "reconstruct": ("SCORES", [_MODEL, _GROUP], "Write the data that some scores stand for."),
    "report": ("SOURCE...", [_MODEL, _FOLDER], "Report how well a model describes some data."),
    "info": ("FILE|SOURCE...", [], "Show what is understood of a model or a source."),
}
_LISTS = ("sample_axes", "columns")
_TEXTS = ("variable", "scheduler", "rows", "feature_weights", "memory")


def _parse(name: str, text: Any) -> Any:
    """A flag's text as the value that Python callers would pass. The jobs check it."""
    if not isinstance(text, str) or name in _TEXTS:
        return text
    if name in _LISTS:
        return [_parse("", item.strip()) for item in text.split(",")]
    for kind in (int, float) if name else (int,):
        try:
            return kind(text)
        except ValueError:
            pass
    return None if text == "all" and name == "n_components" else text


def _flag(name: str) -> click.Option:
    entry, flag = FIELDS[name], "--" + name.replace("_", "-")
    text, choices = entry.metadata["help"], entry.metadata["choices"]
    if isinstance(entry.default, bool):
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text)
    flags = ["-k", flag] if name == "n_components" else [flag]
    return click.Option(flags, metavar="|".join(choices) or name.split("_")[-1].upper(), help=text)


def _config(path: str, job: str) -> dict[str, Any]:
    """The keys of a TOML file that this job takes. One file can serve several jobs."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            values = {
                key.replace("-", "_"): value for key, value in tomllib.loads(file.read()).items()
            }
    except (OSError, ValueError) as error:
        raise InputError(f"The config {path} cannot be read: {error}") from None
    paths = ("source", "model", "out")
    if unknown := sorted(values.keys() - {*FIELDS, *paths, "latitude_weights"}):
        raise InputError(
            f"The config {path} has the unknown key {unknown[0]!r}. "
            f"The keys are: {', '.join((*paths, *FIELDS))}."
        )
    for key in values.keys() & set(paths):
        if not all(
            isinstance(v, str)
            for v in (
                values[key] if key == "source" and isinstance(values[key], list) else [values[key]]
            )
        ):
            raise InputError(f"The config {path} has {key} = {values[key]}. Give a path in quotes.")
    if not isinstance(latitude := values.pop("latitude_weights", False), bool):
        raise InputError(
            f"The config {path} has latitude_weights = {latitude!r}. Give true or false."
        )
    if latitude:
        values["feature_weights"] = "latitude"
    wanted = {*TAKES[job], "source", *(path[0] for path in _COMMANDS[job][1])}
    return {k: v if k in paths else _parse(k, v) for k, v in values.items() if k in wanted}


def _execute(job: str, flags: dict[str, Any]) -> int:
    as_json, quiet, config = flags.pop("json"), flags.pop("quiet"), flags.pop("config", None)
    if flags.pop("latitude_weights", False):
        if flags["feature_weights"]:
            raise InputError("Give --latitude-weights or --feature-weights, not both.")
        flags["feature_weights"] = "latitude"
    values = _config(config, job) if config else {}
    values |= {
        k: _parse(k, v) if k in FIELDS else v for k, v in flags.items() if v not in (None, ())
    }
    argument, paths, _ = _COMMANDS[job]
    needed = {"source": argument} | {name: f"--{name}" for name, _, _ in paths}
    if job != "demo" and (
        lacking := [shown for name, shown in needed.items() if name not in values]
    ):
        raise click.UsageError(
            f"Missing {' and '.join(map(str, lacking))}.", click.get_current_context()
        )
    with console.showing_progress(quiet):
        result = getattr(jobs, job)(*([values.pop("source")] if argument else []), **values)
    facts = (
        result
        if isinstance(result, dict)
        else {k: v for k, v in vars(result).items() if k != "report"}
    )
    click.echo(json.dumps(facts) if as_json else console.summary(facts))
    return 3 if facts.get("failed_gates") else 0


def _command(job: str) -> click.Command:
    argument, paths, text = _COMMANDS[job]
    params: list[click.Parameter] = []
    if argument:
        params.append(
            click.Argument(
                ["source"], nargs=-1 if "..." in argument else 1, required=False, metavar=argument
            )
        )
    params += [click.Option([f"--{name}"], metavar=kind, help=about) for name, kind, about in paths]
    params += map(_flag, TAKES[job])
    switches = {"json": "Print one JSON summary.", "quiet": "Show no progress."}
    if "feature_weights" in TAKES[job]:
        switches = {"latitude-weights": "Weight the features by sqrt(cos(latitude))."} | switches
    if TAKES[job]:
        params.append(
            click.Option(["--config"], metavar="TOML", help="A file of values; flags override it.")
        )
    params += [
        click.Option([f"--{name}"], is_flag=True, help=about) for name, about in switches.items()
    ]
    return click.Command(
        job, params=params, help=text, callback=lambda **flags: _execute(job, flags)
    )


def _as_flag(match: re.Match[str]) -> str:
    name, value = match.groups()
    if name not in FIELDS:
        return match[0]
    flag = "-k" if name == "n_components" else "--" + name.replace("_", "-")
    try:
        parsed = ast.literal_eval(value or "")
    except (ValueError, SyntaxError):
        return f"{flag} {value or ''}".strip()
    items = parsed if isinstance(parsed, list | tuple) else [parsed]
    return f"{flag} {shlex.quote(','.join(map(str, items)))}"


def in_flags(message: str) -> str:
    """A message with its `name=value` options spelled as flags."""
    return redact(re.sub(r"`(\w+)(?:=([^`]*))?`", _as_flag, message))


def run(arguments: list[str] | None = None) -> int:
    """Run one command and return its exit code."""
    group = click.Group(
        "streampca",
        [_command(job) for job in _COMMANDS],
        help="PCA for data that does not fit in memory.",
        epilog="Exit codes: 0 done, 1 failed, 2 bad input, 3 a gate failed, 4 the output is busy.",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    click.version_option(__version__, prog_name="streampca")(group)
    try:
        with console.showing_warnings(in_flags):
            return int(group.main(arguments, "streampca", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        code, message = 1, "Stopped. Run the same command again to go on."
    except (InputError, BusyError) as error:
        code, message = 4 if isinstance(error, BusyError) else 2, str(error)
    except Exception as error:
        if os.environ.get("STREAMPCA_DEBUG"):
            raise
        code, message = 1, f"{type(error).__name__}: {error} (STREAMPCA_DEBUG=1 shows where.)"
    click.echo(f"Error: {in_flags(message)}", err=True)
    return code


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop as cleanly as on Ctrl-C.
    sys.exit(run())
