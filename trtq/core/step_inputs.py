"""The int32 inputs of a step. The graph, the runtime and `trtq inspect` all take them from here.

Stored engines know them by these names, so no name may change.
"""

from typing import NamedTuple


class StepInput(NamedTuple):
    name: str
    axes: tuple[str, ...]  # `Contract.ranges` gives the lengths of each


# Each row's tokens, padded on the right. In decoding there is one a row.
IDS = StepInput("input_ids", ("batch", "tokens"))
# How many tokens of each row's sequence came before this step.
POSITIONS = StepInput("positions", ("batch",))
# Each token's place in its sequence. Only the prefill of layers with RoPE needs it.
TOKEN_POSITIONS = StepInput("token_positions", ("batch", "tokens"))
# The tokens whose logits are wanted, as indices into [batch * tokens].
LOGIT_ROWS = StepInput("logit_rows", ("logits",))
# How many of each row's tokens are real. Only the prefill of recurrent layers needs it.
LENGTHS = StepInput("lengths", ("batch",))
# Where each row's recurrent state is.
SLOTS = StepInput("slots", ("batch",))


def page_table(window: int | None) -> StepInput:
    """Each row's pages of the KV cache. Layers with the same sliding window share a table."""
    name = f"page_table_w{window}" if window else "page_table"
    return StepInput(name, ("batch", width_axis(name)))


def slot_mapping(table: str) -> str:
    """The int64 input of a call list that has each token's row in the pools of a table."""
    return f"{table}_slot_mapping"


def width_axis(table: str) -> str:
    """The axis that counts one sequence's entries in a table."""
    return f"{table}_width"


def pool_axis(table: str) -> str:
    """The axis that counts the pages or slots of the pools that a table points into."""
    return f"{table}_pool"
