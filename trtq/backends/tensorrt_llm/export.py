"""Writing the export: everything in a bundle's `tensorrt_llm` folder but engines."""

import json
from pathlib import Path

import yaml

from trtq.backends.tensorrt_llm import options
from trtq.backends.tensorrt_llm.hugging_face import model_config, write_checkpoint
from trtq.backends.tensorrt_llm.ranks import RankWriter
from trtq.backends.tensorrt_llm.repository import write_repository
from trtq.backends.tensorrt_llm.route import route_of
from trtq.backends.tensorrt_llm.serve import TOKENIZER, serve_arguments
from trtq.backends.tensorrt_llm.weights import roundings
from trtq.bundle.layout import EXPORT_OPTIONS
from trtq.bundle.manifest import Export
from trtq.checkpoint.folder import TOKENIZER_FILES, Checkpoint
from trtq.checkpoint.text_files import why_unreadable
from trtq.config import LimitsSection
from trtq.core.declarations import Inventory
from trtq.core.parsing import read_json
from trtq.core.schema import Schema
from trtq.errors import TrtqError
from trtq.planning.convert import Conversion
from trtq.planning.plan import Plan
from trtq.util.files import copy_file
from trtq.util.progress import Update

_RECORD = ".record.json"


class ExportRecord(Schema):
    """What `write_export` did, kept beside its files for a rebuild."""

    export: Export
    linked: list[str]  # the checkpoint's shards that go beside the written ones as they are
    conversions: list[Conversion]

    @staticmethod
    def read(folder: Path) -> "ExportRecord":
        return ExportRecord.model_validate_json((folder / _RECORD).read_bytes())


def write_export(
    plan: Plan,
    inventory: Inventory,
    checkpoint: Checkpoint,
    limits: LimitsSection,
    out: Path,
    update: Update,
) -> None:
    route, config, tensors = route_of(plan), checkpoint.config, checkpoint.tensors
    assert config and tensors
    if why := why_unreadable(checkpoint.folder):  # TensorRT-LLM would make prompts of it
        raise TrtqError(f"{why} Restore or delete that file.")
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
    (out / EXPORT_OPTIONS).write_text(yaml.safe_dump(settings))
    _copy_side_files(checkpoint.folder, folder)
    export = Export(
        route=route.name,
        version=route.version,
        build_flags=flags,
        serve_arguments=serve_arguments(plan, limits, checkpoint.folder),
        **plan.target.parallel.settings(),
    )
    write_repository(out, export, inventory, checkpoint, limits)
    record = ExportRecord(export=export, linked=linked, conversions=list(roundings(plan, tensors)))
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
