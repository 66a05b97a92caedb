"""The `package` stage: the stages' outputs, gathered into a bundle that appears all at once."""

from pathlib import Path

from trtq.backends.registry import backend_of
from trtq.building.contents import Contents
from trtq.building.output import check_output, replacing
from trtq.building.readers import Readers
from trtq.building.report.page import render
from trtq.building.users_files import keep_users_files
from trtq.bundle.layout import CHECKPOINT, DERIVED, EXPORTED_ENGINES, MANIFEST, REPORT
from trtq.bundle.manifest import Check, File, Manifest
from trtq.bundle.store import Bundle
from trtq.bundle.triton_config import write_model
from trtq.checkpoint.folder import TOKENIZER_FILES, Checkpoint
from trtq.checkpoint.text_files import why_no_text
from trtq.errors import KernelsError, TrtqError
from trtq.util.digests import carrying_digest, full_digests
from trtq.util.files import (
    copy_file,
    digest,
    existing_parent,
    is_sampled,
    require_space,
    sync_files,
)
from trtq.util.progress import Update, silent
from trtq.util.stages import Stage, StageLog
from trtq.verify.on_first_use import check_in_child

_TEXT_FILES = ("generation_config.json", *TOKENIZER_FILES)


def check_text(output: Path, checkpoint: Checkpoint) -> None:
    """A bundle that generates text is never replaced by one that cannot."""
    if not (output / MANIFEST).is_file():
        return
    if all(_is_in(output, checkpoint.folder, name) for name in _TEXT_FILES):
        return  # loading a tokenizer would take longer than the rest of an unchanged rebuild
    why = why_no_text(checkpoint.folder)
    if why and not why_no_text(output / CHECKPOINT):
        raise TrtqError(
            f"The new bundle could not generate text: {why} {output} can, so it was left as it "
            "is. Restore that file in the checkpoint, or set `output` to another folder."
        )


def _is_in(output: Path, source: Path, name: str) -> bool:
    """Whether both have the same file, or neither has one."""
    one, other = source / name, output / CHECKPOINT / name
    if one.is_file() and other.is_file():
        return digest(one) == digest(other)
    return one.is_file() == other.is_file()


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
    stages.check_inputs()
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
            bundle, renamed = _write(output, contents, stages, update)
            if renamed:
                notes = (stage.detail, f"your files are kept as {', '.join(renamed)}")
                stage.detail = "; ".join(note for note in notes if note)
    if verifies:
        check = bundle.manifest.verification
        status = stage.status if check.status == "passed" else check.status
        stages.entries.insert(-1, Stage("verify", status, check.detail))
    return bundle


def _verified(bundle: Bundle, update: Update) -> Check:
    """The child that checks it, and any other ranks, open it from its folder."""
    (bundle.folder / MANIFEST).write_text(bundle.manifest.model_dump_json())
    try:
        return check_in_child(bundle, backend_of(bundle).why_not_runnable(bundle), update)
    except KernelsError as error:
        raise KernelsError(
            f"{error}\nNo bundle was written. To keep one for study, use --until build."
        ) from None
    finally:
        (bundle.folder / MANIFEST).unlink()


def _is_up_to_date(bundle: Bundle, manifest: Manifest) -> bool:
    """Whether packaging `manifest` would give this bundle again."""
    readers = Readers.of(bundle.folder)
    return (
        bundle.manifest.key == manifest.key
        and not bundle.damage(depth="if touched")
        and all(readers.can_read(bundle.folder / n) for n in (MANIFEST, *bundle.manifest.files))
    )


def _write(
    output: Path, contents: Contents, stages: StageLog, update: Update
) -> tuple[Bundle, list[str]]:
    """The bundle, and the new names of any files of the user's that made way for its own."""
    manifest, sources, overview, doubt = contents
    check_output(output)
    readers = Readers.of(output)
    with replacing(output) as staging:
        _place(sources, staging, readers, update)
        files = _describe(staging, [*sources, *write_model(staging)], update)
        stages.check_inputs()
        manifest = manifest.model_copy(update={"files": files})
        update("verifying", 0, 0)
        if "verify" in stages.wanted:
            check = _verified(Bundle(staging, manifest), update)
            manifest = manifest.model_copy(update={"verification": check})
        if doubt and manifest.verification.status != "passed":
            raise KernelsError(
                f"The audit found a fault that would spoil the results: {doubt}. `audit: warn` "
                "keeps such a bundle only if it passes its check on the GPU, which was not run: "
                f"{manifest.verification.detail}."
            )
        (staging / REPORT).write_bytes(render(overview, Bundle(staging, manifest)))
        manifest = manifest.model_copy(update={"files": files | _describe(staging, [REPORT])})
        for path in staging.rglob("*"):
            readers.admit(path)
        sync_files(staging)  # it may take minutes, and the last checks come after it
        stages.check_inputs()
        check_output(output)
        renamed = keep_users_files(output, staging)
        (staging / MANIFEST).write_text(manifest.model_dump_json(indent=1))
        readers.admit(staging / MANIFEST)
    return Bundle(output, manifest), renamed


def _place(sources: dict[str, Path], staging: Path, readers: Readers, update: Update) -> None:
    placed: dict[Path, Path] = {}  # a shard that is there twice crosses file systems once
    for done, (name, source) in enumerate(sources.items()):
        update(name, done, len(sources))
        large = (name.endswith(".safetensors") and name != DERIVED) or name.startswith(
            EXPORTED_ENGINES
        )
        origin, target = placed.get(source, source), staging / name
        with carrying_digest(origin, target):
            copy_file(origin, target, link=large and readers.can_read(origin))
            readers.admit(target)
        placed[source] = target


def _describe(folder: Path, names: list[str], update: Update = silent) -> dict[str, File]:
    paths = {name: folder / name for name in names}
    shards = [path for path in paths.values() if is_sampled(path)]
    full = dict(zip(shards, full_digests(shards, update), strict=True))
    return {
        name: File(bytes=path.stat().st_size, digest=digest(path), full_digest=full.get(path))
        for name, path in paths.items()
    }
