"""Fit, project and report as three steps, each of which a scheduler could run on its own.

python pipelines/batch.py data.zarr --out results -k 20
"""

import argparse

from streampca import BusyError, InputError, jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="*")
    parser.add_argument("--out", help="the folder to write")
    parser.add_argument("-k", type=int, dest="n_components", help="components")
    parser.add_argument("--config", help="a TOML file of values, as for the streampca command")
    flags = vars(parser.parse_args())

    try:
        config = jobs.Config.read(flags.pop("config"), **flags)
        source, out = config.source, config.out
        model = f"{out}/model.npz"
        fitted = jobs.fit(source, model, **config.keywords("fit"))
        jobs.project(source, model, f"{out}/scores.zarr", **config.keywords("project"))
        report = jobs.report(source, model, out, **config.keywords("report"))
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")
    except BusyError as error:
        parser.exit(4, f"Error: {error}\n")
    except OSError as error:
        reason = " ".join(str(error).split())
        parser.exit(1, f"Error: {type(error).__name__}: {reason}\n")
    print(f"{fitted.components} components, mean squared error {report.mean_error:.4g}")
    parser.exit(0 if report.passed else 3)


if __name__ == "__main__":
    main()
