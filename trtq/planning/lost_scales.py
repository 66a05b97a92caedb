"""Checkpoints that a tool loaded without their quantizer, and saved again without their scales."""

import numpy as np

from trtq.checkpoint.folder import Checkpoint
from trtq.checkpoint.tensors import Tensors
from trtq.core.declarations import Inventory
from trtq.core.dtypes import DTYPES, UNQUANTIZED, from_bytes
from trtq.core.findings import Finding, Findings
from trtq.formats.stored import Stored
from trtq.planning.modules import LINEAR_KINDS

PRE_SCALE = "pre_quant_scale"
_SAMPLE_BYTES = 2**12


def check_bare_codes(
    modules: dict[str, Stored], inventory: Inventory, tensors: Tensors, findings: Findings
) -> None:
    """A weight's values are far below 1. Codes are far above it, and FP8 holds them exactly."""
    one_of_each = {
        (declared.layer, declared.role): modules[name]
        for name, declared in inventory.modules.items()
        if name in modules and modules[name].format in UNQUANTIZED and declared.kind in LINEAR_KINDS
    }
    for stored in one_of_each.values() if tensors.folder else ():
        raw = tensors.raw(stored.weight, 0, _SAMPLE_BYTES)
        values = from_bytes(raw, stored.format, [-1]).astype(np.float64)
        with np.errstate(all="ignore"):
            is_large = values.size and np.square(values).mean() > 1
            if is_large and (values.astype(DTYPES["fp8"].numpy) == values).all():
                findings.add(
                    "scale-missing",
                    f"{stored.weight} holds quantized codes in {stored.format}, with no scale.",
                )


def lost_pre_scales(checkpoint: Checkpoint) -> list[Finding]:
    """ModelOpt folds some factors into other tensors, so only the lack of all is suspect."""
    scheme = next((scheme for scheme in checkpoint.schemes if scheme.pre_scaled), None)
    names = checkpoint.tensors.table if checkpoint.tensors else None
    if not (scheme and names) or any(name.endswith(f".{PRE_SCALE}") for name in names):
        return []
    message = (
        f"{scheme.file} has `{PRE_SCALE}: true`, and no module stores that tensor. Unless all were "
        "folded into the weights, the model is wrong."
    )
    return [Finding("key-untrusted", message, PRE_SCALE)]
