#!/usr/bin/env bash
# The dry run of `make gpu` on the committed tree, with nothing installed but torch and Triton, and
# with no package index. Run by `make test-gpu-offline`, with a Python as the argument.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$root" "$work/clone"
cd "$work/clone"

"$1" -m venv "$work/env"
python=$work/env/bin/python
"$python" -m pip install --quiet --no-compile "$(grep ^torch== requirements/core.txt)"
make gpu-wheels PYTHON="$python" \
    GPU_PYTHON="$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')" \
    GPU_ARCH="$(uname -m)"

offline() {
    env -i PATH="$PATH" HOME="$work" PIP_CONFIG_FILE=/dev/null PIP_NO_INDEX=1 \
        GRADRAIL_OPTIMIZATION=1 "$@" make gpu DEVICE=cpu PYTHON="$python"
}

# It must fail with some words, and before any part has started.
stops_at_once() {
    local words=$1
    shift
    if offline "$@" > log 2>&1 || ! grep --quiet "$words" log || [ -e out ]; then
        cat log
        exit 1
    fi
}

stops_at_once "No module named 'triton'"
stops_at_once "C extension is not built" PYTHONPATH="$root/build/triton" CC=no-such-compiler
offline PYTHONPATH="$root/build/triton" > log 2>&1 || { cat log; exit 1; }
grep --with-filename ' passed' out/gpu/*.txt
grep '^| gpt2 | bf16 | .*x' out/gpu/gpu-first.txt
