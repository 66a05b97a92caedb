#!/usr/bin/env bash
# Do the job of one extra, or of `none`, in an empty working folder, with the trtq and python on PATH.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
export TRTQ_CACHE="$PWD/cache"

plan_and_inspect() {
  trtq --help > /dev/null
  trtq doctor
  trtq plan tiny --html plan.html
  trtq inspect models/tiny
  HF_HOME="$PWD/hub" trtq plan HuggingFaceTB/SmolLM2-135M-Instruct
}

generate() {
  trtq verify models/tiny
  bash "$scripts/smoke_run.sh"
}

serve() {
  local text
  text=$(bash "$scripts/smoke_run.sh")
  python "$scripts/smoke_serve.py" tiny "$text" \
    trtq serve models/tiny --executor reference --port '{port}'
}

compile_plugins() {
  trtq build build.yaml --until compile \
    --set output=models/h100 --set target.gpu=h100 --set target.backend=tensorrt
  find models/h100 -name '*.cubin' | grep -c .
}

quantize() {
  mkdir plain-configs
  sed 's/"quantization_config".*/"dtype": "bfloat16", "eos_token_id": null}/' configs/config.json \
    > plain-configs/config.json
  python "$scripts/synthetic_checkpoint.py" plain-configs plain --words 256
  for format in fp8 nvfp4; do
    trtq build build.yaml --set model=plain --set "quantize.format=$format" --set "output=models/$format"
    bash "$scripts/smoke_run.sh" "models/$format"
  done
}

export_for_tensorrt_llm() {
  trtq build build.yaml --until lower --set output=models/llm \
    --set target.gpu=h100 --set target.backend=tensorrt-llm --set target.tensor_parallel=2
  find models/llm -name 'rank1.safetensors' | grep -c .
}

# The linters, and a few minutes of the tests that lean most on other packages.
develop() {
  cd "$scripts/.."
  ruff check --no-cache .
  lint-imports --no-cache
  mypy --version
  pytest --quiet -p no:cacheprovider --numprocesses 1 \
    tests/formats/test_number_formats.py tests/graph tests/runtime/test_sampling.py tests/test_config.py
}

bash "$scripts/smoke_build.sh"
case $1 in
  none)
    plan_and_inspect
    compile_plugins
    export_for_tensorrt_llm
    ;;
  run) generate ;;
  serve) serve ;;
  quantize) quantize ;;
  tensorrt) # all that it does without a GPU
    compile_plugins
    bash "$scripts/smoke_run.sh" models/h100
    python -c 'import trtq_plugins.driver'
    ;;
  dev) develop ;;
  *)
    echo "$0 has no job for the extra '$1'." >&2
    exit 2
    ;;
esac
