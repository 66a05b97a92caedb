"""The tensorrt and tensorrt-rtx backends: trtq's own graphs, built by NVIDIA's builder."""
