"""The model of a decode step's memory traffic."""

import json

import pytest
from support.helpers import build, cli, cli_json
from support.synthetic import write_checkpoint

from trtq.backends.tensorrt.layer_report import ReportedKernel, ReportedTensor
from trtq.backends.tensorrt.traffic import decode_step
from trtq.core.contract import Contract, Pool, Weight


def test_a_case_that_is_worked_out_on_paper():
    def weight(name, dtype, shape, tensor=None, **options):
        return Weight(name=name, dtype=dtype, shape=shape, tensors=[tensor or name], **options)

    contract = Contract(
        **{"dtype": "bfloat16", "vocab_size": 100, "page_size": 32, "products": []},
        **{"max_batch_size": 8, "max_seq_len": 4096, "max_chunk": 2, "max_prefill_batch": 1},
        weights=[
            weight("table", "bfloat16", [100, 10], share=0.01, gathered=True),
            weight("head", "bfloat16", [100, 10], "table"),  # tied
            weight("bank", "fp4", [16, 20, 10], share=2 / 16, gathered=True),
        ],
        pools=[
            Pool(
                name="k",
                role="kv_cache",
                dtype="fp8",
                row=[2, 4],
                table="page_table",
                inputs=["a.k"],
            ),
            Pool(
                name="s", role="state", dtype="float32", row=[5, 7], table="slots", inputs=["m.s"]
            ),
        ],
    )
    x, scores = (
        ReportedTensor("x", (-1, 10), "bfloat16"),
        ReportedTensor("scores", (-1, -1, 2), "float32"),
    )

    def kernel(inputs, outputs, kind="kgen"):
        named = [ReportedTensor(i, (), None) if isinstance(i, str) else i for i in inputs]
        return ReportedKernel("", kind, named, outputs, ["a/Mul"])

    kernels = [
        kernel(["table"], [x]),
        kernel([scores], [], "allocate"),
        kernel([x, x, "a.k", ReportedTensor("page_table", (-1, -1), None)], [scores]),
        kernel([scores, "m.s"], [ReportedTensor("new", (1, -1, 5, 7), "float32")]),
        kernel([x, "bank", "head"], [ReportedTensor("logits", (-1, 100), "float32")]),
    ]
    step = decode_step(contract, kernels, batch=3, context=70)

    # 3 rows are padded to 4, and 3 pages to 4, which is 128 slots and 129 keys.
    expected = {
        "weights": (4 * 20 + 4 * 200 + 2000, 2000 + 3 * 200),
        "KV cache": (4 * 128 * 8, 3 * 70 * 8),
        "recurrent state": (2 * 4 * 140, 3 * 140),
        "temporaries that grow with the context": (2 * 4 * 129 * 8 + 4 * 4 * 4, 0),
        "other activations": (3 * 4 * 20 + 4 * 400, 0),
        "the runtime's stores and sampling": (4 * (2 * (8 + 140) + 3 * 400), 0),
    }
    assert {s.name: (s.bytes, s.floor_bytes) for s in step.sources} == expected
    assert (step.kernels, step.runtime_kernels) == (4, 2)
    assert (step.bytes, step.floor_bytes, step.ratio) == (24240, 4700, 24240 / 4700)
    assert step.sources[0].name == "temporaries that grow with the context"


@pytest.mark.parametrize(("algorithm", "kernels"), [("FP8", 10), ("NVFP4", 18)])
def test_llama_8b_layers_decode_without_a_copy_of_the_cache(algorithm, kernels, tmp_path):
    config = {
        **{"model_type": "llama", "vocab_size": 256, "num_hidden_layers": 2, "hidden_size": 4096},
        **{"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
        "quantization_config": {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": "FP8",
            "ignore": ["lm_head"],
        },
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_checkpoint(tmp_path, tmp_path / "model", hollow=True)
    bundle = build(tmp_path / "model", tmp_path / "bundle", limits={"max_seq_len": 8448})
    step = cli_json("inspect", bundle, "--batch", 8, "--context", 8192)["decode_step"]
    assert step["kernels"] == 2 * kernels + 2
    assert 1 < step["ratio"] < 1.3
    assert "not a measurement" in cli("inspect", bundle).stdout
    assert "up to 8 sequences" in cli("inspect", bundle, "--batch", 9, status=1).stderr
