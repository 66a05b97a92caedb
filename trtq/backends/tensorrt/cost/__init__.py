"""An estimate of what a step costs: time, bytes moved, FLOPs and launches. It is no measurement.

docs/performance.md has the method.
"""
