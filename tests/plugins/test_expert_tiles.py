"""How programs share the experts' products, counted from their loads in the interpreter."""

import math
from collections import Counter, defaultdict
from itertools import product

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from devtools.kernels.cases import REFERENCE, ROUTINGS, experts
from devtools.kernels.checks import TOLERANCES, bind, error, expected
from devtools.kernels.interpreter import interpreted
from devtools.kernels.loads import shapes_of
from devtools.kernels.sanitizer import Sanitized

WIDTH = 128  # a whole number of every tile's rows and steps, so that no load repeats a row
STEPS = {"decode": (48, 12, 2), "prefill": (200, 6, 2)}  # tokens, experts, and a token's choices


def layer(tokens, count, top_k, width=WIDTH, **routing):
    torch.manual_seed(0)
    kinds, sizes = {"up": "fp8", "down": "fp8"}, (tokens, count, top_k, width, width)
    return experts(kinds, *sizes, dtype=torch.float32, activation="relu2", **routing)


def launched(program, shapes):
    """The kernel and the grid of each product that a step runs."""
    grids = ((e.kernel, [length.of(shapes) for length in e.grid]) for e in program.launches)
    return [(k, grid) for k, grid in grids if k.function == "products.experts" and all(grid)]


def products_of(case):
    return launched(case.program(), {role: x.shape for role, x in case.inputs.items()})


def weights_read(case, monkeypatch):
    """For each bank, the bytes that each program loads of each expert, keyed by (y, x, expert)."""
    read, load = defaultdict(Counter), interpreter_builder.create_masked_load

    def counted(pointers, mask, *rest):
        for role in ("up", "down"):
            bank = case.inputs[role]
            expert = (int(pointers.data.flat[0]) - bank.data_ptr()) // bank[0].nbytes
            if 0 <= expert < len(bank):
                x, y, _ = interpreter_builder.grid_idx
                width = pointers.get_element_ty().primitive_bitwidth // 8
                read[role][y, x, expert] += int(mask.data.sum()) * width
        return load(pointers, mask, *rest)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", counted)
    enqueue, y = bind(interpreted(case.program()), case)
    enqueue()
    assert error(case, {"y": y}, expected(case)) <= TOLERANCES[torch.float32]
    return read["up"], read["down"]


@pytest.mark.parametrize(("step", "routing"), list(product(STEPS, ROUTINGS)))
def test_the_longest_program_passes_once_over_its_rows_of_one_expert(step, routing, monkeypatch):
    case = layer(*STEPS[step], **ROUTINGS[routing])
    counts = case.inputs["chosen"].flatten().bincount().tolist()
    for (kernel, _), read in zip(products_of(case), weights_read(case, monkeypatch), strict=True):
        tokens, rows = kernel.constants["TILE_TOKENS"], kernel.constants["TILE_ROWS"]
        assert (tokens == 16) == (step == "decode")
        assert routing == "even" or max(counts) > tokens
        by_program = Counter()
        for (y, x, _), size in read.items():
            by_program[y, x] += size
        assert max(by_program.values()) == rows * WIDTH

        # No pass is spare, and an expert's are neighbours, which can share the L2 cache.
        passes = [e for e, count in enumerate(counts) for _ in range(math.ceil(count / tokens))]
        assert [expert for _, x, expert in sorted(read) if x == 0] == passes


@pytest.mark.parametrize("counts", [(17, 1, 17, 1, 1), (1, 1, 1, 1, 33), (65, 129, 1)], ids=str)
def test_the_routing_with_the_most_tiles_takes_the_whole_grid(counts):
    case = layer(sum(counts), len(counts), 1, 32)
    chosen = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    case.inputs["chosen"][:, 0] = chosen[torch.randperm(len(chosen))]
    for kernel, grid in products_of(case):
        assert grid[1] == sum(math.ceil(n / kernel.constants["TILE_TOKENS"]) for n in counts)
    enqueue, y = bind(Sanitized(case.program()), case)
    enqueue()
    assert error(case, {"y": y}, expected(case)) <= TOLERANCES[torch.float32]


@pytest.mark.parametrize("count", [5, 80], ids=["a row an expert", "a row a choice"])
def test_a_broken_router_moves_no_tile_of_a_popular_expert(count):
    case = layer(35, count, 2, 32, crowded=True)
    formula = {"y": expected(case)["y"][2:]}
    case.inputs["chosen"][0, 0] = 2**30
    case.inputs["chosen"][1, 0] = case.inputs["chosen"][1, 1]
    enqueue, y = bind(interpreted(case.program()), case)
    enqueue()
    assert error(case, {"y": y[2:]}, formula) <= TOLERANCES[torch.float32]
    assert y[:2].isnan().all()


@pytest.mark.parametrize("batch", [1, 8, 16])
@pytest.mark.parametrize("model", ["Nano", "Super", "GLM", "MiMo"])
def test_a_step_that_fits_one_tile_launches_no_program_for_a_second(model, batch):
    with torch.device("meta"):
        case = REFERENCE[f"{model} experts, decode"][0](dtype=torch.bfloat16)
    program, top_k = case.program(max_tokens=256), case.inputs["chosen"].shape[1]
    grids = [grid[1] for _, grid in launched(program, shapes_of(program, batch, 1))]
    assert grids == [min(batch * top_k, len(case.inputs["up"]))] * 2
