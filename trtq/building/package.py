"""The `package` stage: the stages' outputs, gathered into a bundle that appears all at once."""

from pathlib import Path

from trtq.building.contents import Contents
from trtq.building.report import render
from trtq.bundle.layout import EDITABLE, EXPORTED_ENGINES, MANIFEST, REPORT, TRITON_CONFIG
from trtq.bundle.manifest import Check, File, Manifest
from trtq.bundle.store import Bundle, is_bundle
from trtq.bundle.triton_config import write_model
from trtq.checkpoint.folder import Checkpoint
from trtq.core.parsing import read_json
from trtq.errors import TrtqError
from trtq.util.files import (
    copy_file,
    digest,
    existing_parent,
    is_readable,
    recover,
    require_space,
    staged,
)
from trtq.util.progress import Update
from trtq.util.stages import Stage, StageLog
from trtq.verify.checks import check_engines


def check_output(output: Path) -> None:
    """Refuse, before any work, a place that a bundle must not take."""
    recover(output)
    if not existing_parent(output).is_dir():
        raise TrtqError(f"{existing_parent(output)} is a file. Set `output` to a new folder.")
    if output.exists() and any(output.iterdir()) and not is_bundle(output):
        raise TrtqError(
            f"{output} exists and is not a trtq bundle, so it will not be overwritten. "
            "Set `output` to a new folder, or move that one away."
        )


def check_space(output: Path, checkpoint: Checkpoint) -> None:
    """Shards are linked on their own file system, and copied to any other."""
    device = existing_parent(output).stat().st_dev
    assert checkpoint.tensors is not None
    files = [(checkpoint.folder / shard).stat() for shard in checkpoint.tensors.shards]
    require_space(output, sum(file.st_blocks * 512 for file in files if file.st_dev != device))


def package_stage(
    output: Path, contents: Contents, old: Bundle | None, unfinished: str | None, stages: StageLog
) -> Bundle:
    """It holds the `verify` stage, which runs on the new bundle before that takes its place."""
    has_engines = any(name.endswith(".engine") for name in contents.sources)
    loses_engines = old and not has_engines and (old.manifest.engines or old.exported_engines())
    if loses_engines and unfinished:
        raise TrtqError(
            f"The new bundle would have no engines, because {unfinished}. {output} has some, so it "
            "was left as it is. Set `output` to another folder, or add --until compile to "
            "replace it."
        )
    verifies = "verify" in stages.wanted
    with stages.timed("package") as (stage, update):
        if loses_engines:
            stage.detail = "the previous bundle's engines are gone"
        if old and _is_up_to_date(old, contents.manifest):
            bundle, stage.status = old, "reused"
        else:
            bundle = _write(output, contents, update, verifies=verifies)
    if verifies:
        check = bundle.manifest.verification
        status = stage.status if check.status == "passed" else check.status
        stages.entries.insert(-1, Stage("verify", status, check.detail))
    return bundle


def _verified(bundle: Bundle) -> Check:
    check = check_engines(bundle, patient=False)
    if check.status == "failed":
        raise TrtqError(
            f"The engines disagree with the reference executor, so no bundle was written: "
            f"{check.detail}. To keep them for study, use --until build."
        )
    return check


def _is_up_to_date(bundle: Bundle, manifest: Manifest) -> bool:
    """Whether packaging `manifest` would give this bundle again."""
    return (
        bundle.manifest.key == manifest.key
        and not bundle.damage()
        and all(is_readable(bundle.folder / name) for name in (MANIFEST, *bundle.manifest.files))
    )


def _write(output: Path, contents: Contents, update: Update, *, verifies: bool) -> Bundle:
    manifest, sources, overview = contents
    check_output(output)
    with staged(output) as staging:
        files = {}
        placed: dict[Path, Path] = {}  # a shard that is there twice crosses file systems once
        for done, (name, source) in enumerate(sources.items()):
            update(name, done, len(sources))
            large = name.endswith(".safetensors") or name.startswith(EXPORTED_ENGINES)
            origin = placed.get(source, source)
            # A link shares its source's mode, and a server may run as another user.
            copy_file(origin, staging / name, link=large and is_readable(origin))
            placed[source] = staging / name
            files[name] = _describe(staging / name)
        files |= {name: _describe(staging / name) for name in write_model(staging)}
        manifest = manifest.model_copy(update={"files": files})
        update("verifying", 0, 0)
        if verifies:
            check = _verified(Bundle(staging, manifest))
            manifest = manifest.model_copy(update={"verification": check})
        (staging / REPORT).write_bytes(render(overview, Bundle(staging, manifest)))
        manifest = manifest.model_copy(
            update={"files": files | {REPORT: _describe(staging / REPORT)}}
        )
        _keep_foreign_files(output, staging)
        (staging / MANIFEST).write_text(manifest.model_dump_json(indent=1))
    return Bundle(output, manifest)


def _describe(path: Path) -> File:
    return File(bytes=path.stat().st_size, digest=digest(path))


def _keep_foreign_files(old: Path, new: Path) -> None:
    """Carry over whatever the user added to the bundle that is being replaced, or edited."""
    if not (old / MANIFEST).is_file():
        return
    listed = read_json(old / MANIFEST).get("files", {})
    ours = {MANIFEST, *listed}
    for path in (path for name in EDITABLE for path in old.rglob(name)):
        name = path.relative_to(old).as_posix()
        if name in listed and _describe(path).model_dump() != listed[name]:
            # The model's own config never depends on the build. An export's files do.
            kept = new / (name if name == TRITON_CONFIG else f"{name}.edited")
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(path.read_bytes())
    for path in old.rglob("*"):
        name = path.relative_to(old).as_posix()
        # Engines that are still right for the new weights were among the sources.
        if name in ours or name.startswith(EXPORTED_ENGINES) or (new / name).exists():
            continue
        if path.is_symlink():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).symlink_to(path.readlink())
        elif path.is_file():
            copy_file(path, new / name, link=True)
