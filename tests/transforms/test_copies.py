"""No rule is privileged: a copy of its source, in a user's package, is the same rule."""

import ast
import importlib
import sys

import pytest
import torch

import gradrail
from tests.conformance import subjects
from tests.support import ROOT, assert_same, copy

FORMULAS = sorted((ROOT / "src/gradrail/_transforms").glob("*.py"))
HOME = "gradrail._transforms"
NAMES = [name for name, own in subjects.FACTORIES.items() if own.__module__.startswith(HOME)]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Each factory, from a package of copies."""
    package = tmp_path_factory.mktemp("user") / "copied_rules"
    package.mkdir()
    for path in FORMULAS:
        (package / path.name).write_text(path.read_text().replace(HOME, package.name))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(package.parent)
        modules = {name: subjects.FACTORIES[name].__module__ for name in NAMES}
        yield {
            name: getattr(importlib.import_module(module.replace(HOME, package.name)), name)
            for name, module in modules.items()
        }
    for name in [name for name in sys.modules if name.startswith(package.name)]:
        del sys.modules[name]


@pytest.mark.parametrize("path", FORMULAS, ids=lambda path: path.stem)
def test_the_formulas_import_only_public_names_and_use_no_private_attribute(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {
        f"{getattr(node, 'module', '')}:{alias.name}"
        for node in nodes
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names
    }
    public = {"gradrail:toolkit", *(f"gradrail.toolkit:{x}" for x in gradrail.toolkit.__all__)}
    assert {x for x in imported if "gradrail" in x and not x.startswith(HOME)} <= public
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert not {name for name in attributes if name[0] == "_" and not name.endswith("__")}


def test_all_but_the_combinators_are_formulas():
    others = {x for x, own in subjects.FACTORIES.items() if subjects.is_built_in(own)} - {*NAMES}
    assert others == {
        "accumulate",
        "chain",
        "freeze",
        "lazy",
        "low_precision",
        "masked",
        "partition",
    }


def run(tx, inplace):
    params = subjects.tree(0)
    state = tx.init(params)
    results = []
    for grads in subjects.steps(bad=False)[:4]:
        updates, state = tx.update(grads, state, params, inplace=inplace)
        results.append(copy(updates))
    return results, gradrail.state_dict(state)["state"].keys(), gradrail.metrics(state)


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_gives_the_same_values_and_the_same_plan(copies, name, monkeypatch):
    ours = subjects.build(name)
    monkeypatch.setitem(subjects.FACTORIES, name, copies[name])
    theirs = subjects.build(name)
    assert copies[name] is not getattr(gradrail, name)
    assert gradrail.backend_report(subjects.tree(0), theirs) == gradrail.backend_report(
        subjects.tree(0), ours
    )
    for inplace in (True, False):
        found, expected = run(theirs, inplace), run(ours, inplace)
        assert found[1] == expected[1]
        assert_same(found[::2], expected[::2])


def test_a_copy_of_zero_nonfinite_is_fused(copies):
    tx = gradrail.chain(copies["zero_nonfinite"](), gradrail.sgd(1.0))
    assert gradrail.backend_report([torch.ones(2)], tx)["fusion"].startswith("fused: zero_nonf")
