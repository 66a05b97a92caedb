"""From a source that the user names to its plan."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trtq.bundle import CHECKPOINT, Bundle, is_bundle
from trtq.checkpoint.folder import Checkpoint, read_folder, read_lone_config
from trtq.config import BuildConfig, load_config
from trtq.errors import TrtqError
from trtq.models import define
from trtq.models.layers import Decoder
from trtq.precision.plan import Plan
from trtq.precision.planner import make_plan

Source = str | os.PathLike[str] | Mapping[str, Any]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes millions of small objects and no cycles; collecting doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def config_for(source: Source, settings: list[str]) -> BuildConfig:
    """A build config as it is, the one that a bundle was built with, or else the default one."""
    if isinstance(source, Mapping) or Path(source).suffix.lower() in (".yaml", ".yml"):
        return load_config(source, settings)
    if is_bundle(Path(source)):
        place = str(Path(source).absolute())
        return load_config(
            Bundle.open(place).manifest.config | {"model": place, "output": place}, settings
        )
    return load_config({"model": source}, settings)


def is_on_hub(config: BuildConfig) -> bool:
    return not Path(config.model).is_absolute()


def read_source(config: BuildConfig) -> Checkpoint:
    """Read what planning needs. From the Hub that is configs and headers, never the weights."""
    if is_on_hub(config):
        from trtq.checkpoint.hub import Repository

        repository = Repository(config.model)
        if repository.has_weights_locally():
            return read_folder(repository.folder)
        return repository.read_headers()
    path = Path(config.model)
    if path.suffix == ".safetensors":
        raise TrtqError(f"{path} is one shard. Give the checkpoint's folder, {path.parent}.")
    if path.is_file():
        return read_lone_config(path)
    if not path.is_dir():
        raise TrtqError(
            f"{path} does not exist. Give a checkpoint's folder, or a Hub id (org/name)."
        )
    checkpoint = read_folder(path / CHECKPOINT if is_bundle(path) else path)
    if checkpoint.config is None and not checkpoint.schemes and not checkpoint.findings.failed:
        checkpoint.findings.add("config-missing", f"{path.name} has no config.json.")
    return checkpoint


def plan_checkpoint(checkpoint: Checkpoint, config: BuildConfig) -> tuple[Plan, Decoder | None]:
    """The plan, and the model's definition if the architecture is supported."""
    model = None
    with collector_paused():
        with checkpoint.findings.catching():
            if checkpoint.config is not None:
                model = define(checkpoint.config, checkpoint.tensors)
            elif checkpoint.tensors and not checkpoint.findings.failed:
                checkpoint.findings.add("config-missing", f"{config.name} has no config.json.")
        target = config.target.resolved()
        return make_plan(checkpoint, model.inventory if model else None, config, target), model


def plan_config(config: BuildConfig) -> Plan:
    with collector_paused():
        return plan_checkpoint(read_source(config), config)[0]
