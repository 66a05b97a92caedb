# An AutoRound NVFP4 export of Qwen/Qwen3.5-4B: 3.7 GB of weights, without the vision tower.
model: ../checkpoints/qwen3.5-4b-nvfp4  # your folder or Hub id
output: ../models/qwen3.5-4b-nvfp4
precision:
  kv_cache: auto  # fp8 halves the cache, at scale 1.0 because the export has no KV scales
