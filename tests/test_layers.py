"""What the import checker of `make lint` cannot see."""

import ast
import re

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "src/gradrail"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def code_of(source):
    """The source without its comments and strings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = ""
    return ast.unparse(tree)


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\b_kernels\b", "_backends/"),
        (
            r"\btorch(\.\w+)*\._[a-zA-Z]|\._(local_tensor|nnz|base\b(?!\.| import))",
            "_base/torch_internals.py",
        ),
        (r"\btorchopt\b", "_core/torchopt_quirks.py"),
    ],
)
def test_each_outside_dependency_has_one_home(pattern, home):
    users = [name for name, source in SOURCES.items() if re.search(pattern, code_of(source))]
    assert users
    assert [name for name in users if not name.startswith(home)] == []


@pytest.mark.parametrize("name", ["adaptive", "entrywise", "global_norm", "guards", "leafwise"])
def test_the_built_in_rules_use_only_the_public_parts_of_leaves(name):
    tree = ast.parse(SOURCES[f"_transforms/{name}.py"])
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert used & {"shrink_to_", "clamp_", "keep_if_"}
    assert not [attribute for attribute in used if attribute.startswith("_")]
