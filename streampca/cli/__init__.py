"""The command line: arguments in, exit codes out."""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
from dataclasses import dataclass
from typing import Any

import click

from streampca import jobs
from streampca.cli import console
from streampca.cli.flags import flag_for, in_flags
from streampca.errors import BusyError, InputError, SourceChanged, is_outage
from streampca.jobs.config import Config, parse
from streampca.jobs.settings import FIELDS, TAKES
from streampca.version import __version__

_RETRY = "Retry with the same command: finished work is kept."

# New objects between garbage collections. At Python's default, collecting among the libraries'
# objects, on import and at exit, takes over a tenth of a short job.
_COLLECTION_THRESHOLD = 50_000

_DONE = 0
_FAILED = 1
_BAD_INPUT = 2
_GATE_FAILED = 3
_BUSY = 4


@dataclass(frozen=True)
class _PathFlag:
    """A flag that names a file or folder."""

    name: str
    metavar: str
    help: str


@dataclass(frozen=True)
class _Command:
    """What a job takes on the command line, beyond its options."""

    argument: str | None  # As the usage line shows it. With "...", there may be several.
    paths: list[_PathFlag]
    help: str


_MODEL = _PathFlag("model", "FILE", "The model to use.")
_NEW_MODEL = _PathFlag("model", "FILE", "The model to write.")
_FOLDER = _PathFlag("out", "DIR", "The folder to write.")
_GROUP = _PathFlag("out", "ZARR", "The Zarr group to write.")
_SCORES = _PathFlag("out", "PATH", "The Zarr group, or the .parquet file, to write.")
_PATTERNS = _PathFlag("out", "FILE", "The .nc file or the .zarr group to write.")

_COMMANDS = {
    "demo": _Command(None, [_FOLDER], "Make sample data and run the chain on it."),
    "run": _Command(
        "SOURCE...", [_FOLDER], "Fit, project and report; a rerun does only what is needed."
    ),
    "fit": _Command("SOURCE...", [_NEW_MODEL], "Fit a new model."),
    "update": _Command("SOURCE...", [_MODEL], "Add the rows that a model has not seen."),
    "merge": _Command("FILE...", [_NEW_MODEL], "Merge models of different rows."),
    "project": _Command("SOURCE...", [_MODEL, _SCORES], "Write the scores of some data."),
    "export": _Command("MODEL", [_PATTERNS], "Write a model's patterns, with their coordinates."),
    "reconstruct": _Command(
        "SCORES", [_MODEL, _GROUP], "Write the data that some scores stand for."
    ),
    "report": _Command(
        "SOURCE...", [_MODEL, _FOLDER], "Report how well a model describes some data."
    ),
    "monitor": _Command(
        "SOURCE...", [_FOLDER], "Judge new rows, learn from the sound ones, and keep a history."
    ),
    "info": _Command("FILE|SOURCE...", [], "Show what is understood of a model or a source."),
}


def _keywords(job: str, flags: dict[str, Any]) -> dict[str, Any]:
    """The job's arguments: those in the config file, overridden by the flags that were given."""
    config = flags.pop("config", None)
    command = _COMMANDS[job]
    needed = {"source": command.argument} | {path.name: f"--{path.name}" for path in command.paths}
    stored = Config.read(config).values
    if job == "export":  # Its argument is the model.
        stored = {name: value for name, value in stored.items() if name != "source"}
        stored |= {"source": stored["model"]} if "model" in stored else {}
    values = {name: value for name, value in stored.items() if name in needed or name in TAKES[job]}
    if job == "run" and "max_flagged" in stored:  # A gate must not be dropped in silence.
        values["max_flagged"] = stored["max_flagged"]
    for name, value in flags.items():
        if value not in (None, ()):
            values[name] = parse(name, value) if name in FIELDS else value
    lacking = [str(shown) for name, shown in needed.items() if name not in values]
    if lacking and job != "demo":
        raise click.UsageError(f"Missing {' and '.join(lacking)}.", click.get_current_context())
    return values


def _execute(job: str, flags: dict[str, Any]) -> int:
    """Run a job, print what it did, and return the exit code."""
    as_json = flags.pop("json")
    quiet = flags.pop("quiet")
    keywords = _keywords(job, flags)
    positional = [keywords.pop("source")] if _COMMANDS[job].argument else []
    with console.showing_progress(quiet):
        result = getattr(jobs, job)(*positional, **keywords)
    facts = result if isinstance(result, dict) else vars(result)
    facts = {key: value for key, value in facts.items() if key != "report"}
    click.echo(json.dumps(facts) if as_json else console.summary(facts))
    return _GATE_FAILED if facts.get("failed_gates") else _DONE


def _click_command(job: str) -> click.Command:
    command = _COMMANDS[job]
    params: list[click.Parameter] = []
    if command.argument:
        count = -1 if "..." in command.argument else 1
        # Not required, since the config file may give it.
        source = click.Argument(["source"], nargs=count, required=False, metavar=command.argument)
        params.append(source)
    for path in command.paths:
        params.append(click.Option([f"--{path.name}"], metavar=path.metavar, help=path.help))
    params.extend(flag_for(name) for name in TAKES[job])
    if job == "run":  # So that the job can say why it is refused.
        params.append(click.Option(["--max-flagged"], hidden=True))
    if TAKES[job]:
        params.append(
            click.Option(["--config"], metavar="TOML", help="A file of values; flags override it.")
        )
    params.append(_switch("--json", "Print one JSON summary."))
    params.append(_switch("--quiet", "Show no progress."))
    return click.Command(
        job, params=params, help=command.help, callback=lambda **flags: _execute(job, flags)
    )


def _switch(flag: str, about: str) -> click.Option:
    return click.Option([flag], is_flag=True, help=about)


def _fail(code: int, message: str) -> int:
    click.echo(f"Error: {in_flags(message)}", err=True)
    return code


def _explain(error: Exception) -> str:
    """A failure that is not the input's fault, and what to do about it."""
    what = str(error) if isinstance(error, SourceChanged) else f"{type(error).__name__}: {error}"
    advice = _RETRY if is_outage(error) else "STREAMPCA_DEBUG=1 shows where."
    return f"{what.rstrip('.')}. {advice}"


def run(arguments: list[str] | None = None) -> int:
    """Run one command and return its exit code."""
    group = click.Group(
        "streampca",
        [_click_command(job) for job in _COMMANDS],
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
        return _fail(_FAILED, "Stopped. Run the same command again to go on.")
    except InputError as error:
        return _fail(_BAD_INPUT, str(error))
    except BusyError as error:
        return _fail(_BUSY, str(error))
    except Exception as error:
        if os.environ.get("STREAMPCA_DEBUG"):
            raise
        return _fail(_FAILED, _explain(error))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop as cleanly as on Ctrl-C.
    gc.set_threshold(_COLLECTION_THRESHOLD)
    code = run()
    gc.freeze()  # Spares the collection at exit.
    sys.exit(code)
