#!/bin/sh
# Runs the slow tests of each family on every family, where `make test` takes a few of them.
# That includes several values and null for every key of config.json, against transformers.
#
#     scripts/family_check.sh [NAME,NAME [PYTEST ARGUMENTS]]
#
# A name is a `model_type`, or one of devtools/families.py. All of them take about an hour.
set -eu
cd "$(dirname "$0")/.."
export TRTQ_FAMILIES="${1:-all}" TRTQ_SWEEP="${TRTQ_SWEEP:-all}"
[ $# -eq 0 ] || shift
exec python -m pytest --quiet -m each_family "$@"
