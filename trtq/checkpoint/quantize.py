"""The `quantize` stage: ModelOpt turns an unquantized model into an ordinary checkpoint."""

import importlib.metadata
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from trtq.cache import cache_folder, key_of, source_key
from trtq.checkpoint.folder import TOKENIZER_FILES, Checkpoint, fingerprint
from trtq.child import Children
from trtq.config import QuantizeSection
from trtq.errors import TrtqError, require
from trtq.files import copy_file, default_mode, require_space
from trtq.progress import Update
from trtq.text import MAX_JSON_BYTES, read_text

if TYPE_CHECKING:
    from trtq.precision.plan import Plan

_BUILT_IN = Path(__file__).with_name("calibration.txt")


def check_ready(section: QuantizeSection) -> None:
    """Fail before anything is downloaded."""
    require("The `quantize` stage", "quantize", "torch", "transformers", "modelopt")
    read_samples(section)


def read_samples(section: QuantizeSection) -> list[str]:
    """A text's paragraphs, or its lines if it has no blank ones; or a .jsonl file's `text`."""
    path = Path(section.calibration or _BUILT_IN)
    text = read_text(path, MAX_JSON_BYTES).strip()
    if path.suffix.lower() == ".jsonl":
        lines = enumerate(text.split("\n"), 1)
        samples = [_json_sample(line, path, number) for number, line in lines if line.strip()]
    else:
        paragraphs = re.split(r"\n[ \t]*\n", text)
        samples = paragraphs if len(paragraphs) > 1 else text.split("\n")
    samples = [sample.strip() for sample in samples if sample.strip()]
    if not samples:
        raise TrtqError(f"{path} is empty. Put text like your prompts in it, one sample a line.")
    return samples


def _json_sample(line: str, path: Path, number: int) -> str:
    try:
        sample = json.loads(line)["text"]
    except (ValueError, KeyError, TypeError, RecursionError):
        sample = None
    if not isinstance(sample, str):
        raise TrtqError(f'{path}, line {number}: each line must be like {{"text": "..."}}.')
    return sample


def key(section: QuantizeSection, folder: Path) -> str:
    return key_of(
        source_key(__name__, "trtq.checkpoint.quantize_modelopt"),
        [importlib.metadata.version(name) for name in ("nvidia-modelopt", "transformers", "torch")],
        section.model_dump(exclude={"calibration"}),
        read_samples(section),
        fingerprint(folder),
    )


def run(
    section: QuantizeSection, source: Checkpoint, plan: "Plan", out: Path, update: Update
) -> None:
    """`plan` is the prediction for this section, and says which modules stay unquantized."""
    if not (source.folder / "tokenizer.json").is_file():
        raise TrtqError(f"Calibration needs a tokenizer, and {plan.model} has no tokenizer.json.")
    if plan.architecture == "mimo_v2":
        raise TrtqError(
            "transformers has no class for mimo_v2, and trtq never runs a checkpoint's own code. "
            "Quantize it with ModelOpt yourself, and build the export."
        )
    require_space(out, plan.memory.weights_bytes or 0)
    excluded = [name for name, module in plan.modules.items() if module.weights != section.format]
    job = out / "job.json"
    job.write_text(json.dumps({"samples": read_samples(section), "exclude": excluded}))
    with Children() as children:
        children.run(
            "trtq.checkpoint.quantize_modelopt",
            {"source": str(source.folder), "out": str(out), "job": str(job)}
            | section.model_dump(include={"format", "kv_cache"}),
            "Quantizing with ModelOpt",
            cache_folder() / "logs" / "quantize.log",
            update,
        )
    job.unlink()
    for shard in out.glob("*.safetensors"):  # the safetensors library writes them as 0600
        shard.chmod(default_mode())
    for name in TOKENIZER_FILES:
        if (source.folder / name).is_file() and not (out / name).exists():
            copy_file(source.folder / name, out / name)
