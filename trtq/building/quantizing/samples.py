"""The samples of a file of text, to calibrate or to evaluate on."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from trtq.config import QuantizeSection
from trtq.core.parsing import MAX_JSON_BYTES, json_values, read_text
from trtq.errors import TrtqError
from trtq.runtime.text.chat.messages import plain_messages

CALIBRATION_TEXT = Path(__file__).with_name("calibration.txt")
EVALUATION_TEXT = Path(__file__).with_name("evaluation.txt")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_RECORD = '{"text": "..."}'
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_CHAT = '{"messages": [{"role": "user", "content": "..."}]}'

Sample = str | list[dict[str, Any]]  # text, or a chat's messages


def calibration_samples(section: QuantizeSection) -> list[Sample]:
    return _read(Path(section.calibration or CALIBRATION_TEXT), _paragraphs)


def read_prose(path: Path) -> list[Sample]:
    """Plain text is one sample."""
    return _read(path, lambda text: [text])


def _paragraphs(text: str) -> list[str]:
    """A text without blank lines has a paragraph on each line."""
    paragraphs = re.split(r"\n[^\S\n]*\n", text.strip())
    return paragraphs if len(paragraphs) > 1 else text.split("\n")


def _read(path: Path, split: Callable[[str], Iterable[str]]) -> list[Sample]:
    if not path.is_file():
        raise TrtqError(f"{path} is not a file. Give one with plain text or JSON samples.")
    text = read_text(path, MAX_JSON_BYTES)
    if path.suffix.lower() in _JSON_SUFFIXES:
        samples = list(_json_samples(text, path))
    elif path.suffix.lower() in _TABLE_SUFFIXES:
        raise TrtqError(
            f"{path} is a table, and trtq does not know which column holds the text. "
            f"Save that column as .txt, or as .jsonl with lines like {_RECORD}."
        )
    elif _starts_with_a_record(text, path):
        raise TrtqError(
            f"{path} starts with a JSON record, and its name says that it is plain text. "
            f"Rename it to end in .jsonl. To use JSON itself as text, put that in {_RECORD}."
        )
    else:
        samples = list(split(text))
    stripped = (sample.strip() if isinstance(sample, str) else sample for sample in samples)
    samples = [sample for sample in stripped if sample]
    if not samples:
        raise TrtqError(f"{path} is empty. Put text like your prompts in it, one sample a line.")
    return samples


def _json_samples(text: str, path: Path) -> Iterator[Sample]:
    """The text is JSON lines, or of one array."""
    values = list(json_values(text, str(path)))
    if len(values) == 1 and isinstance(values[0][1], list) and not _is_chat(values[0][1]):
        records = [(f"item {number}", item) for number, item in enumerate(values[0][1], 1)]
    else:
        records = [(f"line {line}", value) for line, value in values]
    for place, record in records:
        sample = record
        if isinstance(record, dict):  # a data set's `text` is often its `messages`, rendered
            sample = record.get("messages") or record.get("text")
        if _is_chat(sample):
            try:
                sample = _messages(sample)
            except TrtqError as error:
                raise TrtqError(f"{path}, {place}: {error}") from None
        elif not isinstance(sample, str):
            raise TrtqError(
                f"{path}, {place}: each sample must be a string, or like {_RECORD} or {_CHAT}."
            )
        if _SURROGATE.search(json.dumps(sample, ensure_ascii=False)):
            raise TrtqError(
                f"{path}, {place} has half of a surrogate pair. Remove that \\u escape."
            )
        yield sample


def _messages(chat: Any) -> list[dict[str, Any]]:
    """Text under another key than `content` would be dropped without a word."""
    plain = plain_messages(chat)
    for index, message in enumerate(chat):
        if message.keys().isdisjoint(("content", "tool_calls")):
            raise TrtqError(f"messages.{index} has no `content`. Put its text under that key.")
    return plain


def _is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in first


def _starts_with_a_record(text: str, path: Path) -> bool:
    try:
        _, first = next(json_values(text, str(path)), (0, None))
    except TrtqError:
        return False
    record = first[0] if isinstance(first, list) and first else first
    return isinstance(record, dict) and not record.keys().isdisjoint(("text", "messages", "role"))
