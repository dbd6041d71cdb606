"""The command line: arguments in, exit codes out."""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
from typing import Any

import click

from streampca import jobs
from streampca.cli import console
from streampca.cli.flags import flag_for, in_flags, parse, read_config
from streampca.errors import BusyError, InputError, SourceChanged, is_outage
from streampca.jobs.settings import FIELDS, TAKES
from streampca.version import __version__

_RETRY = "Retry with the same command: finished work is kept."

# Each command's argument, its paths, and its help.
_MODEL = ("model", "FILE", "The model to use.")
_NEW_MODEL = ("model", "FILE", "The model to write.")
_FOLDER = ("out", "DIR", "The folder to write.")
_GROUP = ("out", "ZARR", "The Zarr group to write.")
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


def _execute(job: str, flags: dict[str, Any]) -> int:
    as_json, quiet, config = flags.pop("json"), flags.pop("quiet"), flags.pop("config", None)
    if flags.pop("latitude_weights", False):
        if flags["feature_weights"]:
            raise InputError("Give --latitude-weights or --feature-weights, not both.")
        flags["feature_weights"] = "latitude"
    argument, paths, _ = _COMMANDS[job]
    needed = {"source": argument} | {name: f"--{name}" for name, _, _ in paths}
    stored = read_config(config) if config else {}
    values = {k: v for k, v in stored.items() if k in needed or k in TAKES[job]}
    given = {k: v for k, v in flags.items() if v not in (None, ())}
    values |= {k: parse(k, v) if k in FIELDS else v for k, v in given.items()}
    lacking = [str(shown) for name, shown in needed.items() if name not in values]
    if lacking and job != "demo":
        raise click.UsageError(f"Missing {' and '.join(lacking)}.", click.get_current_context())
    with console.showing_progress(quiet):
        result = getattr(jobs, job)(*([values.pop("source")] if argument else []), **values)
    facts = result if isinstance(result, dict) else vars(result)
    facts = {key: value for key, value in facts.items() if key != "report"}
    click.echo(json.dumps(facts) if as_json else console.summary(facts))
    return 3 if facts.get("failed_gates") else 0


def _command(job: str) -> click.Command:
    argument, paths, text = _COMMANDS[job]
    params: list[click.Parameter] = []
    if argument:
        count = -1 if "..." in argument else 1
        params.append(click.Argument(["source"], nargs=count, required=False, metavar=argument))
    params += [click.Option([f"--{name}"], metavar=kind, help=about) for name, kind, about in paths]
    params += map(flag_for, TAKES[job])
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
        what = (
            str(error) if isinstance(error, SourceChanged) else f"{type(error).__name__}: {error}"
        )
        advice = _RETRY if is_outage(error) else "STREAMPCA_DEBUG=1 shows where."
        code, message = 1, f"{what.rstrip('.')}. {advice}"
    click.echo(f"Error: {in_flags(message)}", err=True)
    return code


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop as cleanly as on Ctrl-C.
    # Collecting among the libraries' objects, on import and at exit, is a tenth of a short job.
    gc.set_threshold(50_000)
    code = run()
    gc.freeze()
    sys.exit(code)
