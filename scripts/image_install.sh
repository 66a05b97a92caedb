#!/usr/bin/env bash
# The Dockerfile's install step: trtq and its tested versions, into a new environment in /opt/venv.
# It reads the build arguments EXTRAS, BACKEND and PIP_OPTIONS, and passes its own arguments to pip.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
backend=${BACKEND:-}
constraints=$(mktemp)
trap 'rm -f "$constraints"' EXIT

# An engine loads only under the version that built it, so BACKEND wins over that library's pins.
case $backend in
  "") unpinned='^$' needed=tensorrt ;;
  tensorrt-rtx==?*) unpinned='^tensorrt-rtx[-=]' needed=run ;;
  tensorrt==?*) unpinned='^tensorrt(==|-cu)' needed=tensorrt ;;
  *)
    echo "BACKEND is '$backend'. Give tensorrt-rtx==VERSION or tensorrt==VERSION," \
      "as 'trtq inspect BUNDLE' prints it." >&2
    exit 2
    ;;
esac
grep -Ev "$unpinned" "$root/constraints.txt" > "$constraints"

# The base's pip does the work, since NVIDIA's base may lack ensurepip. It adds a pip for later use.
python3 -m venv --without-pip /opt/venv
extras="[${EXTRAS:-$needed}]"
read -ra options <<< "${PIP_OPTIONS:-}"
python3 -m pip --python /opt/venv/bin/python install --no-cache-dir "${options[@]}" \
  --constraint "$constraints" pip ${backend:+"$backend"} "$@" "$root${extras/\[none\]/}"
