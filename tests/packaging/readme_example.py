"""Runs the README's example on an installed gradrail, and checks which backend it got."""

import re
import sys
from pathlib import Path

import torch

import gradrail

ROOT = Path(__file__).resolve().parents[2]
(expected,) = sys.argv[1:]

assert ROOT / "src" not in Path(gradrail.__file__).parents, "this is the checkout, not an install"
assert Path(gradrail.__file__).with_name("py.typed").exists()
readme = (ROOT / "README.md").read_text(encoding="utf-8")
exec("".join(re.findall(r"```python\n(.*?)```", readme, re.S)))
(choice,) = gradrail.backend_report([torch.ones(1)]).values()
print(choice)
assert choice.startswith(expected)
assert expected == "native" or "install a C compiler" in choice
