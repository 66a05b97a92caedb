"""A chat reply's text, split into reasoning, content and tool calls while it arrives."""

import functools
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from trtq.serve.openai.argument_types import typed
from trtq.serve.openai.calls import read_calls
from trtq.serve.openai.regions import UNTAGGED, Regions, Span
from trtq.serve.protocol import Json, Thinking
from trtq.serve.syntax import Syntax

# How a reply that is only calls goes on after its first character, if it is one that was cut off.
_CUT_OFF = {"bare": r'\s*"name"', "python": r"\s*[\w.]+\("}


class ReplyPart(NamedTuple):
    field: Literal["reasoning", "content", "call"]
    value: Any


class ReplyParser:
    """If the syntax has no `style`, all that follows the reasoning is content."""

    def __init__(
        self, thinking: Thinking, syntax: Syntax, tools: list[Json], is_constrained: bool
    ) -> None:
        if is_constrained and syntax.style and not syntax.native:
            syntax = syntax._replace(style="json" if syntax.is_tagged else "bare")
        self._syntax, self._tools, self._is_constrained = syntax, tools, is_constrained
        self._regions = Regions(thinking, syntax, is_constrained)
        self._call: list[str] = []
        self._follows_call = False

    @functools.cached_property
    def _typed(self) -> dict[str, Json]:
        return {tool["function"]["name"]: typed(tool) for tool in self._tools}

    def feed(self, text: str, finish: str | None = None) -> list[ReplyPart]:
        parts = [part for span in self._regions.feed(text) for part in self._parts(span, None)]
        if finish:
            parts += self._parts(self._regions.finish(), finish)
        return parts

    def _parts(self, span: Span, finish: str | None) -> Iterator[ReplyPart]:
        """With `finish`, the span is one that only the reply's end brought about."""
        region, text, ends = span
        if region == "call":
            self._call.append(text)
            if ends:
                body, self._call = "".join(self._call), []
                yield from self._closed(body, finish)
            return
        is_header = region == "content" and self._syntax.answer and finish == "length"
        if not is_header and (text := text.lstrip() if self._follows_call else text):
            self._follows_call = False
            yield ReplyPart("reasoning" if region == "reasoning" else "content", text)

    def _closed(self, body: str, finish: str | None) -> Iterator[ReplyPart]:
        """A call that cannot be read is content. One that max_tokens cut off is dropped."""
        syntax, style = self._syntax, self._syntax.style
        assert style is not None
        start, known = UNTAGGED.get(style, ""), self._typed
        calls = read_calls(style, start + body, known, keeps_ids=not self._is_constrained)
        # Nothing but its closing tag shows that a call of GLM's has all its arguments.
        if (finish and style == "arg_key") or (start and any(c.name not in known for c in calls)):
            calls = []
        if calls:
            self._follows_call = True
            yield from (ReplyPart("call", call) for call in calls)
        elif not (finish == "length" and re.match(_CUT_OFF.get(style, ""), body)):
            yield ReplyPart(
                "content", (start or syntax.call) + body + ("" if finish else syntax.end_call)
            )
