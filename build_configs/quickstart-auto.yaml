# The quickstart model at 6 bits a weight: a search gives each module NVFP4, FP8 or neither.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../models/smollm2-135m-auto
target:
  gpu: sm_120
quantize:
  format: auto
  bits: 6
