#!/usr/bin/env bash
# Build the Dockerfile's targets with buildah, and use each. It needs root, buildah and mmdebstrap,
# and no Docker engine or image registry: the base is a Debian 12 that is made here.
#
#   bash scripts/check_images.sh [build] [test] [serve]     default: build and test
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --root "$work/images" --runroot "$work/run" --storage-driver vfs "$@"; }
[ $# -gt 0 ] || set -- build test

mmdebstrap --quiet --variant=minbase --include=python3,python3-venv,python3-pip,libpython3.11,procps \
  bookworm "$work/base.tar"
base=$(buildah from scratch)
buildah add --quiet "$base" "$work/base.tar" /
buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$base"
buildah commit --quiet --rm "$base" localhost/base

# Wheels are fetched out here, so that the image needs none of this machine's certificates.
extras=dev,serve
[ "$*" != build ] || extras=plugins
"${PYTHON:-python3}" -m venv "$work/venv"
"$work/venv/bin/pip" wheel --quiet --wheel-dir "$work/wheels" --constraint "$root/constraints.txt" \
  "${root}[$extras]" hatchling editables
rm "$work"/wheels/trtq-*

for target in "$@"; do
  options=(--build-arg BASE=localhost/base --build-arg TRITON_BASE=localhost/base)
  [ "$target" != serve ] || options+=(--build-arg EXTRAS=serve)
  buildah build --quiet --target "$target" --tag "localhost/$target" "${options[@]}" \
    --build-arg PIP_OPTIONS="--quiet --no-index --find-links /wheels" \
    --volume "$work/wheels:/wheels:ro" "$root"
  container=$(buildah from "localhost/$target")
  [ "$(buildah run "$container" id -u)" != 0 ]
  case $target in
    build) buildah run --volume "$root/scripts:/scripts:ro" "$container" bash /scripts/smoke_build.sh ;;
    test) buildah run "$container" pytest --quiet tests/test_cli.py tests/test_server.py -k "not memory" ;;
    serve) buildah run "$container" trtq doctor | grep -E "^serve +yes" ;;
  esac
  buildah rm "$container" > /dev/null
  buildah rmi "localhost/$target" > /dev/null
  echo "The $target image works."
done
