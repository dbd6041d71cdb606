"""Put each drawn case beside the fastest peer that keeps the tolerance, worst ratio first.

All run in this process, after a warm-up. On the command line streampca's time includes starting
Python, so there its rival is charged the start of an interpreter that imports its libraries.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import timeit
import traceback
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks import reference, tables
from benchmarks.sweep import operations, rivals
from benchmarks.sweep.cases import INTERFACES, Draw, draws
from benchmarks.trial import Case, Contender, attempt

LIMIT = "limit"
IMPORTS = {
    "scikit-learn-intelex": "zarr, sklearnex.preview.decomposition",
    "scikit-learn": "zarr, sklearn.decomposition",
    "plain Dask": "zarr, dask.array, scipy.linalg",
    LIMIT: "zarr",
}


@dataclass(frozen=True)
class Outcome:
    """streampca's time beside its rival's."""

    draw: Draw
    seconds: float
    accurate: bool
    rival: str
    rival_seconds: float

    @property
    def ratio(self) -> float:
        """Above 1 if streampca is the faster."""
        return self.rival_seconds / self.seconds


def _time(contender: Contender, case: Case, folder: Path) -> tuple[float, bool]:
    """The best of up to three runs, and whether the result keeps the tolerance."""
    attempt(contender, case.tiny(), folder)
    seconds, variances = attempt(contender, case, folder)
    if seconds < 0.1:
        seconds = min(seconds, *(attempt(contender, case, folder)[0] for _ in range(2)))
    if variances is None:
        return seconds, True
    expected = reference.variances(case, folder)
    return seconds, reference.within_tolerance(variances, expected, case.dataset)


@cache
def _import_seconds(modules: str) -> float:
    command = [sys.executable, "-c", f"import {modules}"]
    return min(timeit.repeat(lambda: subprocess.run(command, check=True), number=1, repeat=2))


def _start_up(rival: str, draw: Draw) -> float:
    if draw.interface != "command line":
        return 0.0
    return _import_seconds(next(IMPORTS[name] for name in IMPORTS if rival.startswith(name)))


def _compete(draw: Draw, folder: Path) -> Outcome:
    seconds, accurate = _time(operations.contender(draw), draw.case, folder)
    times = {}
    for name, peer in rivals.candidates(draw).items():
        try:
            peer_seconds, peer_accurate = _time(peer, draw.case, folder)
        except Exception as error:  # noqa: BLE001 (a peer that fails is no rival)
            print(f"  {name} failed: {tables.last_line(error)}", file=sys.stderr)
            continue
        if peer_accurate:
            times[name] = peer_seconds
    times = times or {LIMIT: _time(rivals.floor(draw), draw.case, folder)[0]}
    rival_seconds, rival = min((time + _start_up(name, draw), name) for name, time in times.items())
    return Outcome(draw, seconds, accurate, rival, rival_seconds)


def _label(draw: Draw) -> list[str]:
    return [draw.operation, draw.interface, draw.case.option, tables.describe(draw.case)]


def _print(outcomes: dict[int, Outcome]) -> None:
    header = ["case", "ratio", "seconds", "rival", "its seconds"]
    header += ["operation", "interface", "option", "data"]
    rows = [
        [
            str(number),
            f"{each.ratio:.2f}",
            f"{each.seconds:.3g}" + ("" if each.accurate else " (outside tolerance)"),
            each.rival,
            f"{each.rival_seconds:.3g}",
            *_label(each.draw),
        ]
        for number, each in sorted(outcomes.items(), key=lambda item: item[1].ratio)
    ]
    print("The ratio is the rival's time over streampca's.", tables.table(header, rows), sep="\n\n")
    print()
    beside_peers = [each.ratio for each in outcomes.values() if each.rival != LIMIT]
    beside_limit = [each.ratio for each in outcomes.values() if each.rival == LIMIT]
    for rival, ratios in (("peers (target 2)", beside_peers), ("the limit", beside_limit)):
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"- Geometric mean beside {rival}: {mean:.2f}, over {len(ratios)} cases")
    for operation in INTERFACES:
        cases = [each for each in outcomes.values() if each.draw.operation == operation]
        if ratios := [each.ratio for each in cases if each.rival != LIMIT]:
            print(
                f"  - {operation}: {statistics.geometric_mean(ratios):.2f} over {len(ratios)}, "
                f"from {min(ratios):.2f} to {max(ratios):.2f}"
            )
    print(f"- Cases slower than a peer (target 0): {sum(ratio < 1 for ratio in beside_peers)}")


def main() -> int:
    """Run the sweep. The exit status is 1 if streampca failed on a case."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=32, help="how many to draw")
    parser.add_argument("--max-mb", type=float, default=40, help="the largest data set")
    parser.add_argument("--only", type=int, nargs="+", metavar="CASE", help="rerun these cases")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    outcomes, failures = {}, []
    for number, draw in enumerate(draws(args.seed, args.cases, args.max_mb * 1e6), start=1):
        if args.only and number not in args.only:
            continue
        label = f"case {number}: {'; '.join(_label(draw))}"
        print(label, file=sys.stderr)
        try:
            with tempfile.TemporaryDirectory(prefix="sweep-") as folder:
                outcomes[number] = _compete(draw, Path(folder))
        except Exception as error:  # noqa: BLE001 (one failure must not end the sweep)
            traceback.print_exc()
            failures.append(f"- **failed**: {label}: {tables.last_line(error)}")
    _print(outcomes)
    print(*failures, tables.machine(), sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
