#!/usr/bin/env bash
# Install each extra alone from the public index, at one end of its ranges, and do its job.
# This is slow, and downloads several builds of torch: about 25 GB in uv's cache for both ends.
#
#   bash scripts/check_extras.sh oldest|newest [EXTRA...]     default: `none`, and every extra
#
# It needs python3.11 to python3.13 on PATH. Each extra's pins and log go to build/extras.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
end=${1:-}
case $end in
  oldest) resolution=lowest-direct python=3.11 ;;
  newest) resolution=highest python=3.13 ;;
  *) sed -n '2,7s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
shift
[ $# -gt 0 ] || set -- none run serve tensorrt quantize dev
uv() { "${UV:-$(type -P uv)}" --quiet --no-config --no-python-downloads "$@"; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$root/build/extras"
uv build --wheel --out-dir "$work/dist" "$root"

# TensorRT's libraries are not on the public index, and do nothing without a GPU.
echo tensorrt-cu13-libs > "$work/left-out.txt"

check() {
  local extra=$1 pins=$2 options=()
  [ "$extra" = none ] || options=(--extra "$extra")
  [ "$extra-$end" != serve-newest ] || python=3.12 # the last with a server
  rm -rf "$work/job" "$pins"
  mkdir "$work/job"
  cd "$work/job"
  uv venv --python "$python" venv
  export VIRTUAL_ENV="$PWD/venv" PATH="$PWD/venv/bin:$PATH"
  python --version
  uv pip compile "$root/pyproject.toml" "${options[@]}" --resolution "$resolution" \
    --excludes "$work/left-out.txt" --no-header --no-annotate --output-file "$pins"
  uv pip install --no-deps --requirement "$pins" "$work"/dist/trtq-*.whl
  bash "$root/scripts/smoke_extra.sh" "$extra"
}

status=0
for extra in "$@"; do
  record=$root/build/extras/$extra-$end
  SECONDS=0
  check "$extra" "$record.txt" > "$record.log" 2>&1 & # in an `if`, bash would ignore its errors
  if wait $!; then
    echo "$extra works at its $end versions ($SECONDS s)."
  else
    cat "$work"/job/cache/logs/*.log >> "$record.log" 2> /dev/null || true
    echo "$extra FAILED at its $end versions: see $record.log"
    status=1
  fi
done
exit $status
