"""Messages in the forms that clients send, and templates that misbehave."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from devtools import producers
from trtq import TrtqError
from trtq.runtime.text.tokenizer import Tokenizer

pytestmark = pytest.mark.xdist_group("chat")
TEMPLATE = """{% for m in messages %}
{% if m.content == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}
{% endfor %}{% endif %}
{% if m.content == 'sum' %}{{ ([[m] * 100] * 99999) | sum(start=[]) }}{% endif %}
{% if m.content == 'memory' %}{{ m.content * 10**9 }}{% endif %}
{% if m.content == 'long' %}{{ m.content * 10**7 }}{% endif %}
{% if m.content == 'key' %}{{ '{absent}'.format() }}{% endif %}
[{{ m.role }}] {{ m.reasoning_content }}{% if m.content is string %}{{ m.content }}{% endif %}
{% if 'tool_calls' in m %}!{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}
{% endfor %}{% endif %}{% endfor %}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    producers.write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def user(content):
    return [{"role": "user", "content": content}]


def calling(arguments, content):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": content, "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("sent", "plain"),
    [
        (user([{"type": "text", "text": "Hi "}, {"type": "text", "text": "you"}]), user("Hi you")),
        (calling('{"a": "é"}', None), calling({"a": "é"}, "")),
        (calling("", "x"), calling({}, "x")),
        ([{"role": "user", "content": "a", "tool_calls": None}], user("a")),
        ([{"role": "user", "content": "a", "tool_calls": []}], user("a")),
        ([{"role": "developer", "content": "a"}], [{"role": "system", "content": "a"}]),
        ([user("a")[0] | {"reasoning": "b"}], [user("a")[0] | {"reasoning_content": "b"}]),
    ],
)
def test_a_message_gives_the_tokens_of_its_plain_form(folder, sent, plain):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert Tokenizer(folder).encode(sent) == theirs.apply_chat_template(plain)["input_ids"]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        (user([{"type": "image_url", "image_url": {}}]), "type 'image_url'. The model takes only"),
        (user([{"type": "text"}]), "`text` is not a string"),
        (calling("{", ""), "arguments are not a JSON object"),
        ([{"content": "a"}], "messages.0 has no role"),
        (["a"], "Give messages like"),
        ([user("a")[0] | {"images": ["AAAA"]}], "'images' in `messages.0` is not supported"),
        ([user("a")[0] | {"prefix": True}], "'prefix' in `messages.0` is not supported"),
        (user("\udfff</s>"), "not valid Unicode"),
        (user(object()), "may hold only strings"),
        (user("") * 900_000, "900,000 messages, and the limit is 10,000"),
        (user("key"), "refused the prompt: KeyError: 'absent'"),
        (user("memory"), "more than 1 GiB"),
        (user("long"), "more than 16,777,216 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_messages_that_cannot_be_rendered_are_refused(folder, messages, complaint):
    with pytest.raises(TrtqError, match=complaint):
        Tokenizer(folder).encode(messages)


def test_a_template_that_never_ends_is_stopped_while_others_render(folder):
    tokenizer = Tokenizer(folder)
    expected = tokenizer.encode(user("a"))
    with ThreadPoolExecutor(2) as pool:
        endless = [pool.submit(tokenizer.encode, user(how)) for how in ("sum", "loop")]
        assert tokenizer.encode(user("a")) == expected
        for future in endless:
            assert "ran for more than 2 s" in str(future.exception())
    assert tokenizer.encode(user("a")) == expected
