import json
from types import SimpleNamespace

import pytest
from hypothesis import settings

from streampca import cli as command_line
from streampca.engine import division, plan
from streampca.jobs import learning

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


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
    monkeypatch.setattr(division, "BLOCK_BYTES", 2**13)


@pytest.fixture
def route(monkeypatch):
    """Keep only the plans that are (or are not) transposed."""

    def choose(transposed):
        def plans(*arguments, **keywords):
            found = plan.plan_fit(*arguments, **keywords)
            return [each for each in found if each.division.side == transposed]

        monkeypatch.setattr(learning, "plan_fit", plans)

    return choose
