#!/usr/bin/env bash
# Builds the sdist, and the wheel from it; installs that outside the checkout, with none of the
# development dependencies; and runs the demo with an empty home folder.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD uv=$PWD/.venv/bin/uv
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# From a copy, since setuptools would add whatever an earlier build in the checkout listed.
mkdir "$scratch/source" "$scratch/home"
tar -c --exclude='*.egg-info' --exclude='*.so' --exclude=__pycache__ \
  engine operator pyproject.toml setup.py MANIFEST.in README.md LICENSE | tar -x -C "$scratch/source"
cd "$scratch"
"$uv" build --quiet --python "$root/.venv/bin/python" --no-build-isolation --out-dir dist source
"$uv" venv --quiet --python "$root/.venv/bin/python" venv
"$uv" pip install --quiet --python venv --constraint "$root/requirements.txt" dist/*.whl

(cd source && find engine operator -type f ! -path '*.egg-info/*' ! -name '*.pyx') |
  while read -r file; do
    installed=$(echo venv/lib/python*/site-packages)/${file#*/}
    [ -f "$installed" ] || { echo "the wheel lacks $file" >&2; exit 1; }
  done
rm -r source

cd home
env -i HOME="$PWD" LANG=C.UTF-8 ../venv/bin/lakestream demo
