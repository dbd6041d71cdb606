import gc
import json
from itertools import groupby
from types import SimpleNamespace

import fsspec
import pytest
from hypothesis import settings

from streampca import cli as command_line
from streampca.engine import partition, plan
from streampca.report import page

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the slow tests")


def pytest_collection_modifyitems(config, items):
    """Of each slow test, keep as many cases as its mark says, spread over all of them."""
    left_out = set()
    for _, cases in groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(cases)
        mark = cases[0].get_closest_marker("slow")
        if mark and not config.getoption("all"):
            count = mark.kwargs["cases"]
            kept = {cases[number * len(cases) // count] for number in range(count)}
            left_out |= set(cases) - kept
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    gc.freeze()  # Each collection would otherwise walk through every library imported.


@pytest.fixture(autouse=True)
def figures_if_marked(request, monkeypatch):
    """Drawing them would take most of the time of any test that writes a page."""
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr(page, "picture", lambda *_: "")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in a scratch folder and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        words = [str(word) for word in arguments]
        status = command_line.run([*words, "--json"] if code in (0, 3) else words)
        out, err = capsys.readouterr()
        assert status == code, err
        return SimpleNamespace(err=err, **(json.loads(out) if out else {}))

    return run


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small data take many blocks and tasks."""
    monkeypatch.setattr(partition, "BLOCK_BYTES", 2**13)


@pytest.fixture
def route(monkeypatch):
    """Keep only the plans that are (or are not) transposed."""

    def choose(transposed):
        def plans(*arguments, **keywords):
            found = plan.plan_fit(*arguments, **keywords)
            return [each for each in found if each.partition.side == transposed]

        monkeypatch.setattr("streampca.fitted.fitting.plan_fit", plans)

    return choose


@pytest.fixture(scope="module")
def cluster():
    from distributed import LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "1500MB"}
    settings["scheduler_kwargs"] = {"dashboard": False}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as started:
        yield started


@pytest.fixture
def s3(monkeypatch):
    import boto3
    from moto.core.base_backend import BackendDict
    from moto.server import ThreadedMotoServer

    BackendDict.reset()  # All servers in a process share their buckets.
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    settings = {
        "ACCESS_KEY_ID": "dummy-id",
        "SECRET_ACCESS_KEY": "dummy-secret",
        "ENDPOINT_URL": endpoint,
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket="bucket")
    yield fsspec.filesystem("s3", use_listings_cache=False)
    server.stop()
