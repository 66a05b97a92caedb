"""Tiny checkpoints and their expected logits, from transformers and ModelOpt and not from trtq."""

import copy
import functools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from modelopt.torch.quantization.tensor_quant import fp8_eager
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

VOCAB = 272
TOKENS = torch.randint(3, VOCAB, (75,), generator=torch.Generator().manual_seed(1)).tolist()
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content | tojson }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
Model = Any  # one of transformers'
Tensors = dict[str, Tensor]
Array = NDArray[Any]

SIZES: dict[str, Any] = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
_TOWER |= {"num_attention_heads": 1}
TOWERS = {
    "kimi_k25": _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
    "mistral3": _TOWER | {"model_type": "pixtral", "image_size": 8},
    "gemma4": _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8},
    "llama4": _TOWER
    | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
    | {"image_size": 8},
}

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
torch.set_num_threads(1)


def auto_class(config: Any) -> Any:
    """With any tower, as the published checkpoints have one."""
    if hasattr(config, "vision_config") or config.model_type == "mistral4":
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def as_its_makers_train_it(model: Model) -> None:
    """transformers gives GLM's latent norms DeepSeek's epsilon."""
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm") and model.config.model_type.startswith("glm"):
            module.variance_epsilon = model.config.rms_norm_eps


def random_model(
    model_type: str, dtype: torch.dtype = torch.bfloat16, wrapper: str | None = None, **options: Any
) -> Model:
    """Every parameter is random and large enough to matter: norms, biases and routers too."""
    torch.manual_seed(0)
    settings = {key: value for key, value in (SIZES | options).items() if value is not ...}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    if wrapper:
        outer = {"text_config": config.to_dict(), "vision_config": copy.deepcopy(TOWERS[wrapper])}
        outer["tie_word_embeddings"] = config.tie_word_embeddings
        config = transformers.AutoConfig.for_model(wrapper, **outer)
    model = auto_class(config).from_config(config, dtype=dtype).eval()
    config.architectures = [type(model).__name__]
    as_its_makers_train_it(model)
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if name.endswith("A_log"):  # slow decay, so that the state carries over many tokens
                value.normal_(-2.0, 1.0)
            elif value.dim() == 1:
                value += torch.randn_like(value) * (0.05 if "correction" in name else 0.3)
            else:
                value.normal_(
                    std=1.0
                    if "embed" in name and not config.tie_word_embeddings
                    else value.shape[-1] ** -0.5
                )
    return model


def write_tokenizer(folder: Path) -> None:
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.add_special_tokens(symbols[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def how_to_save(model: Model) -> dict[str, bool]:
    """On the way back to Kimi's own names, transformers would call the layers `blocks`."""
    return {"save_original_format": model.config.model_type != "kimi_k25"}


def save(model: Model, folder: Path, **options: Any) -> Path:
    model.save_pretrained(folder, **how_to_save(model) | options)
    write_tokenizer(folder)
    return folder


def quantize(
    model: Model,
    folder: Path,
    recipe: str = "FP8_DEFAULT_CFG",
    *,
    kv_cache: bool = True,
    exclude: Sequence[str] = (),
    rules: Sequence[dict[str, Any]] = (),
) -> Path:
    config = copy.deepcopy(getattr(mtq, recipe))
    config["quant_cfg"] += copy.deepcopy(mtq.FP8_KV_CFG["quant_cfg"]) if kv_cache else []
    config["quant_cfg"] += [{"quantizer_name": f"*{name}.*", "enable": False} for name in exclude]
    config["quant_cfg"] += [
        {"quantizer_name": f"*{n}*", "enable": False} for n in ("vis", "projector")
    ]
    config["quant_cfg"] += rules
    with torch.no_grad():
        mtq.quantize(
            model, config, lambda m: m(torch.arange(3, 259).reshape(4, 64), use_cache=False)
        )
        export_hf_checkpoint(model, export_dir=folder)
    write_tokenizer(folder)
    return folder


def read_tensors(folder: Path) -> Tensors:
    return {k: v for shard in folder.glob("*.safetensors") for k, v in load_file(shard).items()}


def _dequantize(tensors: Tensors, module: str) -> Tensor:
    weight, scale = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
    if weight.dtype == torch.uint8:
        shape = torch.Size((weight.shape[0], weight.shape[1] * 2))
        return NVFP4QTensor(shape, torch.float32, weight).dequantize(
            scale=scale, double_scale=tensors[f"{module}.weight_scale_2"], block_sizes={-1: 16}
        )
    scale = scale.reshape(-1, 1) if scale.dim() == 1 else scale
    return FP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale)


def _dequantize_bank(tensors: Tensors, bank: str) -> Tensor:
    """ModelOpt stores these as [experts, inputs, outputs], and their scales likewise."""

    def expert(index: int) -> Tensor:
        own = {}
        for leaf, suffix in (
            ("", ""),
            ("_scale", "_weight_scale"),
            ("_scale_2", "_weight_scale_2"),
        ):
            if (tensor := tensors.get(bank + suffix)) is not None:
                own[f".weight{leaf}"] = tensor[index].t().contiguous() if tensor.dim() else tensor
        return _dequantize(own, "").T

    return torch.stack([expert(index) for index in range(len(tensors[bank]))])


def _stack_experts(tensors: Tensors) -> None:
    for at in [name.partition(".0.up_proj")[0] for name in tensors if "experts.0.up_proj" in name]:
        count = sum(name.startswith(f"{at}.") for name in tensors) // 3
        for bank, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
            rows = [[tensors.pop(f"{at}.{n}.{p}_proj.weight") for p in parts] for n in range(count)]
            tensors[f"{at}.{bank}_proj"] = torch.stack(list(map(torch.cat, rows)))


def _is_scale(name: str) -> bool:
    leaf = name.rpartition(".")[2]
    return "_scale" in leaf and leaf != "per_expert_scale"


def dequantized_model(folder: Path) -> Model:
    """transformers' model in float32, with weights that ModelOpt dequantized."""
    tensors = read_tensors(folder)
    plain = {k: v.float() for k, v in tensors.items() if not _is_scale(k)}
    for name in tensors:
        if name.endswith(".weight_scale"):
            module = name.removesuffix(".weight_scale")
            plain[f"{module}.weight"] = _dequantize(tensors, module)
        elif name.endswith("_proj_weight_scale"):
            bank = name.removesuffix("_weight_scale")
            plain[bank] = _dequantize_bank(tensors, bank)
    dequantized = folder.with_name(f"{folder.name}-dequantized")
    dequantized.mkdir()
    config = json.loads((folder / "config.json").read_text())
    if config.get("text_config", config)["model_type"] in ("gemma4_text", "mistral4"):
        _stack_experts(plain)  # transformers reads theirs in no other form
    save_file(plain, dequantized / "model.safetensors")
    config.pop("quantization_config", None)
    (dequantized / "config.json").write_text(json.dumps(config))
    model, report = auto_class(
        transformers.AutoConfig.from_pretrained(dequantized)
    ).from_pretrained(dequantized, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    shutil.rmtree(dequantized)
    return model


def logits(model: Model, tokens: Sequence[int] = TOKENS) -> Array:
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def round_to_nvfp4(x: Tensor, scale: Tensor) -> Tensor:
    packed, scales, _ = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=scale)
    return packed.dequantize(torch.float32, scale=scales, double_scale=scale, block_sizes={-1: 16})


def simulated_logits(folder: Path, tokens: Sequence[int] = TOKENS) -> Array:
    return logits(simulated_model(folder), tokens)


def simulated_model(folder: Path, *, per_token: bool = False) -> Model:
    """With ModelOpt's rounding of activations and of the KV cache, at the exported scales."""
    tensors, model = read_tensors(folder), dequantized_model(folder)
    for name, module in model.named_modules():
        if (scale := tensors.get(f"{name}.input_scale")) is not None:
            rounding = round_to_nvfp4 if f"{name}.weight_scale_2" in tensors else _round_to_fp8
            module.register_forward_pre_hook(lambda _, x, f=rounding, s=scale: f(x[0], s))
        elif per_token and f"{name}.weight_scale" in tensors:
            module.register_forward_pre_hook(lambda _, x: _round_each_token(x[0]))
        if f"{name}.k_proj.k_scale" in tensors:
            module.kv_scales = tensors[f"{name}.k_proj.k_scale"], tensors[f"{name}.v_proj.v_scale"]
        if f"{name}.0.gate_proj.{'weight' if per_token else 'input'}_scale" in tensors:
            module.forward = functools.partial(_rounded_experts, tensors, name)
    model.set_attn_implementation("rounded_kv")
    return model


def _rounded_experts(
    tensors: Tensors, name: str, hidden: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    """In place of transformers' gated experts, which are one module and take no hooks."""

    def project(expert: int, role: str, x: Tensor) -> Tensor:
        module = f"{name}.{expert}.{role}_proj"
        rounding = round_to_nvfp4 if f"{module}.weight_scale_2" in tensors else _round_to_fp8
        scale = tensors.get(f"{module}.input_scale")
        return (_round_each_token(x) if scale is None else rounding(x, scale)) @ _dequantize(
            tensors, module
        ).T

    total = torch.zeros_like(hidden)
    for expert in chosen.unique().tolist():
        rows, places = torch.where(chosen == expert)
        gate, up = (project(expert, role, hidden[rows]) for role in ("gate", "up"))
        result = project(expert, "down", torch.nn.functional.silu(gate) * up)
        total[rows] += result * shares[rows, places, None]
    return total


def _round_each_token(x: Tensor) -> Tensor:
    return fp8_eager(x, x.abs().amax(-1, keepdim=True))


def _round_to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return fp8_eager(x, scale * 448)


def _attention_with_rounded_kv(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Any:
    if hasattr(module, "kv_scales"):
        key, value = map(_round_to_fp8, (key, value), module.kv_scales)
    return sdpa_attention_forward(module, query, key, value, *rest, **options)


transformers.AttentionInterface.register("rounded_kv", _attention_with_rounded_kv)
AttentionMaskInterface.register("rounded_kv", sdpa_mask)
