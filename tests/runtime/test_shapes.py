"""The shapes that engines' steps are padded to."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devtools.idle_runtime import IdleExecutor, finish, request
from trtq.core.contract import Contract, Pool
from trtq.core.graph_spec import choose_graph, graph_specs
from trtq.core.shapes import Shape, ShapeBuckets
from trtq.runtime.engine_core import EngineCore
from trtq.runtime.model_runner import ModelRunner

KV = {"role": "kv_cache", "dtype": "float32", "row": [1]}
FULL = Pool(**KV, name="a", table="page_table", inputs=["k"])
WINDOW = Pool(**KV, name="b", table="page_table_w300", window=300, inputs=["w"])
STATE = Pool(name="c", role="state", dtype="float32", row=[1], table="slots", inputs=["s"])


def contract_of(pools=(FULL,), batch=64, longest=32768, chunk=2048, rows=4, skips=True):
    return Contract(
        **{"dtype": "float32", "vocab_size": 8, "page_size": 32, "weights": [], "products": []},
        **{"max_batch_size": batch, "max_seq_len": longest, "max_chunk": min(chunk, longest)},
        **{"max_prefill_batch": min(rows, batch), "may_skip_logits": skips, "pools": pools},
    )


class Padding(IdleExecutor):
    def __init__(self, contract, kernels):
        super().__init__(contract)
        self.kernels, self.shapes, self.seen = kernels, ShapeBuckets(contract, kernels), set()

    def pad(self, shape):
        return self.shapes.padded(shape)

    def warming_up(self, longest):
        return self.shapes.served(longest)

    def run(self, phase, feeds):
        ranges = self.contract.ranges(phase)
        assert ranges["batch"][0] <= len(feeds["input_ids"]) <= ranges["batch"][2]
        assert feeds["input_ids"].shape[1] <= ranges["tokens"][2]
        assert ranges["logits"][0] <= len(feeds["logit_rows"]) <= ranges["logits"][2]
        shape = Shape(phase, *feeds["input_ids"].shape, 0, len(feeds["logit_rows"]))
        if self.kernels == "segments":  # what its engines are compiled for
            self.seen |= {(phase, "tokens", shape.batch * shape.tokens), (phase, shape.logits or 1)}
        if self.kernels == "portable" or self.shapes.is_captured(shape):
            self.seen.add((phase, *((n, x.shape, x.data_ptr()) for n, x in feeds.items())))
        return super().run(phase, feeds)


@settings(max_examples=40)
@given(
    st.builds(
        contract_of,
        st.sampled_from([[FULL], [WINDOW], [STATE], [FULL, WINDOW], [FULL, STATE]]),
        st.sampled_from([1, 3, 6]),
        st.sampled_from([40, 700, 2500]),
        st.sampled_from([200, 512]),
        st.sampled_from([1, 4]),
        st.booleans(),
    ),
    st.sampled_from(["plugins", "segments", "portable"]),
    st.integers(0, 99),
)
def test_no_request_meets_a_shape_or_an_address_that_was_not_warmed_up(contract, kernels, seed):
    executor, generator = Padding(contract, kernels), random.Random(seed)
    runner = ModelRunner(contract, executor, contract.max_batch_size, "own")
    runner.warm_up()
    warm, core = set(executor.seen), EngineCore(runner, 99)
    for _ in range(12):
        length = min(contract.max_seq_len - 1, round(2 ** generator.uniform(0, 12)))
        shared = generator.randrange(length)
        prompt = [1] * shared + generator.choices(range(8), k=length - shared)
        core.scheduler.add(request(prompt, generator.randint(1, 4)))
    while not core.is_idle:
        assert not any(event.error for event in core.step())
    assert executor.seen <= warm


@pytest.mark.parametrize("batch", [17, 40])
def test_the_engine_for_large_batches_is_warmed_up_too(batch):
    contract = contract_of(batch=batch, longest=200).model_copy(update={"batch_decode_above": 16})
    runner = ModelRunner(contract, executor := Padding(contract, "portable"), batch)
    runner.warm_up()
    warm, executor.seen = executor.seen, set()
    finish(EngineCore(runner, 0), *(request([1] * 100, 30 + n) for n in range(batch)))
    assert executor.seen <= warm and {step[0] for step in executor.seen} == set(contract.phases)


@pytest.mark.parametrize(
    ("kernels", "decode", "captured"),
    [("portable", 7 * 9, 0), ("plugins", 7 * 6, 0), ("segments", 7 * 6, 13)],
)
def test_there_are_few_shapes(kernels, decode, captured):
    padding = ShapeBuckets(contract_of(), kernels)
    shapes = padding.served(32768)
    long = [shape for shape in shapes if shape.tokens > 1]
    assert (len(shapes) - len(long), sum(padding.is_captured(s) for s in long)) == (
        decode,
        captured,
    )
    assert len(long) <= (300 if kernels == "portable" else 50)
    largest = max(long, key=lambda shape: shape.logits)
    assert (largest.batch, largest.tokens, largest.logits) == (4, 2048, 2048)


def test_a_prompt_is_padded_by_at_most_half():
    shapes = ShapeBuckets(contract_of(), "segments")
    for tokens in range(256, 2049):
        shape = shapes.padded(shapes.exact(1, tokens, 0, 1))
        assert tokens <= shape.tokens <= 1.5 * tokens


@pytest.mark.parametrize("step", [(1, 1, 4096, 1), (1, 2048, 0, 0), (1, 2048, 2048, 1)])
def test_the_steps_of_a_prompt_of_4096_tokens_need_no_padding(step):
    shapes = ShapeBuckets(contract_of(), "segments")
    assert shapes.padded(shapes.exact(*step)) == shapes.exact(*step)


@pytest.mark.parametrize(
    ("rows", "tokens", "phase"),
    [(1, 1, "decode"), (16, 1, "decode"), (17, 1, "batch_decode"), (1, 2, "prefill")],
)
def test_a_step_gets_the_narrowest_graph_that_takes_it(rows, tokens, phase):
    specs = graph_specs(contract_of().model_copy(update={"batch_decode_above": 16}), None).values()
    assert choose_graph(specs, rows, tokens).phase == phase
    with pytest.raises(ValueError, match="no graph"):
        choose_graph(specs, 5, 2)
