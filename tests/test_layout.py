"""The rules of docs/architecture.md that the import check cannot see."""

import ast
import pkgutil
import tomllib
import typing

import pytest

import trtq
from devtools.helpers import ROOT
from trtq.backends.registry import BACKENDS
from trtq.config import TargetSection


def mentions_in_conditions(source):
    """The backends that a comparison, a `case` or a lookup table names."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        parts = []
        if isinstance(node, ast.Compare | ast.MatchValue):
            parts = list(ast.walk(node))
        elif isinstance(node, ast.Dict):
            parts = node.keys
        elif isinstance(node, ast.Attribute) and node.attr == "tensorrt_llm":
            found.add("tensorrt-llm")
        found |= {part.value for part in parts if isinstance(part, ast.Constant)} & BACKENDS.keys()
    return found


def test_nothing_outside_the_backends_branches_on_the_name_of_one():
    outside = [path for path in ROOT.glob("trtq/**/*.py") if "backends" not in path.parts[-3:]]
    assert len(outside) > 100
    assert [str(path) for path in outside if mentions_in_conditions(path.read_text())] == []


@pytest.mark.parametrize(
    "planted",
    [
        "if target.backend == 'tensorrt': pass",
        "x = backend in ('tensorrt-rtx', 'other')",
        "x = {'tensorrt-llm': 1}[backend]",
        "if manifest.tensorrt_llm: pass",
    ],
)
def test_a_branch_on_a_backend_is_noticed(planted):
    assert mentions_in_conditions(planted)


def test_a_config_can_name_every_backend_and_no_other():
    choices = typing.get_args(TargetSection.model_fields["backend"].annotation)
    assert set(choices) == {"auto", *BACKENDS}


def test_each_folder_is_one_layer_of_the_import_check_and_few_modules_are_loose():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    children = {module.name for module in pkgutil.iter_modules(trtq.__path__)}
    assert sorted(settings["contracts"][0]["layers"]) == sorted(children)
    assert len(list(ROOT.glob("trtq/*.py"))) <= 5


def test_no_folder_has_the_name_of_a_public_function():
    """Importing it would replace that function as an attribute of the package."""
    assert {module.name for module in pkgutil.iter_modules(trtq.__path__)}.isdisjoint(trtq.__all__)
