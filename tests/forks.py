"""Runs programs in processes that start with torch imported, which saves seconds for each."""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo"])  # which every torch optimizer imports
GC_THRESHOLD = 20_000  # importing and tracing make many small objects that live on


def start_module(module, *arguments):
    """As `python -m` would."""
    process = CONTEXT.Process(target=_run_module, args=(module, arguments))
    process.start()
    return process


def _begin(arguments):
    gc.freeze()  # or a collection would walk all that torch holds, and copy its pages
    gc.set_threshold(GC_THRESHOLD)
    sys.argv[1:] = map(str, arguments)


def _run_module(module, arguments):
    _begin(arguments)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def run_script(script, *arguments):
    """Runs it in an empty folder, and returns what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        process = CONTEXT.Process(target=_run_script, args=(script, arguments, folder))
        process.start()
        process.join(600)
        process.kill()
        printed, errors = (Path(folder, name).read_text("utf-8") for name in ("out", "errors"))
    assert process.exitcode == 0, printed + errors
    return printed


def _run_script(script, arguments, folder):
    for number, name in enumerate(["out", "errors"], 1):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), number)
    os.chdir(tempfile.mkdtemp(dir=folder))
    sys.path.insert(0, str(script.parent))
    _begin(arguments)
    runpy.run_path(str(script), run_name="__main__")
