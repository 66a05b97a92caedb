"""Deciding each module's precision, once, from a checkpoint and a model's declarations."""
