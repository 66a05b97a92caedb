"""The `fetch` stage: a checkpoint on this machine, downloaded only if its plan has no error."""

from pathlib import Path

from trtq.building.plan import buildable_plan
from trtq.building.sources import is_on_hub, read_for_build, source_bundle
from trtq.bundle.layout import CHECKPOINT
from trtq.checkpoint.folder import Checkpoint
from trtq.config import BuildConfig
from trtq.util.stages import StageLog


def fetch_stage(config: BuildConfig, stages: StageLog) -> Checkpoint:
    if not is_on_hub(config):
        stages.skip("fetch", "not needed", "a local folder")
        if bundle := source_bundle(config):  # or damaged weights would get a new, valid manifest
            bundle.require_whole(f"{CHECKPOINT}/")
        return read_for_build(config, Path(config.model))
    from trtq.checkpoint.hub import Repository

    with stages.timed("fetch") as (stage, update):
        repository = Repository(config.model)
        if repository.has_weights_locally():
            stage.status = "reused"
        else:
            buildable_plan(repository.read_headers(update), config)
        stage.detail = config.model
        return read_for_build(config, repository.download(update))
