"""The one error that users are meant to see."""

import importlib.util


class TrtqError(Exception):
    """A fault in the input or the build. The message names the cause and the remedy."""


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]' in trtq's source folder"


def require(purpose: str, extra: str, *modules: str) -> None:
    """Fail unless the modules of an optional extra are installed. Imports none of them."""
    missing = [module for module in modules if not installed(module)]
    if missing:
        raise TrtqError(f"{purpose} needs {', '.join(missing)}. Run {install_command(extra)}.")
