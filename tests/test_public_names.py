"""What `help()` shows of each public name, and what the package uses of other libraries."""

import ast
import doctest
import inspect
import warnings
from pathlib import Path

import pytest

import streampca
from streampca import IncrementalPCA, jobs

METHODS = [
    m for name, m in vars(IncrementalPCA).items() if inspect.isfunction(m) and name[0] != "_"
]
NAMES = [getattr(module, name) for module in (streampca, jobs) for name in module.__all__]
PUBLIC = [each for each in NAMES + METHODS if callable(each)]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda each: each.__qualname__)
def test_a_docstring_names_each_parameter_and_has_an_example_that_runs(
    public, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    public = inspect.unwrap(public) if public in METHODS else public
    text = inspect.getdoc(public)
    if inspect.isfunction(public):
        for name in inspect.signature(public).parameters.keys() - {"self"}:
            assert f"\n{name} :" in text or f"\n{name}\n" in text
    names = dict(vars(inspect.getmodule(public)))
    example = doctest.DocTestParser().get_doctest(text, names, public.__name__, None, 0)
    with warnings.catch_warnings():
        failed, tried = doctest.DocTestRunner().run(example)
    assert tried > 0 == failed


def test_a_job_shows_its_real_keywords():
    keywords = inspect.signature(jobs.fit).parameters
    assert {"n_components", "memory", "latitude_weights"} <= keywords.keys()
    assert all(each.kind is not each.VAR_KEYWORD for each in keywords.values())


def test_nothing_private_is_imported_from_another_library():
    for path in Path(streampca.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("zarr", "xarray")):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                assert not any(name.startswith("_") for name in names), path
