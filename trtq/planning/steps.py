"""The size of a prefill step."""

from trtq.config import LimitsSection
from trtq.core.declarations import Inventory
from trtq.core.target import Target

_ROWS, _TOKENS = 4, 2048
# The rows of logits that a step may give. They have their memory for good, and only a prompt that
# is scored needs more than one.
MAX_LOGITS = 512
_LARGEST_MASK = 2**29  # values, which take 1 GiB


def values_a_token(inventory: Inventory, target: Target, context: int) -> int:
    """Size attention's largest temporary: a mask, an indexer's scores, or the picked keys."""
    heads = max((cache.index_heads for cache in inventory.caches), default=0)
    if target.has_kernels:
        return 2 * context if heads else 0  # the scores are float32
    picked = ((cache.picked or 0) * (cache.key[1] + cache.value[1]) for cache in inventory.caches)
    return max(context, heads * context, *picked)


def prefill_size(inventory: Inventory, target: Target, limits: LimitsSection) -> tuple[int, int]:
    """The most rows of a prefill step, and the most tokens in a row.

    Every step reads all weights, so long rows are fast. The builder reserves scratch for the
    largest step. Portable experts and recurrences need much of it for each token, so they get one
    row, and portable attention needs a mask of every token against every key.
    """
    has_experts = any(module.kind == "expert" for module in inventory.modules.values())
    # An expert meets few of a step's tokens, so reading it takes longer than multiplying them.
    max_tokens = 2 * _TOKENS if has_experts and target.has_kernels else _TOKENS
    rows, tokens = min(limits.max_batch_size, _ROWS), max(2, min(limits.max_seq_len, max_tokens))
    if not target.has_kernels and (inventory.states or has_experts):
        rows = 1
    each = values_a_token(inventory, target, limits.max_seq_len)
    while rows * tokens * each > _LARGEST_MASK and rows * tokens > 256:
        rows, tokens = (rows // 2, tokens) if rows > 1 else (rows, tokens // 2)
    return rows, tokens
