"""The `lower` stage's second half: everything in a bundle's `tensorrt_llm` folder but engines."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trtq.backends.tensorrt_llm.hugging_face import write_checkpoint
from trtq.backends.tensorrt_llm.ranks import RankWriter
from trtq.backends.tensorrt_llm.repository import write_repository
from trtq.backends.tensorrt_llm.weights import roundings
from trtq.bundle import TENSORRT_LLM, Bundle, Handover
from trtq.checkpoint.folder import TOKENIZER_FILES, Checkpoint
from trtq.config import LimitsSection
from trtq.files import copy_file, digest
from trtq.gpus import FP4_SM
from trtq.precision.convert import Conversion
from trtq.precision.inventory import Inventory
from trtq.precision.plan import Plan
from trtq.progress import Update
from trtq.schema import Schema
from trtq.text import read_json

_RECORD = ".record.json"


class _Record(Schema):
    handover: Handover
    linked: list[str]  # the checkpoint's shards that go beside the written ones as they are
    conversions: list[Conversion]


@dataclass
class HandedOver:
    """What this backend adds to a bundle."""

    handover: Handover | None = None
    conversions: list[Conversion] = field(default_factory=list)
    files: dict[str, Path] = field(default_factory=dict)  # by their place in the bundle

    @staticmethod
    def read(folder: Path, checkpoint: Path) -> "HandedOver":
        """From a folder that `write` filled."""
        record = _Record.model_validate_json((folder / _RECORD).read_bytes())
        linked = {f"{TENSORRT_LLM}/checkpoint/{name}": checkpoint / name for name in record.linked}
        handed = HandedOver(record.handover, record.conversions, linked)
        handed.add(folder, "")
        return handed

    def keep_engines(self, old: Bundle) -> bool:
        """Take over a bundle's engines, which a container may have built, if they still fit."""
        ours = f"{TENSORRT_LLM}/checkpoint/"
        before = {n: file.digest for n, file in old.manifest.files.items() if n.startswith(ours)}
        fits = (
            self.handover is not None
            and old.manifest.tensorrt_llm == self.handover
            and len(old.rank_engines()) == self.handover.gpus
            and not old.damage(f"{TENSORRT_LLM}/engines/")
            and before == {n: digest(path) for n, path in self.files.items() if n.startswith(ours)}
        )
        if fits:
            self.add(old.folder / TENSORRT_LLM / "engines", "engines/")
        return fits

    def add(self, folder: Path, place: str) -> None:
        for path in sorted(folder.rglob("[!.]*")):
            if path.is_file():
                self.files[f"{TENSORRT_LLM}/{place}{path.relative_to(folder)}"] = path


def write(
    plan: Plan,
    inventory: Inventory,
    checkpoint: Checkpoint,
    limits: LimitsSection,
    out: Path,
    update: Update,
) -> None:
    route, config, tensors = plan.route, checkpoint.config, checkpoint.tensors
    assert route and config and tensors
    folder = out / "checkpoint"
    folder.mkdir(parents=True)
    flags: list[str] = []
    linked: list[str] = []
    if route.name == "engines":
        flags = RankWriter(plan, inventory, config, tensors).write(folder, limits, update)
    else:
        linked = write_checkpoint(plan, config, tensors, folder, update)
        (out / "llm_api.yaml").write_text(yaml.safe_dump(_options(plan, inventory, limits)))
    for name in ("generation_config.json", *TOKENIZER_FILES):
        if (checkpoint.folder / name).is_file():
            _copy_side_file(checkpoint.folder / name, folder / name)
    handover = Handover(
        route=route.name,
        version=route.version,
        build_flags=flags,
        **plan.target.parallel.settings(),
    )
    write_repository(out, handover, inventory, checkpoint, limits)
    record = _Record(handover=handover, linked=linked, conversions=list(roundings(plan, tensors)))
    (out / _RECORD).write_text(record.model_dump_json())


def _options(plan: Plan, inventory: Inventory, limits: LimitsSection) -> dict[str, Any]:
    """Arguments of `tensorrt_llm.LLM`, which `trtllm-serve` takes as a file."""
    parallel = plan.target.parallel
    cache: dict[str, Any] = {"dtype": "fp8" if plan.kv_cache.dtype == "fp8" else "auto"}
    if inventory.states:  # state cannot be shared by prefix, and `auto` may mean 16 bits
        cache |= {"enable_block_reuse": False, "mamba_ssm_cache_dtype": "float32"}
    options: dict[str, Any] = {
        "tensor_parallel_size": parallel.tensor,
        "pipeline_parallel_size": parallel.pipeline,
        "max_batch_size": limits.max_batch_size,
        "max_seq_len": limits.max_seq_len,
        "max_num_tokens": max(8192, limits.max_seq_len),  # a prompt is one step
        "kv_cache_config": cache,
    }
    has_experts = any(module.kind == "expert" for module in inventory.modules.values())
    if plan.target.gpu.sm < FP4_SM:  # it takes its kernels for packed weights only when told to
        packed = {m.kind for m in plan.modules.values() if m.weights == "nvfp4"}
        options |= {"nvfp4_gemm_config": {"allowed_backends": ["marlin"]}} if packed else {}
        options |= {"moe_config": {"backend": "MARLIN"}} if "expert" in packed else {}
    return options | ({"moe_expert_parallel_size": parallel.expert} if has_experts else {})


def _copy_side_file(source: Path, target: Path) -> None:
    if source.name != "tokenizer_config.json":
        copy_file(source, target)
        return
    # transformers 4 knows neither of these as 5 writes them, and tokenizer.json has the tokens.
    settings = read_json(source)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        del settings["extra_special_tokens"]
    target.write_text(json.dumps(settings, indent=1))
