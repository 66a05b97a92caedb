"""The arguments of `trtllm-serve`, with the parsers that a model's chat template calls for."""

import re
from pathlib import Path

from trtq.backends.tensorrt_llm import options, releases
from trtq.backends.tensorrt_llm.route import route_of
from trtq.bundle.layout import EXPORT_OPTIONS
from trtq.config import LimitsSection
from trtq.core.parsing import MAX_JSON_BYTES, read_json, read_text
from trtq.planning.plan import Plan

TOKENIZER = "tokenizer"  # the engine route's folder with Hugging Face's config and tokenizer
_DEEPSEEK_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_OPEN_THOUGHT = re.compile(r"<think>(?!(\s|\\n)*</think>)")
_THINKS_UNLESS_TOLD = re.compile(
    r"enable_thinking is defined (else [Tt]rue|and enable_thinking is [Ff]alse)"
)


def serve_arguments(plan: Plan, limits: LimitsSection, checkpoint: Path) -> list[str]:
    version, is_engines = route_of(plan).version, route_of(plan).name == "engines"
    flags: dict[str, object] = {options_flag(version): EXPORT_OPTIONS}
    if is_engines:
        flags |= {"--backend": "trt", "--tokenizer": TOKENIZER}
    # For engines, and in the oldest releases, these flags' own defaults win over the file.
    if is_engines or not releases.reaches(version, "1.2"):
        flags["--max_batch_size"] = limits.max_batch_size
        flags["--max_num_tokens"] = options.step_tokens(plan, limits)
        flags["--max_seq_len"] = limits.max_seq_len
    if releases.reaches(version, releases.SERVED_MODEL_NAME):
        flags["--served_model_name"] = plan.model
    template = _chat_template(checkpoint)
    flags["--tool_parser"] = _tool_parser(template, version)
    flags["--reasoning_parser"] = _reasoning_parser(template, version)
    pairs = [text for flag, value in flags.items() if value for text in (flag, str(value))]
    return ["engines" if is_engines else "checkpoint", *pairs]


def options_flag(version: str) -> str:
    return "--config" if releases.reaches(version, "1.3") else "--extra_llm_api_options"


def _chat_template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path, MAX_JSON_BYTES)
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        template = read_json(path).get("chat_template") if path.is_file() else None
        if isinstance(template, list):  # by name, such as `default` and `tool_use`
            return "\n".join(str(t.get("template")) for t in template if isinstance(t, dict))
        if isinstance(template, str):
            return template
    return ""


def _tool_parser(template: str, version: str) -> str | None:
    """The template decides, since models of one family write calls differently."""
    if not releases.reaches(version, releases.CHAT_PARSERS):
        return None
    if "<tool_call>" in template:
        return "qwen3_coder" if "<function=" in template else "qwen3"
    if _DEEPSEEK_CALLS in template:
        return "deepseek_v3" if "```json" in template else "deepseek_v31"
    return None


def _reasoning_parser(template: str, version: str) -> str | None:
    """Doubt gives None: a parser that wrongly expects reasoning takes the whole answer for it."""
    if "<think>" not in template:
        return None
    before, found, opening = template.rpartition("add_generation_prompt")
    if not found:
        return None
    if not _OPEN_THOUGHT.search(opening):  # the model writes the tag itself, if it reasons
        return "qwen3" if releases.reaches(version, releases.CHAT_PARSERS) else None
    if not re.search(r"{%-?\s*(if|elif|else)\b|thinking", opening):  # there is no switch
        return "deepseek-r1"
    has_switch = releases.reaches(version, releases.SWITCHED_REASONING_PARSER)
    # This one follows a request's enable_thinking, and takes it to be true by default.
    return "nano-v3" if has_switch and _THINKS_UNLESS_TOLD.search(before + opening) else None
