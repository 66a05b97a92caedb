"""The values that every stage shares: types, GPUs, findings, declarations and the step."""
