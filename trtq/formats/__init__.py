"""The quantized formats that trtq builds. Each is one module here, which defines `FORMAT`."""

import importlib
import pkgutil

from trtq.core.dtypes import UNQUANTIZED
from trtq.formats.interface import Format

_MODULES = (importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
FORMATS: dict[str, Format] = {m.FORMAT.name: m.FORMAT for m in _MODULES if hasattr(m, "FORMAT")}


def is_buildable(name: str) -> bool:
    return name in FORMATS or name in UNQUANTIZED


def format_with(codes: str, scales: str | None) -> Format | None:
    """By the types of its codes and block scales, which is how a stored graph names a format."""
    if codes in UNQUANTIZED:
        return None
    (found,) = (f for f in FORMATS.values() if f.codes == codes and scales in (f.scales, None))
    return found
