"""Jobs on different machines share one object store. A machine here is a TMPDIR of its own."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

import streampca
from streampca import BusyError, InputError, jobs
from streampca.errors import is_outage
from streampca.location import Location
from streampca.sources.axes import Axes
from streampca.storage import conditional, lease, results
from streampca.storage.files import replacing
from streampca.storage.outputs import claim
from tests.reference import read, sample, store

OUT = "s3://bucket/s.zarr"
# The real command line, held up before its first chunk until the file `go` appears.
HELD_UP = """
import os, sys, time
from streampca import cli
from streampca.storage import lease, results
lease.RENEWAL_SECONDS, lease.TERM_SECONDS = 0.2, float(sys.argv.pop())
write = results.Target.write
def held_up(*arguments):
    open("writing", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    write(*arguments)
results.Target.write = held_up
cli.main()
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture
def first_job(cli, s3, tmp_path):
    """Starts a job that projects with a.npz, and returns once it is about to write."""
    store("x.zarr", sample(300, 4), (100, 4))
    jobs.fit("x.zarr", "a.npz", n_components=2)
    jobs.fit("x.zarr", "b.npz", n_components=2, standardize=True)
    started = []

    def start(machine, term):
        (tmp_path / machine).mkdir(exist_ok=True)
        words = ["project", "x.zarr", "--model", "a.npz", "--out", OUT, str(term)]
        job = subprocess.Popen(
            [sys.executable, "-c", HELD_UP, *words],
            env=os.environ | {"TMPDIR": str(tmp_path / machine)},
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(job)
        deadline = time.monotonic() + 120
        while not Path("writing").exists():
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        return job

    yield start
    for job in started:
        job.kill(), job.wait()


def second_job(cli, code=0):
    return cli("project", "x.zarr", "--model", "b.npz", "--out", OUT, code=code)


def assert_written_with(model):
    assert results.is_whole(Location.of(OUT))
    expected = streampca.load(model).transform(sample(300, 4))
    np.testing.assert_allclose(read(OUT, "scores"), expected, atol=1e-10)


def test_a_live_job_keeps_its_output_for_longer_than_a_term(cli, first_job):
    job = first_job("far", term=2)
    time.sleep(2.1)
    assert "Another job is writing" in second_job(cli, code=4).err
    Path("go").touch()
    assert job.wait() == 0
    assert_written_with("a.npz")
    assert "Waiting" not in second_job(cli).err  # A job that has ended leaves nothing to wait for.


def test_a_killed_job_on_this_machine_is_not_waited_for(cli, first_job):
    job = first_job(".", term=60)
    second_job(cli, code=4)
    job.kill(), job.wait()
    assert "Waiting" not in second_job(cli).err
    assert_written_with("b.npz")


def test_a_killed_job_on_another_machine_loses_its_lease(cli, first_job):
    job = first_job("far", term=2.5)
    job.kill(), job.wait()
    assert "Waiting" in second_job(cli).err
    assert_written_with("b.npz")


def test_a_paused_job_that_lost_its_lease_writes_nothing_more(cli, first_job, s3):
    job = first_job("far", term=1)
    job.send_signal(signal.SIGSTOP)
    second_job(cli)
    written = s3.cat("bucket/s.zarr", recursive=True, on_error="omit")
    written = {key: value for key, value in written.items() if isinstance(value, bytes)}
    Path("go").touch()
    job.send_signal(signal.SIGCONT)
    assert "taken over" in job.communicate()[1] and job.returncode == 4
    assert {key: s3.cat(key) for key in s3.find("bucket/s.zarr")} == written
    assert_written_with("b.npz")


@pytest.fixture(params=["s3", "memory"])
def folder(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("s3")
    return Location.of(f"{request.param}://bucket/{tmp_path.name}")


def test_of_jobs_that_find_an_output_free_together_one_gets_it(folder, monkeypatch):
    together, in_turn, create = threading.Barrier(4), threading.Lock(), conditional.create

    def create_after_all_have_looked(*arguments):
        together.wait(timeout=60)
        with in_turn:  # A real store does this itself; the two used here do not.
            return create(*arguments)

    monkeypatch.setattr(conditional, "create", create_after_all_have_looked)
    leases = [lease.Lease() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(each.take, folder / "m", folder / "tickets") for each in leases]
    assert sorted(type(each.exception()).__name__ for each in tries) == [
        *["BusyError"] * 3,
        "NoneType",
    ]
    for each in leases:
        each.confirm()


def test_an_old_ticket_is_known_by_the_stores_clock(folder, monkeypatch, caplog):
    monkeypatch.setattr(lease, "TERM_SECONDS", 0.01)
    monkeypatch.setattr(lease, "_CLOCK_STEP_SECONDS", 0)
    lease.Lease().take(folder / "m", folder / "tickets")
    time.sleep(1.1)
    lease.Lease().take(folder / "m", folder / "tickets")
    assert "Waiting" not in caplog.text


def test_a_holder_that_wakes_as_its_lease_is_taken_keeps_it(folder, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", 0)
    holder, create = lease.Lease(), conditional.create
    holder.take(folder / "m", folder / "tickets")
    monkeypatch.setattr(conditional, "create", lambda *given: holder.confirm() or create(*given))
    with pytest.raises(BusyError):
        lease.Lease().take(folder / "m", folder / "tickets")
    holder.tickets[0].check()


@pytest.fixture
def take_over(monkeypatch, tmp_path):
    """Claims a name as another machine would, while the jobs here are too slow to renew."""
    monkeypatch.setattr(lease, "TERM_SECONDS", 0)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 600)
    with ExitStack() as claims:

        def take(folder, name):
            monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "far"))
            return claims.enter_context(claim(folder, [name], []))

        yield take


@pytest.mark.parametrize("paused", ["before its check", "after its check"])
def test_a_job_that_lost_its_lease_commits_nothing(folder, take_over, monkeypatch, paused):
    monkeypatch.setattr(lease, "_FRESH_SHARE", 0)
    with claim(folder, ["m.npz"], []) as outputs:
        with replacing(outputs.file("m.npz")) as file:
            file.write(b"late")
        if paused == "before its check":
            take_over(folder, "m.npz")
        else:
            monkeypatch.setattr(
                "streampca.storage.places.check_ours",
                lambda _: (
                    monkeypatch.setattr("streampca.storage.places.check_ours", bool)
                    or take_over(folder, "m.npz")
                ),
            )
        with pytest.raises((BusyError, FileNotFoundError)):
            outputs.commit()
    assert not (folder / "m.npz").exists()


def test_a_job_paused_after_its_last_check_marks_nothing_complete(s3, take_over, monkeypatch):
    folder, replace = Location.of("s3://bucket"), conditional.replace
    with claim(folder, ["s.zarr"], []) as outputs:
        group = results.Group(outputs.group("s.zarr"), "late", None)
        group.array("t2", Axes((2,), ("row",), {}, True), (2,), None, "f8").write(0, np.ones(2))

        def replace_after_a_pause(*arguments):
            monkeypatch.setattr(conditional, "replace", replace)
            results.Group(take_over(folder, "s.zarr").group("s.zarr"), "successor", None)
            replace(*arguments)

        monkeypatch.setattr(conditional, "replace", replace_after_a_pause)
        with pytest.raises(OSError):
            group.finish({})
    assert json.loads(s3.cat("bucket/s.zarr/zarr.json"))["attributes"]["model_id"] == "successor"


def answering(monkeypatch, s3, code, when):
    """Have the store answer with an error to the requests that `when` picks."""
    real = type(s3)._call_s3

    async def call(self, method, *arguments, **request):
        if when(method, request):
            raise translate_boto_error(ClientError({"Error": {"Code": code}}, method))
        return await real(self, method, *arguments, **request)

    monkeypatch.setattr(type(s3), "_call_s3", call)


@pytest.mark.parametrize("code", ["ServiceUnavailable", "ExpiredToken"])
@pytest.mark.parametrize("failing", ["every request", "put_object", "copy_object"])
def test_an_outage_is_not_bad_input_and_keeps_the_checkpoints(s3, monkeypatch, code, failing):
    folder = Location.of("s3://bucket/out")
    with claim(folder, ["m.npz"], []) as outputs:
        outputs.checkpoints("scope").save("pass", 7)
    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        answering(patch, s3, code, lambda method, _: failing in ("every request", method))
        with claim(folder, ["m.npz"], [], whole=True) as outputs:
            with replacing(outputs.file("m.npz")) as file:
                file.write(b"model")
            outputs.commit()
    assert is_outage(raised.value)
    with claim(folder, ["m.npz"], []) as outputs:
        assert outputs.checkpoints("scope").load("pass") == 7


def test_a_bucket_that_is_absent_or_read_only_is_bad_input(s3, monkeypatch):
    refused = pytest.raises(InputError, match="cannot be written")
    with refused, claim(Location.of("s3://absent/out"), ["m.npz"], [], whole=True):
        pass
    answering(monkeypatch, s3, "AccessDenied", lambda method, _: method == "put_object")
    with refused, claim(Location.of("s3://bucket/out"), ["m.npz"], []):
        pass


def test_a_store_without_conditional_writes_works_with_a_warning(s3, monkeypatch, caplog):
    conditional._warn_once.cache_clear()
    answering(monkeypatch, s3, "NotImplemented", lambda _, request: "IfNoneMatch" in request)
    with claim(Location.of("s3://bucket/out"), ["m.npz"], []) as outputs:
        outputs.lease.confirm()
    assert "no conditional writes" in caplog.text
