"""What the kernels compile to on sm_89, which has little shared memory and short FP8 sums."""

import os
import re
import subprocess
import sys

import pytest

from devtools.helpers import ROOT

COMPILE = """
import sys, torch, triton
from dataclasses import replace
from pathlib import Path
from devtools.kernels.cases import REFERENCE, SMALL
from trtq_plugins.compiler import compile_kernel
from trtq_plugins.tiles import tiles_for

def kernel_of(make, function):
    with torch.device("meta"):
        kernels = make(dtype=torch.bfloat16).program(tiles_for(89)).kernels.values()
    return next(kernel for kernel in kernels if kernel.function == function)

experts = kernel_of(REFERENCE["Nano experts, decode"][0], "products.experts")
kernels = {
    "attend": kernel_of(SMALL["attention decode, split"], "attention.attend"),
    "latent": kernel_of(REFERENCE["GLM attention, decode"][0], "attention.attend"),
    "grouped": kernel_of(REFERENCE["Nemotron attention, decode"][0], "attention.attend"),
    "experts": experts,
    "folded": replace(experts, constants=experts.constants | {"UNFOLD": False}),
}
for name, kernel in kernels.items():
    triton.knobs.cache.dir = str(Path(sys.argv[1], name))
    compile_kernel(kernel, 89)
"""

pytestmark = pytest.mark.xdist_group("ptx")


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    """Each kernel's, as Triton leaves it in its cache."""
    folder, environment = tmp_path_factory.mktemp("ptx"), os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", COMPILE, folder]
    subprocess.run(command, cwd=ROOT / "tests", env=environment, check=True)
    return {path.parts[-3]: path.read_text() for path in folder.glob("*/*/*.ptx")}


@pytest.mark.parametrize("name", ["attend", "experts"])
def test_float32_is_rounded_to_fp8_once_and_not_through_float16(ptx, name):
    assert set(re.findall(r"cvt\S*\.e4m3x2\.\w+", ptx[name])) == {"cvt.rn.satfinite.e4m3x2.f32"}


@pytest.mark.parametrize("name", ["latent", "grouped"])
def test_attention_multiplies_a_tile_of_pages_while_the_next_is_copied(ptx, name):
    """The wait leaves two groups of copies in flight: the next keys, and the next values."""
    assert re.search(r"cp\.async\.wait_group\s+2;", ptx[name])


def sums_and_additions(ptx):
    """In the loop of FP8 products: the registers that they sum in, and those added to another."""
    blocks = re.split(r"^\$L__BB\w+:", ptx, flags=re.M)
    (loop,) = (block for block in blocks if "f32.e4m3.e4m3.f32" in block)
    sums = re.findall(r"%\w+", " ".join(re.findall(r"e4m3\.f32 \{(.*?)\}", loop)))
    return set(sums), set(re.findall(r"%\w+", " ".join(re.findall(r"add\.f32\s+%\w+(.*)", loop))))


def test_each_steps_fp8_sum_is_added_in_float32_outside_the_tensor_core(ptx):
    sums, added = sums_and_additions(ptx["experts"])
    assert sums and sums <= added
    sums, added = sums_and_additions(ptx["folded"])
    assert sums and not added
