"""What computes one step: the engines on a GPU, or the same graphs on the CPU."""
