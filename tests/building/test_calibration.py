import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtq import TrtqError
from trtq.building.quantizing.samples import calibration_samples
from trtq.config import QuantizeSection

LINES = '{"text": "one"}\n\n{"text": "two", "id": 2}\n'


@pytest.fixture
def read(tmp_path):
    def read(name, data):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return calibration_samples(QuantizeSection(calibration=tmp_path / name))

    return read


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("lines.txt", "one\r\ntwo\r\n"),
        ("rows.jsonl", LINES),
        ("rows.json", LINES),
        ("ROWS.NDJSON", LINES.encode("utf-16")),
        ("rows.json", '[\n {\n  "text": "one"\n },\n {"text": "two"}\n]'.encode("utf-8-sig")),
        ("rows.jsonl", '[{"text": "one"}, {"text": "two"}]'),
        ("strings.json", '["one", "two"]'),
    ],
)
def test_every_form_gives_the_same_samples(read, name, data):
    assert read(name, data) == ["one", "two"]


def test_a_text_with_blank_lines_is_read_by_paragraph(read):
    assert read("text.txt", "one\nmore\n \ntwo".encode("utf-16")) == ["one\nmore", "two"]


@pytest.mark.parametrize("first", ['"Quoted," she said.', "[1] A note", '{"a": 1}', "{ no JSON"])
def test_prose_that_starts_as_json_does_is_prose(read, first):
    assert read("text.txt", f"{first}\ntwo") == [first, "two"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("empty.txt", " \n", "is empty"),
        ("empty.json", "[]", "is empty"),
        ("rows.jsonl", '\n{"text": "one"}\n\n{"prompt": "two"}', "line 4: each sample must"),
        ("rows.jsonl", '{"text": "one"}\n{"text": "two",}', "line 2 is not valid JSON"),
        ("rows.jsonl", '{"text": "one", "text": "two"}', "repeats the key 'text'"),
        ("rows.jsonl", '["one", "two"]\n["three"]', "line 1: each sample must"),
        ("rows.json", '[{"text": "one"}, {"text": 2}]', "item 2: each sample must"),
        ("rows.json", '{"rows": [{"text": "one"}]}', "line 1: each sample must"),
        ("rows.json", '["\\ud83d"]', "surrogate"),
        ("rows.json", "[" * 10**6, "nests too deep"),
        ("prose.json", "Once upon a time.", "line 1 is not valid JSON"),
        ("rows.txt", LINES, r"Rename it to end in \.jsonl"),
        ("rows", '[{"text": "one"}]', r"Rename it to end in \.jsonl"),
        ("rows.jsonl", '[{"role": "user", "text": "Hi"}]', "messages.0 has no `content`"),
        ("rows.csv", "id,text\n1,one\n", "is a table"),
        ("latin.txt", "café au lait".encode("cp1252"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_could_be_misread_is_refused_with_its_cause(read, name, data, message):
    with pytest.raises(TrtqError, match=message):
        read(name, data)


@given(
    st.lists(st.text().map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_samples_that_json_wrote_come_back(read, samples, indent, escaped):
    records = [{"text": sample} for sample in samples]
    lines = "\n".join(json.dumps(r, indent=indent, ensure_ascii=escaped) for r in records)
    assert read("lines.json", lines) == samples
    assert read("array.json", json.dumps(records, indent=indent, ensure_ascii=escaped)) == samples


PIECES = [*'{}[],:"\\ \n\0', '"text"', '"a"', "1" * 5000, "null", '"__float__"', "\\ud800"]


@given(
    st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.binary(max_size=12),
    st.sampled_from(["any.json", "any.txt"]),
)
def test_any_bytes_give_samples_or_a_message(read, data, name):
    with suppress(TrtqError):
        assert all(isinstance(sample, str) and sample for sample in read(name, data))


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    "document", [{"messages": CHAT}, CHAT, [CHAT], [{"messages": CHAT, "text": "rendered"}]]
)
def test_every_form_of_a_chat_gives_its_messages(read, document):
    assert read("chat.json", json.dumps(document)) == [CHAT]
    with pytest.raises(TrtqError, match=r"line 2: messages.1 has no role"):
        read("chats.jsonl", f'"text"\n{json.dumps([CHAT[0], {"content": "Hi"}])}')
