"""The launch that writes a step's keys and values into their pages."""

from dataclasses import replace

from trtq_plugins.ops.sizes import ceil, cover
from trtq_plugins.program import Buffer, Program, launch


def with_store(program: Program) -> Program:
    """The program of an op that reads pages, which then also writes the step's own rows to them.

    It takes one more input, `slot_mapping`: each token's row in the pools. The store comes last,
    because in a ring it replaces keys that the step's earlier tokens still attend to.
    """
    given = {buffer.name: buffer for buffer in program.inputs}
    slot_mapping = Buffer.input("slot_mapping", "int64", [None])
    k, v = given["k"], given.get("v")
    key_row, value_row = (part.width(2) * part.width() if part else 0 for part in (k, v))
    widest = max(key_row, value_row)
    tile = cover(widest, 128, 1024)
    store = launch(
        "pages.store_rows",
        [k.size(0) * k.size(1), ceil(widest, tile)],
        warps=4,
        k=k,
        v=v,
        **{name: given.get(name) for name in ("k_pool", "v_pool", "k_scale", "v_scale")},
        slot_mapping=slot_mapping,
        KEY_ROW=key_row,
        VALUE_ROW=value_row,
        TILE=tile,
    )
    return replace(
        program, launches=[*program.launches, store], inputs=[*program.inputs, slot_mapping]
    )
