"""Finding a reply's reasoning, content and calls by their markers, while it arrives.

Each character is read a bounded number of times, since this runs on the server's event loop.
So no marker has a part of unbounded length, and the whitespace around one is handled apart from it.
"""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import regex

from trtq.serve.protocol import Thinking
from trtq.serve.syntax import Syntax

# "start" and "answer" last until the first character that is not whitespace: of the reply, and of
# what follows its reasoning. "said" is the content in one of gpt-oss's messages.
Region = Literal["start", "answer", "reasoning", "content", "said", "call"]
UNTAGGED = {"bare": "{", "python": "["}  # how a reply that is only calls begins
_LEADS = ("start", "answer")


class Span(NamedTuple):
    region: Region
    text: str
    ends: bool = False  # its region


class _Exits(NamedTuple):
    """The markers that end a region. Each is a group, with the name of the region that follows."""

    pattern: regex.Pattern[str]
    trims: bool  # the whitespace before a marker


def _exits(trims: bool = False, **markers: str) -> _Exits:
    groups = [f"(?P<{region}>{marker})" for region, marker in markers.items() if marker]
    return _Exits(regex.compile("|".join(groups) or "(?!)"), trims)


def _channels(with_calls: bool, is_constrained: bool) -> dict[Region, _Exits]:
    """gpt-oss writes a series of messages, each with a header."""
    header, channel = r"(?:<\|start\|>assistant)?", r"<\|channel\|>"
    body = r"(?: ?<\|constrain\|>\w{1,64})?<\|message\|>"
    end = _exits(content=r"<\|end\|>")
    last = _exits() if is_constrained else end  # a grammar's JSON may quote the marker
    content = _exits(
        reasoning=f"{header}{channel}analysis{body}",
        said=f"{header}{channel}(?:final|commentary){body}",
        call=rf"{header}(?:{channel}\w{{1,64}})? to=functions\." if with_calls else "",
    )
    return {"content": content, "reasoning": end, "said": last, "call": last}


@functools.cache
def _all_exits(syntax: Syntax, is_constrained: bool) -> dict[Region, _Exits]:
    if syntax.answer:
        return _channels(syntax.style is not None, is_constrained)
    # Under a grammar the tags have a line break beside them, which no JSON string can hold.
    gap = "\n" if is_constrained and not syntax.native else ""
    is_tagged = syntax.style is not None and syntax.is_tagged
    untagged = regex.escape(UNTAGGED.get(syntax.style or "", ""))
    end_call = regex.escape(gap + syntax.end_call) if is_tagged and syntax.end_call else ""
    return {
        "start": _exits(True, reasoning=regex.escape(syntax.think.rstrip()), call=untagged),
        "reasoning": _exits(True, answer=regex.escape(syntax.end_think)),
        "answer": _exits(True, call=untagged),
        "content": _exits(True, call=regex.escape(syntax.call + gap)) if is_tagged else _exits(),
        "call": _exits(content=end_call),
    }


class Regions:
    def __init__(self, thinking: Thinking, syntax: Syntax, is_constrained: bool) -> None:
        self._exits = _all_exits(syntax, is_constrained)
        first: dict[Thinking, Region] = {"may": "start", "open": "reasoning", "closed": "answer"}
        self._has_headers = bool(syntax.answer)
        self._region: Region = "content" if self._has_headers else first[thinking]
        self._drops_spaces = self._region == "reasoning"  # until some other character comes
        self._spaces: list[str] = []  # they are dropped if a marker follows
        self._held = ""  # what may be the start of a marker

    def feed(self, text: str) -> Iterator[Span]:
        text, self._held, place = self._held + text, "", 0
        while place < len(text):
            pattern, trims = self._exits[self._region]
            if self._region in _LEADS:
                start = len(text) - len(text[place:].lstrip())
                found = pattern.match(text, start, partial=True)
                if not found and start < len(text):
                    self._region = "content"
                    continue
            else:
                found = pattern.search(text, place, partial=True)
            end = found.start() if found else len(text)
            yield from self._text(text[place:end], trims)
            if not found or found.partial:
                self._held = text[end:]
                return
            yield Span(self._region, "", ends=True)
            following: Region = found.lastgroup  # type: ignore[assignment]
            self._drops_spaces = following in ("reasoning", "answer") and not self._has_headers
            self._region, self._spaces, place = following, [], found.end()

    def finish(self) -> Span:
        """Give up the text that was held back for a marker that never came."""
        region = "content" if self._region in _LEADS else self._region
        return Span(region, "".join(self._spaces) + self._held, ends=True)

    def _text(self, text: str, trims: bool) -> Iterator[Span]:
        if self._drops_spaces:
            text = text.lstrip()
            self._drops_spaces = not text
        if kept := text.rstrip() if trims else text:
            yield Span(self._region, "".join(self._spaces) + kept)
            self._spaces = []
        if len(kept) < len(text):
            self._spaces.append(text[len(kept) :])
