#!/usr/bin/env bash
# Install trtq from a wheel and from a git URL of the last commit, each into a new environment
# outside the checkout with no extras, and build a quantized checkpoint there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

for source in wheel git; do
  "${PYTHON:-python3}" -m venv "$source"
  if [ "$source" = wheel ]; then
    wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
    wheel/bin/pip install --quiet dist/trtq-*.whl
  else
    git/bin/pip install --quiet "git+file://$root"
  fi
  "$source/bin/python" -c 'import importlib.util as u; assert not u.find_spec("torch")'
  (mkdir "$source-build" && cd "$source-build" &&
    PATH="$work/$source/bin:$PATH" bash "$root/scripts/smoke_build.sh")
done
