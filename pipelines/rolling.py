"""Keep one model for each period, and merge the last few into the current one.

    python pipelines/rolling.py 2027-01.zarr --period 2027-01 --out results --window 12 -k 20

Periods are ordered by name, with numbers by value. Running a period again replaces its model.
"""

import argparse

from streampca import BusyError, InputError, jobs
from streampca.sources.paths import expand


def rolling(source: list[str], period: str, out: str, window: int, k: float) -> None:
    # The svd solver's models merge at any width.
    jobs.fit(source, f"{out}/periods/{period}.npz", n_components=k, solver="svd")
    latest = expand(f"{out}/periods/*.npz")[-window:]
    merged = jobs.merge(latest, f"{out}/model.npz", n_components=k)
    print(f"Merged {len(latest)} periods of {merged.rows:,} rows in all.")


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
    except (InputError, BusyError) as error:
        parser.exit(4 if isinstance(error, BusyError) else 2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
