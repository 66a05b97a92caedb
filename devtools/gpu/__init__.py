"""The checks of scripts/gpu_check.py, and what runs them."""
