"""The builder's layer report against the plan: was each product built as it was planned?"""

import math
from collections import defaultdict

from trtq.backends.report import Kernel, plain
from trtq.contract import Contract, Phase
from trtq.dtypes import DTYPES, UNQUANTIZED
from trtq.schema import Schema

NOT_FOUND = "not found"


class Built(Schema):
    """What one engine does for one product."""

    precision: str
    copied_by: str | None = None  # a kernel that rewrites the whole weight on every step


def audit(contract: Contract, kernels: list[Kernel]) -> dict[str, Built]:
    """By each product's node."""
    covering, reading = defaultdict(list), defaultdict(list)
    for kernel in (kernel for kernel in kernels if kernel.is_launch):
        for node in kernel.nodes:
            covering[node].append(kernel)
        for operand in kernel.inputs:
            reading[plain(operand.name)].append(kernel)
    shapes = {weight.name: weight.shape for weight in contract.weights}

    built = {}
    for product in contract.products:
        readers = reading[plain(product.weight)]
        if product.plugin:  # its kernel was compiled for the plan; `bypassed` checks that it runs
            built[product.node] = Built(precision=product.planned)
            continue
        copier = _copier(shapes[product.weight], readers)
        gemms = [k for k in readers if k.is_gemm] or [
            k for k in covering[product.node] if k.is_gemm
        ]
        if copier and not gemms:
            gemms = _gemms_after(copier, reading)
        # With no GEMM, the kernel that reads the weight multiplies and sums it, in float32.
        found = {_operand_precision(gemm) for gemm in gemms} or {
            "float32" if readers else NOT_FOUND
        }
        worst = min(
            found, key=lambda precision: (is_as_planned(product.planned, precision), precision)
        )
        built[product.node] = Built(precision=worst, copied_by=copier and copier.name)
    return built


def bypassed(operands: dict[str, list[str]], kernels: list[Kernel]) -> list[str]:
    """`operands` gives, for each plugin's node, the weights and pools that it must read directly.

    Given a copy, a plugin would be slow, and would forget the state that it updates in place.
    """
    read: dict[str, set[str]] = defaultdict(set)
    for kernel in kernels:
        for node in (kernel.name.partition("_myl")[0], *kernel.nodes) if kernel.is_plugin else ():
            read[plain(node)].update(plain(operand.name) for operand in kernel.inputs)
    return [
        f"{node}: its plugin does not read {name} directly"
        for node, names in operands.items()
        for name in names
        if plain(name) not in read[plain(node)]
    ]


def _gemms_after(copier: Kernel, reading: dict[str, list[Kernel]]) -> list[Kernel]:
    """The GEMMs that take a copy of a weight, perhaps after it is padded and transposed too."""
    kernels = [copier]
    for _ in range(3):
        kernels = [
            reader
            for k in kernels
            for output in k.outputs
            for reader in reading[plain(output.name)]
        ]
        if gemms := [kernel for kernel in kernels if kernel.is_gemm]:
            return gemms
    return []


def _operand_precision(gemm: Kernel) -> str:
    """Quantized only if both the activations and the weight arrive quantized."""
    dtypes = [operand.dtype for operand in gemm.inputs]
    if dtypes.count("fp4") >= 2:
        return "nvfp4"
    if dtypes.count("fp8") >= 2 and "fp4" not in dtypes:
        return "fp8"
    return next((dtype for dtype in dtypes if dtype in UNQUANTIZED and dtype), NOT_FOUND)


def _copier(shape: list[int], reading: list[Kernel]) -> Kernel | None:
    """A kernel that reads the weight and writes a good part of a matrix of it."""
    rows, columns = shape[-2:]
    for kernel in reading:
        for output in () if kernel.is_gemm or rows < 16 else kernel.outputs:
            fixed = [size for size in output.shape if size > 0]
            if len(shape) == 3:  # experts are copied for a varying number of tokens
                copied = math.prod(fixed) >= rows * columns and columns in fixed
            else:  # any other result has an axis of tokens, which the report shows as -1
                copied = len(fixed) == len(output.shape) and math.prod(fixed) >= rows * columns / 4
            if copied:
                return kernel
    return None


def is_as_planned(planned: str, built: str) -> bool:
    """An unquantized product may also be built wider than planned."""
    if planned in UNQUANTIZED and built in UNQUANTIZED:
        return built == planned or DTYPES[built].bits > DTYPES[planned].bits
    return built == planned


def faults(contract: Contract, phase: Phase, built: dict[str, Built]) -> list[str]:
    found = []
    for product in contract.products:
        result, modules = built[product.node], ", ".join(product.modules) or product.node
        if not is_as_planned(product.planned, result.precision):
            found.append(
                f"{modules}: planned {product.planned}, built {result.precision} ({phase})"
            )
        elif result.copied_by and phase not in product.expands_in:
            found.append(f"{modules}: {result.copied_by} copies the weight on every step ({phase})")
    return found
