#!/usr/bin/env bash
# Generate eight words on the CPU from a bundle of smoke_build.sh's tokenizer, and print them.
# smoke_serve.py sends the same request to a server.
set -euo pipefail
text=$(trtq run "${1:-models/tiny}" "w1 w2 w3" --raw --max-tokens 8 --executor reference)
if ! [[ $text =~ ^( w[0-9]+){8}$ ]]; then
  echo "trtq run gave '$text', and not eight words." >&2
  exit 1
fi
echo "$text"
