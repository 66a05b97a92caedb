"""The step contract, generation and the tokenizer, on the reference executor."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import trtq
from devtools import producers
from devtools.families import FAMILIES
from devtools.helpers import EXACT, build, cli, editing_json, on_cpu
from devtools.producers import TOKENS
from trtq.bundle.store import Bundle
from trtq.core.gpus import local_gpu
from trtq.runtime.executors.reference import reference_executor
from trtq.runtime.model_runner import ModelRunner
from trtq.runtime.text.tokenizer import Tokenizer

MODELS = {
    "attention": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    **{name: FAMILIES[name] for name in ("nemotron", "glm", "mimo", "qwen3_5_moe")},
}
CHAT = [{"role": "user", "content": "Grüße <b>"}]


@pytest.fixture(scope="module", params=MODELS)
def batched(request, tmp_path_factory):
    model_type, options = MODELS[request.param]
    model, folder = (
        producers.random_model(model_type, torch.float32, **options),
        tmp_path_factory.mktemp("batched"),
    )
    bundle = Bundle.open(
        build(producers.save(model, folder / "model"), folder / "bundle", "lower", precision=EXACT)
    )
    prompts = [TOKENS[start:] for start in (0, 9, 20)]
    runner = ModelRunner(bundle.manifest.contract, reference_executor(bundle), sequences=3)
    return runner, prompts, [producers.logits(model, prompt) for prompt in prompts]


@settings(max_examples=12)
@given(
    st.lists(
        st.lists(st.sampled_from([0, 1, 1, 3, 4, 5, 13]), min_size=3, max_size=3),
        min_size=1,
        max_size=4,
    )
)
def test_output_does_not_depend_on_neighbours_padding_chunks_or_earlier_requests(batched, schedule):
    runner, prompts, expected = batched
    reserved = [runner.allocator.reserve(len(prompt)) for prompt in prompts]
    try:
        for turn, counts in enumerate(schedule):
            starts = [sum(before[i] for before in schedule[:turn]) for i in range(len(counts))]
            active = [(i, starts[i], n) for i, n in enumerate(counts) if n]
            if active:
                actual = runner.step(
                    [(reserved[i], at, prompts[i][at : at + n], n) for i, at, n in active]
                )
                wanted = np.concatenate([expected[i][at : at + n] for i, at, n in active])
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-4)
    finally:
        for blocks in reserved:  # as a request that overflowed would leave them
            for pool in runner.contract.pools:
                for name in pool.inputs:
                    runner.pools.feeds[name][blocks.entries[pool.table]] = float("nan")
            runner.allocator.release(blocks)


def test_every_cache_starts_256_bytes_apart(batched):
    runner = batched[0]
    for pool in runner.contract.pools:
        assert len({runner.pools.feeds[name].data_ptr() % 256 for name in pool.inputs}) == 1


def test_full_pools_refuse_a_request_and_lose_nothing(batched):
    pools = batched[0].allocator
    for _ in range(2):
        reserved = [pools.reserve(256) for _ in range(3)]
        with pytest.raises(trtq.TrtqError, match="full"):
            pools.reserve(1)
        for blocks in reserved:
            pools.release(blocks)


@pytest.mark.parametrize("prompt", ["Hello", CHAT])
def test_greedy_text_is_transformers(plain_llama, prompt, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain_llama)
    if isinstance(prompt, str):
        ids = tokenizer(prompt)["input_ids"]
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(plain_llama).encode(prompt) == ids
    generated = producers.dequantized_model(plain_llama).generate(
        torch.tensor([ids]), max_new_tokens=40, do_sample=False
    )
    expected = tokenizer.decode(generated[0, len(ids) :], skip_special_tokens=True)
    assert on_cpu(plain_llama, tmp_path / "bundle").generate(
        prompt, max_tokens=40
    ) == expected.rstrip("\ufffd")


def test_generation_stops_at_any_end_token_and_at_the_context_limit(plain_llama, copy_of, tmp_path):
    folder = copy_of(plain_llama)
    model = on_cpu(folder, tmp_path / "short", limits={"max_seq_len": 12})
    assert model.generate("Hello", max_tokens=500) == model.generate("Hello", max_tokens=6) != ""
    with editing_json(folder / "generation_config.json") as config:
        config["eos_token_id"] = [
            2,
            int(model.logits(Tokenizer(folder).encode("Hello"))[-1].argmax()),
        ]
    assert on_cpu(folder, tmp_path / "stopping").generate("Hello") == ""


def test_a_chat_template_cannot_reach_python(plain_llama, copy_of):
    folder = copy_of(plain_llama)
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(trtq.TrtqError, match="unsafe"):
        Tokenizer(folder).encode(CHAT)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([]), "empty"),
        (lambda model: model.logits([272]), "272 is not in 0 to 271"),
        (lambda model: model.logits([-1]), "-1 is not in"),
        (lambda model: model.logits([[1, 2]]), "flat sequence"),
        (lambda model: model.logits([1] * 257), "257 tokens.*room for 256"),
        (lambda model: model.logits([1], chunk=0), "chunk is 0"),
        (lambda model: model.generate("x", max_tokens=0), "max_tokens is 0"),
        (lambda model: model.generate("\ud800"), "not valid Unicode"),
    ],
)
def test_a_bad_request_is_named(fp8_bundle, call, message):
    with pytest.raises(trtq.TrtqError, match=message):
        call(trtq.load(fp8_bundle, "reference"))


@pytest.mark.skipif(local_gpu() is not None, reason="needs a machine without a GPU")
def test_the_cpu_is_never_used_without_saying_so(fp8_bundle):
    with pytest.warns(UserWarning, match="on the CPU"):
        model = trtq.load(fp8_bundle)
    assert model.executor == "reference"
    result = cli("run", fp8_bundle, "-", "--max-tokens", "9", stdin="Hi")
    assert "on the CPU" in result.stderr
    assert (
        len(result.stdout)
        == len(model.generate([{"role": "user", "content": "Hi"}], max_tokens=9)) + 1
    )
    assert "no NVIDIA GPU" in cli("run", fp8_bundle, "Hi", "--executor", "engine", status=1).stderr


def test_ctrl_c_between_scheduling_and_running_leaves_no_prefix_behind(fp8_bundle, monkeypatch):
    model, prompt = trtq.load(fp8_bundle, "reference"), "A prompt that fills a page or two. " * 2
    scheduler = model._session.engine_core.scheduler
    schedule = scheduler.schedule

    def interrupted():
        schedule()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scheduler, "schedule", interrupted)
        model.generate(prompt, max_tokens=4)
    expected = trtq.load(fp8_bundle, "reference").generate(prompt, max_tokens=4)
    assert model.generate(prompt, max_tokens=4) == expected
    assert scheduler.num_cached_tokens == 0
