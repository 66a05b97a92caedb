# FP8 with an FP8 KV cache: 33 GB of weights.
model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8
output: ../models/nemotron-3-nano-fp8
