# FP8 with an FP8 KV cache: 122 GB of weights, so it needs a card of 141 GB or more to run. For two
# H100s: target: {gpu: h100, backend: tensorrt-llm, tensor_parallel: 2, expert_parallel: 2}
model: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8
output: ../models/nemotron-3-super-fp8
