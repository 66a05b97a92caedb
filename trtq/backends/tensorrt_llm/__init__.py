"""The tensorrt-llm backend: a checkpoint that TensorRT-LLM reads correctly, and what runs it."""
