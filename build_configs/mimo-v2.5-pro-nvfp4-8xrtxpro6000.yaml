# Eight RTX PRO 6000s on one host. The engines build on any machine.
model: ../checkpoints/mimo-v2.5-pro-nvfp4  # your folder or Hub id
output: ../models/mimo-v2.5-pro-nvfp4-8xrtxpro6000
target: {gpu: rtxpro6000, tensor_parallel: 8}
layout: {qkv: stacked}  # ModelOpt ran Xiaomi's model code. Leave it out for Xiaomi's own release.
