# Two hosts of eight H100s, each with one pipeline stage. Copy the bundle to both, and on each run
#   TRTQ_RANK_SECRET=... trtq serve BUNDLE --nodes 2 --node-rank R --master HOST:PORT
model: ../checkpoints/mimo-v2.5-pro-nvfp4  # your folder or Hub id
output: ../models/mimo-v2.5-pro-nvfp4-2x8xh100
target: {gpu: h100, tensor_parallel: 8, pipeline_parallel: 2}
layout: {qkv: stacked}  # ModelOpt ran Xiaomi's model code. Leave it out for Xiaomi's own release.
