"""Files beside the weights from which another loader would make another model."""

import re
from collections.abc import Collection, Iterator

from trtq.core.findings import Finding

_ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = r"\.(safetensors|bin|pth?|npz|gguf|ckpt)"
_ADAPTER = rf"(.*[-_.])?(adapters?|q?lora|dora)([-_.].*)?{_WEIGHTS}"
# A pattern over a file's whole name, and what such a file holds. Without these, the weights are
# still a whole model, or planning finds what they lack.
_OPTIONAL = {
    rf"adapter_config\.json|{_ADAPTER}": "part of an adapter",
    r"quantization_map\.json|quanto_qmap\.json": "optimum-quanto's list of quantized modules",
    rf"(.*[-_.])?(scales|amax)([-_.].*)?({_WEIGHTS}|\.json)": "scales",
    rf"(.*[-_.])?control_vectors?([-_.].*)?{_WEIGHTS}": "control vectors",
    r"modules\.json": "the layers that sentence-transformers puts after the model",
}
_NEEDED = {
    rf"(.*[-_.])?(rotations?|hadamard)([-_.].*)?{_WEIGHTS}": "rotations",
    rf"(.*[-_.])?delta([-_.].*)?{_WEIGHTS}": "changes to the weights",
}
# Smoothing changes the weights, and only these or an export have the factors that undo it.
_QUANTIZERS = {r"(\w+_)?(modelopt|quantizer)_state\w*\.pth?": "ModelOpt's quantizers"}


def extra_files(
    files: Collection[str], shards: Collection[str], exported: bool
) -> Iterator[Finding]:
    """`shards` are the files whose tensors trtq reads. Only names are needed, as on the Hub."""
    names = sorted(name for name in files if not name.startswith("."))
    adapters = [name for name in names if re.fullmatch(_ADAPTER, name, re.IGNORECASE)]
    if _ADAPTER_CONFIG in names and adapters:  # transformers applies it without being asked
        yield Finding(
            "adapter-unmerged",
            f"{_ADAPTER_CONFIG} and {adapters[0]} are a PEFT adapter, which trtq does not apply.",
        )
        names = [name for name in names if name not in (_ADAPTER_CONFIG, *adapters)]
    unread, kinds = [], _NEEDED | _QUANTIZERS | _OPTIONAL
    for name in sorted(set(names).difference(shards)):
        if pattern := next((p for p in kinds if re.fullmatch(p, name, re.IGNORECASE)), None):
            is_needed = pattern in _NEEDED or (pattern in _QUANTIZERS and not exported)
            message = f"trtq does not read {name}, whose name suggests {kinds[pattern]}."
            yield Finding("file-untrusted" if is_needed else "file-ignored", message, name)
        elif name.endswith(".safetensors") and shards:
            unread.append(name)
    if unread:
        more = f" and {len(unread) - 1:,} more" if len(unread) > 1 else ""
        yield Finding(
            "left-out", f"Left out: safetensors that are no shard of the model ({unread[0]}{more})."
        )
