"""Tokens and text, against transformers' own, for byte-level and SentencePiece tokenizers."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

from devtools import producers
from devtools.helpers import editing_json
from trtq.runtime.text.tokenizer import Tokenizer

WORDS = ["a", "b", "c", "\u2581", "\u2581b"]
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]


def write_sentencepiece(folder):
    """As Llama 2's, whose decoder drops a text's first space."""
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("\u2581", "b")], byte_fallback=True))
    tokenizer.add_special_tokens(PIECES[:3])
    spaces = normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")
    tokenizer.normalizer = normalizers.Sequence(list(spaces))
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def pair(folder, write):
    """Ours and transformers', with two tokens that only tokenizer_config.json declares."""
    write(folder)
    size = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings["added_tokens_decoder"] = {
            size: {"content": "<tool_call>", "special": False, "normalized": False},
            size + 1: {"content": "<|turn|>", "special": True, "normalized": False},
        }
    return Tokenizer(folder), transformers.TokenizersBackend.from_pretrained(folder)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return pair(tmp_path_factory.mktemp("sentencepiece"), write_sentencepiece)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def both(request, tmp_path_factory, sentencepiece):
    if request.param == "sentencepiece":
        return sentencepiece
    return pair(tmp_path_factory.mktemp("byte-level"), producers.write_tokenizer)


def streamed(tokenizer, prompt, output, markers=()):
    stream = tokenizer.stream(prompt, (), markers)
    return "".join(
        [*(stream.add(t, is_last=False) for t in output), stream.add(None, is_last=True)]
    )


def test_tokens_that_only_the_settings_declare_stay_whole_and_are_shown(both):
    ours, theirs = both
    text = "a b<tool_call>c<|turn|> bé"
    ids = ours.encode(text)
    assert ids == theirs(text)["input_ids"]
    assert {len(theirs) - 2, len(theirs) - 1} <= set(ids)
    assert "<tool_call>" in streamed(ours, [1], ids) == theirs.decode(ids, skip_special_tokens=True)
    assert "<|turn|>" in streamed(ours, [1], ids, ["<|turn|>"])


@given(data=st.data())
def test_any_tokens_give_transformers_text_even_with_stray_bytes(both, data):
    ours, theirs = both
    stray = st.integers(0, len(theirs) + 1).map(lambda token: [token])
    whole = st.sampled_from(["é", "€", " b", "\U0001f600", "c"]).map(ours.encode)
    output = [token for part in data.draw(st.lists(stray | whole, max_size=8)) for token in part]
    prompt = data.draw(st.sampled_from([[1], ours.encode("a b")]))
    before, after = (theirs.decode(x, skip_special_tokens=True) for x in (prompt, prompt + output))
    assert before + streamed(ours, prompt, output) == after.rstrip("\ufffd")


def spelled(character):
    return [f"<0x{byte:02X}>" for byte in character.encode()]


@pytest.mark.parametrize(
    ("prompt", "output", "text"),
    [
        (["a"], ["\u2581b", "c"], " bc"),
        (["a", *spelled("\ufffd")], ["\u2581b", "c"], " bc"),
        (["a", *spelled("€")[:2]], [spelled("€")[2], "\u2581b"], "€ b"),
        (spelled("€") * 3, [*spelled("é"), "c"], "éc"),
        (spelled("€"), ["<0x80>", "c"], "\ufffdc"),
    ],
    ids=["a word", "U+FFFD", "inside a character", "many bytes", "a stray byte"],
)
def test_the_stream_has_all_of_the_output_and_none_of_the_prompt(
    sentencepiece, prompt, output, text
):
    prompt, output = ([PIECES.index(piece) for piece in part] for part in (prompt, output))
    assert streamed(sentencepiece[0], prompt, output) == text


def test_a_tokenizer_with_code_of_its_own_is_read_without_running_it(tmp_path):
    producers.write_tokenizer(tmp_path)
    expected = Tokenizer(tmp_path).encode("Hello")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with editing_json(tmp_path / "tokenizer_config.json") as settings:
        settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    assert Tokenizer(tmp_path).encode("Hello") == expected
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [("GPT2Tokenizer", "llama"), ("Qwen2Tokenizer", "qwen3_5_text"), ("LlamaTokenizer", "qwen2")],
)
def test_a_tokenizer_class_replaces_nothing_of_tokenizer_json(tmp_path, kind, model_type):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "\u010a\u010a", "12"]
    merges = [("\u010a", "\u010a"), ("1", "2")]
    trained = tokenizers.Tokenizer(models.BPE({s: n for n, s in enumerate(symbols)}, merges))
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), words])
    trained.decoder = decoders.ByteLevel()
    trained.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    text = "a\n\n12 e\u0301"
    assert Tokenizer(tmp_path).encode(text) == trained.encode(text).ids
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.encode(text) != trained.encode(text).ids


def test_a_tokenizer_class_still_names_the_tokens_that_the_settings_leave_out(tmp_path):
    write_sentencepiece(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.encode([{"role": "user", "content": ""}]), tokenizer.end_ids) == ([1], {2})


@pytest.mark.parametrize("words", [(), ("b", "\ufffd\ufffdc")])
def test_a_long_run_of_broken_bytes_is_counted_and_not_read_again(tmp_path, words):
    producers.write_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    stream, (_, _, stray, letter) = tokenizer.stream([1], words), tokenizer.encode("éc")
    assert not any(stream.add(stray, is_last=False) for _ in range(1000))
    assert len(stream._held) <= 3
    assert stream.add(letter, is_last=True) == "\ufffd" * 998 + ("" if words else "\ufffd\ufffdc")
