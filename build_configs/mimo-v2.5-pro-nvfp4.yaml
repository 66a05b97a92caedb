# A ModelOpt NVFP4 export of XiaomiMiMo/MiMo-V2.5-Pro with an FP8 KV cache: 605 GB of weights.
# It builds, but no single card can hold it. The files beside this one split it.
model: ../checkpoints/mimo-v2.5-pro-nvfp4  # your folder or Hub id
output: ../models/mimo-v2.5-pro-nvfp4
layout: {qkv: stacked}  # ModelOpt ran Xiaomi's model code. Leave it out for Xiaomi's own release.
