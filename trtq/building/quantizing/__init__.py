"""The `quantize` stage: choosing formats, calibrating with ModelOpt, and measuring the result."""
