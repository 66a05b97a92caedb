"""The text that follows a prompt, wherever the prompt ends."""

import pytest
from tokenizers import Tokenizer, decoders, models

from trtq.runtime.tokenizer import TextStream

VOCABULARY = ["a", "c", "\u2581b", *(f"<0x{byte:02X}>" for byte in range(128, 256))]


def spelled(character):
    return [f"<0x{byte:02X}>" for byte in character.encode()]


@pytest.mark.parametrize(
    ("prompt", "output", "text"),
    [
        (["a"], ["\u2581b", "c"], " bc"),
        (["a", *spelled("\ufffd")], ["\u2581b", "c"], " bc"),
        (["a", *spelled("€")[:2]], [spelled("€")[2], "\u2581b"], "€ b"),
        (spelled("€") * 3, [*spelled("é"), "c"], "éc"),  # its last 8 tokens start inside one
    ],
    ids=["a word", "U+FFFD", "inside a character", "many bytes"],
)
def test_the_stream_has_all_of_the_output_and_none_of_the_prompt(prompt, output, text):
    """With the decoder of Llama 2, which drops a text's first space."""
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(VOCABULARY)}))
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    stream = TextStream(tokenizer, [VOCABULARY.index(token) for token in prompt], ())
    assert "".join(stream.add(VOCABULARY.index(token), is_last=False) for token in output) == text
