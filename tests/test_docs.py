"""Runs the Python blocks of the README and the docs, page by page, and checks the shell ones."""

import re

import pytest

import gradrail
from tests.forks import run_script
from tests.support import ROOT, blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "python" in dict(blocks(page))], ids=lambda page: page.name
)
def test_the_python_blocks_run(page, tmp_path):
    program = "\n".join(code for language, code in blocks(page) if language == "python")
    (tmp_path / "page.py").write_text(f"{program}\nprint('finished')", encoding="utf-8")
    assert run_script(tmp_path / "page.py").endswith("finished\n")


def test_every_other_block_is_a_command_that_ci_runs():
    lines = re.findall(r"^make (.*)", (ROOT / ".ci/run").read_text(), re.M)
    commands = {f"make {target}" for line in lines for target in line.split()}
    commands.add("pip install .")  # as tests/packaging/free_threaded.sh does
    for page in PAGES:
        for language, code in blocks(page):
            assert language in ("python", "sh")
            for line in code.splitlines() if language == "sh" else ():
                assert line.split("#")[0].strip() in commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_table_is_empty(page):
    assert not re.search(r"^\|---.*\n(?!\|)", page.read_text(encoding="utf-8"), re.M)


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    listed = re.findall(r"^::: gradrail\.(\w+)$", text, re.M)
    assert sorted(listed) == sorted(gradrail.__all__)
    classes = re.findall(r"gradrail\.optim\n.*\n.*members: \[([^]]*)", text)[0]
    assert sorted(re.findall(r"\w+", classes)) == sorted(gradrail.optim.__all__)
