"""What each of a bundle's graphs takes, and which of them runs a step."""

from collections.abc import Iterable
from typing import NamedTuple

from trtq.core.contract import Contract, Phase
from trtq.core.step_inputs import IDS, LENGTHS, LOGIT_ROWS, POSITIONS, TOKEN_POSITIONS, StepInput
from trtq.core.target import Kernels

MAX_CAPTURED_TOKENS = 512  # a longer prefill step hides the time of its launches


class GraphSpec(NamedTuple):
    phase: Phase
    max_rows: int
    max_tokens: int  # in a row
    inputs: tuple[StepInput, ...]  # beside the block tables and state slots of the pools
    # Each row has one token, which may still be on the device, and gets that token's logits.
    decodes: bool
    max_captured: int  # the most tokens of a step that is a CUDA graph

    def is_captured(self, rows: int, tokens: int, logits: int) -> bool:
        return rows * tokens <= self.max_captured and logits == rows


def graph_specs(contract: Contract, kernels: Kernels | None) -> dict[Phase, GraphSpec]:
    """The narrowest graph comes first."""
    inputs, batch = (IDS, LENGTHS, POSITIONS, LOGIT_ROWS), contract.max_batch_size
    few = min(contract.batch_decode_above or batch, batch)
    specs = [GraphSpec("decode", few, 1, inputs, True, batch)]
    if contract.batch_decode_above:
        specs.append(specs[0]._replace(phase="batch_decode", max_rows=batch))
    prefill = GraphSpec(
        phase="prefill",
        max_rows=contract.max_prefill_batch,
        max_tokens=contract.max_chunk,
        inputs=(*inputs, TOKEN_POSITIONS) if contract.has_token_positions else inputs,
        decodes=False,
        max_captured=MAX_CAPTURED_TOKENS if kernels == "segments" else 0,
    )
    return {spec.phase: spec for spec in (*specs, prefill)}


def choose_graph(specs: Iterable[GraphSpec], rows: int, tokens: int) -> GraphSpec:
    """The first graph that takes so many rows of so many tokens."""
    for spec in specs:
        if rows <= spec.max_rows and tokens <= spec.max_tokens:
            return spec
    raise ValueError(f"no graph takes {rows} rows of {tokens} tokens")
