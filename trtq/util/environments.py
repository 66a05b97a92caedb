"""What is installed in the Python environment of a script on PATH, which need not be trtq's."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from trtq.util.processes import supervised

_PATIENCE = 60  # seconds, for a cold start on a network file system
_MARK = "@trtq-version "  # an environment's start-up hooks may print too
_QUESTION = (
    "import importlib.metadata, sys; "
    f"print('\\n{_MARK}' + ''.join([d.version for d in "
    "importlib.metadata.distributions(name=sys.argv[1])][:1]))"
)
# Where a Python's path is too long for a shebang or has a space, pip and uv start it through sh.
_TRAMPOLINE = re.compile(r"""'''exec' (.+) "\$0" "\$@\"""")
_PYTHON = re.compile(r"(^|[/\s])python[\d.]*t?(\s|$)")


def find_script(name: str) -> Path | None:
    found = shutil.which(name)
    return Path(found).absolute() if found else None


def script_environment() -> dict[str, str]:
    """Leave out the variables that would put trtq's packages in front of a script's own."""
    return {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}


def _interpreter(script: Path) -> list[str] | None:
    """The command that starts a script's Python as the script itself would."""
    with script.open("rb") as file:
        first, second = (os.fsdecode(file.readline(8192)).strip() for _ in range(2))
    if not first.startswith("#!"):
        return None
    command = first[2:].split(maxsplit=1)  # the kernel passes the rest as one argument
    if trampoline := _TRAMPOLINE.match(second):
        return [*command, "-c", f'exec {trampoline[1]} "$@"', str(script)]
    return command if _PYTHON.search(first[2:]) else None


def version_beside(script: Path, distribution: str) -> str | None:
    """Read the version from the package's metadata, without importing the package.

    It is empty if the script's Python lacks the package, and None if no Python can be asked.
    """
    try:
        if not (interpreter := _interpreter(script)):
            return None
        command = [*interpreter, "-c", _QUESTION, distribution]
        # Its folder is then first on sys.path, as it is for the script.
        with supervised(command, cwd=script.parent, env=script_environment()) as process:
            answer = process.communicate(timeout=_PATIENCE)[0]
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    found = re.search(rf"^{_MARK}(.*)$", answer, re.MULTILINE)
    return found[1] if found else None
