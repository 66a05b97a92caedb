"""Check each kernel on a GPU through its plugin's `enqueue`, and time it.

    python scripts/kernel_check.py [--only TEXT]

scripts/gpu_check.py runs this too. By itself it needs only torch, triton and cuda-bindings.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "plugins"))

import kernel_formulas as formulas
import torch
from kernel_cases import DTYPES, REFERENCE, SMALL, Case, Make
from torch import Tensor
from torch.nn import functional

from trtq_plugins.plugin import Plugin
from trtq_plugins.program import Program

# Of the largest result. A kernel rounds to its type a few times; float32 also sums long rows.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4 * 2.0**-11, torch.bfloat16: 4 * 2.0**-8}
STATE_TOLERANCE = 1e-3  # state is float32, whatever the inputs are
Row = tuple[str, str, str]  # name, status, detail


def on_gpu(program: Program) -> Plugin:
    from trtq_plugins.compiler import compile_kernel

    major, minor = torch.cuda.get_device_capability()
    cubins = {n: compile_kernel(k, major * 10 + minor) for n, k in program.kernels.items()}
    plugin = Plugin(program, cubins)
    plugin.load()
    return plugin


def bind(plugin: Plugin, case: Case) -> tuple[Callable[[], None], Tensor]:
    """A function that enqueues the case, and where its result will be."""
    tensors, output = list(case.inputs.values()), plugin.program.output
    shapes = plugin.shapes([tensor.shape for tensor in tensors])
    y = torch.full(output.dims(shapes), torch.nan, dtype=DTYPES[output.dtype])
    workspace = torch.full([plugin.scratch(shapes)[1]], 255, dtype=torch.uint8)
    descriptions = [SimpleNamespace(dims=tensor.shape) for tensor in tensors]

    def enqueue() -> None:
        stream = torch.cuda.current_stream().cuda_stream if y.is_cuda else 0
        addresses = [tensor.data_ptr() for tensor in tensors]
        plugin.enqueue(descriptions, [], addresses, [y.data_ptr()], workspace.data_ptr(), stream)

    return enqueue, y


def expected(case: Case) -> dict[str, Tensor]:
    """The formula's result, and its state if it has one."""
    state = {"pool": case.inputs["pool"].double()} if "pool" in case.inputs else {}
    return {"y": formulas.compute(case.op, case.inputs | case.attributes | state)} | state


def error(case: Case, actual: dict[str, Tensor], exact: dict[str, Tensor]) -> float:
    """The largest difference, over the largest value. Padding may hold anything finite."""
    errors = []
    for name, wanted in exact.items():
        difference = actual[name].double() - wanted.double()
        if name == "y" and "lengths" in case.inputs:
            padding = torch.arange(wanted.shape[1]) >= case.inputs["lengths"][:, None]
            difference[padding] *= 0
        errors.append(difference.abs().max() / wanted.abs().max())
    return float(torch.stack(errors).max())


def in_pytorch(case: Case) -> Callable[[], Any] | None:
    """The same work in bfloat16, on data that is already unpacked, gathered and contiguous."""
    given = case.inputs

    def ones(*shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.bfloat16)

    if case.op == "WeightOnlyLinear":
        weight = ones(len(given["codes"]), given["x"].shape[1])
        return lambda: functional.linear(given["x"], weight)
    if case.op == "RoutedExperts":
        used, width = len(given["chosen"].unique()), given["x"].shape[1]
        inner, gated = given["up"].shape[1], "gate" in given
        x = ones(used, -(-given["chosen"].numel() // used), width)
        up, down = ones(used, inner * (1 + gated), width).mT, ones(used, width, inner).mT
        return lambda: functional.silu((x @ up)[..., :inner]) @ down
    if case.op == "PagedAttention":
        q = given["q"].transpose(1, 2)
        length = q.shape[2] + min(int(given["starts"].max()), case.attributes["window"] or 2**30)
        k = ones(len(q), given["k"].shape[2], length, q.shape[3])
        v = ones(*k.shape[:3], given["v"].shape[3])
        q = q.reshape(*k.shape[:2], -1, q.shape[3])  # a group's heads as rows, so none is repeated
        return lambda: functional.scaled_dot_product_attention(q, k, v)
    if case.op == "CausalConv1d":
        (_, past, channels), tokens = (
            given["pool"].shape,
            given["x"].shape[1] if case.prefill else 1,
        )
        x, taps = ones(len(given["x"]), channels, past + tokens), ones(channels, 1, past + 1)
        bias = ones(channels)
        return lambda: functional.silu(functional.conv1d(x, taps, bias, groups=channels))
    if case.prefill:
        return None  # PyTorch has no scan
    state = given["pool"][given["slots"].long()]
    inputs = {role: x.float() for role, x in given.items() if role not in ("pool", "slots")}
    return lambda: formulas.STEPS[case.op](state, **inputs)


def bytes_moved(case: Case) -> float:
    """Each input once; only the chosen experts; and the state in and out."""
    total, given = 0.0, case.inputs
    for role, tensor in given.items():
        share = 1.0
        if role.startswith(("gate", "up", "down")):
            share = len(given["chosen"].unique()) / len(tensor)
        elif role == "pool":
            share = 2 * len(given["slots"]) / len(tensor)
        total += share * tensor.nbytes
    return total


def seconds(work: Callable[[], Any]) -> float:
    """The median of replays from a CUDA graph, with the L2 cache cleared before each."""
    from triton.testing import do_bench

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return float(do_bench(graph.replay, return_mode="median")) / 1e3


def copy_bandwidth() -> float:
    source, target = torch.empty(2, 2**30, dtype=torch.uint8)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source))


def check(name: str, make: Make, dtype: torch.dtype, *targets: float) -> Row:
    """With `targets` (the copy bandwidth, a share of it, and a speed-up), it is also timed."""
    torch.manual_seed(0)
    case = make(dtype=dtype)
    exact = expected(case)
    enqueue, y = bind(on_gpu(case.program()), case)
    enqueue()
    actual = {"y": y} | case.inputs
    found, state = error(case, actual, exact), exact.keys() - {"y"}
    if any(value for name, value in case.attributes.items() if name.endswith("fp8_input")):
        # FP8 tensor cores sum in about 14 bits, which can flip a few of the hidden layer's codes.
        found = float((y.double() - exact["y"]).norm() / exact["y"].norm())
        dtype = torch.bfloat16
    passed = found <= TOLERANCES[dtype] and all(
        error(case, actual, {name: exact[name]}) <= STATE_TOLERANCE for name in state
    )
    status, detail = "passed" if passed else "failed", f"error {found:.1e}"
    if targets:
        bandwidth, least_share, least_speedup = targets
        ours, theirs = seconds(enqueue), in_pytorch(case)
        share = bytes_moved(case) / ours / bandwidth
        speedup = seconds(theirs) / ours if theirs else 0
        detail += f"; {ours * 1e6:,.1f} us; {share:.0%} of copy bandwidth"
        detail += f" (MISSES {least_share:.0%})" * (share < least_share)
        detail += f"; {speedup:.2f} times PyTorch" * bool(theirs)
        detail += f" (MISSES {least_speedup})" * (speedup < least_speedup)
    return f"kernel: {name}", status, detail


def check_kernels(only: str, device: str = "cuda") -> Iterator[Row]:
    with torch.device(device):
        bandwidth = copy_bandwidth()
        yield "copy bandwidth", "passed", f"{bandwidth / 1e9:,.0f} GB/s, read and written"
        work: list[tuple[Any, ...]] = [
            (f"{name}, {label}", make, dtype)
            for name, make in SMALL.items()
            for label, dtype in DTYPES.items()
            if dtype in TOLERANCES
        ]
        work += [
            (n, make, torch.bfloat16, bandwidth, *rest) for n, (make, *rest) in REFERENCE.items()
        ]
        for name, *arguments in work:
            if only in f"kernel: {name}":
                try:
                    yield check(name, *arguments)
                except Exception as fault:  # Triton's errors have no narrower base
                    yield f"kernel: {name}", "failed", str(fault).partition("\n")[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        print("not run: torch finds no GPU")
        return 3
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}")
    failed = False
    for name, status, detail in check_kernels(only):
        print(f"{name:52} {status:7} {detail}", flush=True)
        failed |= status == "failed"
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
