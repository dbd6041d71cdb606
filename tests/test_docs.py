"""The examples in the documentation run, each page's in order and in a folder of its own."""

import re
import shlex
from pathlib import Path

import matplotlib
import pytest

from streampca.jobs.settings import FIELDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    found = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [
        (kind, code) for kind, code in found if kind == "python" or code.startswith("streampca")
    ]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.stem)
def test_the_examples_run(cli, page):
    matplotlib.use("agg")
    names = {}
    for kind, code in examples(page):
        if kind == "python":
            exec(compile(code, page, "exec"), names)
        else:
            for line in filter(None, code.splitlines()):
                cli(*shlex.split(line, comments=True)[1:])


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                assert (
                    f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()
                )


def test_every_option_is_documented():
    text = "".join(
        (ROOT / "docs" / name).read_text() for name in ("estimator.md", "command-line.md")
    )
    assert [
        n for n in FIELDS if f"`{n}`" not in text and f"--{n.replace('_', '-')}" not in text
    ] == []
