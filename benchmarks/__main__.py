"""Time streampca, its peers and the hardware limit on fixed workloads, and check the targets."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import reference, tables
from benchmarks.measure import ContenderError, measure
from benchmarks.targets import OURS, Result
from benchmarks.trial import Case
from benchmarks.workloads import WORKLOADS, Entry, Workload

QUICK_SECONDS = 30


def _parse() -> tuple[argparse.Namespace, list[Workload]]:
    groups = dict.fromkeys(workload.name.partition("/")[0] for workload in WORKLOADS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(groups))
    add("--data", type=Path, default=Path(__file__).with_name("data"), help="where to cache data")
    add("--scale", type=float, default=1.0, help="the size of the data; targets are for 1")
    add("--repeat", type=int, default=1, help="take the best of this many runs, if they are quick")
    add("--only", default="", metavar="NAME,...", help="contenders whose names hold one of these")
    add("--skip-slow", action="store_true", help=f"leave out peers that take {QUICK_SECONDS} s")
    args = parser.parse_args()
    if args.scale <= 0 or args.repeat < 1:
        parser.error("--scale and --repeat must be positive")

    chosen = [] if args.workloads else [each for each in WORKLOADS if each.by_default]
    for name in args.workloads:
        found = [each for each in WORKLOADS if name in (each.name, each.name.partition("/")[0])]
        if not found:
            parser.error(f"there is no workload {name!r}; choose from {', '.join(groups)}")
        chosen += found
    return args, chosen


def _at_scale(case: Case, workload: Workload, scale: float) -> Case:
    if scale == 1 or not workload.scalable:
        return case
    return replace(case, dataset=case.dataset.scaled(scale))


def _run(entry: Entry, case: Case, cache: Path) -> Result:
    measured = measure(entry.contender, case, cache)
    result = Result(measured.seconds, measured.peak_bytes if entry.own_memory else None)
    if measured.variances is None:
        return result
    expected = reference.variances(case, cache)
    return replace(
        result,
        error=reference.error(measured.variances, expected),
        accurate=reference.within_tolerance(measured.variances, expected, case.dataset),
    )


def _compete(
    workload: Workload, args: argparse.Namespace
) -> tuple[dict[str, Result], dict[str, str]]:
    """Each contender's best result, and the message of each that failed."""
    entries = [
        entry
        for entry in workload.entries
        if any(part in entry.name.lower() for part in args.only.lower().split(","))
        and not (entry.slow and args.skip_slow)
    ]
    results: dict[str, Result] = {}
    failures: dict[str, str] = {}
    # Rounds take the contenders in turn, so that a slow spell of the machine falls on all alike.
    for _ in range(args.repeat):
        for entry in entries:
            best = results.get(entry.name)
            if entry.name in failures or (best and best.seconds > QUICK_SECONDS):
                continue
            print(f"{workload.name}: {entry.name}", file=sys.stderr)
            case = _at_scale(entry.case or workload.case, workload, args.scale)
            try:
                result = _run(entry, case, args.data.resolve())
            except ContenderError as error:
                print(error, file=sys.stderr)
                failures[entry.name] = tables.last_line(error)
            else:
                results[entry.name] = best if best and best.seconds < result.seconds else result
    return results, failures


def _row(name: str, result: Result, ours: Result | None) -> list[str]:
    return [
        name,
        f"{result.seconds:.3g}",
        "" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:,.0f}",
        "" if result.error is None else f"{result.error:.0e}",
        "" if ours is None else f"{result.seconds / ours.seconds:.2f}",
    ]


def main() -> int:
    """Print a section for each workload. The exit status is 1 if a contender failed to run."""
    args, workloads = _parse()
    failed = False
    for workload in workloads:
        results, failures = _compete(workload, args)
        failed |= bool(failures)
        case = _at_scale(workload.case, workload, args.scale)
        header = ["contender", "seconds", "peak MB", "error", f"time / {OURS}"]
        rows = [_row(name, result, results.get(OURS)) for name, result in results.items()]
        notes = [f"- **failed**: {name}: {message}" for name, message in failures.items()]
        notes += [f"- {target.verdict(results)}" for target in workload.targets]
        section = [f"## {workload.name}", tables.describe(case), tables.table(header, rows)]
        print(*section, "\n".join(notes), sep="\n\n", end="\n\n", flush=True)
    print("## Machine", tables.machine(), sep="\n\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
