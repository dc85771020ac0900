"""Keeps transformations that version 0.1.0 pickled loadable. They name modules that have moved."""

import sys

from gradrail import _core
from gradrail._core import runner, transformation

sys.modules["gradrail._base.protocol"] = transformation
sys.modules["gradrail._rules.rule"] = runner
sys.modules["gradrail._rules"] = _core
