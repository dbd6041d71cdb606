"""Keep one model for each period, and merge the last few into the current one.

    python pipelines/rolling.py 2027-01.zarr --period 2027-01 --out results --window 12 -k 20
    python pipelines/rolling.py growing.zarr --period 2027-01 --out results --growing

Each period is first reported against the periods before it. Rows that lie far from the rest of
their period are not learned. Periods are ordered by name, with numbers by value. Running a period
again replaces its model.
"""

import argparse
import json
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import fsspec

from streampca import BusyError, InputError, jobs


def rolling(config: jobs.Config, period: str, window: int, is_growing: bool) -> bool:
    """Returns whether the period passed the gates."""
    source, out, merging = config.source, config.out, config.keywords("merge")
    known = [name for name in periods_in(config) if name != period]
    earlier = [name for name in known if natural_key(name) < natural_key(period)]
    span = {}
    if is_growing:
        later = [name for name in known if name not in earlier]
        start = rows_of(earlier[-1], config)[1] if earlier else 0
        span = {"rows": (start, rows_of(later[0], config)[0] if later else None)}

    with scratch_folder(config) as scratch:
        # A monitor's first run is a fit that leaves out wild rows. One of those in a plain fit
        # would blind the whole window. The svd solver's models merge at any width.
        keywords = {"solver": "svd"} | config.keywords("monitor") | span
        fitted = jobs.monitor(source, scratch, **keywords)
        models = {name: f"{out}/periods/{name}.npz" for name in known}
        judge = models[period] = f"{scratch}/model.npz"
        if is_growing:  # Rows that have come since the fit belong to the next period.
            span = {"rows": (start, start + fitted.rows)}
        if earlier:
            judge = f"{out}/before.npz"
            jobs.merge([models[name] for name in earlier[-window:]], judge, **merging)
        keywords = config.keywords("report") | span
        report = jobs.report(source, judge, f"{out}/reports/{period}", **keywords)

        # The period is kept last, so that a model which does not merge cannot block later ones.
        latest = sorted(models, key=natural_key)[-window:]
        merged = jobs.merge([models[name] for name in latest], f"{out}/model.npz", **merging)
        if is_growing:
            keep_rows(period, span["rows"], config)
        jobs.merge(models[period], f"{out}/periods/{period}.npz", **merging)

    print(f"{period}: {report.flagged_rows:,} of {report.rows:,} rows are flagged.")
    for line in (*fitted.reasons, *fitted.notes):
        print(line)
    print(f"Merged {len(latest)} periods of {merged.rows:,} rows in all.")
    return fitted.passed and report.passed


def in_out(name: str, config: jobs.Config) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of the local or remote output folder, and the path of a name in it."""
    options = config.values.get("storage_options", {})
    options = {} if options.get("anon") or "://" not in config.out else options
    filesystem, path = fsspec.url_to_fs(f"{config.out}/{name}", **options)
    filesystem.invalidate_cache()  # Jobs may have written since this process listed.
    return filesystem, path


@contextmanager
def scratch_folder(config: jobs.Config) -> Iterator[str]:
    """In the output folder, which a cluster's workers can reach too."""
    name = f"scratch-{uuid.uuid4().hex}"
    try:
        yield f"{config.out}/{name}"
    finally:
        filesystem, path = in_out(name, config)
        with suppress(FileNotFoundError):
            filesystem.rm(path, recursive=True)


def keep_rows(period: str, rows: tuple[int, int], config: jobs.Config) -> None:
    filesystem, path = in_out(f"periods/{period}.json", config)
    filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
    filesystem.write_text(f"{path}.new", json.dumps(rows))
    filesystem.mv(f"{path}.new", path)  # So that a kill leaves no half of it.


def rows_of(period: str, config: jobs.Config) -> list[int]:
    """Where a period's rows start and stop in the growing array."""
    filesystem, path = in_out(f"periods/{period}.json", config)
    if not filesystem.exists(path):
        raise InputError(f"The period {period} was not run with --growing. Use another --out.")
    return json.loads(filesystem.read_text(path))


def periods_in(config: jobs.Config) -> list[str]:
    """Those that have a model, the earliest first."""
    filesystem, path = in_out("periods", config)
    try:
        names = [posixpath.basename(entry) for entry in filesystem.ls(path, detail=False)]
    except FileNotFoundError:
        return []
    found = [name[:-4] for name in names if name.endswith(".npz") and not name.startswith(".")]
    return sorted(found, key=natural_key)


def natural_key(name: str) -> list[str | int]:
    """Sorts week-2 before week-10."""
    return [int(text) if text.isdecimal() else text for text in re.split(r"(\d+)", name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="*", help="this period's data")
    parser.add_argument("--period", required=True, help="its name, such as 2027-01")
    parser.add_argument("--out", help="the folder of the models and the reports")
    parser.add_argument("--window", type=int, default=12, help="periods to merge")
    parser.add_argument("--growing", action="store_true", help="the source has all the periods")
    parser.add_argument("-k", type=int, dest="n_components", help="components")
    parser.add_argument("--config", help="a TOML file of values, as for the streampca command")
    args = parser.parse_args()
    if args.window < 1:
        parser.error("--window must be at least 1")
    try:
        given = {"source": args.source, "out": args.out, "n_components": args.n_components}
        config = jobs.Config.read(args.config, **given)
        passed = rolling(config, args.period, args.window, args.growing)
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")
    except BusyError as error:
        parser.exit(4, f"Error: {error}\n")
    except OSError as error:
        reason = " ".join(str(error).split())
        parser.exit(1, f"Error: {type(error).__name__}: {reason}\n")
    parser.exit(0 if passed else 3)


if __name__ == "__main__":
    main()
