# A ModelOpt FP8 export of zai-org/GLM-4.7-Flash: 32 GB of weights.
model: ../checkpoints/glm-4.7-flash-fp8  # your folder or Hub id
output: ../models/glm-4.7-flash-fp8
precision:
  kv_cache: auto  # fp8 halves the cache, at scale 1.0 because the export has no KV scales
