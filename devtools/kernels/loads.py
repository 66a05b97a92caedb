"""How many programs a plugin launches at the loads that users have."""

import math
from typing import NamedTuple

from devtools.kernels.cases import PAGE
from trtq_plugins.program import Launch, Program, Shapes

BATCHES = (1, 8, 64, 256)
PROMPT = 2048  # the tokens of a prefill step, all of one prompt
CONTEXT = 8192


class Load(NamedTuple):
    name: str
    shapes: Shapes

    def programs(self, entry: Launch) -> int:
        return math.prod(length.of(self.shapes) for length in entry.grid)


def shapes_of(program: Program, batch: int, tokens: int, context: int = CONTEXT) -> Shapes:
    constants = (entry.kernel.constants for entry in program.launches)
    slots = next((given["RING"] for given in constants if given.get("WINDOW")), context)
    assert isinstance(slots, int)
    has_rows = not isinstance(program.inputs[0].shape[1], int)  # or else all tokens are in one axis
    rows, pages = batch if has_rows else batch * tokens, slots // PAGE
    varying = {"table": (rows, pages), "k_pool": (rows * pages,), "v_pool": (rows * pages,)}
    varying |= {"q_latent": (0, rows, tokens), "slot_mapping": (rows * tokens,)}
    return {
        buffer.name: [
            length if isinstance(length, int) else varying.get(buffer.name, (rows, tokens))[axis]
            for axis, length in enumerate(buffer.shape)
        ]
        for buffer in program.inputs
    }


def loads(program: Program, is_prefill: bool, max_batch: int = BATCHES[-1]) -> list[Load]:
    if is_prefill:
        return [Load("prefill", shapes_of(program, 1, PROMPT))]
    return [Load(str(n), shapes_of(program, n, 1)) for n in BATCHES if n <= max_batch]
