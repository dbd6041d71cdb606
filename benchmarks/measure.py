"""Runs a contender in a fresh interpreter, so that its time and peak memory are its own."""

import os
import pickle
import resource
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import far_store, formats
from benchmarks.trial import Case, Contender, attempt


class ContenderError(Exception):
    """The contender's process ended without a result. The message is its standard error."""


@dataclass(frozen=True)
class Measurement:
    """What one run cost and found."""

    seconds: float
    peak_bytes: int
    variances: np.ndarray | None


def measure(contender: Contender, case: Case, cache: Path) -> Measurement:
    """Run the contender on the case's miniature, untimed, then on the case."""
    formats.stored(case.tiny().dataset, cache)
    path = formats.stored(case.dataset, cache)
    if case.dataset.repeats == 1 or case.dataset.linked:
        _warm_page_cache(path)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        env = dict(os.environ)
        if case.container == "s3":
            env |= far_store.environment(servers.enter_context(far_store.serving(cache)))
        mailbox = Path(folder, "mailbox")
        mailbox.write_bytes(pickle.dumps((contender, case, cache)))
        command = [sys.executable, "-m", "benchmarks.measure", str(mailbox)]
        child = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
        if child.returncode:
            raise ContenderError(child.stderr.strip() or f"exit status {child.returncode}")
        return Measurement(*pickle.loads(mailbox.read_bytes()))


def _warm_page_cache(path: Path) -> None:
    buffer = bytearray(2**22)
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux ru_maxrss starts at the parent's peak, whereas VmHWM starts again at exec.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _serve(mailbox: Path) -> None:
    contender, case, cache = pickle.loads(mailbox.read_bytes())
    attempt(contender, case.tiny(), cache)
    seconds, variances = attempt(contender, case, cache)
    mailbox.write_bytes(pickle.dumps((seconds, _peak_bytes(), variances)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
