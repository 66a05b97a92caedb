"""The Triton model repository for either route. Its paths start at the `tensorrt_llm` folder."""

import json
from pathlib import Path
from typing import Any

from trtq.backends.tensorrt_llm import releases
from trtq.backends.tensorrt_llm.options import attention_windows
from trtq.bundle.layout import TRITON_CONFIG
from trtq.bundle.manifest import Export
from trtq.bundle.triton_config import RUNTIME_INPUTS, config_text, text_model
from trtq.checkpoint.folder import Checkpoint
from trtq.config import LimitsSection
from trtq.core.declarations import Inventory

# Those of the tensorrtllm backend that `text` uses, with their types and shapes.
_ENGINE_INPUTS = {
    "input_ids": ("INT32", [-1]),
    "input_lengths": ("INT32", [1]),
    "request_output_len": ("INT32", [1]),
    "end_id": ("INT32", [1]),
    "stop_words_list": ("INT32", [2, -1]),
    "streaming": ("BOOL", [1]),
    "seed": ("UINT64", [1]),
    **dict.fromkeys(("runtime_top_k", "min_tokens"), ("INT32", [1])),
    **dict.fromkeys(("temperature", "runtime_top_p", "repetition_penalty"), ("FP32", [1])),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), ("FP32", [1])),
}
_REQUIRED = ("input_ids", "input_lengths", "request_output_len")


def write_repository(
    out: Path, export: Export, inventory: Inventory, source: Checkpoint, limits: LimitsSection
) -> None:
    model = _add_model(out, "text", text_model(without=("messages", *RUNTIME_INPUTS)))
    if export.route == "engines":
        engines = _add_model(out, "tensorrt_llm", _engine_model(export, inventory, limits))
        (engines / "version").touch()  # an empty folder is easily lost
    (model / "model.py").write_bytes(Path(__file__).with_name("text_model.py").read_bytes())
    config = source.config or {}
    ends = [part.get("eos_token_id") for part in (config, config.get("text_config") or {})]
    settings = {
        "route": export.route,
        "max_batch_size": limits.max_batch_size,
        "max_seq_len": limits.max_seq_len,
        "eos_token_ids": ends,
        "refused": _ignored_inputs(export),
    }
    (model / "settings.json").write_text(json.dumps(settings))


def _ignored_inputs(export: Export) -> dict[str, str]:
    """List the inputs that the runtime would take and ignore, each with a release that obeys it."""
    if export.route == "engines":
        return {}
    penalties = ("repetition_penalty", "frequency_penalty", "presence_penalty")
    first = {"seed": releases.SEEDS, **dict.fromkeys(penalties, releases.PENALTIES)}
    if releases.reaches(export.version, "1.1"):  # for 1.0, llm_api.yaml turns sampling on
        first["temperature"] = releases.SAMPLING_BY_DEFAULT
    return {name: v for name, v in first.items() if not releases.reaches(export.version, v)}


def _add_model(out: Path, name: str, config: dict[str, Any]) -> Path:
    """Return the folder of its one version."""
    version = out / "triton" / name / "1"
    version.mkdir(parents=True)
    version.with_name(TRITON_CONFIG).write_text(config_text(config))
    return version


def _engine_model(export: Export, inventory: Inventory, limits: LimitsSection) -> dict[str, Any]:
    flags = dict(zip(export.build_flags[::2], export.build_flags[1::2], strict=True))
    parameters = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": "engines",
        "max_beam_width": "1",
        "exclude_input_in_output": "true",
        "enable_chunked_context": str(flags["--use_paged_context_fmha"] == "enable").lower(),
        # The backend fails to load without these three, though they may be empty.
        **dict.fromkeys(("tokenizer_dir", "xgrammar_tokenizer_info_path"), ""),
        "guided_decoding_backend": "",
    }
    if windows := attention_windows(inventory, limits):
        parameters["max_attention_window_size"] = ",".join(map(str, windows))
    return {
        "backend": "tensorrtllm",
        "max_batch_size": limits.max_batch_size,
        "model_transaction_policy": {"decoupled": True},
        "instance_group": [{"kind": "KIND_CPU", "count": 1}],
        "input": [
            {
                "name": name,
                "data_type": f"TYPE_{kind}",
                "dims": dims,
                "optional": name not in _REQUIRED,
                "allow_ragged_batch": -1 in dims,
                "reshape": None if -1 in dims else {"shape": []},
            }
            for name, (kind, dims) in _ENGINE_INPUTS.items()
        ],
        "output": [
            {"name": "output_ids", "data_type": "TYPE_INT32", "dims": [-1, -1]},
            {"name": "sequence_length", "data_type": "TYPE_INT32", "dims": [-1]},
        ],
        "parameters": {key: {"string_value": value} for key, value in parameters.items()},
    }
