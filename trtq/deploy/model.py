"""Each bundle's `1/model.py` imports `TritonPythonModel` from here."""

from trtq.serve.triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
