"""Checking that a bundle is whole, and computes what it should."""
