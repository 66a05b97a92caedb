"""Each family's way to write reasoning and tool calls, however the reply arrives in chunks."""

import itertools
import json
import re
import time
from contextlib import ExitStack

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from devtools import producers
from trtq.runtime.text.tokenizer import Tokenizer
from trtq.serve.openai.bodies import ChatBody
from trtq.serve.openai.chat import chat
from trtq.serve.openai.formats import ReplyParser
from trtq.serve.protocol import Description, StructuredOutput
from trtq.serve.syntax import DSML, syntax_of
from trtq.serve.triton.grammar import Grammars

TYPES = {"city": {"type": "string"}, "zip": {"type": "string"}, "days": {"enum": [1, 2]}}
TYPES |= {"place": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]}}
WEATHER = {"properties": TYPES, "$defs": {"place": {"type": "object"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {"city": 'Köln <b>\n "old"', "zip": "01067", "days": 2, "place": {"near": [True]}}
CALLS = [("weather", ARGUMENTS), ("now", {})]
THOUGHT, SAID = "Is 1 < 2? Then <tool_call> it.", "Let me <look>."


def written(call, argument="", between="\n"):
    def bare(value):
        return value if isinstance(value, str) else json.dumps(value)

    return between.join(
        call.format(
            name=name,
            json=json.dumps(arguments, ensure_ascii=False),
            tags="".join(argument.format(key, bare(value)) for key, value in arguments.items()),
        )
        for name, arguments in CALLS
    )


AS_JSON = written('<tool_call>\n{{"name": "{name}", "arguments": {json}}}\n</tool_call>')
FUNCTION = "<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"
ON_LINES = written(FUNCTION, "<parameter={}>\n{}\n</parameter>\n")
INLINE = written(FUNCTION, "<parameter={}>{}</parameter>\n", "")
GLM = written(
    "<tool_call>{name}{tags}</tool_call>", "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
)
GLM_4_5 = written(
    "<tool_call>{name}\n{tags}</tool_call>", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"
)
LLAMA = json.dumps({"name": "weather", "parameters": ARGUMENTS})
KIMI = written(
    "<|tool_call_begin|>functions.{name}:7<|tool_call_argument_begin|>{json}<|tool_call_end|>",
    "",
    "",
).join(("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"))
INVOKE = '<invoke name="{name}">\n{tags}</invoke>'
MINIMAX = written(INVOKE, '<parameter name="{}">{}</parameter>\n').join(
    ("<minimax:tool_call>\n", "\n</minimax:tool_call>")
)
DEEPSEEK = re.sub(
    "(</?)(?=function|invoke|param)",
    rf"\1{DSML}",
    written(INVOKE, '<parameter name="{}" string="true">{}</parameter>\n').join(
        ("<function_calls>\n", "\n</function_calls>")
    ),
)
MISTRAL = written("[TOOL_CALLS]{name}[ARGS]{json}", "", "")
MIXTRAL = f"[TOOL_CALLS] {json.dumps([{'name': n, 'arguments': a} for n, a in CALLS])}"
GEMMA = (
    '<|tool_call>call:weather{city:<|"|>Köln <b>\n "old"<|"|>,days:2,place:{near:[true]},'
    'zip:<|"|>01067<|"|>}<tool_call|><|tool_call>call:now{}<tool_call|>'
)
PYTHON = f"[weather({', '.join(f'{key}={value!r}' for key, value in ARGUMENTS.items())}), now()]"
ANALYSIS = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
HARMONY = f"{ANALYSIS}<|channel|>commentary<|message|>{SAID}<|end|><|start|>assistant"
TO_WEATHER = " to=functions.weather%s<|message|>" + json.dumps(ARGUMENTS)
TEMPLATES = {  # what tells each style's templates apart
    None: "<think>",
    "json": '<think> tools <tool_call>\\n{"name": ',
    "function": "<think> tools <tool_call>\\n<function=",
    "arg_key": "<think> tools <tool_call>{{ name }}<arg_key>",
    "bare": 'tools {"name": function name, "parameters": ',
    "python": 'tools [func_name1(a=1)] "parameters": ',
    "kimi": "<think> tools <|tool_calls_section_begin|>",
    "invoke": "<think> tools <minimax:tool_call>",
    "invoke, DSML": f"<think> tools {DSML}",
    "mistral": "[THINK] tools [TOOL_CALLS] [ARGS]",
    "mistral, a list": "tools [TOOL_CALLS]",
    "gemma": "<|channel>thought tools <|tool_call>",
    "harmony": "tools <|channel|>",
}
ALL = THOUGHT, SAID, CALLS
# The style, where the prompt leaves the reply, the reply, and its reasoning, content and calls.
REPLIES = {
    "qwen2.5": ("json", "closed", AS_JSON, "", "", CALLS),
    "qwen3": ("json", "may", f"<think>\n{THOUGHT}\n</think>\n\n{SAID}\n{AS_JSON}", *ALL),
    "qwen3.5": ("function", "open", f"{THOUGHT}\n</think>\n\n{SAID}\n\n{ON_LINES}", *ALL),
    "nemotron-3": ("function", "open", f"{THOUGHT}\n</think>\n{SAID}\n{ON_LINES}\n", *ALL),
    "mimo-v2": ("function", "may", f"<think>{THOUGHT}</think>{SAID}{INLINE}", *ALL),
    "glm-4.7": ("arg_key", "open", f"{THOUGHT}</think>{SAID}{GLM}", *ALL),
    "glm-4.5": ("arg_key", "may", f"\n<think>{THOUGHT}</think>\n{SAID}\n{GLM_4_5}", *ALL),
    "llama": ("bare", "closed", LLAMA, "", "", CALLS[:1]),
    "llama 4": ("python", "closed", PYTHON, "", "", CALLS),
    "kimi": ("kimi", "open", f"{THOUGHT}</think>{SAID}{KIMI}", *ALL),
    "minimax": ("invoke", "open", f"{THOUGHT}\n</think>\n\n{SAID}\n{MINIMAX}", *ALL),
    "deepseek": ("invoke, DSML", "open", f"{THOUGHT}</think>{SAID}\n\n{DEEPSEEK}", *ALL),
    "mistral": ("mistral", "may", f"[THINK]{THOUGHT}[/THINK]{SAID}{MISTRAL}", *ALL),
    "mixtral": ("mistral, a list", "closed", MIXTRAL, "", "", CALLS),
    "gemma": ("gemma", "may", f"<|channel>thought\n{THOUGHT}\n<channel|>{SAID}{GEMMA}", *ALL),
    "gpt-oss": (
        "harmony",
        "may",
        f"{HARMONY}<|channel|>commentary{TO_WEATHER % ' <|constrain|>json'}",
        *(THOUGHT, SAID, CALLS[:1]),
    ),
    "gpt-oss, as its template writes it": (
        "harmony",
        "may",
        ANALYSIS + TO_WEATHER % "<|channel|>commentary json",
        *(THOUGHT, "", CALLS[:1]),
    ),
    "gpt-oss, text": (
        "harmony",
        "may",
        f"{ANALYSIS}<|channel|>final<|message|>a",
        THOUGHT,
        "a",
        [],
    ),
    "llama 4, a list": ("python", "closed", "[1, exit()]", "", "[1, exit()]", []),
    "llama 4, code": ("python", "closed", "[now(a=exit())]", "", "[now(a=exit())]", []),
    "llama, other JSON": ("bare", "closed", '{"name": "Jo"}', "", '{"name": "Jo"}', []),
    "llama, text": ("bare", "closed", f"So {LLAMA}", "", f"So {LLAMA}", []),
    "no thought": ("json", "may", "A <think> tag", "", "A <think> tag", []),
    "no tools": (None, "open", f"a</think>{AS_JSON}", "a", AS_JSON, []),
    "no call": ("json", "closed", "<tool_call>{</tool_call>", "", "<tool_call>{</tool_call>", []),
}


def parsed(style, thinking, chunks, finish="stop", is_constrained=False):
    parser = ReplyParser(thinking, syntax_of(TEMPLATES[style]), TOOLS, is_constrained)
    parts = [part for chunk in chunks for part in parser.feed(chunk)] + parser.feed("", finish)
    texts = ("".join(v for f, v in parts if f == field) for field in ("reasoning", "content"))
    return *texts, [(v.name, json.loads(v.arguments)) for f, v in parts if f == "call"]


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_is_the_same_wherever_it_is_cut_into_chunks(name):
    style, thinking, reply, *expected = REPLIES[name]
    assert [*parsed(style, thinking, reply)] == expected
    for cut in range(len(reply) + 1):
        assert [*parsed(style, thinking, (reply[:cut], reply[cut:]))] == expected, cut


@pytest.mark.parametrize("name", [name for name, reply in REPLIES.items() if reply[-1]])
def test_a_reply_that_max_tokens_ends_anywhere_has_only_whole_calls(name):
    style, thinking, reply, _, _, calls = REPLIES[name]
    for cut in range(len(reply)):
        _, content, found = parsed(style, thinking, [reply[:cut]], "length")
        assert found == calls[: len(found)], cut
        assert "zip" not in content and not re.search(r"weather\W", content), cut


@pytest.mark.parametrize("style", ["json", "function", "arg_key"])
def test_a_forced_call_is_json_in_every_style_and_may_quote_its_own_tags(style):
    arguments = {"city": "</tool_call> <tool_call>"}
    reply = f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"
    assert parsed(style, "closed", reply, is_constrained=True) == ("", "", [("weather", arguments)])


BITS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=now>", "</function>"]
BITS += ["<parameter=days>", "</parameter>", "<arg_key>", "</arg_value>", '{"name": ', '"now"']
BITS += [
    "[TOOL_CALLS]",
    "now[ARGS]",
    "<|channel|>",
    "final<|message|>",
    "<|end|>",
    " to=functions.",
]
BITS += [
    "<|tool_call>call:now",
    '<|"|>',
    "<tool_call|>",
    "<minimax:tool_call>",
    "now()]",
    "</invoke>",
]
BITS += ['"\\ud800"', ', "arguments": ', "NaN", *"{}[<\n a"]


@given(
    st.sampled_from(list(TEMPLATES)),
    st.sampled_from(["may", "open", "closed"]),
    st.lists(st.sampled_from(BITS), max_size=12).map("".join),
    st.sampled_from(["stop", "length"]),
    st.booleans(),
)
def test_any_text_parses_alike_whole_and_by_the_character(style, thinking, reply, finish, forced):
    whole = parsed(style, thinking, [reply], finish, forced)
    assert parsed(style, thinking, reply, finish, forced) == whole


def long_replies(name, size):
    """With a long run in the reasoning, the content or an argument, or with many calls."""
    _, _, reply, *_ = REPLIES[name]
    places = {found.start() for found in re.finditer("Then|look|Köln|zip|$", reply)} | {0}
    for place, run in itertools.product(sorted(places), ("word ", " \n", "<parameter=")):
        yield reply[:place] + run * (size // len(run)) + reply[place:]
    yield reply * (size // len(reply))


def parsing_seconds(name, size, step):
    style, thinking, *_ = REPLIES[name]
    seconds = []
    for reply in long_replies(name, size):
        chunks = [reply[start : start + step] for start in range(0, len(reply), step)]
        began = time.thread_time()
        parsed(style, thinking, chunks)
        seconds.append(time.thread_time() - began)
    return seconds


@pytest.mark.parametrize("step", [256, 2**30], ids=["streamed", "whole"])
@pytest.mark.parametrize("name", [name for name, reply in REPLIES.items() if reply[-1]])
def test_ten_times_the_reply_costs_about_ten_times_the_cpu(name, step):
    """The square would be a hundred times. A few milliseconds are noise."""
    short, long = (parsing_seconds(name, size, step) for size in (3000, 30_000))
    assert all(ten < 30 * one + 0.03 for one, ten in zip(short, long, strict=True))


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_style_follows_from_the_template(style):
    assert syntax_of(TEMPLATES[style]).style == (style and style.partition(",")[0])
    assert syntax_of(TEMPLATES[style].replace("tools ", "")).style is None


def test_the_prompts_end_says_whether_the_reply_starts_in_its_reasoning():
    ends = {"<think>\n": "open", "<think>\n\n</think>\n\n": "closed", "assistant\n": "may"}
    assert {end: syntax_of("</think>").thinking_after(end) for end in ends} == ends
    assert syntax_of("a template without it").thinking_after("The user wrote <think>") == "closed"
    ends = {
        "<|channel>thought\n": "open",
        "<|channel>thought\n<channel|>": "closed",
        "model": "may",
    }
    assert {end: syntax_of(TEMPLATES["gemma"]).thinking_after(end) for end in ends} == ends


def test_a_calls_id_has_the_form_that_its_template_needs():
    def ids(style, reply):
        parts = ReplyParser("closed", syntax_of(TEMPLATES[style]), TOOLS, False).feed(reply, "stop")
        return [call.id for _, call in parts]

    assert ids("kimi", KIMI) == ["functions.weather:7", "functions.now:7"]
    assert [len(each) for each in set(ids("mistral", MISTRAL))] == [9, 9]


def test_gpt_oss_is_given_back_the_reasoning_before_its_call():
    call = {"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    turn = {"role": "assistant", "content": None, "reasoning": THOUGHT, "tool_calls": [call]}
    body = ChatBody(model="m", messages=[turn, turn | {"content": SAID}])
    text = TEMPLATES["harmony"]
    model = Description(
        chat_template=text, tool_template=text, generation_config={}, max_model_len=9
    )
    (prompt,) = chat(body, [], "m", model).request.prompts
    assert [message.get("thinking") for message in prompt.messages] == [THOUGHT, None]


@pytest.fixture(scope="module", params=[True, False], ids=["special", "spelled out"])
def grammars(request, tmp_path_factory):
    producers.write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    if request.param:
        loaded = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = {token for text in TEMPLATES.values() for token in syntax_of(text).tokens}
        loaded.add_tokens(sorted(tokens), special_tokens=True)
        loaded.save_pretrained(folder)
    tokenizer = Tokenizer(folder)
    return tokenizer, Grammars(tokenizer, tokenizer.backend.get_vocab_size())


@pytest.mark.parametrize("style", list(TEMPLATES)[1:])
def test_a_forced_call_follows_any_reasoning_and_is_read_back(style, grammars):
    (tokenizer, compiled), syntax = grammars, syntax_of(TEMPLATES[style])
    schema = {"type": "object", "properties": {"days": {"const": 2}}, "required": ["days"]}
    calls = {"weather": schema | {"additionalProperties": False}}
    thinking = "may" if syntax.thinks else "closed"
    start = f"{syntax.think}Hm.{syntax.end_think}" if syntax.thinks else ""
    for is_free in (False, True):  # then the model itself must begin the call
        allows = compiled.constraint(
            StructuredOutput(text=is_free, calls=calls), thinking, syntax, ExitStack()
        )
        begun = start + (syntax.call if syntax.is_tagged else "{") * is_free
        wanted, tokens = tokenizer.encode(begun, is_rendered=True), []
        while not tokens or tokens[-1] not in tokenizer.end_ids:
            allowed = allows(tokens)
            tokens.append(wanted.pop(0) if wanted else int(allowed.argmax()))
            assert allowed[tokens[-1]] and len(tokens) < 300
        reply = tokenizer.backend.decode(tokens[:-1], skip_special_tokens=False)
        found = parsed(style, thinking, reply, is_constrained=True)
        assert found == ("Hm." * syntax.thinks, "", [("weather", {"days": 2})]), reply
