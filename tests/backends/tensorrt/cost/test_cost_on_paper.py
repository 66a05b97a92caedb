"""Small graphs and layer reports, whose cost is worked out by hand."""

import pytest

from trtq.backends.tensorrt.cost.arithmetic import Arithmetic
from trtq.backends.tensorrt.cost.fusion import fuse
from trtq.backends.tensorrt.cost.model import StepCosts
from trtq.backends.tensorrt.cost.reported import ReportedStep
from trtq.backends.tensorrt.cost.step_graph import Load, StepGraph
from trtq.backends.tensorrt.cost.tally import Tally
from trtq.backends.tensorrt.layer_report import ReportedKernel, ReportedTensor, parse_report
from trtq.core.contract import Contract, Gemm, Pool, Weight, room_for
from trtq.errors import TrtqError
from trtq.formats.fp8 import dequantize
from trtq.graph.quantization import quantize
from trtq.graph.tensor import Graph
from trtq.runtime.kv_cache.allocator import Allocator
from trtq.runtime.scheduler import Scheduler, Sequence


def weight(name, dtype, shape, tensor=None, **options):
    return Weight(name=name, dtype=dtype, shape=shape, tensors=[tensor or name], **options)


def product(name, planned):
    return Gemm(node=name, modules=[name], weight=name, stored=planned, planned=planned)


CONTRACT = Contract(
    **{"dtype": "bfloat16", "vocab_size": 100, "page_size": 32},
    **{"max_batch_size": 8, "max_seq_len": 4096, "max_chunk": 40, "max_prefill_batch": 1},
    weights=[
        weight("table", "bfloat16", [100, 10], share=0.01, gathered=True),
        weight("head", "bfloat16", [100, 10], "table"),  # tied
        weight("bank", "fp8", [16, 20, 10], share=2 / 16, gathered=True),
    ],
    pools=[
        Pool(
            name="k", role="kv_cache", dtype="fp8", row=[2, 4], table="page_table", inputs=["a.k"]
        ),
        Pool(name="s", role="state", dtype="float32", row=[5, 7], table="slots", inputs=["m.s"]),
    ],
    products=[product("head", "bfloat16"), product("bank", "fp8")],
)


class Sketch(Graph):
    """A graph, and the layer report that a builder might give for it."""

    def __init__(self, phase):
        super().__init__()
        self.phase, self.report, self._covered = phase, [], 0
        self.rows, tokens = (1, "tokens") if phase == "prefill" else ("batch", 1)
        self.ids = self.input("input_ids", "int32", [self.rows, tokens])
        self.given = {w.name: self.input(w.name, w.dtype, w.shape) for w in CONTRACT.weights}

    def kernel(self, inputs, outputs, kind="kgen"):
        """It covers the nodes since the last one. Temporaries get names that say nothing."""
        nodes, self._covered = self._nodes[self._covered :], len(self._nodes)
        inputs, outputs = ([self._reported(t) for t in side] for side in (inputs, outputs))
        self.report.append(ReportedKernel("", kind, inputs, outputs, [n.name for n in nodes]))

    def _reported(self, tensor):
        is_input = any(value.name == tensor.name for value in self._inputs)
        shape = [-1 if length is None else length for length in tensor.shape]
        name = tensor.name if is_input else f"__temporary{id(tensor)}"
        return ReportedTensor(name, tuple(shape), None if tensor.dtype == "int32" else tensor.dtype)

    def indexed(self, contract=CONTRACT):
        return StepGraph(self.to_model(self.phase), contract, self.phase)

    def embed(self):
        x = self.given["table"].take(self.ids.reshape(-1))
        self.kernel([self.given["table"], self.ids], [x])
        return x

    def head(self, x):
        wanted = self.input("logit_rows", "int32", ["logits"])
        rows = x.take(wanted)
        self.kernel([x, wanted], [rows])
        logits = rows.op("Gemm", self.given["head"], transB=1)
        self.kernel([rows, self.given["head"]], [logits], "gemm")


def whole_model(phase, *, top_k=2, copies_the_bank=False):
    sketch = Sketch(phase)
    x, bank, one = sketch.embed(), sketch.given["bank"], sketch.constant(1, "float32")
    _, chosen = x.float().top(top_k)
    sketch.kernel([x], [chosen])
    values = dequantize(bank, one, "float32").take(chosen)
    if copies_the_bank:
        sketch.kernel([bank, chosen], [values])
    hidden = (values * x.float().unsqueeze(1, 2)).sum(-1)
    sketch.kernel([x, x, values] if copies_the_bank else [x, x, bank, chosen], [hidden])

    table = sketch.input("page_table", "int32", [sketch.rows, "page_table_width"])
    pool = sketch.input("a.k", "fp8", ["page_table_pool", 32, 2, 4])
    keys = dequantize(pool, one, "bfloat16").take(table).reshape(0, -1, 8)
    sketch.kernel([pool, table], [keys])
    sketch.kernel([keys], [], "allocate")
    slots = sketch.input("slots", "int32", [sketch.rows])
    states = sketch.input("m.s", "float32", ["slots_pool", 5, 7])
    sketch.kernel([states, slots], [states.take(slots).exp()])
    sketch.head(x)
    return sketch


def costs(contract=CONTRACT, **planted):
    def load(phase):
        sketch = whole_model(phase, **planted)
        return ReportedStep(sketch.indexed(contract), sketch.report)

    return StepCosts(contract, "portable", load)


def by_source(cost):
    return {row.name: (row.bytes, row.floor_bytes) for row in cost.sources}


def by_type(cost):
    return {row.operands: (row.flops, row.floor_flops) for row in cost.arithmetic}


def counted(sketch, **lengths):
    graph, tally = sketch.indexed(), Tally()
    shapes = graph.shapes({"batch": 1, "logits": 1} | lengths)
    ReportedStep(graph, sketch.report).add(tally, shapes, Load(1, lengths["tokens"], 0, 1))
    return tally


def test_a_decode_step():
    step = costs().decode_step(batch=3, context=70)

    # 3 rows are padded to 4, and 3 pages to 4, which is 128 slots.
    x, chosen, hidden, logits = 4 * 20, 4 * 2 * 4, 4 * 2 * 20 * 4, 4 * 200
    experts = 16 * (1 - (14 / 16) ** 3)
    assert by_source(step) == {
        "weights": (4 * 20 + 4 * 2 * 200 + 2000, round(2000 + experts * 200)),
        "KV cache": (4 * 128 * 8, 3 * 71 * 8),
        "recurrent state": (2 * 4 * 140, 2 * 3 * 140),
        "temporaries that grow with the context": (4 * 128 * 16 + 4 * 4 * 4, 0),
        "other activations": (6 * x + 2 * chosen + hidden + logits + 3 * 4 * 4, 0),
        "the runtime's stores and sampling": (4 * 2 * (8 + 140) + 3 * 3 * 400, 0),
    }
    assert by_type(step) == {
        "float32": (2 * 4 * 2 * 200, 0),
        "fp8": (0, 2 * 3 * 2 * 200),
        "bfloat16": (2 * 4 * 1000, 2 * 3 * 1000),
    }
    assert (step.kernels, step.runtime_kernels) == (7, 2)
    assert (step.bytes, step.floor_bytes, step.ratio) == (23968, 5600, 23968 / 5600)
    assert (step.flops, step.floor_flops) == (11200, 8400)
    assert step.sources[0].name == "temporaries that grow with the context"
    assert sum(row.bytes for row in step.operations) == step.bytes


def test_a_prompt_is_all_of_its_chunks_and_its_floor_is_one_step():
    prefill = costs().prefill(100)

    # Chunks of 40, 40 and 20 tokens, of which the last is padded to 32. Their tables of 1, 2 and 3
    # pages are padded to 1, 16 and 16. Each asks for one row.
    experts = 16 * (1 - (14 / 16) ** 100)
    sources = by_source(prefill)
    assert sources["weights"] == (112 * (20 + 2 * 200) + 3 * 2000, round(2000 + experts * 200))
    assert sources["KV cache"] == (33 * 32 * 8, 100 * 8)
    assert sources["recurrent state"] == (3 * 2 * 140, 2 * 140)
    assert sources["the runtime's stores and sampling"] == (2 * (112 * 8 + 3 * 140) + 3 * 400, 0)
    assert (prefill.steps, prefill.kernels, prefill.runtime_kernels) == (3, 21, 6)
    assert (prefill.flops, prefill.floor_flops) == (112 * 800 + 3 * 2000, 80000 + 2000)


def test_a_chunk_that_wants_no_logits_reads_no_head():
    skipping = CONTRACT.model_copy(update={"may_skip_logits": True})
    every, last = costs().prefill(120), costs(skipping).prefill(120)
    assert by_source(every)["weights"][0] - by_source(last)["weights"][0] == 2 * 2000
    assert (every.kernels - last.kernels, last.flops) == (2 * 2, last.floor_flops)


@pytest.mark.parametrize(("tokens", "padded"), [(1, 1), (40, 40), (41, 41), (100, 112)])
def test_a_prompt_takes_the_steps_that_the_scheduler_gives_it(tokens, padded):
    scheduler = Scheduler(Allocator(CONTRACT, room_for(CONTRACT, 1)), max_queue=1)
    scheduler.add(seq := Sequence([0] * tokens, max_tokens=1))
    steps = 0
    while seq.num_computed_tokens < tokens:
        assert len(scheduler.schedule().rows) == 1
        steps += 1
    prefill = costs().prefill(tokens)
    assert (prefill.steps, by_type(prefill)["float32"][0]) == (steps, padded * 800)


def test_a_copied_weight_is_the_largest_excess():
    sound, planted = costs().prefill(100), costs(copies_the_bank=True).prefill(100)
    assert "copies of weights" not in by_source(sound)
    # Each token's two experts are written in float32, and read back.
    assert planted.sources[0] == ("copies of weights", 2 * 112 * 2 * 200 * 4, 0)
    assert planted.floor_bytes == sound.floor_bytes


def test_twice_the_work_for_experts_is_twice_their_flops_over_the_same_floor():
    sound, planted = costs().prefill(100), costs(top_k=4).prefill(100)
    assert by_type(planted)["float32"][0] == 2 * by_type(sound)["float32"][0]
    assert by_source(planted)["weights"][0] - by_source(sound)["weights"][0] == 112 * 2 * 200
    assert planted.floor_flops == sound.floor_flops


def test_a_second_input_for_a_bank_does_not_raise_the_floor():
    again = weight("bank:again", "fp8", [16, 20, 10], "bank")
    contract = CONTRACT.model_copy(update={"weights": [again, *CONTRACT.weights]})
    assert costs(contract).decode_step(1, 70).floor_bytes == 2000 + 2 * 200 + 71 * 8 + 2 * 140


@pytest.mark.parametrize(("tokens", "blocks"), [(5, 1), (22, 2), (40, 2)])
def test_lengths_that_the_report_hides_are_those_of_the_graph(tokens, blocks):
    """Both temporaries are reported as [-1, 10]. One has a row a token, and one whole blocks."""
    sketch = Sketch("prefill")
    x = sketch.embed()
    rows = (x.size(0) * 3 + 63) / 64 * 64
    padded = x.take(sketch.constant(0, "int32").expand(rows))
    sketch.kernel([x], [padded])
    sketch.kernel([padded], [padded.exp()])
    assert {o.shape for kernel in sketch.report for o in kernel.outputs} == {(-1, 10)}
    moved = counted(sketch, tokens=tokens).bytes_by_source["other activations"]
    assert moved == tokens * 4 + (2 * tokens + 3 * 64 * blocks) * 20


def test_flops_have_the_operand_type_that_the_builder_chose():
    def one_product(*, falls_back):
        sketch = Sketch("prefill")
        one, x = sketch.constant(1, "float32"), sketch.embed()
        codes = quantize(x, one)
        sketch.kernel([x], [codes])
        bank = dequantize(sketch.given["bank"], one, "bfloat16").permute(0, 2, 1)
        y = dequantize(codes, one, "bfloat16") @ bank
        sketch.kernel([x if falls_back else codes, sketch.given["bank"]], [y], "gemm")
        return counted(sketch, tokens=7).flops_by_type

    assert one_product(falls_back=False) == {"fp8": 2 * 7 * 3200}
    assert one_product(falls_back=True) == {"bfloat16": 2 * 7 * 3200}


@pytest.mark.parametrize(("causal", "pairs"), [(0, 6 * 6), (1, 6 * 7 // 2)])
def test_attention_skips_the_keys_that_causality_hides(causal, pairs):
    sketch = Sketch("prefill")
    q = sketch.embed().reshape(1, -1, 2, 5).permute(0, 2, 1, 3)
    q.op("Attention", q, q, is_causal=causal)
    graph, tally = sketch.indexed(), Tally()
    shapes = graph.shapes({"batch": 1, "tokens": 6})
    Arithmetic(graph, graph.nodes, {}).add(tally, shapes, Load(1, 6, 0, 1))
    assert tally.flops == 2 * 2 * (5 + 5) * pairs


@pytest.mark.parametrize("window", [None, 1, 4, 9, 100])
@pytest.mark.parametrize("context", [0, 3, 20])
def test_the_keys_that_tokens_see_are_counted_as_one_by_one(window, context):
    each = [min(context + token + 1, window or 1000) for token in range(7)]
    assert Load(2, 7, context, 1).keys_seen(window) == 2 * sum(each)


def test_without_a_report_elementwise_nodes_are_one_kernel_before_each_product():
    sketch = Sketch("prefill")
    one, x = sketch.constant(1, "float32"), sketch.embed()
    bank = dequantize(sketch.given["bank"], one, "bfloat16").reshape(320, 10)
    y = dequantize(quantize(x.silu(), one), one, "bfloat16").op("Gemm", bank, transB=1)
    result = y.slice(0, 10).exp() + x
    graph, tally = sketch.indexed(), Tally()
    shapes = graph.shapes({"batch": 1, "tokens": 7})
    for kernel in fuse(graph, graph.nodes, [result.name]):
        kernel.add(tally, graph, shapes)

    before = 4 + 20 + 20 + 10  # for a token: its id and embedding in, and x and its codes out
    after = 20 + 20 + 20  # a slice of y and x in, and the result out
    assert tally.launches == {"norms and other elementwise work": 2, "linear modules": 1}
    assert tally.bytes_by_operation == {
        "norms and other elementwise work": 7 * (before + after),
        "linear modules": 7 * (10 + 640) + 3200,
    }
    arithmetic = Tally()
    Arithmetic(graph, graph.nodes, {}).add(arithmetic, shapes, Load(1, 7, 0, 1))
    assert arithmetic.flops_by_type == {"fp8": 2 * 7 * 3200}


def test_a_shape_that_depends_on_data_is_refused_by_name():
    sketch = Sketch("prefill")
    sketch.embed().op("NonZero")
    with pytest.raises(TrtqError, match=r"NonZero_t2 cannot be modelled: its shape depends on"):
        sketch.indexed()


def test_a_report_gives_the_width_of_each_integer_type():
    types = ["Bool", "Int32", "Int64", "FP4"]
    listed = ", ".join(
        f"{{ Name: x, Dimensions: [-1,8], Datatype: {t}, Format: x }}" for t in types
    )
    (kernel,) = parse_report(f"Name: k, LayerType: kgen, Inputs: [ {listed}], Outputs: []")
    assert [operand.bits for operand in kernel.inputs] == [8, 32, 64, 4]
