"""Keep one model for each period, and merge the last few into the current one.

    python pipelines/rolling.py 2027-01.zarr --period 2027-01 --out results --window 12 -k 20

Periods are ordered by name, with numbers by value. Running a period again replaces its model.
"""

import argparse
import posixpath
import re

import fsspec

from streampca import BusyError, InputError, jobs


def rolling(source: list[str], period: str, out: str, window: int, k: float) -> None:
    # The svd solver's models merge at any width.
    jobs.fit(source, f"{out}/periods/{period}.npz", n_components=k, solver="svd")
    latest = models_in(f"{out}/periods")[-window:]
    merged = jobs.merge(latest, f"{out}/model.npz", n_components=k)
    print(f"Merged {len(latest)} periods of {merged.rows:,} rows in all.")


def models_in(folder: str) -> list[str]:
    """The model files in a local or remote folder, the earliest period first."""
    filesystem, path = fsspec.url_to_fs(folder)
    filesystem.invalidate_cache()  # Another job may have written since this process listed.
    names = [posixpath.basename(entry) for entry in filesystem.ls(path, detail=False)]
    models = [name for name in names if name.endswith(".npz") and not name.startswith(".")]
    return [f"{folder}/{name}" for name in sorted(models, key=natural_key)]


def natural_key(name: str) -> list[str | int]:
    """Sorts week-2 before week-10."""
    return [int(text) if text.isdecimal() else text for text in re.split(r"(\d+)", name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="+", help="this period's data")
    parser.add_argument("--period", required=True, help="its name, such as 2027-01")
    parser.add_argument("--out", required=True, help="the folder of the models")
    parser.add_argument("--window", type=int, default=12, help="periods to merge")
    parser.add_argument("-k", type=int, help="components; by default, 95%% of the variance")
    args = parser.parse_args()
    if args.window < 1:
        parser.error("--window must be at least 1")
    try:
        rolling(args.source, args.period, args.out, args.window, args.k or 0.95)
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")
    except BusyError as error:
        parser.exit(4, f"Error: {error}\n")
    except OSError as error:
        reason = " ".join(str(error).split())
        parser.exit(1, f"Error: {type(error).__name__}: {reason}\n")


if __name__ == "__main__":
    main()
