"""The engine route's checkpoint: TensorRT-LLM's own names, and one file for each rank."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtq.backends.tensorrt_llm.architectures import ARCHITECTURES
from trtq.backends.tensorrt_llm.options import is_chunked, step_tokens
from trtq.backends.tensorrt_llm.prefill import has_fp8_attention
from trtq.backends.tensorrt_llm.route import route_of
from trtq.backends.tensorrt_llm.splitting import stages
from trtq.backends.tensorrt_llm.weights import WeightPart, input_scale
from trtq.checkpoint.tensors import Tensors
from trtq.checkpoint.writer import Entry, write_tensors
from trtq.config import LimitsSection
from trtq.core.declarations import Inventory, Split
from trtq.core.dtypes import DTYPES
from trtq.formats.nvfp4 import NVFP4_BLOCK
from trtq.models.layers.rope import read_parameters
from trtq.models.llama import LlamaConfig
from trtq.planning.plan import Plan
from trtq.util.files import require_space
from trtq.util.progress import Update

_NORMS = {
    "input_layernorm": "input_layernorm",
    "post_layernorm": "post_attention_layernorm",
    "attention.q_layernorm": "self_attn.q_norm",
    "attention.k_layernorm": "self_attn.k_norm",
}
# An engine's `mlp.gate` is the up projection.
_LINEARS = {
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.dense": ("self_attn.o_proj",),
    "mlp.fc": ("mlp.gate_proj",),
    "mlp.gate": ("mlp.up_proj",),
    "mlp.proj": ("mlp.down_proj",),
}


def _share(whole: range, index: int, count: int) -> range:
    return whole[len(whole) // count * index : len(whole) // count * (index + 1)]


class RankWriter:
    def __init__(
        self, plan: Plan, inventory: Inventory, config: Mapping[str, Any], tensors: Tensors
    ) -> None:
        self.plan, self.route = plan, route_of(plan)
        self.inventory, self.tensors = inventory, tensors
        self.config, self.parallel = LlamaConfig.read(dict(config)), plan.target.parallel
        self.kv_heads, self.head_size = inventory.caches[0].key
        # For each projection that is stored fused: the module that holds it, its rows and split.
        self._fused: dict[str, tuple[str, range, Split]] = {}
        for name, declared in inventory.modules.items():
            start, parent = 0, name.rpartition(".")[0]
            for leaf, outputs, split in declared.fuses:
                self._fused[f"{parent}.{leaf}"] = name, range(start, start + outputs), split
                start += outputs
        self.algorithms: dict[str, str | None] = {}  # by the engine's name for a linear module

    def write(self, out: Path, limits: LimitsSection, update: Update) -> list[str]:
        """Write the checkpoint, and return the flags that `trtllm-build` needs for it."""
        tensor, layers = self.parallel.tensor, self.inventory.layers
        places = itertools.product(stages(layers, self.parallel.pipeline), range(tensor))
        files = [list(self._rank(stage, index)) for stage, index in places]
        require_space(out, sum(entry.size for entries in files for entry in entries))
        for rank, entries in enumerate(files):
            update(f"rank {rank}", rank, len(files))
            write_tensors(out / f"rank{rank}.safetensors", entries)

        used = sorted(set(filter(None, self.algorithms.values())))
        quantization: dict[str, Any] = {
            "quant_algo": "MIXED_PRECISION" if len(used) > 1 else next(iter(used), None),
            "kv_cache_quant_algo": "FP8" if self.plan.kv_cache.dtype == "fp8" else None,
        }
        if len(used) > 1:
            listed = {name: {"quant_algo": a} for name, a in self.algorithms.items() if a}
            mixed = quantization | {"quantized_layers": listed}
            (out / "quant_cfg.json").write_text(json.dumps(mixed, indent=1))
        elif used:
            excluded = [name for name, algorithm in self.algorithms.items() if not algorithm]
            excluded += ["lm_head", "transformer.vocab_embedding"]
            quantization |= {"group_size": NVFP4_BLOCK, "exclude_modules": excluded}
        document = self._config(limits) | {"quantization": quantization}
        (out / "config.json").write_text(json.dumps(document, indent=1))
        return self._flags(used, limits)

    def _rank(self, stage: range, index: int) -> Iterator[Entry]:
        root, modules = self.inventory.root, self.plan.modules
        embedding = WeightPart.whole(self.plan, self.tensors, f"{root}embed_tokens")
        if stage.start == 0:
            yield self._unquantized("transformer.vocab_embedding", [embedding])
        for number, layer in enumerate(stage):  # each stage numbers its layers from 0
            ours, theirs = f"{root}layers.{layer}", f"transformer.layers.{number}"
            for name, source in _NORMS.items():
                if f"{ours}.{source}" in modules:
                    yield self._small(f"{theirs}.{name}.weight", f"{ours}.{source}.weight")
            for name, sources in _LINEARS.items():
                shards = [self._shard(f"{ours}.{source}", index) for source in sources]
                yield from self._linear(f"{theirs}.{name}", shards)
            if scales := self.plan.kv_cache.scales.get(f"{ours}.self_attn"):
                yield _scale(f"{theirs}.attention.kv_cache_scaling_factor", max(scales))
        if stage.stop == self.inventory.layers:
            yield self._small("transformer.ln_f.weight", f"{root}norm.weight")
            heads = [n for n, module in self.inventory.modules.items() if module.kind == "head"]
            head = WeightPart.whole(self.plan, self.tensors, heads[0]) if heads else embedding
            each = -(-len(head.rows) // self.parallel.tensor)  # the vocabulary is padded with zeros
            head = head.narrowed(head.rows[each * index : each * (index + 1)])
            yield self._unquantized("lm_head", [head], each - len(head.rows))

    def _shard(self, name: str, index: int) -> tuple[str, WeightPart]:
        """The stored module that holds `name`, and this rank's part of it."""
        if name in self._fused:
            name, rows, split = self._fused[name]
        else:
            declared = self.inventory.modules[name]
            rows, split = range(declared.shape[0]), declared.split
        part, count = WeightPart.whole(self.plan, self.tensors, name), self.parallel.tensor
        if split.along == "inputs":
            return name, part.narrowed(columns=_share(part.columns, index, count))
        if split.heads and count > split.heads:  # neighbours share a head
            index, count = index // (count // split.heads), split.heads
        return name, part.narrowed(_share(rows, index, count))

    def _linear(self, name: str, shards: list[tuple[str, WeightPart]]) -> Iterator[Entry]:
        (source, first), parts = shards[0], [part for _, part in shards]
        algorithm = self.algorithms[name] = self.route.algorithms.get(source)
        rows, columns = sum(len(part.rows) for part in parts), len(first.columns)
        if f"{source}.bias" in self.inventory.parameters:  # whole on each rank if columns are cut
            biases = [
                self.tensors.array(f"{n}.bias")[p.rows.start : p.rows.stop] for n, p in shards
            ]
            yield Entry.of(f"{name}.bias", self.plan.dtype, np.concatenate(biases))
        if algorithm is None:
            yield self._unquantized(name, parts)
            return

        def codes() -> Iterator[Any]:
            return (piece for part in parts for piece in part.codes())

        yield _scale(f"{name}.activation_scaling_factor", input_scale(self.plan, source))
        if algorithm == "FP8":
            yield Entry(f"{name}.weight", "fp8", (rows, columns), codes)
            yield _scale(f"{name}.weights_scaling_factor", first.scale)
            return
        yield Entry(f"{name}.weight", "uint8", (rows, columns // 2), codes)
        yield Entry(
            f"{name}.weights_scaling_factor",
            "fp8",
            (rows, columns // NVFP4_BLOCK),
            lambda: (piece for part in parts for piece in part.block_scales()),
        )
        yield _scale(f"{name}.weights_scaling_factor_2", first.scale)

    def _unquantized(self, name: str, parts: list[WeightPart], padding: int = 0) -> Entry:
        dtype, columns = self.plan.dtype, len(parts[0].columns)

        def pieces() -> Iterator[Any]:
            for part in parts:
                yield from part.values(dtype)
            yield np.zeros((padding, columns), DTYPES[dtype].numpy)

        rows = sum(len(part.rows) for part in parts) + padding
        return Entry(f"{name}.weight", dtype, (rows, columns), pieces)

    def _small(self, name: str, source: str) -> Entry:
        return Entry.of(name, self.plan.dtype, self.tensors.array(source))

    def _config(self, limits: LimitsSection) -> dict[str, Any]:
        config, family = self.config, self.plan.architecture or ""
        rope, parallel = read_parameters(config), self.parallel
        scaling = rope.model_dump(
            exclude={"rope_theta", "partial_rotary_factor", "truncate"}, exclude_none=True
        )
        positions = max(config.max_position_embeddings or 0, limits.max_seq_len)
        document = {
            "architecture": ARCHITECTURES[family][0],
            "dtype": self.plan.dtype,
            "logits_dtype": "float32",
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "intermediate_size": config.intermediate_size,
            "num_hidden_layers": self.inventory.layers,
            "num_attention_heads": config.num_attention_heads,
            "num_key_value_heads": self.kv_heads,
            "head_size": self.head_size,
            "hidden_act": "silu",
            "norm_epsilon": config.rms_norm_eps,
            "attn_bias": family == "qwen2" or (family != "mistral" and config.attention_bias),
            "mlp_bias": family == "llama" and config.mlp_bias,
            "position_embedding_type": "rope_gpt_neox",
            "max_position_embeddings": positions,
            "rotary_base": rope.rope_theta,
            "rotary_scaling": None
            if rope.rope_type == "default"
            else scaling | {"type": rope.rope_type},
            "use_parallel_embedding": False,
            "has_partial_lora_mask": False,
            "mapping": {
                "world_size": parallel.gpus,
                "tp_size": parallel.tensor,
                "pp_size": parallel.pipeline,
            },
        }
        return document | (
            {"qwen_type": family, "seq_length": positions} if "qwen" in family else {}
        )

    def _flags(self, used: list[str], limits: LimitsSection) -> list[str]:
        fp8_attention = has_fp8_attention(self.route, self.plan.modules, self.plan.kv_cache.dtype)
        paged = is_chunked(self.plan)
        flags = {
            "max_batch_size": limits.max_batch_size,
            "max_seq_len": limits.max_seq_len,
            "max_num_tokens": step_tokens(self.plan, limits),
            "kv_cache_type": "paged",
            "gemm_plugin": "nvfp4" if "NVFP4" in used else "disable" if used else "auto",
            "use_fused_mlp": "disable" if used else "enable",  # it would round both to one scale
            "use_paged_context_fmha": "enable" if paged else "disable",
            "use_fp8_context_fmha": "enable" if fp8_attention else "disable",
            "log_level": "info",
        }
        return [text for flag, value in flags.items() for text in (f"--{flag}", str(value))]


def _scale(name: str, value: float) -> Entry:
    return Entry.of(name, "float32", np.array([value]))
