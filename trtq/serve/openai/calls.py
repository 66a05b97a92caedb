"""Reading the text between a model's markers as tool calls."""

import ast
import functools
import json
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from trtq.serve.protocol import Json
from trtq.serve.syntax import DSML, Style

_NO_ANCHOR = {"start_anchor_pattern": r"\A"}  # transformers' parser is given no prompt
# A pattern for a call's start, for one argument, and for a whole call. No key may hold the start of
# another tag, so that a search which fails does not read the rest of the call again.
_TAGS = {
    "function": (
        r"\A\s*<function=(?P<name>[^>\n]+)>",
        r"<parameter=(?P<key>(?:(?!<parameter=)[^>\n])++)>\n?(?P<value>.*?)\n?</parameter>",
        re.compile(r"\s*<function=[^>\n]+>(\s*<parameter=.*</parameter>)?\s*</function>\s*", re.S),
    ),
    "arg_key": (
        r"\A\s*(?P<name>[^<\s]+)",
        r"<arg_key>\s*+(?P<key>(?:\s*+[^<\s])*+)\s*+</arg_key>\s*+"
        r"<arg_value>(?P<value>.*?)</arg_value>",
        re.compile(r"\s*[\w.:-]+(\s*<arg_key>.*</arg_value>)?\s*", re.S),
    ),
    "invoke": (
        r'\A\s*<invoke name="(?P<name>[^"\n]+)">',
        r'<parameter name="(?P<key>[^"\n]+)"(?: string="\w+")?>(?P<value>.*?)</parameter>',
        re.compile(r'\s*<invoke name="[^"\n]+">(\s*<parameter .*</parameter>)?\s*', re.S),
    ),
}
_KIMI = re.compile(
    r"\s*<\|tool_call_begin\|>\s*(?P<id>(?:functions\.)?(?P<name>[^\s<]+):\d+)\s*"
    r"<\|tool_call_argument_begin\|>(?P<json>.*)",
    re.S,
)
_MISTRAL = re.compile(r"\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\](?P<json>.*)", re.S)
_HARMONY = re.compile(r"(?P<name>[^\s<]+)[^{]{0,200}?<\|message\|>(?P<json>.*)", re.S)
_GEMMA = re.compile(r"\s*call:(?P<name>[^\s{]+)(?P<json>\{.*)", re.S)
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:][^{}\[\],:]*):")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON
    id: str


def read_calls(
    style: Style, body: str, tools: dict[str, Json], *, keeps_ids: bool = True
) -> list[ToolCall]:
    """There are no calls unless all of `body` is calls. `tools` give the types of bare values."""
    try:
        reader = functools.partial(_tagged, style, tools) if style in _TAGS else _READERS[style]
        return [_checked(call, style, keeps_ids) for call in reader(body)]
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return []


def _checked(call: Json, style: Style, keeps_ids: bool) -> ToolCall:
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    f"{name}{text}".encode()  # an escape may have been half of a character
    # Templates show a call's id to the model again. Kimi expects its format, Mistral its length.
    fresh = uuid.uuid4()
    if style == "kimi":
        return ToolCall(
            name, text, call["id"] if keeps_ids else f"functions.{name}:{fresh.time_low}"
        )
    return ToolCall(name, text, fresh.hex[:9] if style == "mistral" else f"call_{fresh.hex}")


@functools.cache
def _call_template(style: Style) -> Any:
    start, argument, _ = _TAGS[style]
    field = {
        "open_pattern": start,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    return load_response_template({**_NO_ANCHOR, "fields": {"call": field}})


def _ended_by(end: str, body: str) -> list[str]:
    *whole, rest = body.split(end)
    if rest.strip():
        raise ValueError
    return whole


def _tagged(style: Style, tools: dict[str, Json], body: str) -> Iterator[Json]:
    for one in _ended_by("</invoke>", body.replace(DSML, "")) if style == "invoke" else [body]:
        start, _, whole = _TAGS[style]
        if not (whole.fullmatch(one) and (begun := re.match(start, one))):
            raise ValueError
        own = [tools[begun["name"]]] if begun["name"] in tools else []
        yield parse_response(one, _call_template(style), prefix="", tools=own)["call"]["function"]


def _matched(pattern: re.Pattern[str], text: str) -> Json:
    if not (found := pattern.fullmatch(text)):
        raise ValueError
    return found.groupdict() | {"arguments": found["json"]}


def _mistral(body: str) -> list[Json]:
    if body.lstrip().startswith("["):  # until 2025, all calls were one JSON list
        return list(json.loads(body))
    return [_matched(_MISTRAL, one) for one in body.split("[TOOL_CALLS]")]


def _gemma(body: str) -> list[Json]:
    """Gemma's arguments are JSON with bare keys, whose strings have a token for each quote."""
    call = _matched(_GEMMA, body)
    parts = call["arguments"].split('<|"|>')
    for index, part in enumerate(parts):
        bare = _BARE_KEY.sub(lambda key: f"{json.dumps(key[1].rstrip())}:", part)
        parts[index] = (
            json.dumps(part) if index % 2 else re.sub(r"\bNone\b(?=[,}\]])", "null", bare)
        )
    return [call | {"arguments": "".join(parts)}]


def _python(body: str) -> Iterator[Json]:
    """The body is a list of calls with literal keyword arguments. It is parsed, and never run."""
    try:
        calls: Any = ast.parse(body.strip(), mode="eval").body
    except (SyntaxError, MemoryError):
        raise ValueError from None
    for call in calls.elts:
        if call.args or not all(word.arg for word in call.keywords):
            raise ValueError
        arguments = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
        yield {"name": ast.unparse(call.func), "arguments": arguments}


_READERS: dict[Style, Callable[[str], Any]] = {
    "json": lambda body: [json.loads(body)],
    "bare": lambda body: [json.loads(body)],
    "python": _python,
    "kimi": lambda body: [_matched(_KIMI, one) for one in _ended_by("<|tool_call_end|>", body)],
    "mistral": _mistral,
    "gemma": _gemma,
    "harmony": lambda body: [_matched(_HARMONY, body)],
}
