"""Keeps pickles of transformations from version 0.1.0 loadable. They name modules that moved."""

import sys

from gradrail import _core
from gradrail._core import rule

sys.modules["gradrail._rules"] = _core
sys.modules["gradrail._rules.rule"] = rule
