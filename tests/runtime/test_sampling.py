import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from trtq.runtime.sampling import BatchSampler, Sampler, Sampling
from trtq.runtime.text.tokenizer import Tokenizer

LOGITS = torch.randn(12, generator=torch.Generator().manual_seed(0)) * 2

EVERYTHING = {
    **{"temperature": 2, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "min_length": 3, "logprobs": 3},
    **{"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {0: 3, 5: -1}},
}


def sampler(prompt=(0,), end_ids=(), **settings):
    return Sampler(Sampling(**settings), prompt, end_ids)


def sample(logits, samplers, batch=None, req_indices=None):
    batch = batch or BatchSampler(len(samplers), torch.device("cpu"))
    tokens = batch.sample(logits, samplers, req_indices or range(len(samplers))).tokens()
    for each, token in zip(samplers, tokens, strict=True):
        each.tokens.append(token)
    return tokens


def generate(count, *samplers, logits=LOGITS):
    batch = BatchSampler(len(samplers), torch.device("cpu"))
    return [sample(logits.repeat(len(samplers), 1), samplers, batch)[0] for _ in range(count)]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        *((1, 0, 1, 0), (3, 5, 1, 0), (2, 0, 0.7, 0), (4, 8, 0.6, 0), (None, 99, 0.9, 0)),
        *((None, 0, 1, 0.1), (3, 9, 0.9, 0.4), (3, 9, 0.5, 0.1)),
    ],
)
def test_tokens_are_drawn_from_transformers_distribution(temperature, top_k, top_p, min_p):
    scores = LOGITS[None] / (temperature or 1)
    for warper in (
        transformers.TopKLogitsWarper(top_k or 12),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected, count = scores.softmax(-1)[0].numpy(), 4000
    samplers = [
        sampler(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=n)
        for n in range(count)
    ]
    found = np.bincount(sample(LOGITS.repeat(count, 1), samplers), minlength=12) / count
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


def test_a_seed_repeats_whatever_its_neighbours_are():
    alone = generate(30, sampler(temperature=2, top_k=6, seed=7))
    assert alone == generate(
        30, sampler(temperature=2, top_k=6, seed=7), sampler(), sampler(temperature=1)
    )
    assert alone != generate(30, sampler(temperature=2, top_k=6, seed=8))


def test_a_seed_repeats_among_any_neighbours_where_logits_tie():
    logits = torch.randint(4, (500,), generator=torch.Generator().manual_seed(0)).float()
    for settings in ({"temperature": 1}, {"top_k": 7}, {"top_p": 0.3}, EVERYTHING):
        others = sampler(top_p=0.9), sampler(top_k=300), sampler(**EVERYTHING), sampler()
        alone = generate(20, sampler(**settings | {"seed": 7}), logits=logits)
        assert alone == generate(20, sampler(**settings | {"seed": 7}), *others, logits=logits)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.append(function.__name__.partition(".")[0])
        return function(*arguments, **options or {})


def operations(samplers):
    """Those of the first two steps."""
    batch = BatchSampler(len(samplers), torch.device("cpu"))
    logits = LOGITS.repeat(2, len(samplers), 1)
    with Operations() as seen:
        for step in range(2):
            batch.sample(logits[step], samplers, range(len(samplers)))
    return seen.names


def test_the_number_of_operations_does_not_grow_with_the_batch_and_none_waits():
    def mixed(count):
        kinds = [EVERYTHING, {}, {"temperature": 1}, {"top_p": 0.5}]
        samplers = [sampler([n % 12], [2], **kinds[n % 4]) for n in range(count)]
        for each in samplers[::3]:
            each.allowed = np.arange(12) > 4
        return samplers

    few = operations(mixed(4))
    assert operations(mixed(256)) == few and "topk" in few
    assert not {"_local_scalar_dense", "nonzero", "masked_select"} & set(few)


def test_a_temperature_sorts_nothing():
    names = operations([sampler(temperature=0.7), sampler(min_p=0.1), sampler()])
    assert "exp_" in names and not {"sort", "topk", "argsort", "kthvalue"} & set(names)


def test_logprobs_are_the_models_own_whatever_is_then_done_to_the_logits():
    exact = LOGITS.double().numpy() - np.log(np.exp(LOGITS.double().numpy()).sum())
    samplers = [sampler(), sampler(**EVERYTHING), sampler(logprobs=0), sampler(logprobs=20)]
    sampled = BatchSampler(4, torch.device("cpu")).sample(LOGITS.repeat(4, 1), samplers, range(4))
    assert list(sampled.logprobs()) == [1, 2, 3]
    for (row, found), count in zip(sampled.logprobs().items(), (3, 0, 12), strict=True):
        assert found.chosen == pytest.approx(exact[sampled.tokens()[row]], abs=1e-6)
        assert list(found.likeliest) == np.argsort(-exact)[:count].tolist()
        assert list(found.likeliest.values()) == pytest.approx(
            sorted(exact)[::-1][:count], abs=1e-6
        )


@pytest.mark.parametrize("settings", [{}, {"temperature": 50}, {"top_k": 2, "temperature": 50}])
def test_only_allowed_tokens_are_chosen(settings):
    worst = LOGITS.argsort()[:3].tolist()
    masked = sampler(**settings, seed=0)
    masked.allowed = np.isin(np.arange(12), worst)
    chosen = set(generate(60, masked, sampler(temperature=1)))
    assert chosen == set(worst[-settings.get("top_k", 3 if settings else 1) :])


def test_a_bias_is_added_to_its_own_rows_logits():
    best, second = LOGITS.topk(2).indices.tolist()
    gap = float(LOGITS[best] - LOGITS[second])
    biases = [{second: 0.99 * gap}, {second: 1.01 * gap}, {}, {best: -100}]
    samplers = [sampler(logit_bias=bias) for bias in biases]
    assert sample(LOGITS.repeat(4, 1), samplers) == [best, second, best, second]


def test_a_history_follows_its_request_from_row_to_row():
    settings = {"repetition_penalty": 1.3, "frequency_penalty": 0.5}
    samplers, batch = (
        [sampler([n], **settings) for n in range(3)],
        BatchSampler(4, torch.device("cpu")),
    )
    generator = random.Random(0)
    for _ in range(60):
        chosen = generator.sample(samplers, generator.randint(1, 3))
        sample(
            LOGITS.repeat(len(chosen), 1), chosen, batch, generator.sample(range(4), len(chosen))
        )
    for n, each in enumerate(samplers):
        assert each.tokens == generate(len(each.tokens), sampler([n], **settings))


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
    assert sample(logits, samplers) == [-1, -1, int(LOGITS.argmax())]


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
