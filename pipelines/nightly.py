"""Judge the new rows, learn from the sound ones, and write all scores if they are wanted.

    python pipelines/nightly.py data.zarr --out results -k 20

The first night fits the model. The exit code is 3 if a gate fails.
"""

import argparse
import sys

from streampca import BusyError, InputError, jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="*")
    parser.add_argument("--out", help="the folder of the model and the reports")
    parser.add_argument("-k", type=int, dest="n_components", help="components")
    parser.add_argument("--max-flagged", type=float, help="the gate, as a share (0.1)")
    parser.add_argument("--scores", help="a Zarr group for the scores of all rows")
    parser.add_argument("--config", help="a TOML file of values, as for the streampca command")
    flags = vars(parser.parse_args())
    scores = flags.pop("scores")
    try:
        config = jobs.Config.read(flags.pop("config"), **flags)
        night = jobs.monitor(config.source, config.out, **config.keywords("monitor"))
        if scores and night.passed:
            data = jobs.readable(config.source, config.out, **config.keywords("readable"))
            # Rows with gaps get NaN for scores, unless the model fills gaps.
            keywords = config.keywords("project")
            keywords.pop("missing", None)
            jobs.project(data, f"{config.out}/model.npz", scores, **keywords)
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")
    except BusyError as error:
        parser.exit(4, f"Error: {error}\n")
    except OSError as error:
        reason = " ".join(str(error).split())
        parser.exit(1, f"Error: {type(error).__name__}: {reason}\n")
    print(f"Judged {night.rows:,} rows, and learned {night.rows_fitted:,}.")
    for line in (*night.reasons, *night.notes):
        print(line)
    sys.exit(0 if night.passed else 3)


if __name__ == "__main__":
    main()
