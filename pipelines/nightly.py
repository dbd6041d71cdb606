"""Report the new rows against the current model, then learn from them if they pass the gate.

    python pipelines/nightly.py data.zarr --out results -k 20

The first night fits the model. Rows that fail the gate are set aside, and the exit code is 3.
Rewriting them in the source makes them new again.
"""

import argparse
import json
import sys

import fsspec

import streampca
from streampca import BusyError, InputError, jobs


def nightly(source: list[str], out: str, k: float, max_flagged: float) -> int:
    model = f"{out}/model.npz"
    if not exists(model):
        first = jobs.run(source, f"{out}/first", n_components=k)
        streampca.load(f"{out}/first/model.npz").save(model)
        print(f"Fitted {first.rows:,} rows.")
        return 0
    report = jobs.report(source, model, f"{out}/latest", new_only=True, max_flagged=max_flagged)
    if not report.rows_scored:
        print("No new rows.")
        return 3 if failed_last(out) else 0  # A retry must not turn a failed gate green.
    # Rows that arrived after the report have not been through the gate, so they wait.
    jobs.update(source, model, rows=(0, report.rows), set_aside=not report.passed)
    outcome = "Learned from" if report.passed else "Set aside"
    print(f"{outcome} {report.rows_scored:,} rows, {report.flagged_rows:,} of them flagged.")
    return 0 if report.passed else 3


def failed_last(out: str) -> bool:
    latest = f"{out}/latest/report.json"
    if not exists(latest):
        return False
    filesystem, path = fsspec.url_to_fs(latest)
    return bool(json.loads(filesystem.cat_file(path))["gates"]["failed"])


def exists(url: str) -> bool:
    """fsspec's own `exists` takes an outage for an absence, and the model would be replaced."""
    try:
        filesystem, path = fsspec.url_to_fs(url)
        filesystem.invalidate_cache()  # Another job may have written since this process listed.
        filesystem.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        raise
    except Exception:
        # If the URL is at fault, this raises an InputError that says why and hides credentials.
        jobs.info(url)
        raise
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="+")
    parser.add_argument("--out", required=True, help="the folder of the model and the reports")
    parser.add_argument("-k", type=int, help="components; by default, 95%% of the variance")
    parser.add_argument("--max-flagged", type=float, default=0.1, help="the gate, as a share")
    args = parser.parse_args()
    try:
        sys.exit(nightly(args.source, args.out, args.k or 0.95, args.max_flagged))
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")
    except BusyError as error:
        parser.exit(4, f"Error: {error}\n")
    except OSError as error:
        reason = " ".join(str(error).split())
        parser.exit(1, f"Error: {type(error).__name__}: {reason}\n")


if __name__ == "__main__":
    main()
