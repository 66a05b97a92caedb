"""The PyTorch route's checkpoint: ModelOpt's form, with exclusions under the runtime's names."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trtq.backends.tensorrt_llm.architectures import ARCHITECTURES, FUSED
from trtq.backends.tensorrt_llm.route import route_of
from trtq.backends.tensorrt_llm.weights import WeightPart, input_scale
from trtq.checkpoint.scheme import ROOTS
from trtq.checkpoint.tensors import INDEX, Tensors
from trtq.checkpoint.writer import Entry, write_tensors
from trtq.core.dtypes import UNQUANTIZED, Array, as_floats
from trtq.formats.nvfp4 import NVFP4_BLOCK
from trtq.models import nemotron_h
from trtq.planning.plan import Plan
from trtq.util.files import require_space
from trtq.util.progress import Update

_FUSED_INTO = {leaf: fused for fused, leaves in FUSED.items() for leaf in leaves}


def write_checkpoint(
    plan: Plan, config: Mapping[str, Any], tensors: Tensors, out: Path, update: Update
) -> list[str]:
    """Write the configs and the shards that change. Return those that do not, to be linked."""
    new: dict[str, list[Entry]] = defaultdict(list)  # by shard
    replaced: set[str] = set()
    for name, module in plan.modules.items():
        if (stored := module.stored) and (entries := _changed(plan, tensors, name)):
            new[tensors.table[stored.weight].shard] += entries
            replaced.update(stored.parts)
    changed = new.keys() | {tensors.table[name].shard for name in replaced}
    index = {entry.name: shard for shard, entries in new.items() for entry in entries}
    for name, info in tensors.table.items():
        if name not in replaced:
            index[name] = info.shard
            if info.shard in changed:
                copy = functools.partial(tensors.chunks, name)
                new[info.shard].append(Entry(name, info.dtype, info.shape, copy))

    require_space(out, sum(entry.size for entries in new.values() for entry in entries))
    for done, (shard, entries) in enumerate(new.items()):
        update(shard, done, len(new))
        write_tensors(out / shard, entries)
    documents = {
        INDEX: {"metadata": {}, "weight_map": index},
        "config.json": model_config(plan, config),
    }
    if quantization := _quantization(plan):
        producer = {"name": "modelopt", "version": "trtq"}
        documents["hf_quant_config.json"] = {"producer": producer, "quantization": quantization}
    for file, document in documents.items():
        (out / file).write_text(json.dumps(document, indent=1))
    return [shard for shard in tensors.shards if shard not in changed]


def _changed(plan: Plan, tensors: Tensors, name: str) -> list[Entry]:
    """A module's tensors, or none if those that it has will do."""
    stored, route = plan.modules[name].stored, route_of(plan)
    assert stored is not None
    if stored.format in UNQUANTIZED:
        return []
    part, shared = WeightPart.whole(plan, tensors, name), route.shared.get(name)
    if name not in route.algorithms:  # float32 is exact, and the runtime rounds it as it loads
        return [Entry(f"{name}.weight", "float32", stored.shape, lambda: part.values("float32"))]
    if shared and shared.by_loader:
        part = replace(part, scale=stored.weight_scale)
    entries = list(_quantized(plan, name, part, route.algorithms[name]))
    if shared and not shared.by_loader:
        return entries
    have = {n: tensors.table[n][:2] for n in stored.parts}
    return [] if have == {entry.name: (entry.dtype, entry.shape) for entry in entries} else entries


def _quantized(plan: Plan, name: str, part: WeightPart, algorithm: str) -> Iterator[Entry]:
    stored, (rows, columns) = part.stored, part.stored.shape

    def floats(leaf: str, *shape: int) -> Entry:
        def values() -> list[Array]:
            scales = (
                part.tensors.array(stored.scales) if stored.scales else np.full(shape, part.scale)
            )
            return [as_floats(scales)]

        return Entry(f"{name}.{leaf}", "float32", shape, values)

    if algorithm in ("FP8", "NVFP4"):
        yield Entry.of(f"{name}.input_scale", "float32", input_scale(plan, name))
    if "NVFP4" in algorithm:
        yield Entry(f"{name}.weight", "uint8", (rows, columns // 2), part.codes)
        yield Entry(
            f"{name}.weight_scale", "fp8", (rows, columns // NVFP4_BLOCK), part.block_scales
        )
        yield Entry.of(f"{name}.weight_scale_2", "float32", part.scale)
        return
    yield Entry(f"{name}.weight", "fp8", (rows, columns), part.codes)
    if algorithm == "FP8":
        yield Entry.of(f"{name}.weight_scale", "float32", part.scale)
    elif algorithm == "FP8_BLOCK_SCALES":
        yield floats("weight_scale_inv", -(-rows // 128), -(-columns // 128))
    else:
        yield floats("weight_scale", rows)


def _runtime_names(name: str, family: str) -> list[str]:
    """The names under which the runtime looks a module up: its own, and what it is fused into."""
    root = next((root for root in ROOTS if name.startswith(f"{root}layers.")), None)
    name = "model." + name.removeprefix(root) if root else name
    parent, _, leaf = name.rpartition(".")
    parents = [parent]
    if "qwen3_5" in family and parent.endswith(".mlp") and leaf.endswith("_proj"):
        parents.append(f"{parent}.mlp")  # a dense MLP is wrapped
    leaves = [leaf] if ".experts." in name else dict.fromkeys([leaf, _FUSED_INTO.get(leaf, leaf)])
    return [f"{place}.{end}" if place else end for place in parents for end in leaves]


def _quantization(plan: Plan) -> dict[str, Any] | None:
    algorithms, family = route_of(plan).algorithms, plan.architecture or ""
    used = sorted(set(algorithms.values()))
    if not used:
        return None
    excluded = ["lm_head"]
    for name, module in plan.modules.items():
        if name not in algorithms and module.kind not in ("norm", "embedding"):
            if module.kind == "expert":  # the runtime has one module for them all
                group = _runtime_names(module.declared.group or name, family)[0]
                excluded += [group, f"{group}.*"]
            else:
                excluded += _runtime_names(name, family)

    def settings(algorithm: str) -> dict[str, Any]:
        size = NVFP4_BLOCK if "NVFP4" in algorithm else {"FP8_BLOCK_SCALES": 128}.get(algorithm)
        return {"quant_algo": algorithm} | ({"group_size": size} if size else {})

    document: dict[str, Any]
    document = settings(used[0]) if len(used) == 1 else {"quant_algo": "MIXED_PRECISION"}
    document["kv_cache_quant_algo"] = "FP8" if plan.kv_cache.dtype == "fp8" else None
    document["exclude_modules"] = list(dict.fromkeys(excluded))
    if len(used) > 1:
        document["quantized_layers"] = {
            spelling: settings(algorithm)
            for name, algorithm in algorithms.items()
            for own in dict.fromkeys((name, plan.modules[name].declared.group or name))
            for spelling in _runtime_names(own, family)
        }
    return document


def model_config(plan: Plan, config: Mapping[str, Any]) -> dict[str, Any]:
    """Spell the config for transformers 4 too, which takes its defaults for keys that it lacks.

    Without `auto_map`, the runtime needs none of the checkpoint's code.
    """
    family = plan.architecture or ""
    is_tied = all(module.kind != "head" for module in plan.modules.values())
    if "qwen3_5" in family:  # as a text model, or the runtime would look for an image processor
        config, family = config.get("text_config") or config, family.removesuffix("_text") + "_text"
    dropped = ("quantization_config", "compression_config", "auto_map")
    result = {key: value for key, value in config.items() if key not in dropped}
    result |= {"model_type": family, "architectures": [ARCHITECTURES[family][0]]}
    result |= {"dtype": plan.dtype, "torch_dtype": plan.dtype, "tie_word_embeddings": is_tied}
    if family == "deepseek_v3":
        result.setdefault("moe_layer_freq", 1)
    if (rope := result.get("rope_parameters")) and "qwen3_5" not in family:
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        kind = scaling.get("rope_type") or scaling.get("type") or "default"
        if "rope_theta" in rope:
            result["rope_theta"] = rope["rope_theta"]
        if kind != "default" and not result.get("rope_scaling"):
            result["rope_scaling"] = scaling | {"type": kind}
    if family == "qwen3_moe" and "num_local_experts" in result:
        result.setdefault("num_experts", result["num_local_experts"])
    if family == "nemotron_h":
        pattern = "".join(nemotron_h.NemotronHConfig.read(dict(config)).pattern())
        result.pop("layers_block_type", None)
        result |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        # The names of layer types differ between releases of transformers, and the letters do not.
        if names := result.pop("mtp_layers_block_type", None):
            mtp = nemotron_h.NemotronHConfig.read(dict(config) | {"layers_block_type": names})
            result["mtp_hybrid_override_pattern"] = "".join(mtp.pattern())
    return result
