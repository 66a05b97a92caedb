"""Changes one key of a tiny model's config.json, and holds trtq to transformers' logits."""

import copy
import dataclasses
import functools
import json
import random
import re
import shutil
import warnings
import zlib
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from devtools import producers
from devtools.helpers import on_cpu
from trtq.core.findings import Fault
from trtq.errors import TrtqError
from trtq.models import define, keys

TOKENS = [token % 24 for token in producers.TOKENS[:20]]
REMOVED = ...
RIGHT = (
    "named",  # a finding names the key, and does not claim to follow transformers
    "same",  # neither trtq's parsed config nor transformers' model has changed
    "matches",  # it was built, and gave transformers' logits
    "no reference",  # transformers cannot run this config
)

_SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
_LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0}
_YARN = _LINEAR | {
    "rope_type": "yarn",
    "original_max_position_embeddings": 24,
    "beta_fast": 3.0,
    "beta_slow": 0.5,
    "mscale": 1.3,
    "mscale_all_dim": 0.7,
    "truncate": False,
}
_LLAMA3 = _LINEAR | {
    "rope_type": "llama3",
    "original_max_position_embeddings": 24,
    "low_freq_factor": 1.0,
    "high_freq_factor": 3.0,
}
_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_GROUPED = _EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
_LATENT = _GROUPED | {
    "head_dim": REMOVED,
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
}
_QWEN3_5 = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8}
_MIMO = _GROUPED | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 1,
    "head_dim": 24,
    "v_head_dim": 8,
    "sliding_window": 5,
}
_TEMPERED = _YARN | {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 8}
_MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_INDEXED = _LATENT | {"first_k_dense_replace": 0, "index_topk": 6}
_INDEXED |= {"index_n_heads": 24, "index_head_dim": 16}
OPTIONS = {
    "llama": {"rope_parameters": _LLAMA3},
    "mistral": {"sliding_window": 5, "rope_parameters": _LINEAR},
    "qwen2": _WINDOW | {"max_window_layers": 0},
    "qwen3": {"rope_parameters": _YARN},
    "qwen3_moe": _WINDOW | _EXPERTS | {"num_experts": 4},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE | {"intermediate_size": REMOVED},
    "nemotron_h": _GROUPED
    | {
        "num_hidden_layers": REMOVED,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 16,
    },
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 0, "rope_parameters": _YARN},
    "glm4_moe_lite": _LATENT | {"mlp_layer_types": ["sparse"]},
    "mimo_v2_flash": _MIMO,
    "ministral3": {"rope_parameters": _TEMPERED},
    "mistral4": _LATENT | {"n_group": 1, "rope_parameters": _TEMPERED | {"mscale_all_dim": 0.0}},
    "mixtral": _MIXTRAL | {"sliding_window": 5},
    "minimax_m2": _MIXTRAL,
    "glm4_moe": _GROUPED | {"first_k_dense_replace": 0, "use_qk_norm": True},
    "qwen3_next": _QWEN3_5_MOE | {"rope_parameters": REMOVED},
    "llama4_text": {
        "num_hidden_layers": 2,
        "num_local_experts": 4,
        "intermediate_size_mlp": 24,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 6,
        "floor_scale": 4,
    },
    "gemma4_text": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 5,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 48,
        "final_logit_softcapping": 3.0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
    },
    "laguna": _EXPERTS
    | {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "sliding_window": 5,
        "num_experts": 4,
        "shared_expert_intermediate_size": 8,
    },
    "deepseek_v32": _INDEXED | {"rope_parameters": _YARN},
    "glm_moe_dsa": _INDEXED | {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "gpt_oss": _MIXTRAL | {"num_hidden_layers": 2, "sliding_window": 5, "swiglu_limit": 0.5},
}
_INSIDE = {"kimi_k25": "deepseek_v3", "mistral3": "ministral3"}  # or else FAMILY_text
_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "patch_size": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}

# Keys that transformers reads though no config class declares them, and keys of other families.
_UNDECLARED = {
    "is_causal": False,
    "per_layer_config": {"0": {"rms_norm_eps": 0.5}},
    "rope_theta": 70.0,
    "rope_scaling": {"type": "linear", "factor": 3.0},
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 12,
    "sliding_window": 3,
    "sliding_window_size": 3,
    "attention_bias": True,
    "mlp_bias": True,
    "head_dim": 32,
    "routed_scaling_factor": 3.0,
    "norm_topk_prob": False,
    "n_group": 2,
    "scoring_func": "softmax",
    "first_k_dense_replace": 1,
    "layernorm_epsilon": 0.5,
    "swa_rope_theta": 70.0,
    "mamba_dt_min": 0.9,
    "mamba_dt_limit": [0.5, 0.9],
}
_ROPE = {
    "type": "linear",
    "partial_rotary_factor": 0.75,
    "factor": 3.0,
    "attention_factor": 1.5,
    "attn_factor": 1.5,
    "original_max_position_embeddings": 12,
    "mscale_all_dim": 2.0,
}
# Where twice the value would change too little, or there is no value to start from.
_OTHER = {
    "rms_norm_eps": 0.5,
    "layer_norm_epsilon": 0.5,
    "layernorm_epsilon": 0.5,
    "time_step_min": 0.9,
    "time_step_limit": [0.5, 0.9],
    "max_window_layers": 1,
    "mlp_only_layers": [0],
    "moe_latent_size": 16,
    "sliding_window": 3,
    "partial_rotary_factor": 0.75,
    "rope_type": "linear",
    "dtype": "float16",
    "problem_type": "regression",
    "architectures": ["Other"],
}
_NAMES = {
    "silu": "gelu",
    "relu2": "silu",
    "full_attention": "sliding_attention",
    "sliding_attention": "full_attention",
    "linear_attention": "full_attention",
    "sparse": "dense",
    "dense": "sparse",
}


class Change(NamedTuple):
    path: tuple[str, ...]
    value: object  # or REMOVED

    def applied(self, document):
        holder = document = copy.deepcopy(document)
        for key in self.path[:-1]:
            holder = holder[key]
        holder[self.path[-1]] = self.value
        if self.value is REMOVED:
            del holder[self.path[-1]]
        return document

    def __str__(self):
        return f"{'.'.join(self.path)} {'removed' if self.value is REMOVED else self.value}"


def _present(options):
    return copy.deepcopy({key: value for key, value in options.items() if value is not REMOVED})


def _tower(family):
    return dict(producers.TOWERS.get(family, _VISION))


def tiny_config(family):
    """The whole config.json of a tiny model, as transformers writes it."""
    if family == "mimo_v2":
        return _in_xiaomis_spelling(tiny_config("mimo_v2_flash"))
    if family in OPTIONS:
        options = _present(_SIZES | OPTIONS[family])
    else:
        options = {"text_config": tiny_config(_INSIDE.get(family, f"{family}_text"))}
        options["vision_config"] = _tower(family)
    return json.loads(json.dumps(transformers.AutoConfig.for_model(family, **options).to_dict()))


def _in_xiaomis_spelling(flash):
    ropes = flash.pop("rope_parameters")
    layers, mlps, epsilon = map(flash.pop, ("layer_types", "mlp_layer_types", "rms_norm_eps"))
    return flash | {
        "model_type": "mimo_v2",
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in layers],
        "moe_layer_freq": [int(kind == "sparse") for kind in mlps],
        "layernorm_epsilon": epsilon,
        "rope_theta": ropes["full_attention"]["rope_theta"],
        "swa_rope_theta": ropes["sliding_attention"]["rope_theta"],
        "partial_rotary_factor": 0.334,
        "swa_num_key_value_heads": 2 * flash["num_key_value_heads"],
        "add_swa_attention_sink_bias": True,
    }


def _in_transformers_spelling(xiaomi):
    """transformers has no `mimo_v2`, so its Flash model stands in. The defaults are Xiaomi's."""
    rest = {"attention_value_scale": None, "v_head_dim": xiaomi["head_dim"]} | xiaomi
    if rest.pop("swa_num_key_value_heads") != 2 * rest["num_key_value_heads"]:
        raise ValueError("transformers' sliding layers have twice the KV heads")
    if not rest.pop("add_swa_attention_sink_bias"):
        raise ValueError("transformers' sliding layers have sinks")
    theta, part = rest.pop("rope_theta", 1e4), rest.pop("partial_rotary_factor", None) or 1.0
    rope = {"rope_type": "default", "partial_rotary_factor": part} | rest.pop("rope_scaling", {})
    rope["rope_type"] = rope.pop("type", "default")
    return rest | {
        "model_type": "mimo_v2_flash",
        "layer_types": [
            ("full_attention", "sliding_attention")[n] for n in rest["hybrid_layer_pattern"]
        ],
        "mlp_layer_types": [("dense", "sparse")[n] for n in rest["moe_layer_freq"]],
        "rms_norm_eps": rest.get("layernorm_epsilon") or 1e-6,
        "rope_parameters": {
            "full_attention": rope | {"rope_theta": theta},
            "sliding_attention": rope | {"rope_theta": rest.get("swa_rope_theta") or theta},
        },
    }


def _other_values(key, value):
    if key in _OTHER and _OTHER[key] != value:
        return [_OTHER[key]]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return sorted({2 * value or 1, value // 2 or 2} - {value})
    if isinstance(value, float):
        return [2 * value or 0.25, value / 2 or 0.5]
    if isinstance(value, str):
        return [_NAMES.get(value, "other")]
    if isinstance(value, list) and value:
        first = value[0]
        return [[1 - first if first in (0, 1) else _NAMES.get(first, first), *value[1:]]]
    return [3] if value is None else []


def changes(document, seed=None, path=()):
    """Each key changed and removed.

    A seed picks one other value for each key. Without one, every value and null is tried, and the
    vision tower's keys are too.
    """
    known = dict(document)
    if kind := document.get("model_type"):
        config = transformers.CONFIG_MAPPING["mimo_v2_flash" if kind == "mimo_v2" else kind]
        known = {field.name: None for field in dataclasses.fields(config)} | known
        for pair in config.attribute_map.items():
            known |= dict.fromkeys(pair, document.get(pair[0], document.get(pair[1])))
    for key, value in known.items():
        if key == "model_type" and not path:
            continue
        at = (*path, key)
        others = _other_values(key, value)
        if seed is None:
            others += [None] if value is not None else []
        elif others:
            others = [random.Random(f"{seed} {at}").choice(others)]
        yield from (Change(at, other) for other in others)
        if key in document:
            yield Change(at, REMOVED)
        closed = ["id2label", "label2id"] + ([] if seed is None else ["vision_config"])
        if isinstance(value, dict) and key not in closed:
            yield from changes(value, seed, at)
    if "vision_config" not in path:
        added = _UNDECLARED if kind else _ROPE
        yield from (Change((*path, key), value) for key, value in added.items() if key not in known)


def _their_config(document):
    document = copy.deepcopy(document)
    if document["model_type"] == "mimo_v2":
        document = _in_transformers_spelling(document)
    if "text_config" in document and not document.get("vision_config"):
        document["vision_config"] = _tower(
            document["model_type"]
        )  # the default tower takes gigabytes
    return transformers.CONFIG_MAPPING[document["model_type"]].from_dict(document)


@functools.cache
def _random_weight(name, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) > 1:
        return values * (1.0 if "embed" in name else shape[-1] ** -0.5) / 2
    return values * 0.3 + (-2.0 if name.endswith("A_log") else "correction" not in name)


def their_model(document):
    """transformers' model of this config, with weights that depend only on name and shape."""
    config = _their_config(document)
    with no_init_weights():
        model = producers.auto_class(config).from_config(config, dtype=torch.float32).eval()
    model.tie_weights()
    producers.as_its_makers_train_it(model)
    with torch.no_grad():
        for name, value in model.state_dict().items():
            value.copy_(_random_weight(name, tuple(value.shape)))
    return model


def their_logits(model):
    model.config.return_dict = model.config.get_text_config().return_dict = True
    return producers.logits(model, TOKENS)


def write(model, document, folder):
    # As transformers would write it, whatever it thinks of this config's harmless keys.
    with mock.patch.object(type(model.config), "save_pretrained"):
        model.generation_config = transformers.GenerationConfig()
        model.save_pretrained(folder, **producers.how_to_save(model))
    (folder / "config.json").write_text(json.dumps(document))
    return folder


def our_logits(folder, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        limits = {"max_batch_size": 1, "max_seq_len": 32}
        return on_cpu(
            folder, folder.with_name(f"{folder.name}-bundle"), limits=limits, **settings
        ).logits(TOKENS)


def our_reading(document):
    """The messages of trtq's findings, and every value that it parsed."""
    parsed, parse = [], keys.parse

    def recording(*arguments):
        parsed.append(parse(*arguments))
        return parsed[-1]

    with mock.patch.object(keys, "parse", recording):
        try:
            found = define(copy.deepcopy(document), None).inventory.findings
        except Fault as fault:
            found = [fault.finding]
    return [finding.message for finding in found], [section.model_dump() for section in parsed]


class Sweep:
    def __init__(self, family, folder):
        self.document, self.folder = tiny_config(family), folder
        messages, self.parsed = our_reading(self.document)
        assert messages == []
        model = their_model(self.document)
        self.config, self.logits = _their_config(self.document).to_dict(), their_logits(model)
        self.tensors = self._tensors(model)
        assert self._compare(model, self.document, self.logits) == "matches"

    def outcome(self, change):
        """One of `RIGHT`, or what went wrong."""
        document = change.applied(self.document)
        messages, parsed = our_reading(document)
        key = re.escape(change.path[-1])
        if messages and not any(re.search(rf"\b{key}\b", message) for message in messages):
            return f"a finding that does not name the key: {messages}"
        # A finding that claims to follow transformers is held to that.
        if not all(re.search("so does trtq|would apply|would not", text) for text in messages):
            return "named"
        try:
            if parsed == self.parsed and _their_config(document).to_dict() == self.config:
                return "same"
            model = their_model(document)
            expected = their_logits(model)
        except Exception:  # transformers refuses a config with errors of many types
            return "no reference"
        unchanged = parsed == self.parsed and self._tensors(model) == self.tensors
        if unchanged and np.allclose(expected, self.logits, rtol=0, atol=1e-5):
            return "same"
        return self._compare(model, document, expected)

    @staticmethod
    def _tensors(model):
        named = [*model.named_parameters(), *model.state_dict().items()]
        return [(name, value.shape) for name, value in named if "vis" not in name]

    def _compare(self, model, document, expected):
        trusted = [f.key for f in define(copy.deepcopy(document), None).inventory.findings]
        shutil.rmtree(self.folder / "case", ignore_errors=True)
        try:
            folder = write(model, document, self.folder / "case" / "model")
            actual = our_logits(folder, trust_keys=trusted)
        except TrtqError as error:
            return f"refused without naming the key: {error}"
        error = np.abs(actual - expected).max()
        return "matches" if error <= 1e-4 else f"logits differ by {error:.2g}"
