#!/usr/bin/env bash
# Installs the committed tree on free-threaded Python, which micromamba fetches from conda-forge.
# It leaves out the requirements, since torch's wheel for that Python takes gigabytes.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
micromamba create --quiet --yes --prefix "$work/env" --channel conda-forge python-freethreading=3.13 pip
env/bin/python -m pip install --quiet --no-deps ./clone
env/bin/python -c "
from importlib.metadata import distribution
assert 'Tag: py3-none-any' in distribution('gradrail').read_text('WHEEL')"
