"""Reading the JSON and YAML files that people save and paste."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from trtq.core.findings import Fault, Findings
from trtq.errors import TrtqError
from trtq.util.messages import brief

MAX_JSON_BYTES = 64 * 2**20  # an index of 320,000 tensors takes about 30 MiB
MAX_NESTING = 32
YAML_NULLS = ("", "~", "null", "Null", "NULL")

# A file name, a code fence or a table's rule: what is copied along with the JSON.
_FRAME = re.compile(r"(```|~~~)\w*|[\W_]*[\w./\\-]+\.json[\W_]*|[-:| ]*", re.IGNORECASE)
_VALUE = re.compile(r"\S")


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
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise Fault(
            "file-unreadable",
            f"{path.name} is not UTF-8 or UTF-16 text (byte {error.start}). "
            "If you wrote it, save it as UTF-8.",
        ) from None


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


def json_values(text: str, label: str) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON document or of JSON lines, after the line that it starts on."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    line, counted, end = 1, 0, 0
    while found := _VALUE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise TrtqError(
                f"{label}, line {error.lineno} is not valid JSON: {error.msg}."
            ) from None
        except ValueError as error:
            raise TrtqError(f"{label}, line {line} is not valid JSON: {error}.") from None
        except RecursionError:
            raise TrtqError(f"{label}, line {line} nests too deep.") from None
        yield line, value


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


class _Loader(yaml.SafeLoader):
    """The loader keeps each scalar as it was typed, and refuses a repeated key.

    PyYAML would read `1.10` as 1.1, `04000` as 2048, `1:30` as 90 and `no` as False, and keep the
    last of two equal keys.
    """

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and value not in YAML_NULLS:
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {brief(key.value)} is repeated",
                        problem_mark=key.start_mark,
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _refuse_markup(event: yaml.Event, label: str) -> None:
    """An anchor or a tag would swallow, or convert, text that starts with & or !."""
    anchor, tag = getattr(event, "anchor", None), getattr(event, "tag", None)
    if anchor:
        found = ("*" if isinstance(event, yaml.AliasEvent) else "&") + anchor
    elif tag and tag != _Loader.DEFAULT_SCALAR_TAG:
        found = tag.replace("tag:yaml.org,2002:", "!!")
    else:
        return
    line = f", line {event.start_mark.line + 1}" if event.start_mark else ""
    raise TrtqError(
        f"{label}{line} has {brief(found)}, and trtq takes no YAML alias, anchor or tag. "
        "Write the value out, in quotes if it starts with *, & or !."
    )


def parse_yaml(text: str, label: str) -> Any:
    """Mappings, lists, None and text. The reader's schema says which text is a number."""
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise TrtqError(f"{label} nests deeper than {MAX_NESTING} levels.")
            _refuse_markup(event, label)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ""
        if "'\\t'" in str(error.problem):
            hint = " Indent with spaces, not tabs."
        elif "alias" in str(error.context):
            hint = " Put a glob that starts with * in quotes."
        elif "```" in text:
            hint = " Remove the lines of the Markdown code fence."
        elif "\xa0" in text:
            hint = " It has a no-break space, as pasted text may. Replace that with a plain space."
        raise TrtqError(f"{label}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise TrtqError(f"{label} is not valid YAML: {str(error).splitlines()[0]}.") from None
