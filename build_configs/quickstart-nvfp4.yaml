# The quickstart model in NVFP4, with an FP8 KV cache. FP4 tensor cores need sm_100 or later.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../models/smollm2-135m-nvfp4
target:
  gpu: sm_120
quantize:
  format: nvfp4
  kv_cache: fp8
