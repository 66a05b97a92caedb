"""Serving a bundle over the network."""
