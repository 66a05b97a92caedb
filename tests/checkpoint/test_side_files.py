"""Files beside the weights: those that change the model, and those that text needs."""

import json

import pytest

import trtq
from devtools.helpers import build, editing_json, findings
from trtq.building.plan import plan_checkpoint
from trtq.building.sources import config_for
from trtq.checkpoint.folder import read_folder
from trtq.checkpoint.text_files import why_no_text
from trtq.runtime.text.tokenizer import Tokenizer

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 17209920\n"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


@pytest.fixture
def llama(plain_llama, copy_of):
    return copy_of(plain_llama)


def named_template(text):
    return json.dumps({"chat_template": [{"name": "tool_use", "template": text}]})


def problems(plan):
    return findings(plan, "error") | findings(plan, "warning")


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_stops_the_build(llama, weights, tmp_path):
    (llama / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4}')
    (llama / weights).touch()
    assert list(problems(trtq.plan(llama))) == ["adapter-unmerged"]
    with pytest.raises(trtq.TrtqError, match=f"adapter_config.json and {weights}.*Merge"):
        build(llama, tmp_path / "bundle")


@pytest.mark.parametrize(
    "name",
    [
        "adapter_config.json",
        "adapter_model.safetensors",
        "adapters.npz",
        "pytorch_lora_weights.safetensors",
        "modelopt_state.pth",
        "vllm_fq_modelopt_state.pth",
        "quantization_map.json",
        "kv_cache_scales.json",
        "input_scales.safetensors",
        "rotation.bin",
        "delta.safetensors",
        "modules.json",
    ],
)
def test_a_file_that_may_change_the_model_is_named(llama, name):
    (llama / name).touch()
    is_needed = any(word in name for word in ("modelopt_state", "rotation", "delta"))
    severity, code = ("error", "file-untrusted") if is_needed else ("warning", "file-ignored")
    assert name in findings(trtq.plan(llama), severity)[code]
    assert problems(trtq.plan({"model": llama, "trust_keys": [name]})) == {}


def test_a_dangling_link_is_not_an_absent_template(llama):
    (llama / "chat_template.jinja").unlink()
    (llama / "chat_template.jinja").symlink_to("../blobs/gone")
    assert "chat_template.jinja" in findings(trtq.plan(llama), "error")["file-unreadable"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_broken_template_is_not_exported(llama, tmp_path):
    (llama / "chat_template.jinja").write_text("version https://git-lfs.github.com/spec/v1\n")
    target = {"gpu": "h100", "backend": "tensorrt-llm"}
    with pytest.raises(trtq.TrtqError, match=r"chat_template\.jinja"):
        build(llama, tmp_path / "bundle", "lower", target=target)


def test_the_usual_neighbours_of_weights_are_no_problem(llama):
    usual = ["README.md", "recipe.yaml", "training_args.bin", "pytorch_model.bin", "flora.bin"]
    for name in (*usual, "modeling_llama.py", "._adapter_model.bin", "consolidated.safetensors"):
        (llama / name).touch()
    plan = trtq.plan(llama)
    assert problems(plan) == {}
    assert "(consolidated.safetensors)" in findings(plan, "note")["left-out"]


def test_a_shard_may_have_any_name(llama):
    (llama / "model.safetensors").rename(llama / "input_scales.safetensors")
    assert problems(trtq.plan(llama)) == {}


def test_a_listing_stands_for_files_that_are_not_downloaded(llama):
    listed = {path.name for path in llama.iterdir()}
    for name in TOKENIZER:
        (llama / name).unlink()

    def codes(files):
        plan, _ = plan_checkpoint(read_folder(llama, files), config_for(llama, []))
        return [finding.code for finding in plan.findings]

    assert codes(listed) == []
    assert codes(listed - {"tokenizer.json"}) == ["text-unavailable"]
    assert codes(listed | {"adapter_config.json", "adapter_model.bin"}) == ["adapter-unmerged"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", POINTER, "git lfs pull"),
        ("tokenizer.json", "", "can be loaded"),
        ("tokenizer.json", '{"model": {"type": "Novel", "vocab": {}}}', "can be loaded"),
        ("generation_config.json", '{"eos_token_id": 2,}', "not valid JSON"),
        ("tokenizer_config.json", POINTER, "git lfs pull"),
        ("tokenizer_config.json", '{"eos_token": {"text": "</s>"}}', "`eos_token`"),
        ("special_tokens_map.json", "[]", "JSON"),
        ("chat_template.json", '{"chat_template": ["{{ x }}"]}', "`chat_template`"),
        ("chat_template.jinja", POINTER, "git lfs pull"),
        ("chat_template.jinja", "{% for m in messages %}{{m", "not a valid template"),
        ("chat_template.json", '{"chat_template": "{% if %}"}', "not a valid template"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "`eos_token_id`"),
        ("generation_config.json", POINTER, "git lfs pull"),
        ("chat_template.jinja", "\ufeff" + POINTER, "never reads `messages`"),
        ("chat_template.jinja", "", "never reads `messages`"),
        ("chat_template.jinja", "<html>No messages here: 404</html>", "never reads `messages`"),
        ("chat_template.jinja", "../../blobs/0123abcd", "never reads `messages`"),
        ("chat_template.jinja", "{{ messages }}" + "\0" * 64, "zero bytes"),
        ("chat_template.jinja", "<<<<<<< HEAD\n{{ messages }}\n=======\n>>>>>>> b", "conflict"),
        ("tokenizer_config.json", json.dumps({"chat_template": POINTER}), "never reads"),
        ("chat_template.json", named_template("{% if %}"), "not a valid template"),
        ("chat_template.json", named_template(POINTER), "never reads"),
    ],
)
def test_a_broken_text_file_is_named_by_the_plan_and_gives_no_text(llama, name, content, cause):
    (llama / name).write_text(content)
    why = why_no_text(llama)
    assert why.startswith(name) and cause in why
    found = problems(trtq.plan(llama))
    assert list(found) == ["text-unavailable"] and why in found["text-unavailable"]
    with pytest.raises(trtq.TrtqError, match=f"^{name}.* Restore that file"):
        Tokenizer(llama)


@pytest.mark.filterwarnings("ignore:text-unavailable")
def test_a_bundle_with_a_broken_template_gives_logits_and_no_text(llama, tmp_path):
    (llama / "chat_template.jinja").write_text(POINTER)
    model = trtq.load(build(llama, tmp_path / "bundle", "lower"), "reference")
    assert len(model.logits([1, 2, 3])) == 3
    for prompt in ("Hi", [{"role": "user", "content": "Hi"}]):
        with pytest.raises(trtq.TrtqError, match="git lfs pull"):
            model.generate(prompt)


def test_what_the_runtime_can_load_is_not_called_broken(llama):
    (llama / "chat_template.jinja").unlink()
    with editing_json(llama / "tokenizer_config.json") as config:
        config["chat_template"] = [{"name": "default", "template": "{{ messages[0].content }}"}]
        config["eos_token"] = {"content": "</s>", "lstrip": False}
        config["add_bos_token"] = True
    (llama / "generation_config.json").write_text(json.dumps({"eos_token_id": [2]}), "utf-16")
    assert why_no_text(llama) is None
    assert Tokenizer(llama).encode([{"role": "user", "content": "a"}])


def test_another_kind_of_vocabulary_is_named(llama):
    for name in TOKENIZER:
        (llama / name).unlink()
    (llama / "tekken.json").write_text("{}")
    assert "tekken.json" in findings(trtq.plan(llama), "warning")["text-unavailable"]


def test_weights_without_a_tokenizer_build_with_a_note(llama, tmp_path):
    for name in TOKENIZER:
        (llama / name).unlink()
    plan = trtq.plan(llama)
    assert problems(plan) == {} and "tokenizer-absent" in findings(plan, "note")
    assert why_no_text(llama) == "tokenizer.json is missing."
    build(llama, tmp_path / "bundle", "lower")


def test_configs_alone_need_no_tokenizer(llama):
    for name in ("model.safetensors", "tokenizer.json"):
        (llama / name).unlink()
    assert [finding["code"] for finding in trtq.plan(llama)["findings"]] == ["weights-absent"]
