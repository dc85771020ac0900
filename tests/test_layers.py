"""What the import checker of `make lint` cannot see."""

import ast
import collections
import functools
import re

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "src/gradrail"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
NAMED_TUPLES = "_replace", "_fields", "_make"


@functools.cache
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
        (r"\b_kernels\b", "_targets/"),
        (
            r"\btorch(\.\w+)*\._[a-zA-Z]|\._(local_tensor|nnz|base\b(?!\.| import))",
            "_base/torch_internals.py",
        ),
        (r"\b(currentframe|_getframe|f_locals)\b", "_torch/callers.py"),
        (r"\btorchopt\b", "_rule/torchopt_quirks.py"),
    ],
)
def test_each_outside_dependency_has_one_home(pattern, home):
    users = [name for name, source in SOURCES.items() if re.search(pattern, code_of(source))]
    assert users
    assert [name for name in users if not name.startswith(home)] == []


def layer_of(name):
    return name.split("/")[0]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(source):
    """The attributes and the functions that a module defines."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", getattr(node, "id", None))


def foreign_privates(sources):
    """Each use of a private name that only another layer defines."""
    homes = collections.defaultdict(set)
    for name, source in sources.items():
        for defined in defined_in(source):
            homes[defined].add(layer_of(name))
    for name, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                is_its_own = ast.unparse(node.value) in ("self", "cls", "super()")
                others = homes[node.attr] - {layer_of(name)}
                is_written = isinstance(node.ctx, ast.Store)
                is_foreign = is_written or layer_of(name) not in homes[node.attr]
                if others and is_foreign and not is_its_own and node.attr not in NAMED_TUPLES:
                    yield f"{name}: {ast.unparse(node)}"
            elif isinstance(node, ast.ImportFrom) and node.module.count("."):
                is_foreign = node.module.split(".")[1] != layer_of(name)
                names = [x.name for x in node.names if is_foreign and is_private(x.name)]
                yield from (f"{name}: {x}" for x in names if node.module.startswith("gradrail"))


def test_no_module_uses_the_private_names_of_another_layer():
    # The private names that this one uses are torch's.
    ours = {name: x for name, x in SOURCES.items() if name != "_base/torch_internals.py"}
    assert list(foreign_privates(ours)) == []


def test_such_a_use_is_noticed():
    sources = {
        "low/a.py": "class A:\n    def __init__(self): self._x = 1",
        "low/b.py": "a._x",
        "high/c.py": "from gradrail.low.a import _f\na._x\nself._x",
    }
    assert list(foreign_privates(sources)) == ["high/c.py: _f", "high/c.py: a._x"]
