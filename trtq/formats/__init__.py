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
    """Find a format by the types of its codes and block scales, as a stored graph names it.

    Only a format that does not fix its block may come without block scales.
    """
    if codes in UNQUANTIZED:
        return None
    found = [
        format_
        for format_ in FORMATS.values()
        if format_.codes == codes and (format_.scales == scales if scales else not format_.block)
    ]
    if len(found) != 1:
        raise TypeError(f"{len(found)} formats have {codes} codes with {scales or 'no'} scales")
    return found[0]
