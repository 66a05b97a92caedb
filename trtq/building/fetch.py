"""The `fetch` stage: a checkpoint on this machine, downloaded only if its plan has no error."""

from pathlib import Path
from typing import NamedTuple

from trtq.building.plan import buildable_plan
from trtq.building.sources import is_on_hub, source_bundle
from trtq.bundle.layout import CHECKPOINT
from trtq.bundle.store import is_bundle
from trtq.config import BuildConfig, load_config
from trtq.errors import TrtqError
from trtq.util.progress import Progress
from trtq.util.stages import StageLog


class Fetched(NamedTuple):
    folder: Path
    files: list[str] | None = None  # of a Hub model, downloaded or not
    commit: str | None = None
    is_public: bool = False  # anyone can download it


def fetch_stage(config: BuildConfig, stages: StageLog) -> Fetched:
    if not is_on_hub(config):
        stages.skip("fetch", "not needed", "a local folder")
        if bundle := source_bundle(config):
            bundle.require_whole(f"{CHECKPOINT}/", "samples")  # the build reads the rest
        path = Path(config.model)
        return Fetched(path / CHECKPOINT if is_bundle(path) else path)
    from trtq.checkpoint.hub import Repository

    with stages.timed("fetch") as (stage, update):
        repository = Repository(config.model, config.revision)
        if repository.has_weights_locally():
            stage.status = "reused"
        else:
            buildable_plan(repository.read_headers(update), config)
        stage.detail = f"{config.model} at {repository.commit[:12]}"
        folder = repository.download(update)
        return Fetched(folder, repository.files, repository.commit, repository.is_public)


def fetch_named(name: str, progress: Progress) -> Path:
    """The checkpoint that `--against` names: a folder, or org/name[@revision]."""
    if not name or Path(name).is_file():
        raise TrtqError(f"--against takes a checkpoint's folder or a Hub id, not {name!r}.")
    model, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    config = load_config({"model": model, "revision": revision or None})
    if revision and Path(config.model).is_dir():
        raise TrtqError(f"@{revision} pins a model on the Hub, and {model} is a folder. Remove it.")
    folder = fetch_stage(config, StageLog(["fetch"], progress)).folder
    if not folder.is_dir():
        raise TrtqError(f"{name} does not exist. Give --against a checkpoint's folder or a Hub id.")
    return folder
