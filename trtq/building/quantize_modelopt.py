"""Calibrates and exports with ModelOpt. Runs as a child process, the only one to load a model."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trtq.util import child

MAX_SAMPLES = 512
MAX_SAMPLE_TOKENS = 512


class Details(NamedTuple):
    """The part of a job that may be too long for a command line."""

    samples: list[str]
    exclude: list[str]  # the modules that stay unquantized


@dataclass(frozen=True)
class QuantizeJob(child.ChildJob):
    source: str
    out: str
    details: str  # a JSON file with `Details`
    format: str
    kv_cache: str

    def run(self) -> None:
        quantize(self)


def _below_root(name: str) -> str:
    """transformers renames a checkpoint's root as it loads it, so names are compared below it."""
    return name[name.find("layers.") :] if "layers." in name else name


def quantize(job: QuantizeJob) -> None:
    child.report("loading ModelOpt")
    import modelopt.torch.quantization as mtq
    import torch
    from modelopt.torch.export import export_hf_checkpoint
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    details = Details(**json.loads(Path(job.details).read_text()))
    child.report("loading the model")
    model = AutoModelForCausalLM.from_pretrained(
        job.source,
        dtype="auto",
        device_map="auto" if torch.cuda.is_available() else None,
        use_safetensors=True,
        trust_remote_code=False,
    ).eval()
    tokenizer = Tokenizer.from_file(str(Path(job.source, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_SAMPLE_TOKENS)
    samples = [s.ids for s in tokenizer.encode_batch(details.samples[:MAX_SAMPLES]) if s.ids]

    recipe = copy.deepcopy(mtq.FP8_DEFAULT_CFG if job.format == "fp8" else mtq.NVFP4_DEFAULT_CFG)
    if job.kv_cache == "fp8":
        recipe["quant_cfg"] += copy.deepcopy(mtq.FP8_KV_CFG["quant_cfg"])
    # transformers holds a layer's experts as one module, so they are excluded together.
    excluded = {re.sub(r"(\.experts)\.\d+\..*", r"\1", _below_root(n)) for n in details.exclude}
    recipe["quant_cfg"] += [
        {"quantizer_name": f"{name}.*", "enable": False}
        for name, _ in model.named_modules()
        if _below_root(name) in excluded
    ]

    def calibrate(model: Any) -> None:
        for done, ids in enumerate(samples):
            child.report("calibrating", done, len(samples))
            model(torch.tensor([ids], device=model.device), use_cache=False)

    with torch.no_grad():
        mtq.quantize(model, recipe, calibrate)
        child.report("exporting")
        export_hf_checkpoint(model, export_dir=job.out)


if __name__ == "__main__":
    child.serve(QuantizeJob)
