"""A chat reply's text, split into reasoning, content and tool calls while it arrives.

transformers' parser finds the regions.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from trtq.serve.openai.argument_types import typed
from trtq.serve.openai.calls import NO_ANCHOR, read_calls
from trtq.serve.protocol import Json, Thinking
from trtq.serve.syntax import Syntax

# How a reply that is only calls begins, and how it goes on if it is one that was cut off.
_UNTAGGED = {"bare": ("{", r'\s*"name"'), "python": ("[", r"\s*[\w.]+\(")}
_HEADER, _CHANNEL, _END = r"(?:<\|start\|>assistant)?", r"<\|channel\|>", "<|end|>"


class Part(NamedTuple):
    field: Literal["reasoning", "content", "call"]
    value: Any


def _channels(with_calls: bool) -> Json:
    """gpt-oss writes a series of messages, each with a header."""
    body = r"(?: ?<\|constrain\|>\w+)?<\|message\|>"
    opened = {
        "reasoning": f"{_CHANNEL}analysis{body}",
        "said": f"{_CHANNEL}(?:final|commentary){body}",
        **({"call": rf"(?:{_CHANNEL}\w+)? to=functions\."} if with_calls else {}),
    }
    return {name: {"open_pattern": _HEADER + text, "close": _END} for name, text in opened.items()}


@functools.cache
def _regions(thinking: Thinking, syntax: Syntax, gap: str) -> Any:
    fields: Json = {}
    if thinking != "closed":
        fields["reasoning"] = {
            "open_pattern": rf"\A\s*{re.escape(syntax.think.rstrip())}\s*",
            "close_pattern": rf"\s*{re.escape(syntax.end_think)}\s*",
        }
    if syntax.answer:
        fields = _channels(syntax.style is not None)
    elif syntax.style in _UNTAGGED:  # it has no end, so it is held until the reply is over
        start = r"\G" if thinking == "open" else r"\A"
        fields["call"] = {"open_pattern": rf"{start}\s*{re.escape(_UNTAGGED[syntax.style][0])}"}
    elif syntax.style:
        fields["call"] = {"open_pattern": rf"\s*{re.escape(syntax.call)}{gap}"}
        fields["call"] |= {"close": gap + syntax.end_call} if syntax.end_call else {}
    return load_response_template({**NO_ANCHOR, "fields": {"content": {}} | fields})


class ReplyParser:
    """If the syntax has no `style`, all that follows the reasoning is content."""

    def __init__(
        self, thinking: Thinking, syntax: Syntax, tools: list[Json], is_constrained: bool
    ) -> None:
        if is_constrained and syntax.style and not syntax.native:
            syntax = syntax._replace(style="json" if syntax.is_tagged else "bare")
        self._syntax, self._tools, self._is_constrained = syntax, tools, is_constrained
        # Under a grammar the tags have a line break beside them, which no JSON string can hold.
        regions = _regions(thinking, syntax, "\n" if is_constrained and not syntax.native else "")
        self._parser = ResponseParser(regions, prefix=syntax.think if thinking == "open" else "")
        self._call = ""
        self._follows_call = False

    @functools.cached_property
    def _typed(self) -> list[Json]:
        return [typed(tool) for tool in self._tools]

    def feed(self, text: str, finish: str | None = None) -> list[Part]:
        parts = list(self._parts(self._parser.feed(text), None))
        if finish:
            parts += self._parts(self._parser.finalize()[1], finish)
        return parts

    def _parts(self, events: list[Json], finish: str | None) -> Iterator[Part]:
        """With `finish`, they are the events that only the reply's end brought about."""
        for event in events:
            field, text = event["field"], event.get("text", "")
            if field != "call":
                is_header = field == "content" and self._syntax.answer and finish == "length"
                if not is_header and (text := text.lstrip() if self._follows_call else text):
                    self._follows_call = False
                    yield Part("content" if field == "said" else field, text)
            elif event["type"] != "region_close":
                self._call += text
            else:
                body, self._call = self._call, ""
                yield from self._closed(body, finish)

    def _closed(self, body: str, finish: str | None) -> Iterator[Part]:
        """A call that cannot be read is content. One that max_tokens cut off is dropped."""
        syntax, style = self._syntax, self._syntax.style
        assert style is not None
        start, cut_off = _UNTAGGED.get(style, ("", ""))
        calls = read_calls(style, start + body, self._typed, keeps_ids=not self._is_constrained)
        known = {tool["function"]["name"] for tool in self._tools}
        # Nothing but its closing tag shows that a call of GLM's has all its arguments.
        if (finish and style == "arg_key") or (start and any(c.name not in known for c in calls)):
            calls = []
        if calls:
            self._follows_call = True
            yield from (Part("call", call) for call in calls)
        elif not (finish == "length" and re.match(cut_off, body)):
            yield Part(
                "content", (start or syntax.call) + body + ("" if finish else syntax.end_call)
            )
