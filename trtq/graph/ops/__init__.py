"""The operations that layers are made of, each with its portable body."""
