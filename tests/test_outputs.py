"""Outputs lose nothing of the user's, are complete when they say so, and survive a power cut."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster

import streampca
from streampca import InputError, jobs
from streampca.engine import reduction
from streampca.location import Location
from streampca.sources.axes import Axes, Coordinate
from streampca.storage import results
from streampca.storage.checkpoints import Checkpoints
from streampca.storage.outputs import Outputs
from tests.reference import read, sample, store

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
RELEASED = Path(__file__).with_name("stored") / "0457501.tar.gz"


@pytest.fixture(autouse=True)
def x(cli):
    """Rows in x.zarr, and a model of them in m.npz."""
    store("x.zarr", rows := sample(300, 4), (100, 4))
    jobs.fit("x.zarr", "m.npz", n_components=2)
    return rows


@pytest.fixture
def long_x(small_blocks, monkeypatch):
    """Rows in x.zarr that take several rounds to score, each followed by a checkpoint."""
    monkeypatch.setattr(reduction, "ROUND_SECONDS", 0)
    monkeypatch.setattr(reduction, "_CHECKPOINT_SHARE", np.inf)
    store("x.zarr", rows := sample(10_000, 4), (250, 4))
    return rows


def run(k, out="out"):
    return jobs.run("x.zarr", out, n_components=k, workers=1)


def project(out="s.zarr", **keywords):
    return jobs.project("x.zarr", "m.npz", out, workers=1, **keywords)


def assert_scores(group, rows):
    expected = streampca.load("m.npz").transform(rows)
    np.testing.assert_allclose(read(group, "scores"), expected, atol=1e-10)


def before(patch, owner, name, action, nth=1):
    """Do `action` just before the nth call of a function. Returns the calls."""
    real, calls = getattr(owner, name), []

    def wrapper(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == nth:
            action()
        return real(*arguments, **keywords)

    patch.setattr(owner, name, wrapper)
    return calls


def interrupted(job, owner, name, nth=1):
    def fill_the_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        before(patch, owner, name, fill_the_disk, nth)
        job()


def plant(path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


ADDITIONS = {
    "notes.txt": lambda group: plant(f"{group}/scores/c/0/notes.txt"),
    ".git/": lambda group: plant(f"{group}/.git/HEAD"),
    "c/7/": lambda group: plant(f"{group}/scores/c/7/0"),
    "plots/": lambda group: os.mkdir(f"{group}/plots"),
    "latest": lambda group: os.symlink("scores", f"{group}/latest"),
    "component": lambda group: xr.Dataset(coords={"component": [1, 2, 3]}).to_zarr(group, mode="a"),
    "labels": lambda group: zarr.create_array(f"{group}/labels", data=np.ones(3)),
    "author": lambda group: zarr.open_group(group).attrs.update(author="me"),
    "units": lambda group: zarr.open_array(f"{group}/scores").attrs.update(units="m"),
    "resized": lambda group: zarr.open_array(f"{group}/scores").append(np.ones((1, 3))),
}


@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")
@pytest.mark.parametrize("written_by", ["this release", "an earlier one"])
@pytest.mark.parametrize("addition", ADDITIONS)
def test_what_was_added_to_a_group_is_named_and_kept(addition, written_by):
    if written_by == "this release":
        run(3, "run")
    else:
        with tarfile.open(RELEASED) as archive:
            archive.extractall(filter="data")
    ADDITIONS[addition]("run/scores.zarr")
    held = contents("run")
    # Some versions of xarray drop the group's attributes, and the notes with them.
    named = "not a streampca output|component" if addition == "component" else addition
    with pytest.raises(InputError, match=named):
        run(2, "run")
    assert contents("run") == held


@pytest.mark.parametrize("path", ["scores.zarr/scores/.notes", "report.json", "model.npz"])
@pytest.mark.parametrize("when", ["during the job", "after a killed commit"])
def test_a_late_file_is_kept_and_so_is_the_finished_work(monkeypatch, when, path):
    run(1)
    if when == "during the job":
        before(monkeypatch, results.Group, "finish", lambda: plant(f"out/{path}"))
    else:
        interrupted(lambda: run(2), Outputs, "_put_in_place")
        plant(f"out/{path}")
    for _ in range(2):
        with pytest.raises(InputError, match="next job here puts them in place"):
            run(2)
    assert Path("out", path).read_text() == "mine"
    Path("out", path).unlink()
    again = run(2)
    assert (again.components, again.outputs) == (2, ())


def test_a_file_that_appears_in_the_instant_of_the_commit_is_kept(monkeypatch, caplog):
    project(rows=(0, 100))
    # The first rename begins the commit. The second follows its check.
    before(monkeypatch, os, "rename", lambda: plant("s.zarr/notes.txt"), nth=2)
    project()
    [kept] = Path(".streampca").glob("kept-*/*/notes.txt")
    assert kept.read_text() == "mine" and kept.parts[1] in caplog.text


def test_a_file_in_an_unfinished_group_is_kept():
    interrupted(project, results.Group, "finish")
    [staged] = Path(".streampca").glob("*/staged/s.zarr")
    mine = plant(staged / "scores/notes.txt")
    with pytest.raises(InputError, match="notes.txt"):
        project(rows=(0, 100))
    store("x.zarr", np.full((10, 4), np.inf))
    with pytest.raises(InputError):
        project()
    assert mine.read_text() == "mine"


def test_a_job_leaves_only_its_outputs_and_locks():
    interrupted(lambda: run(1), results.Group, "finish")
    [staged] = Path("out").glob(".streampca/*/staged/scores.zarr")
    plant(staged / f"scores/c/0/0.{'0' * 32}.partial")  # As zarr leaves it when killed.
    for k in (1, 2):
        run(k)
        assert not list(Path("out").rglob("*.partial"))
        assert {path.suffix for path in Path("out/.streampca").iterdir()} == {".lock"}


def test_additions_in_an_object_store_are_kept(s3, monkeypatch, x):
    url, mine = "s3://bucket/s.zarr", "bucket/s.zarr/scores/c/.notes"
    interrupted(lambda: project(url), results.Group, "finish")
    s3.pipe(mine, b"mine")
    with pytest.raises(InputError, match=".notes"):
        project(url, rows=(0, 100))
    s3.rm(mine)

    def add():
        s3.pipe(mine, b"mine")
        zarr.open_group(url).attrs["author"] = "me"

    before(monkeypatch, results.Group, "finish", add)
    project(url)
    assert s3.cat(mine) == b"mine" and zarr.open_group(url).attrs["author"] == "me"
    assert_scores(url, x)

    before(monkeypatch, Outputs, "commit", lambda: s3.pipe("bucket/m.npz", b"mine"))
    with pytest.raises(InputError, match="not a streampca output"):
        jobs.fit("x.zarr", "s3://bucket/m.npz", n_components=2)
    assert s3.cat("bucket/m.npz") == b"mine"


def labelled_group(location):
    coords = {
        "member": Coordinate.of(["row"], [0, 0, 0]),  # All fill values, which zarr would not store.
        "level[m]": Coordinate.of([], 850.0, {"units": "hPa"}),
        "site": Coordinate.of([], "Oslo"),
    }
    group = results.Group(results.Place(location), "model", None)
    rows = Axes((3,), ("row",), coords, True)
    target = group.array("t2", rows, (2,), None, np.float64, attrs={"units": "K"})
    target.write(0, np.ones(2))
    target.write(2, np.full(1, np.nan))
    group.finish({})


@pytest.mark.parametrize("url", ["g.zarr", "memory://labelled/g.zarr"])
def test_scalar_coordinates_and_attributes_reach_xarray(url):
    for _ in range(2):
        labelled_group(Location.of(url))
    t2 = xr.open_zarr(url, consolidated=True).t2
    assert (t2["level[m]"].item(), t2["level[m]"].units, t2.site.item()) == (850, "hPa", "Oslo")
    assert t2.attrs == {"units": "K"} and t2.site.dims == ()


def test_a_group_that_lost_any_file_is_not_whole():
    labelled_group(location := Location.of("g.zarr"))
    paths = [path for path in Path("g.zarr").rglob("*") if path.is_file()]
    assert len(paths) == 10
    for path in paths:
        assert results.is_whole(location)
        moved = path.rename(path.with_name("moved"))  # The number of files stays the same.
        assert not results.is_whole(location)
        moved.rename(path)


def test_a_chunk_that_never_arrived_fails_the_job_and_is_written_by_the_retry(long_x, monkeypatch):
    real = results.Target.write

    def write_all_but_the_first(target, start, values):
        if start:
            real(target, start, values)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="lacks 1 of .* scores/c/0/0"):
        patch.setattr(results.Target, "write", write_all_but_the_first)
        project()
    assert not Path("s.zarr").exists()
    project()
    assert_scores("s.zarr", long_x)


@pytest.mark.parametrize("lost", [False, True])
def test_a_checkpoint_is_trusted_only_while_its_chunks_are_there(long_x, monkeypatch, lost):
    interrupted(project, results.Target, "write", nth=20)
    if lost:
        [chunk] = Path(".streampca").glob("*/staged/s.zarr/scores/c/0/0")
        chunk.unlink()
    writes = before(monkeypatch, results.Target, "write", None, nth=0)
    project()
    assert (0 in [start for _, start, _ in writes]) == lost
    assert_scores("s.zarr", long_x)


@pytest.fixture
def with_mounts():
    """Makes a command that first runs `mount`, in a view of the file system of its own."""

    def command(mount, *words):
        return ["unshare", "-Urm", "sh", "-c", f'mount {mount} && exec "$@"', "sh", *words]

    if not shutil.which("unshare") or subprocess.run(command("--bind . .", "true")).returncode:
        pytest.skip("This system does not let a test make mounts.")
    return command


def test_a_worker_without_the_outputs_mount_says_so(with_mounts, long_x):
    os.mkdir("shared")
    with LocalCluster(n_workers=0, **LOOPBACK) as empty, Client(empty):
        words = [sys.executable, "-m", "distributed.cli.dask_worker", empty.scheduler_address]
        words += ["--no-nanny", "--no-dashboard", "--host", "127.0.0.1", "--nthreads", "1"]
        worker = subprocess.Popen(with_mounts("-t tmpfs none shared", *words))
        try:
            with pytest.raises(OSError, match="lacks that mount"):
                jobs.project("x.zarr", "m.npz", "shared/s.zarr")
        finally:
            worker.kill(), worker.wait()
    assert not Path("shared/s.zarr").exists()


def test_mount_points_work_or_are_refused_before_any_work(with_mounts):
    os.makedirs("volume/lost+found")
    os.mkdir("out"), os.mkdir("empty"), os.mkdir("my scores"), shutil.copy("m.npz", "bound.npz")
    script = """
import os, pytest
from streampca import InputError, jobs
assert os.system("mount --bind empty 'my scores' && mount --bind m.npz bound.npz") == 0
jobs.report("x.zarr", "m.npz", "out")
with pytest.raises(InputError, match="mount point.*inside it"):
    jobs.project("x.zarr", "m.npz", "my scores")
with pytest.raises(InputError, match="mount point"):
    jobs.fit("x.zarr", "bound.npz")
jobs.project("x.zarr", "m.npz", "my scores/output")
"""
    subprocess.run(with_mounts("--bind volume out", sys.executable, "-c", script), check=True)
    assert Path("volume/report.json").exists() and Path("volume/lost+found").exists()
    assert Path("empty/output/zarr.json").exists() and not list(Path().glob(".streampca/*.work"))


class Disk:
    """Follows flushes, to tell what a power cut would lose."""

    def __init__(self, patch):
        self.flushed, real = {}, os.fsync

        def fsync(descriptor):
            self.flushed[os.fstat(descriptor).st_ino] = self.state(descriptor)
            real(descriptor)

        patch.setattr(os, "fsync", fsync)

    @staticmethod
    def state(file):
        status = os.stat(file)
        if stat.S_ISDIR(status.st_mode):
            with os.scandir(file) as entries:
                return {entry.name: entry.inode() for entry in entries}
        return status.st_size, status.st_mtime_ns

    def holds(self, path):
        return self.flushed.get(os.stat(path).st_ino) == self.state(path)

    def at_risk(self, folder):
        return [path for path in Path(folder).rglob("*") if not self.holds(path)]


def test_nothing_is_vouched_for_before_it_is_on_the_disk(long_x, monkeypatch):
    disk, seen = Disk(monkeypatch), set()
    work = Path("out/.streampca/model.npz-5.work")
    real_replace, real_rename, real_discard = os.replace, os.rename, Outputs.discard

    def replace(source, target):
        source, target = Path(source), Path(target)
        if target.parent.name == "checkpoints":
            for group in work.glob("staged/*.zarr"):
                assert disk.holds(group) and not disk.at_risk(group)
                seen.add("checkpoint")
        elif target.name == "zarr.json" and b'complete\\": true' in source.read_bytes():
            assert not disk.at_risk(target.parent)
            seen.add("complete")
        elif source.parent.name == "ready":
            assert disk.flushed[work.stat().st_ino].keys() >= {"ready"}
            assert "report.json" not in disk.flushed[os.stat("out").st_ino]
            seen.add("in place")
        real_replace(source, target)

    def rename(source, target):
        if Path(target).name == "ready":
            assert disk.holds(source) and not disk.at_risk(source)
            seen.add("ready")
        real_rename(source, target)

    def discard(outputs):
        assert disk.holds("out") and "out" in disk.flushed[os.stat(".").st_ino]
        real_discard(outputs)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(Outputs, "discard", discard)
    run(1), run(2)
    assert seen == {"checkpoint", "complete", "ready", "in place"}


def test_a_chunk_is_flushed_once_however_many_checkpoints_follow(long_x, monkeypatch):
    flushed, real = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file)) or real(file))
    saves = before(monkeypatch, Checkpoints, "save", None, nth=0)
    project()
    chunk = os.stat("s.zarr/scores/c/0/0")
    same = [s for s in flushed if (s.st_ino, s.st_mtime_ns) == (chunk.st_ino, chunk.st_mtime_ns)]
    assert len(saves) > 2 and len(same) == 1


def test_a_worker_on_another_machine_flushes_its_own_chunks(monkeypatch):
    group = results.Group(results.Place(Location.of("g.zarr")), "model", None)
    target = group.array("t2", Axes((4,), ("row",), {}, True), (2,), None, np.float64)
    disk = Disk(monkeypatch)
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    target.write(2, np.ones(2))
    assert disk.holds("g.zarr/t2/c/1")


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_outputs_keep_their_modes_and_are_never_more_readable(long_x, monkeypatch):
    run(1)
    modes = {"model.npz": 0o600, "scores.zarr": 0o700, "errors.zarr": 0o750, "report.json": 0o640}
    for name in modes:
        os.chmod(f"out/{name}", modes[name])
    real, seen = os.replace, set()

    def replace(source, target):
        target = Path(target)
        if target.name in modes:
            assert mode(source) == modes[target.name]
        elif target.parent.name in modes:
            assert mode(target.parent) == modes[target.parent.name]
        elif target.parent.name == "checkpoints":
            assert mode(target.parent) == 0o700
        seen.update([target.name, target.parent.name])
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    run(2)
    assert seen > {*modes, "checkpoints"}
    assert {name: mode(f"out/{name}") for name in modes} == modes
    streampca.load("m.npz").save("out/model.npz")
    assert mode("out/model.npz") == 0o600


def test_an_outage_at_any_look_at_the_outputs_keeps_the_work(monkeypatch, x):
    project("old/s.zarr", rows=(0, 100))
    failures = 0

    def failing(real):
        def call(path, *arguments, **keywords):
            # Only our own calls: those of other libraries are theirs to handle.
            caller = sys._getframe(1).f_globals["__name__"]
            if caller.startswith("streampca.storage") and str(path).startswith(str(out)):
                calls.append(path)
                if len(calls) == failures + 1:
                    raise OSError(errno.ESTALE, "Stale file handle")
            return real(path, *arguments, **keywords)

        return call

    while True:
        out, calls = Path(f"out{failures}").resolve(), []
        shutil.copytree("old", out)
        with monkeypatch.context() as patch:
            for name in ("lstat", "listdir"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                project(out / "s.zarr")
                break
            except OSError as error:
                assert error.errno == errno.ESTALE
        project(out / "s.zarr")
        assert_scores(out / "s.zarr", x)
        failures += 1
    assert failures == len(calls) > 10  # No failure was taken for an absent file.


def test_a_cluster_without_workers_says_so_and_is_planned_for_once_it_has_one(caplog):
    zarr.create_array("big.zarr", shape=(10**6, 1000), chunks=(200_000, 1000), dtype="f4")
    big = {"source": "big.zarr", "model": "big.npz", "unwritten": "fill", "memory": "100GB"}
    small = {"n_workers": 0, "processes": False, "memory_limit": "2GB", "threads_per_worker": 2}
    with ThreadPoolExecutor() as pool, LocalCluster(**small, **LOOPBACK) as empty, Client(empty):
        assert jobs.fit(**big, dry_run=True).plan and "no workers" in caplog.text
        job = pool.submit(jobs.fit, **big)
        while "Waiting for one" not in caplog.text:
            assert not job.done()
            time.sleep(0.01)
        empty.scale(1)
        with pytest.raises(InputError, match="worker"):
            job.result(timeout=60)


def test_the_notes_keep_the_keys_of_format_1():
    project()
    notes = json.loads(zarr.open_group("s.zarr").attrs["streampca"])
    assert (notes["version"], notes["members"], notes["files"]) == (1, ["scores", "zarr.json"], 3)
