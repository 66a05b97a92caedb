"""Reading the text files that people save and paste."""

import codecs
import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtq.findings import Fault, Findings

MAX_JSON_BYTES = 64 * 2**20  # an index of 320,000 tensors takes about 30 MiB
MAX_NESTING = 32

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A file name, a code fence or a table's rule: what is copied along with the JSON.
_FRAME = re.compile(r"(```|~~~)\w*|[\W_]*[\w./\\-]+\.json[\W_]*|[-:| ]*", re.IGNORECASE)


def read_text(path: Path, limit: int) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with any line endings."""
    if not path.is_file():
        raise Fault("file-unreadable", f"{path} is not a file.")
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise Fault("file-unreadable", f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise Fault("file-too-large", f"{path.name} is over the limit of {limit // 2**20} MiB.")
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(b"\0", 0, 2), "utf-8-sig")
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), unmarked)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise Fault(
            "file-unreadable", f"{path.name} is not UTF-8 or UTF-16 text (byte {error.start})."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_json(path: Path, findings: Findings | None = None) -> dict[str, Any]:
    """Read a JSON object, also one pasted with a file name, a code fence or table bars."""
    text = read_text(path, MAX_JSON_BYTES)
    pasted = not (text.lstrip().startswith("{") and text.rstrip().endswith("}"))
    too_deep = Fault("file-too-large", f"{path.name} nests deeper than {MAX_NESTING} levels.")
    try:
        document = json.loads(_unframe(text) if pasted else text, object_pairs_hook=_object)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Fault("file-unreadable", f"{path.name} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise Fault("file-unreadable", f"{path.name} must hold a JSON object.")
    if text.count("{") + text.count("[") > MAX_NESTING and _nests_too_deep(document):
        raise too_deep
    if pasted and findings is not None:
        findings.add(
            "file-cleaned",
            f"{path.name} has a file name, code fence or table bars around its JSON; "
            "they were ignored.",
        )
    return document


def _unframe(text: str) -> str:
    """Blank the frame and keep every line, so that a syntax error still has its line number."""
    lines = [line.strip().removeprefix("|").removesuffix("|").strip() for line in text.split("\n")]
    for order in (range(len(lines)), range(len(lines) - 1, -1, -1)):
        for number in order:
            line = lines[number]
            if len(line) > 200 or "{" in line or "}" in line or not _FRAME.fullmatch(line):
                break
            lines[number] = ""
    return "\n".join(lines)


def _object(pairs: list[tuple[str, Any]]) -> Any:
    value = dict(pairs)
    if len(value) < len(pairs):  # json would keep the last without a word
        for key, item in pairs:
            if item is not value[key] and item != value[key]:
                raise ValueError(f"it repeats the key {brief(key)} with another value")
    special = value.get("__float__")  # how transformers 5 writes infinity
    return float(special) if isinstance(special, str) and len(value) == 1 else value


def _nests_too_deep(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if type(child) in (dict, list)
        ]
    return bool(level)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)), None)


def brief(value: object) -> str:
    """A user's value, short enough for a message."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def human_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
