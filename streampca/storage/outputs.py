"""Claiming a job's outputs, and putting them in place only when all are whole.

On a local disk everything is written to a hidden work folder beside the outputs and then renamed:

    staged/        what the job is writing
    ready/         the same folder once the commit has begun, which any later job will finish
    old-*          the outputs that were replaced, about to be deleted
    checkpoints/

An object store cannot rename, so Zarr groups are written in place there and marked complete last.
"""

from __future__ import annotations

import logging
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from filelock import FileLock

from streampca import transfers
from streampca.errors import InputError, is_outage
from streampca.location import Location
from streampca.storage import files, places, results
from streampca.storage.checkpoints import Checkpoints, digest
from streampca.storage.inventory import METADATA, Inventory
from streampca.storage.lease import Lease
from streampca.storage.locks import HIDDEN, locked
from streampca.storage.places import InTheWay

log = logging.getLogger("streampca")

MODEL, SCORES, ERRORS = "model.npz", "scores.zarr", "errors.zarr"
PAGE, REPORT = "report.html", "report.json"
REPORTING = (ERRORS, PAGE, REPORT)
RUN = (MODEL, SCORES, *REPORTING)
FLAGGED = "flagged.csv"
MONITORING = (SCORES, FLAGGED, *REPORTING)
_CHECKPOINT_NAME = re.compile(r"[0-9a-f]{24}\.npz")


@dataclass(frozen=True)
class _GuardedCheckpoints(Checkpoints):
    """Checkpoints that vouch only for chunks that are on the disk, and that are still there."""

    lease: Lease
    groups: Sequence[results.Group]

    def save(self, key: Any, state: Any) -> None:
        self.lease.confirm()
        written = transfers.each(results.Group.flush, self.groups, not self.folder.local)
        super().save(self._key(key), [written, state])

    def load(self, key: Any) -> Any:
        saved = super().load(self._key(key))
        if saved is None:
            return None
        written, state = saved
        for group, before in zip(self.groups, written, strict=True):
            if (before & ~group.present()).any():
                log.info("%s has lost chunks since its checkpoint; starting over.", group.location)
                return None
        return state

    def _key(self, key: Any) -> Any:
        return key, len(self.groups)


@dataclass(frozen=True)
class Outputs:
    """Names in one folder that this job alone may write."""

    folder: Location
    names: Sequence[str]
    lease: Lease = field(default_factory=Lease)
    groups: list[results.Group] = field(default_factory=list)  # Those being written.

    @property
    def _work_path(self) -> str:
        return f"{HIDDEN}/{self.names[0]}-{len(self.names)}.work"

    @property
    def _work(self) -> Location:
        return self.folder / self._work_path

    @property
    def _staged(self) -> Location:
        if self.folder.local:
            return self._work / "staged"
        # Whoever takes over the lease deletes this folder, which leaves a late commit no files.
        return self._work / "staged" / self.lease.holder

    def checkpoints(self, scope: Any) -> Checkpoints:
        folder, first = self._work / "checkpoints", self.folder / self.names[0]
        if folder.local and files.kind(first):
            _make_as_private(folder, first)  # They hold much of what the output will hold.
        return _GuardedCheckpoints(folder, digest(scope), self.lease, self.groups)

    def file(self, name: str) -> Location:
        """Where to write a file, with `replacing`."""
        staged, old = self._staged / name, self.folder / name
        if staged.local and files.kind(old) == "file":
            # `replacing` takes its permissions from the file that it finds.
            files.make_folder(self._staged)
            os.close(os.open(staged.url, os.O_CREAT | os.O_RDONLY, 0o600))
            files.copy_access(old.url, staged.url)
        return staged

    def group(self, name: str) -> results.Place:
        """Where to write a Zarr group."""
        old = self.folder / name
        if self.folder.local:
            location = self._staged / name
            places.check_ours(location)
            files.make_folder(location)
            if files.kind(old) == "folder":
                files.copy_access(old.url, location.url)
            return results.Place(location, self.lease, self.groups)
        if not self.groups:  # From here on the old outputs change, and hours may have passed.
            self.lease.confirm()
            self._check_ours(self.names)
            if REPORT in self.names and files.kind(self.folder / REPORT):
                files.remove(self.folder, [REPORT])  # It would vouch for the changing groups.
        return results.Place(old, self.lease, self.groups)

    def commit(self) -> tuple[str, ...]:
        """Put what was written in place, in the order of `names`, and return the paths."""
        if self.folder.local:
            # Each file and group was flushed, with its name, when it was finished.
            os.rename(self._staged.url, (self._work / "ready").url)
            files.flush(self._work.url)
            self._put_in_place()
        else:
            self._copy_in_place()
        return tuple((self.folder / name).name for name in self.names)

    @property
    def is_ready(self) -> bool:
        """Whether a commit has begun and not ended."""
        return self.folder.local and files.kind(self._work / "ready") is not None

    def recover(self) -> None:
        """Finish a killed job's commit on a disk, or call off a late one in an object store."""
        if not self.folder.local:
            self._remove_staged_objects()
        elif self.is_ready:
            # Two later jobs, each with one of its names, may both come upon it.
            with FileLock((self.folder / HIDDEN / "recovery").url):
                if self.is_ready:
                    self._put_in_place()

    def _check_ours(self, names: Sequence[str]) -> None:
        self._each(lambda name: places.check_ours(self.folder / name), names)

    def _each(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return transfers.each(work, items, not self.folder.local)

    def _put_in_place(self) -> None:
        ready = self._work / "ready"
        names = [name for name in self.names if files.kind(ready / name)]
        try:
            self._check_ours(names)
        except InTheWay as error:
            raise InTheWay(
                f"{error} The new outputs are finished and wait in {ready}: "
                "the next job here puts them in place."
            ) from None
        # The old groups and reports go first, so that old and new never mix.
        for name in reversed(names):
            old = self.folder / name
            kind = files.kind(old)
            if kind == files.kind(ready / name):
                files.copy_access(old.url, (ready / name).url)  # It may have changed meanwhile.
            if kind == "folder" or (kind and name != names[0]):
                os.rename(old.url, (self._work / f"old-{uuid.uuid4().hex}-{name}").url)
        files.flush(self.folder.url)
        for name in names:
            os.replace((ready / name).url, (self.folder / name).url)
        files.flush(self.folder.url)
        self.discard()

    def _copy_in_place(self) -> None:
        self.lease.confirm()
        staged = files.names_in(self._staged)
        names = [name for name in self.names if name in staged]
        self._check_ours(names)
        for name in names:
            self.folder.fs.cp_file((self._staged / name).path, (self.folder / name).path)
        self.discard()

    def discard(self) -> None:
        """Delete the work in progress, by name: someone may have put a file among it."""
        self.lease.confirm()
        checkpoints = self._work / "checkpoints"
        names = files.names_in(checkpoints)
        own = [name for name in names if _CHECKPOINT_NAME.fullmatch(name) or files.is_partial(name)]
        files.remove(checkpoints, own)
        if self.folder.local:
            self._remove_work_folder()
        else:
            self._remove_staged_objects()

    def _remove_staged_objects(self) -> None:
        staged = self._work / "staged"
        paths = files.paths_below(staged)
        files.remove(staged, [path for path in paths if os.path.basename(path) in self.names])

    def _remove_work_folder(self) -> None:
        work = self._work
        for name in files.names_in(work):
            if name.startswith("old-"):
                _remove_if_ours(work / name)
        for stage in (work / "staged", work / "ready"):
            for name in files.names_in(stage):
                if name in self.names and files.kind(stage / name) == "folder":
                    _remove_if_ours(stage / name)
                elif name in self.names or files.is_partial(name):
                    files.remove(stage, [name])
        files.remove(work, ["checkpoints/", "staged/", "ready/"])
        files.remove_if_empty(work)
        if files.kind(work):
            kept = self.folder / HIDDEN / f"kept-{uuid.uuid4().hex}"
            os.rename(work.url, kept.url)
            log.warning("%s held files that streampca did not write. They are in %s.", work, kept)


def _make_as_private(folder: Location, output: Location) -> None:
    """Close a folder to all but those who may replace `output`, unless anyone may read that."""
    status = os.stat(output.url)
    if status.st_mode & stat.S_IROTH:
        return
    files.make_folder(folder)
    same_group = os.stat(folder.url).st_gid == status.st_gid
    files.set_mode(folder.url, 0o770 if same_group and status.st_mode & stat.S_IWGRP else 0o700)


def _remove_if_ours(output: Location) -> None:
    """Delete a local file or group, unless anything in it is someone else's."""
    with suppress(InTheWay):
        places.check_ours(output)
        if files.kind(output) == "folder":
            Inventory.at(output).remove_arrays()
            files.remove(output, [METADATA])
            files.remove_if_empty(output)
        else:
            os.unlink(output.url)


@contextmanager
def claim(
    folder: Location, names: Sequence[str], inputs: Sequence[Location | None], whole: bool = False
) -> Iterator[Outputs]:
    """Lock `names` in `folder`, if they are free or streampca's own. `whole` claims the folder."""
    sources = [source for source in inputs if source is not None]
    places.check_usable(folder, names, sources, whole)
    if whole:
        places.check_folder(folder, [MODEL, *names, Outputs(folder, names)._work_path], sources)
    with locked(folder, names) as lease:
        outputs = Outputs(folder, names, lease)
        outputs._each(Outputs.recover, _sharing_a_name(folder, names))
        outputs._check_ours(names)  # Under the lock, since a live job's outputs change as we look.
        try:
            yield outputs
        except InputError as error:
            # Other than these, a rerun would fail the same way, so nothing here is of use.
            if not (isinstance(error, InTheWay) or is_outage(error.__cause__) or outputs.is_ready):
                outputs.discard()
            raise


def finish_commits(folder: Location, names: Sequence[str]) -> None:
    """What `claim` would recover, before a job reads a model that may be among it."""
    unfinished = [other for other in _sharing_a_name(folder, names) if other.is_ready]
    if unfinished:
        with locked(folder, names):
            for other in unfinished:
                other.recover()


def _sharing_a_name(folder: Location, names: Sequence[str]) -> list[Outputs]:
    """The outputs of every kind of job that has some of these names among its own."""
    kinds = dict.fromkeys([RUN, REPORTING, MONITORING, tuple(names), *((name,) for name in names)])
    return [Outputs(folder, theirs) for theirs in kinds if set(names) & set(theirs)]
