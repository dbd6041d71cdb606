"""Fit, project and report as three steps, each of which a scheduler could run on its own.

python pipelines/batch.py data.zarr --out results -k 20
"""

import argparse

from streampca import BusyError, InputError, jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="+")
    parser.add_argument("--out", required=True, help="the folder to write")
    parser.add_argument("-k", type=int, help="components; by default, 95%% of the variance")
    args = parser.parse_args()
    model = f"{args.out}/model.npz"

    try:
        fitted = jobs.fit(args.source, model, n_components=0.95 if args.k is None else args.k)
        jobs.project(args.source, model, f"{args.out}/scores.zarr")
        report = jobs.report(args.source, model, args.out)
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")
    except BusyError as error:
        parser.exit(4, f"Error: {error}\n")
    except OSError as error:
        reason = " ".join(str(error).split())
        parser.exit(1, f"Error: {type(error).__name__}: {reason}\n")
    print(f"{fitted.components} components, mean squared error {report.mean_error:.4g}")


if __name__ == "__main__":
    main()
