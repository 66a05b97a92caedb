"""The table of tile sizes, the launches that follow from it, and the sweep that rewrites it."""

import json
import math
import shutil
from dataclasses import asdict, replace

import pytest
import torch

from devtools.kernels import checks, tuning
from devtools.kernels.cases import REFERENCE, SMALL
from devtools.kernels.checks import Device
from devtools.kernels.tuning import CASES, Tuning, sweep, tune
from trtq_plugins.cubin import KernelError
from trtq_plugins.tiles import TABLE, Tile, read_table, tiles_for, write_table

REHEARSAL = Device(90, is_rehearsal=True)


def without_data(make):
    with torch.device("meta"):
        return make(dtype=torch.bfloat16)


def test_a_generation_without_a_row_takes_the_nearest_older_one():
    table = read_table()
    assert [tiles_for(sm) for sm in (80, 90, 103, 121)] == [table[n] for n in (89, 90, 100, 120)]


def test_the_table_is_as_a_sweep_would_write_it(tmp_path):
    write_table(read_table(), tmp_path / "tiles.json")
    assert (tmp_path / "tiles.json").read_text() == TABLE.read_text()
    assert all(row.kernels.keys() == CASES.keys() for row in read_table().values())


@pytest.mark.parametrize("entry", CASES)
def test_an_entry_decides_a_kernel_of_each_case_that_tunes_it(entry):
    tiles, (timed, rehearsed) = tiles_for(90), CASES[entry]
    tile = tiles.kernels[entry]
    changed = replace(tiles, kernels=tiles.kernels | {entry: replace(tile, warps=2 * tile.warps)})
    for make in (SMALL[rehearsed], *(REFERENCE[name][0] for name in timed)):
        case = without_data(make)
        shapes = {role: tensor.shape for role, tensor in case.inputs.items()}

        def launched(program, shapes=shapes):
            return [e.kernel for e in program.launches if all(n.of(shapes) for n in e.grid)]

        assert launched(case.program(changed)) != launched(case.program(tiles))


@pytest.mark.parametrize("sm", read_table())
def test_each_batch_has_one_linear_launch_which_fills_the_card(sm):
    tiles = tiles_for(sm)
    case = without_data(REFERENCE["Qwen3.5 down, nvfp4, 16 tokens"][0])
    products = [e for e in case.program(tiles, 2048).launches if "linear" in e.kernel.function]
    for tokens in (1, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 513, 2048):
        counts = [math.prod(n.of({"x": [tokens]}) for n in entry.grid) for entry in products]
        (count,) = filter(None, counts)
        assert count >= 0.9 * tiles.multiprocessors


def test_a_sweep_walks_to_the_fastest_tile_and_ignores_noise():
    def seconds(tile):
        assert tile.tokens == 0 and tile.rows <= 256
        noise = 0.99 if tile.warps == 8 else 1
        return noise * (1 + abs(math.log2(tile.rows / 512)) + abs(math.log2(tile.step / 32)))

    *_, best = sweep(Tile(rows=64, warps=4, step=128), seconds)
    assert best == Tile(rows=256, warps=4, step=32)


def test_a_tile_that_is_wrong_or_does_not_fit_is_never_chosen(tmp_path, monkeypatch):
    """The clock is planted: it favours the tiles that are planted to be wrong and too large."""
    real, loaded = Device.load, []

    def load(device, program):
        kernel = program.launches[0].kernel
        loaded.append(kernel)
        if kernel.constants["TILE_ROWS"] == 128:
            raise KernelError("needs more shared memory")
        if kernel.constants["TILE_ROWS"] == 32:
            kernel.constants["SCALE_EACH_ROW"] = False
        return real(device, program)

    def clock(work):
        return 1.0 if loaded[-1].constants["TILE_ROWS"] != 64 else 8 / loaded[-1].warps + 1

    monkeypatch.setattr(Device, "load", load)
    monkeypatch.setattr(checks, "_cpu_seconds", clock)
    monkeypatch.setattr(tuning, "_LIMITS", {"rows": (16, 256), "warps": (4, 8)})
    tiles = replace(tiles_for(90), kernels=tiles_for(90).kernels | {"linear_few": Tile(64, 4, 128)})
    results = list(tune(REHEARSAL, tiles, "linear_few", tmp_path / "choice.json"))
    assert Tile(**json.loads((tmp_path / "choice.json").read_text())) == Tile(64, 8, 128)
    failed = [result.detail for result in results if result.status == "failed"]
    assert failed and all("rows=32" in detail and "wrong result" in detail for detail in failed)


def test_choices_become_the_row_of_their_card_but_never_a_rehearsals(tmp_path):
    table, tile = shutil.copy(TABLE, tmp_path / "tiles.json"), Tile(32, 8, 256)
    card = Tuning(Device(121), "a card", 48, tmp_path, table)
    assert card.save() == []
    card.choice("linear_few").write_text(json.dumps(asdict(tile)))
    assert replace(card, device=Device(121, is_rehearsal=True)).save() == []
    assert table.read_bytes() == TABLE.read_bytes()

    assert card.save() == ["linear_few"]
    rows = read_table(table)
    row = rows.pop(121)
    assert (row.tuned_on, row.multiprocessors) == ("a card", 48)
    assert row.kernels == tiles_for(121).kernels | {"linear_few": tile}
    assert rows == {sm: old for sm, old in read_table().items() if sm != 121}
