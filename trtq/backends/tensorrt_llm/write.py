"""The `lower` stage's second half: everything in a bundle's `tensorrt_llm` folder but engines."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from trtq.backends.tensorrt_llm import options
from trtq.backends.tensorrt_llm.hugging_face import model_config, write_checkpoint
from trtq.backends.tensorrt_llm.ranks import RankWriter
from trtq.backends.tensorrt_llm.repository import write_repository
from trtq.backends.tensorrt_llm.serve import TOKENIZER, serve_arguments
from trtq.backends.tensorrt_llm.weights import roundings
from trtq.bundle import TENSORRT_LLM, Bundle, Handover
from trtq.checkpoint.folder import TOKENIZER_FILES, Checkpoint
from trtq.config import LimitsSection
from trtq.files import copy_file, digest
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
        theirs, serving = old.manifest.tensorrt_llm, {"serve_arguments"}
        fits = (
            self.handover is not None
            and theirs is not None
            and theirs.model_dump(exclude=serving) == self.handover.model_dump(exclude=serving)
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
        settings = options.engine_options(plan, inventory, limits)
        # trtllm-serve's chat API reads Hugging Face's config.json from beside the tokenizer.
        (out / TOKENIZER).mkdir()
        (out / TOKENIZER / "config.json").write_text(
            json.dumps(model_config(plan, config), indent=1)
        )
        _copy_side_files(checkpoint.folder, out / TOKENIZER)
    else:
        linked = write_checkpoint(plan, config, tensors, folder, update)
        settings = options.runtime_options(plan, inventory, limits)
    (out / options.FILE).write_text(yaml.safe_dump(settings))
    _copy_side_files(checkpoint.folder, folder)
    handover = Handover(
        route=route.name,
        version=route.version,
        build_flags=flags,
        serve_arguments=serve_arguments(plan, limits, checkpoint.folder),
        **plan.target.parallel.settings(),
    )
    write_repository(out, handover, inventory, checkpoint, limits)
    record = _Record(handover=handover, linked=linked, conversions=list(roundings(plan, tensors)))
    (out / _RECORD).write_text(record.model_dump_json())


def _copy_side_files(source: Path, target: Path) -> None:
    for name in ("generation_config.json", *TOKENIZER_FILES):
        if (source / name).is_file():
            _copy_side_file(source / name, target / name)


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
