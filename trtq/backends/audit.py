"""The builder's layer report against the plan: was each product built as it was planned?"""

import math
from collections import defaultdict

from trtq.backends.report import Kernel
from trtq.contract import Contract, Phase, Product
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
    for kernel in kernels:
        # A node of a fused op's body is named after the op, then a slash.
        for node in {node.partition("/")[0] for node in kernel.nodes}:
            covering[node].append(kernel)
        for operand in kernel.inputs:
            reading[operand.name].append(kernel)
    shapes = {weight.name: weight.shape for weight in contract.weights}
    return {
        product.node: Built(
            precision=_precision(product, covering[product.node], reading[product.weight]),
            copied_by=_copier(shapes[product.weight], reading[product.weight]),
        )
        for product in contract.products
    }


def _precision(product: Product, covering: list[Kernel], reading: list[Kernel]) -> str:
    gemms = [k for k in reading if k.is_gemm] or [k for k in covering if k.is_gemm]
    if product.planned in UNQUANTIZED and (product.stored not in UNQUANTIZED or not gemms):
        # Unpacked in registers or into a temporary, so there is no one GEMM to look at. What could
        # go wrong is that nothing reads the weight, or that it arrives in another type.
        seen = {o.dtype for k in reading for o in k.inputs if o.name == product.weight}
        expected = {"nvfp4": "fp4", "fp8": "fp8"}.get(product.stored, product.planned)
        return product.planned if seen == {expected} else NOT_FOUND
    if not gemms:  # a product that is too small for a GEMM becomes a sum in float32
        return "float32" if covering or reading else NOT_FOUND
    found = {_operand_precision(kernel) for kernel in gemms}
    return min(found - {product.planned}, default=product.planned)


def _operand_precision(gemm: Kernel) -> str:
    """Quantized only if both the activations and the weight arrive quantized."""
    dtypes = [operand.dtype for operand in gemm.inputs]
    if dtypes.count("fp4") >= 2:
        return "nvfp4"
    if dtypes.count("fp8") >= 2 and "fp4" not in dtypes:
        return "fp8"
    return next((dtype for dtype in dtypes if dtype in UNQUANTIZED and dtype), NOT_FOUND)


def _copier(shape: list[int], reading: list[Kernel]) -> str | None:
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
                return kernel.name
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
