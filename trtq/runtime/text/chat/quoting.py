"""Telling the control tokens that a chat template writes from those that a client's text spells.

A chat is rendered twice: as it is, and with a random mark before each of the client's characters
that could begin or end a control token. Searching the client's strings for whole tokens would miss
those that the template makes, by joining two strings, cutting one, or putting one in brackets.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

# In a rendered chat, it stands before a control token that is only text. Valid text cannot hold it.
QUOTE = "\udfff"
_TAG = re.compile(r"[^\w\s].*[^\W\d].*[^\w\s]")
_ROLE_TAG = re.compile(r"[^\w\s]+(system|user|assistant|tool)[^\w\s]+", re.I)  # <|{{ role }}|>
_PUNCTUATION = re.compile(r"[^\w\s]")
# The tags of reasoning and calls open no turn. A reply that is sent back has them, and a system
# prompt may teach them.
_REPLY_TAG = re.compile(
    r"think|tool.?call|arg_(key|value)|^</?tool_response>|^<\|?channel\|?>$", re.I
)
_MAY_HAVE_REPLY_TAGS = ("content", "reasoning", "reasoning_content", "thinking")
Messages = list[dict[str, Any]]


def is_written_by(template: str, token: str) -> bool:
    """DeepSeek's turns and Qwen's tool results have tags that are not marked as special."""
    return bool(_ROLE_TAG.fullmatch(token) or (token in template and _TAG.fullmatch(token)))


def any_of(words: Iterable[str]) -> str:
    """The pattern matches the longest of the words. It groups them, as there may be thousands."""
    groups = []
    for start, group in itertools.groupby(sorted(words, reverse=True), lambda word: word[:2]):
        groups.append(f"{re.escape(start)}(?:{'|'.join(re.escape(word[2:]) for word in group)})")
    return "|".join(groups) or "(?!)"


class Quoter:
    """Only one thread may use it at a time."""

    def __init__(self, template: str, tokens: tuple[str, ...]) -> None:
        self._token = re.compile(any_of(tokens))
        ends = {token[place] for token in tokens for place in (0, -1)}
        ends = set(filter(_PUNCTUATION.match, ends))
        marked = any_of(ends | {token for token in tokens if token[0] not in ends})
        kept = any_of({*filter(_REPLY_TAG.search, tokens), "<think>", "</think>"})
        self._in_text = re.compile(f"((?!))|{marked}")
        self._in_reply = re.compile(f"({kept})|{marked}")
        insides = {part for t in tokens for part in (t[1:-1], re.sub(r"^\W+|\W+$", "", t))}
        self._insides = insides - {"", *re.findall(r"\w+", template)}

    def render(self, render: Callable[[Messages, Any], str], messages: Messages, given: Any) -> str:
        """The result is `render`'s, unless the client's text would be a control token there."""
        plain = render(messages, given)
        # No filter changes digits, and with one 1 it cannot overlap itself. It is new each time,
        # since a template's error may show it.
        self._mark = "1" + "".join(secrets.choice("23456789") for _ in range(19))
        marked = [self._message(each) for each in messages], self._marked(given, self._in_text)
        if marked == (messages, given):
            return plain
        pieces = render(*marked).split(self._mark)
        text, clients = "".join(pieces), set(itertools.accumulate(map(len, pieces[:-1])))
        own = []

        def quoted(found: re.Match[str]) -> str:
            if not clients.isdisjoint(range(*found.span())):
                return QUOTE + found[0]
            own.append(found[0])
            return found[0]

        text = self._token.sub(quoted, text)
        return plain if own == self._token.findall(plain) else text

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        marked = self._marked(message, self._in_text)
        if message["role"] in self._insides:  # as in a template that writes <|{{ role }}|>
            marked["role"] = message["role"]
        if message["role"] in ("system", "assistant"):
            for key in message.keys() & _MAY_HAVE_REPLY_TAGS:
                marked[key] = self._marked(message[key], self._in_reply)
        return marked

    def _marked(self, value: Any, where: re.Pattern[str]) -> Any:
        if isinstance(value, dict):
            return {self._marked(k, where): self._marked(v, where) for k, v in value.items()}
        if isinstance(value, list):
            return [self._marked(each, where) for each in value]
        if not isinstance(value, str):
            return value
        if value.strip() in self._insides:
            return value.replace(value.strip(), self._mark + value.strip())
        return where.sub(lambda found: found[1] or self._mark + found[0], value)


quoter = functools.lru_cache(4)(Quoter)
