"""What trtq needs to know of a quantized format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from trtq.core.dtypes import DTYPES, Array, byte_size
from trtq.formats.stored import ModuleReader, Stored


class GraphValue(Protocol):
    """A tensor in a graph that is being recorded. `trtq.graph.tensor.Tensor` is one."""

    @property
    def shape(self) -> tuple[int | None, ...]: ...

    def op(self, kind: str, *others: Any, **attributes: Any) -> Self: ...

    def like(self, value: Any) -> Self: ...


Value = TypeVar("Value", bound=GraphValue)


class Format(ABC):
    """A weight is its codes, times a scale for each block of them, times one global scale.

    A subclass with only the abstract methods is built weight-only.
    """

    name: ClassVar[str]  # in configs, plans and manifests
    codes: ClassVar[str]  # the type of one code. Two 4-bit codes are stored in a byte.
    scales: ClassVar[str]  # the type of a block's scale in GPU memory
    block: ClassVar[int | None]  # the values of a row under one scale; None if checkpoints differ

    @abstractmethod
    def recognizes(self, module: ModuleReader) -> bool:
        """Whether a stored matrix has this format, by the types and names of its tensors."""

    @abstractmethod
    def read(self, module: ModuleReader) -> Stored:
        """Claim the module's scales, and report those that are missing or malformed."""

    @abstractmethod
    def unpack(
        self, codes: Value, scales: Value | None, scale: Value
    ) -> tuple[Value, Value | None]:
        """Record the nodes that give the codes times `scale` in float32.

        Returns those values, and the block scales if they are still to be multiplied in.
        """

    def scale_values(self, scales: Array) -> Array:
        """Stored block scales, as float32 multipliers."""
        return scales.astype(np.float32)

    @property
    def codes_a_byte(self) -> int:
        return 8 // DTYPES[self.codes].bits

    def size(self, shape: Sequence[int]) -> int:
        """The bytes of a weight's codes, and of its block scales if the format fixes the block."""
        blocks = math.prod(shape) // self.block if self.block else 0
        return byte_size(self.codes, shape) + byte_size(self.scales, [blocks])

    def why_weight_only(self, sm: int) -> str | None:
        """Say why activations stay unquantized on this GPU, unless the format has a GEMM there."""
        return f"trtq has no GEMM for {self.name.upper()}"


class Encoder(NamedTuple):
    block: int  # the values of a row under one scale
    scale: float  # the global one
    encode: Callable[[Array], tuple[Array, Array]]  # float32 rows to their codes and block scales


class WritableFormat(Format):
    """A format that `precision.overrides` can convert a module to."""

    @abstractmethod
    def encoder(self, columns: int, largest: float) -> Encoder:
        """The weight has rows of `columns` values, and `largest` is its largest magnitude."""
