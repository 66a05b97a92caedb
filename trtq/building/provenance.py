"""What a manifest says of where its weights came from, and of the tools that made the bundle."""

import importlib.metadata
import platform
from pathlib import Path
from typing import Any

from trtq.backends.interface import BackendOutput, BuildJob
from trtq.building.quantizing.samples import CALIBRATION_TEXT
from trtq.building.quantizing.stage import TOOLS
from trtq.building.sources import is_on_hub, read_recipe
from trtq.bundle.manifest import Provenance
from trtq.bundle.store import Bundle
from trtq.checkpoint.folder import Checkpoint
from trtq.config import BuildConfig, QuantizeSection
from trtq.core.version import __version__
from trtq.util.files import digest

_GRAPH_WRITERS = ("onnx", "numpy")


def origin_of(
    config: BuildConfig, source: Bundle | None, commit: str | None, checkpoint: Checkpoint
) -> Provenance:
    """Describe the weights alone. `source` is the bundle that is being rebuilt, if one is."""
    if source and (earlier := source.manifest.provenance):
        tools = {name: earlier.tools[name] for name in TOOLS if name in earlier.tools}
        origin = earlier.model_copy(update={"tools": tools})
    else:
        origin = Provenance(
            hub_id=config.model if is_on_hub(config) else None,
            revision=config.revision,
            commit=commit,
            quantization=_as_declared(checkpoint),
            tools={},
        )
    if config.quantize:
        update = {"quantization": _as_asked(config.quantize), "tools": _versions(TOOLS)}
        return origin.model_copy(update=update)
    return origin


def with_tools(origin: Provenance, job: BuildJob, built: BackendOutput) -> Provenance:
    """Add the tools of this build to those that made the weights."""
    tools = {"trtq": __version__, "python": platform.python_version(), **_versions(_GRAPH_WRITERS)}
    if built.version:
        tools[job.target.backend] = built.version
    return origin.model_copy(update={"tools": tools | origin.tools})


def _as_asked(section: QuantizeSection) -> dict[str, Any]:
    """Files are known by their digests, since a bundle names no path."""
    text = Path(section.calibration or CALIBRATION_TEXT)
    asked = section.model_dump(exclude={"calibration", "recipe", "eval_tokens"}, exclude_none=True)
    if (recipe := read_recipe(section)) and recipe.schemes:  # the plan refuses one with none
        assert section.recipe is not None
        own = {key: asked[key] for key in asked if key in {"exclude", *section.model_fields_set}}
        first = recipe.schemes[0].file
        file = Path(section.recipe) if Path(section.recipe).is_file() else recipe.folder / first
        asked = _as_declared(recipe) | own | {"recipe_sha256": digest(file)}
    return asked | {
        "calibration": "custom" if section.calibration else "built-in",
        "calibration_sha256": digest(text),
    }


def _as_declared(checkpoint: Checkpoint) -> dict[str, Any]:
    """A summary. The configs themselves, with their lists of modules, are in the bundle."""
    if not checkpoint.schemes:
        return {}
    first = checkpoint.schemes[0]
    return {
        "dialect": first.dialect,
        "file": first.file,
        "format": first.weights,
        "kv_cache": next((s.kv_cache for s in checkpoint.schemes if s.kv_cache), "unquantized"),
    }


def _versions(distributions: tuple[str, ...]) -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in distributions}
