"""Quantized Hugging Face checkpoints to TensorRT engines, with each layer's precision audited.

The names in `__all__` are the whole public API. Every submodule is private and may change.
"""

from trtq.api import Model, build, load, plan
from trtq.core.version import __version__ as __version__
from trtq.errors import TrtqError

__all__ = ["Model", "TrtqError", "build", "load", "plan"]
