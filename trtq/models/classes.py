"""Whether the class that config.json names is one whose maths trtq has."""

import re
from collections.abc import Collection, Iterator

from trtq.core.findings import Finding
from trtq.models.keys import Document, shown, words

# Their makers publish code beside the weights, and trtq follows it.
_WITH_CODE = words(
    "deepseek_v3 deepseek_v32 kimi_k25 laguna mimo_v2 mimo_v2_flash minimax_m2 nemotron_h"
)
# PyTorch's FSDP renames the class that it wraps.
_CLASS = re.compile(r"(?:FSDP)?(\w+?)(?:Text)?(?:ForCausalLM|ForConditionalGeneration|Model)")


def foreign_classes(config: Document, families: Collection[str]) -> Iterator[Finding]:
    """`families` are the supported values of `model_type`, and the config has one of them."""
    code = config.get("auto_map")
    for loader, name in code.items() if isinstance(code, dict) else ():
        is_makers = config["model_type"] in _WITH_CODE and _is_of(name, [config["model_type"]])
        if re.fullmatch("AutoModel(ForCausalLM|ForImageTextToText)?", loader) and not is_makers:
            yield _foreign("auto_map", name, config)
            return
    names = config.get("architectures") or []
    for name in names if isinstance(names, list) else [names]:
        if not _is_of(name, [*families, "ministral"]):  # transformers' name for some Mistrals
            yield _foreign("architectures", name, config)


def _is_of(name: object, families: Collection[str]) -> bool:
    found = _CLASS.fullmatch(str(name).rpartition(".")[2][:200])
    return bool(found and _plain(found[1]) in map(_plain, families))


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _foreign(key: str, name: object, config: Document) -> Finding:
    return Finding(
        "key-untrusted",
        f"config.json's `{key}` names the class {shown(name)}, which may compute something else "
        f"than {config['model_type']} does. trtq never runs a checkpoint's code.",
        key,
    )
