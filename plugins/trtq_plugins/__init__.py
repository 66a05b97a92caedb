"""trtq's GPU kernels, their compiler and their TensorRT plugin. Nothing here is public."""
