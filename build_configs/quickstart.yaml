# A small chat model, quantized to FP8 with an FP8 KV cache. Builds with no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../models/smollm2-135m-fp8
quantize:
  format: fp8
