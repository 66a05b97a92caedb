"""The optional extras: whether one is installed, and how to install it."""

import importlib.metadata
import importlib.util

from packaging.version import InvalidVersion, Version

from trtq.errors import TrtqError


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]' in trtq's source folder"


def require(purpose: str, extra: str, *modules: str) -> None:
    """Fail unless the modules of an optional extra are installed. It imports none of them."""
    missing = [module for module in modules if not installed(module)]
    if missing:
        raise TrtqError(f"{purpose} needs {', '.join(missing)}. Run {install_command(extra)}.")


def why_missing(extra: str, *modules: str) -> str | None:
    """Say what to run, if any of these modules of an extra is not installed."""
    return None if all(map(installed, modules)) else f"run {install_command(extra)}"


def parse_version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def versions(*distributions: str) -> str:
    return ", ".join(f"{name} {_version(name)}" for name in distributions)


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
