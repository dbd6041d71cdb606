"""Claiming a job's outputs, and putting them in place only when all are whole.

On a local disk everything is written to a hidden folder beside the outputs and then renamed. An
object store cannot rename, so Zarr groups are written in place there and marked complete last.
"""

from __future__ import annotations

import glob
import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from filelock import FileLock, Timeout

from streampca.core.options import listed
from streampca.errors import BusyError, InputError
from streampca.location import Location
from streampca.sources.base import is_zarr
from streampca.sources.notes import notes_at
from streampca.storage import model_file, results
from streampca.storage.checkpoints import Checkpoints

HIDDEN = ".streampca"
MODEL, SCORES, ERRORS = "model.npz", "scores.zarr", "errors.zarr"
PAGE, REPORT = "report.html", "report.json"
REPORTING = (ERRORS, PAGE, REPORT)
RUN = (MODEL, SCORES, *REPORTING)


@dataclass(frozen=True)
class Outputs:
    """Names in one folder that this job alone may write."""

    folder: Location
    names: Sequence[str]

    @property
    def _work(self) -> Location:
        return self.folder / HIDDEN / f"{self.names[0]}-{len(self.names)}.work"

    def checkpoints(self, scope: str) -> Checkpoints:
        return Checkpoints(self._work / "checkpoints", scope)

    def file(self, name: str) -> Location:
        """Where to write a file."""
        return self._work / "staged" / name

    def group(self, name: str) -> Location:
        """Where to write a Zarr group."""
        if self.folder.local:
            return self.file(name)
        if REPORT in self.names:  # It would vouch for groups that are about to change.
            (self.folder / REPORT).remove()
        return self.folder / name

    def commit(self) -> tuple[str, ...]:
        """Put what was written in place, in the order of `names`, and return the paths."""
        if self.folder.local:
            os.rename((self._work / "staged").url, (self._work / "ready").url)
            self._put_in_place()
        else:
            for name in self.names:
                if (staged := self.file(name)).exists():
                    staged.fs.cp_file(staged.path, (self.folder / name).path)
            self.discard()
        return tuple((self.folder / name).name for name in self.names)

    @property
    def is_ready(self) -> bool:
        """Whether a commit has begun and not ended."""
        return self.folder.local and (self._work / "ready").exists()

    def recover(self) -> None:
        """Finish the commit of a job that was killed. Two later jobs may both come upon it."""
        with FileLock((self.folder / HIDDEN / "recovery").url):
            if self.is_ready:
                self._put_in_place()

    def _put_in_place(self) -> None:
        """The old groups and reports go first, so that old and new never mix."""
        ready = self._work / "ready"
        names = [name for name in self.names if (ready / name).exists()]
        for name in reversed(names):
            old = self.folder / name
            if old.exists() and (name != names[0] or old.is_folder()):
                (aside := self._work / f"old-{name}").remove()
                os.rename(old.url, aside.url)
        for name in names:
            os.replace((ready / name).url, (self.folder / name).url)
        (self._work / "checkpoints").remove()
        self.discard()

    def discard(self) -> None:
        self._work.remove()


@contextmanager
def claim(
    folder: Location, names: Sequence[str], inputs: Sequence[Location | None], whole: bool = False
) -> Iterator[Outputs]:
    """Lock `names` in `folder`, if they are free or streampca's own. `whole` claims the folder."""
    sources = [source for source in inputs if source is not None]
    for name in names:
        if not folder.local and glob.has_magic((folder / name).name):  # fsspec would expand them.
            raise InputError(f"The output {folder / name} has *, ? or [ in it. Choose another.")
        target = folder if whole else folder / name
        for source in sources:
            if source.contains(folder / name) or (folder / name).contains(source):
                raise InputError(
                    f"The output {target} overlaps the input {source}. Choose another."
                )
    if folder.local and folder.exists() and not folder.is_folder():
        raise InputError(
            f"{folder} is a file, but the output needs a folder there. Choose another."
        )
    if not folder.local:
        folder.check_writable()
    outputs = Outputs(folder, names)
    if whole:
        _check_folder(outputs, sources)
    for name in names:
        _check_ours(folder / name)
    with _held(folder, names):
        try:
            yield outputs
        except InputError:
            outputs.discard()  # A rerun would fail the same way, so nothing here is of use.
            raise


def finish_commits(folder: Location, names: Sequence[str]) -> None:
    """What `claim` would recover, before a job reads a model that may be among it."""
    if _half_committed(folder, names):
        with _held(folder, names):
            pass


def _half_committed(folder: Location, names: Sequence[str]) -> list[Outputs]:
    """The outputs of killed jobs that had some of these names among their own."""
    others = [Outputs(folder, theirs) for theirs in (RUN, REPORTING, *([name] for name in names))]
    return [other for other in others if set(names) & set(other.names) and other.is_ready]


@contextmanager
def _held(folder: Location, names: Sequence[str]) -> Iterator[None]:
    with ExitStack() as locks:
        for name in names:
            locks.enter_context(_locked(folder, name))
        for other in _half_committed(folder, names):
            other.recover()
        yield


@contextmanager
def _locked(folder: Location, name: str) -> Iterator[None]:
    """The system frees the lock when its process dies, so a dead job blocks nobody."""
    if folder.local:
        path = (folder / HIDDEN / f"{name}.lock").url
    else:
        key = hashlib.sha256((folder / name).identity.encode()).hexdigest()[:24]
        path = os.path.join(tempfile.gettempdir(), f"streampca-{key}.lock")
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        held = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise BusyError(f"Another job is writing {folder / name}. Wait for it to end.") from None
    except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
        raise InputError(
            f"{folder} cannot be written ({error.strerror}). Choose another."
        ) from None
    with held:
        yield


def _check_folder(outputs: Outputs, sources: Sequence[Location]) -> None:
    folder, entries = outputs.folder, outputs.folder.entries()
    if is_zarr(folder):
        raise InputError(f"{folder} is a Zarr store. Choose a new or empty folder for the output.")
    if set(entries) & {MODEL, *outputs.names} or outputs._work.exists():
        return
    others = [
        name
        for name in entries
        if not name.endswith(".log") and not any((folder / name).contains(s) for s in sources)
    ]
    if others:
        raise InputError(
            f"{folder} holds {listed(sorted(others), 3)}, which streampca did not write there. "
            "Choose a new or empty folder for the output."
        )


def _check_ours(target: Location) -> None:
    if target.local and os.path.islink(target.url):
        raise InputError(f"{target} is a link, which a new output would replace. Remove it first.")
    if not target.exists():
        return
    if target.is_folder():
        if added := results.strangers(target):
            raise InputError(
                f"{target} holds {listed(added, 3)}, which streampca did not write and a new "
                "output would lose. Move that elsewhere, or choose another place."
            )
        ours = notes_at(target) is not None or not target.listing()
    elif target.base in (PAGE, REPORT):
        with target.open() as file:
            ours = b'"streampca' in file.read(400)
    else:
        ours = model_file.is_model(target)
    if not ours:
        raise InputError(
            f"{target} exists and is not a streampca output of this kind, or is damaged. "
            "Move it away, or choose another place."
        )
