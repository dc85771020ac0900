#!/usr/bin/env bash
# Installs the committed tree in each supported way, and runs the README's example on it.
# Run by `make test-packages`, with a Python as the argument.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

make --directory "$root" dist DIST="$work/dist"
git clone --quiet "$root" clone
"$python" -m venv env

# The first install brings the requirements, and the others replace gradrail alone.
check() {
    local backend=$1
    shift
    echo "== pip install $*"
    # The constraint only keeps torch at the pinned build. gradrail's metadata asks for the rest.
    "$work/env/bin/pip" install --quiet --no-cache-dir --no-compile \
        --constraint "$root/requirements/core.txt" "$@"
    (cd "$work" && env/bin/python "$root/tests/packaging/readme_example.py" "$backend")
    "$work/env/bin/pip" uninstall --quiet --yes gradrail
}

check native "$work"/dist/gradrail-*-cp310-abi3-manylinux*.whl
check native "git+file://$work/clone"
CC=no-such-compiler check foreach "$work"/dist/gradrail-*.tar.gz
