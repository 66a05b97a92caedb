"""The KV cache and recurrent state: who has which page, the tensors, and their sizes."""
