# Eight H200s on one host. The engines are built there, with TensorRT 11.2 or later.
model: ../checkpoints/mimo-v2.5-pro-nvfp4  # your folder or Hub id
output: ../models/mimo-v2.5-pro-nvfp4-8xh200
target: {gpu: h200, tensor_parallel: 8}
layout: {qkv: stacked}  # ModelOpt ran Xiaomi's model code. Leave it out for Xiaomi's own release.
