"""The order of the rows of q, k and v, where a family's checkpoints have two."""

from trtq.checkpoint.interleaved import has_blocks_by_rank
from trtq.checkpoint.tensors import Tensors
from trtq.core.declarations import Interleaved, Inventory
from trtq.core.findings import Findings


def interleaved_modules(
    stated: str | None, inventory: Inventory, tensors: Tensors, block: int, findings: Findings
) -> list[Interleaved]:
    """`stated` is `layout.qkv`. `block` is the rows under one scale, if FP8 has blocks."""
    groups = [group.model_copy(update={"block": block}) for group in inventory.may_be_interleaved]
    shown = [group for group in groups if has_blocks_by_rank(group, tensors)]
    fused = [group for group in groups if group.is_fused]
    if not fused:
        if stated == "by_rank" and not groups:
            findings.add(
                "option-unsupported",
                "layout.qkv is by_rank, which is for MiMo's fused qkv_proj, and there is none.",
            )
        return shown
    # One layer shows it for all, since a rank's rows may end on a block's border in the others.
    if shown and stated == "stacked":
        findings.add(
            "fused-row-order",
            f"layout.qkv is stacked, but the scales of {shown[0].modules[0]} are those of rows "
            "that are stored by rank.",
        )
    elif not (shown or stated) and fused[0].ranks > 1:
        findings.add(
            "fused-row-order",
            f"Nothing shows the order of the rows of {fused[0].modules[0]}, and the wrong one "
            "gives nonsense.",
        )
    return fused if shown or stated == "by_rank" else []
