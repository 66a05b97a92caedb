import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from trtq.runtime.sampling import Sampler, Sampling, sample
from trtq.runtime.tokenizer import Tokenizer

LOGITS = torch.randn(12, generator=torch.Generator().manual_seed(0)) * 2


def sampler(prompt=(0,), end_ids=(), **settings):
    return Sampler(Sampling(**settings), prompt, end_ids)


def generate(count, *samplers):
    return [sample(LOGITS.repeat(len(samplers), 1), samplers)[0] for _ in range(count)]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (3, 5, 1), (2, 0, 0.7), (4, 8, 0.6), (None, 99, 0.9)],
)
def test_tokens_are_drawn_from_transformers_distribution(temperature, top_k, top_p):
    scores = LOGITS[None] / (temperature or 1)
    for warper in (
        transformers.TopKLogitsWarper(top_k or 12),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    expected, count = scores.softmax(-1)[0].numpy(), 4000
    samplers = [
        sampler(temperature=temperature, top_k=top_k, top_p=top_p, seed=n) for n in range(count)
    ]
    found = np.bincount(sample(LOGITS.repeat(count, 1), samplers), minlength=12) / count
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


def test_a_seed_repeats_whatever_its_neighbours_are():
    alone = generate(30, sampler(temperature=2, top_k=6, seed=7))
    assert alone == generate(
        30, sampler(temperature=2, top_k=6, seed=7), sampler(), sampler(temperature=1)
    )
    assert alone != generate(30, sampler(temperature=2, top_k=6, seed=8))


def test_penalties_follow_transformers_and_openais_formula():
    prompt, expected = [int(LOGITS.argmax()), int(LOGITS.argmin())], []
    repetition = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    for _ in range(60):
        scores = repetition(torch.tensor([prompt + expected]), LOGITS[None])[0]
        counts = torch.tensor(np.bincount(expected, minlength=12))
        expected.append(int((scores - 0.4 * counts - 0.3 * (counts > 0)).argmax()))
    settings = {"repetition_penalty": 1.7, "frequency_penalty": 0.4, "presence_penalty": 0.3}
    assert generate(60, sampler(prompt, **settings)) == expected


def test_no_end_token_comes_before_the_least_length():
    best, second = LOGITS.topk(2).indices.tolist()
    assert generate(3, sampler(end_ids={best, 999}, min_length=2)) == [second, second, best]


def test_a_row_that_is_not_finite_fails_alone():
    logits = LOGITS.repeat(3, 1)
    logits[0, 3], logits[1, 3] = torch.nan, torch.inf
    samplers = [sampler(temperature=1), sampler(), sampler(temperature=1, top_k=1)]
    assert sample(logits, samplers) == [None, None, int(LOGITS.argmax())]


@given(
    st.text("abé語", max_size=12),
    st.lists(st.text("abé語", max_size=3), max_size=3),
    st.text("a語", max_size=5),
)
def test_streamed_text_ends_before_the_first_stop_word_and_splits_no_character(
    plain_llama, text, words, prompt
):
    tokenizer = Tokenizer(plain_llama)
    stream, tokens, pieces = (
        tokenizer.stream(tokenizer.encode(prompt), words),
        tokenizer.encode(text)[1:],
        [],
    )
    for index, token in enumerate(tokens, 1):
        if not stream.stopped:
            pieces.append(stream.add(token, is_last=index == len(tokens)))
    stops = [(text.index(w) + len(w), text.index(w)) for w in words if w and w in text]
    assert "".join(pieces) == (text[: min(stops)[1]] if stops else text)
    assert stream.stopped == bool(stops)


def test_text_that_starts_with_its_own_bos_gets_no_second_one(plain_llama):
    tokenizer = Tokenizer(plain_llama)
    assert tokenizer.encode("<s>Hi") == tokenizer.encode("Hi")
