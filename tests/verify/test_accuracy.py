"""`trtq eval`, against float64 formulas on transformers' logits."""

import json

import numpy as np
import pytest
import scipy.special
import transformers

from devtools import producers
from devtools.helpers import EXACT, build, cli, cli_json, editing_json, editing_tensors
from trtq import TrtqError
from trtq.building.quantizing.samples import CALIBRATION_TEXT, EVALUATION_TEXT
from trtq.runtime.model_runner import ModelRunner
from trtq.runtime.text.tokenizer import Tokenizer
from trtq.verify.accuracy import summarize, tokens_of

TEXT = "Some text, long enough for several windows: " + " ".join(map(str, range(0, 900, 7)))


@pytest.fixture(scope="module")
def exact(nvfp4_llama, tmp_path_factory):
    """It computes what transformers does with the dequantized weights."""
    limits = {"max_seq_len": 100, "max_batch_size": 1}
    folder = tmp_path_factory.mktemp("eval") / "bundle"
    return build(nvfp4_llama, folder, "lower", precision=EXACT, limits=limits)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def direct(folders, count, window):
    start, *tokens = transformers.AutoTokenizer.from_pretrained(folders[0]).encode(TEXT)[
        : count + 1
    ]
    parts = [tokens[first : first + window] for first in range(0, len(tokens), window)]
    q, p = (
        scipy.special.log_softmax(
            np.concatenate([producers.logits(m, [start, *x[:-1]]) for x in parts], dtype=float), 1
        )
        for m in map(producers.dequantized_model, folders)
    )
    return {
        "tokens": len(tokens),
        "perplexity": np.exp(-q[range(len(q)), tokens].mean()),
        "reference_perplexity": np.exp(-p[range(len(p)), tokens].mean()),
        "kl": scipy.special.rel_entr(np.exp(p), np.exp(q)).sum(1).mean(),
        "top1_agreement": np.mean(p.argmax(1) == q.argmax(1)),
    }


@pytest.mark.parametrize("count", [60, 201, 5000])
def test_the_figures_are_those_of_transformers(exact, nvfp4_llama, plain_llama, text, count):
    found = cli_json("eval", exact, "--against", plain_llama, "--text", text, "--tokens", count)
    expected = direct((nvfp4_llama, plain_llama), count, 100)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert 0 < found["kl_error"] < found["kl"] / 4


def test_an_unquantized_bundle_has_no_kl_and_stands_for_its_checkpoint(
    exact, plain_llama, tmp_path
):
    plain = build(plain_llama, tmp_path / "plain", "lower", precision=EXACT)
    same = cli_json("eval", plain, "--against", plain_llama, "--tokens", 300, "--max-kl", 1e-9)
    assert (same["top1_agreement"], same["passed"]) == (1, True)
    kls = [
        cli_json("eval", exact, "--against", model, "--tokens", 150)["kl"]
        for model in (plain, plain_llama)
    ]
    assert kls[0] == pytest.approx(kls[1], rel=1e-5)


def test_the_gate_catches_a_dropped_mlp(plain_llama, copy_of, tmp_path):
    with editing_tensors(broken := copy_of(plain_llama)) as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"].zero_()
    options = ["--against", plain_llama, "--tokens", 64, "--max-kl", 0.01]
    assert (
        "nats a token" in cli("eval", build(plain_llama, tmp_path / "a", "lower"), *options).stdout
    )
    result = cli("eval", build(broken, tmp_path / "b", "lower"), *options, "--json", status=1)
    assert "--max-kl is 0.01" in result.stderr
    assert json.loads(result.stdout)["kl"] > 0.01


@pytest.mark.filterwarnings("ignore:context-beyond-training")
def test_no_step_has_more_than_a_chunk_of_logits(plain_llama, tmp_path, monkeypatch):
    bundle = build(plain_llama, tmp_path / "bundle", "lower", limits={"max_seq_len": 700})
    step, counts = ModelRunner.step, []
    monkeypatch.setattr(
        ModelRunner, "step", lambda self, rows: counts.append(rows[0][3]) or step(self, rows)
    )
    cli("eval", bundle, "--against", plain_llama, "--tokens", 600)
    assert counts == [256, 256, 256, 256, 88, 88]  # the two models take turns


def test_models_that_cannot_be_compared_are_refused(exact, plain_llama, copy_of, tmp_path, text):
    def error(model, *more):
        return cli_json("eval", exact, "--against", model, *more, status=1)["error"]

    wider = producers.save(producers.random_model("llama", vocab_size=288), tmp_path / "wider")
    assert "vocabulary of 272 tokens" in error(wider)
    with editing_json((other := copy_of(plain_llama)) / "tokenizer.json") as document:
        vocab = document["model"]["vocab"]
        vocab["e"], vocab["t"] = vocab["t"], vocab["e"]
    assert "different tokenizers" in error(other)
    with editing_tensors(broken := copy_of(plain_llama, "broken")) as tensors:
        tensors["lm_head.weight"][3] = float("nan")
    assert "not finite" in error(broken)
    assert "does not exist" in error(tmp_path / "absent")
    assert "does not exist" in error("~no-such-user/model")
    assert "is a folder" in error(f"{plain_llama}@main")
    assert "Give one with plain text" in error(plain_llama, "--text", tmp_path / "absent.txt")
    text.write_text("a")
    assert "Give a longer one" in error(plain_llama, "--text", text)
    cli("eval", exact, "--against", plain_llama, "--max-kl", "nan", status=2)


def test_a_chat_that_has_its_answer_opens_no_other_turn(plain_llama):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    theirs, ours = transformers.AutoTokenizer.from_pretrained(plain_llama), Tokenizer(plain_llama)
    for messages, is_open in ((chat, False), (chat[:1], True)):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=is_open)
        assert tokens_of(ours, [messages], 100) == expected["input_ids"]
    ours.chat_template = None
    with pytest.raises(TrtqError, match=r"sample 2 of the text: .* no chat template"):
        tokens_of(ours, ["Hi", chat], 100)


def test_an_export_gets_figures_and_passes_no_gate(exact, plain_llama, tmp_path):
    target = {"gpu": "sm_120", "backend": "tensorrt-llm"}
    bundle = build(plain_llama, tmp_path / "bundle", "lower", target=target)
    result = cli("eval", bundle, "--against", plain_llama, "--tokens", 8, "--json")
    assert "figures leave out" in " ".join(result.stderr.split())
    assert json.loads(result.stdout)["unmeasured_exports"] == [str(bundle)]
    for ours, theirs in ((bundle, plain_llama), (exact, bundle)):
        error = cli_json("eval", ours, "--against", theirs, "--max-kl", 9, status=1)["error"]
        assert f"cannot judge {bundle}" in error


def test_a_bundle_passes_no_gate_against_itself(exact, tmp_path):
    (link := tmp_path / "link").symlink_to(exact)
    assert "itself" in cli_json("eval", exact, "--against", link, "--max-kl", 1, status=1)["error"]


def test_the_standard_error_allows_for_neighbours_that_err_together():
    random = np.random.default_rng(0)
    runs = [summarize(random.random((32, 4)).repeat(32, 0)) for _ in range(300)]
    spread = np.std([run.kl for run in runs])
    assert np.mean([run.kl_error for run in runs]) == pytest.approx(spread, rel=0.15)


def test_the_built_in_text_shares_no_phrase_with_the_calibration_text():
    def phrases(path):
        words = path.read_text().lower().split()
        return set(zip(*(words[start:] for start in range(5)), strict=False))

    assert not phrases(EVALUATION_TEXT) & phrases(CALIBRATION_TEXT)
