#!/usr/bin/env bash
# Install trtq from a wheel and from a git URL of the last commit, each into a new environment
# outside the checkout with no extras, and build a quantized checkpoint there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

mkdir configs
cat > configs/config.json <<'JSON'
{"model_type": "llama", "vocab_size": 256, "hidden_size": 128, "intermediate_size": 256,
 "num_hidden_layers": 2, "num_attention_heads": 2,
 "quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "ignore": ["lm_head"]}}
JSON
printf 'model: tiny\ntarget: {gpu: sm_120, backend: tensorrt-rtx}\n' > build.yaml

for source in wheel git; do
  "${PYTHON:-python3}" -m venv "$source"
  if [ "$source" = wheel ]; then
    wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
    wheel/bin/pip install --quiet dist/trtq-*.whl
  else
    git/bin/pip install --quiet "git+file://$root"
  fi
  "$source/bin/python" -c 'import importlib.util as u; assert not u.find_spec("torch")'
  [ -d tiny ] || "$source/bin/python" "$root/scripts/synthetic_checkpoint.py" configs tiny
  TRTQ_CACHE="$work/cache-$source" "$source/bin/trtq" build build.yaml --set "output=bundle-$source"
  test -s "bundle-$source/engines/decode.engine"
  "$source/bin/python" -c "import numpy; print('From $source: built, on numpy', numpy.__version__)"
done
