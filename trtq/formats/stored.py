"""A module as a checkpoint holds it, and the reader with which a format finds that out."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from trtq.core.dtypes import UNQUANTIZED
from trtq.core.findings import Fault, Findings
from trtq.core.shard_spec import ShardSpec

UNREAD = 1.0  # stands for a scale that is in error, or whose value is not at hand
WEIGHT_LEAVES = ("weight", "weight_packed", "qweight")
SCALE_LEAVES = ("weight_scale", "weight_scale_inv", "scales", "scale")


class Stored(NamedTuple):
    """A module as the checkpoint holds it. Global scales are multipliers, whatever the producer."""

    format: str
    shape: tuple[int, ...]  # of the weight once unpacked
    weight: str  # tensor name
    parts: tuple[str, ...]  # the names of the weight and all its scales
    size: int  # their bytes
    weight_scale: float = 1.0
    input_scale: float | None = None
    scales: str | None = None  # the tensor with a scale for each block
    block: tuple[int, int] | None = None  # the rows and columns that one of those covers
    pre_scale: str | None = None  # the tensor that multiplies each input before it is rounded
    # If it is a rank's part of a module: how `weight` and `scales` are cut to give that.
    weight_cut: ShardSpec | None = None
    scales_cut: ShardSpec | None = None
    # If one tensor holds all of a layer's experts:
    transposed: bool = False  # each one's matrix is stored as [inputs, outputs], and its scales too
    by_expert: tuple[tuple[float, float | None], ...] = ()  # `weight_scale` and `input_scale`

    def global_scales(self, expert: int) -> tuple[float, float | None]:
        return self.by_expert[expert] if self.by_expert else (self.weight_scale, self.input_scale)


class Header(Protocol):
    """A shard's header says this of one tensor."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> int: ...


class ReadContext(NamedTuple):
    """The readers of all of a checkpoint's modules share it."""

    headers: Mapping[str, Header]
    read_scale: Callable[[str], float]  # raises a Fault unless the tensor is one valid scale
    stated_block: tuple[int, int]  # the config's, for a format that does not fix its own
    findings: Findings


class ModuleReader:
    """One module's tensors. Those that are not claimed are later reported as unused.

    The weight is claimed at once, and so is its scale tensor if the weight is quantized.
    """

    __slots__ = (
        "_context",
        "_parts",
        "_pre_scale",
        "_size",
        "leaves",
        "name",
        "scale",
        "scale_type",
        "weight",
    )

    def __init__(self, context: ReadContext, name: str, leaves: dict[str, str]) -> None:
        """`leaves` maps the last part of each tensor's name to the whole name."""
        self._context, self.name, self.leaves = context, name, leaves
        self._parts: list[str] = []
        self._size = 0
        self._pre_scale: str | None = None
        weight = self.take(*WEIGHT_LEAVES)
        assert weight is not None
        self.weight: Header = weight
        self.scale = None if weight.dtype in UNQUANTIZED else self.take(*SCALE_LEAVES)
        self.scale_type = self.scale.dtype if self.scale else None

    @property
    def scale_name(self) -> str | None:
        return self._parts[1] if self.scale else None

    @property
    def stated_block(self) -> tuple[int, int]:
        return self._context.stated_block

    def take(self, *leaves: str) -> Header | None:
        """Claim the first of these tensors that the module has."""
        for leaf in leaves:
            if leaf in self.leaves:
                self._parts.append(name := self.leaves[leaf])
                header = self._context.headers[name]
                self._size += header.size
                return header
        return None

    def take_all(self) -> None:
        """Claim every tensor but the bias, after the weight and in the order of their names."""
        self._parts, self._size = self._parts[:1], self.weight.size
        for leaf in sorted(self.leaves.keys() - {*WEIGHT_LEAVES, "bias"}):
            self.take(leaf)

    def value(self) -> float:
        """The number in the tensor that was claimed last."""
        try:
            return self._context.read_scale(self._parts[-1])
        except Fault as fault:
            self._context.findings.add(fault.finding.code, fault.finding.message)
            return UNREAD

    def global_scale(self, direct: str, reciprocal: str) -> float | None:
        """Some producers store a global scale, and others its reciprocal under another name."""
        if self.take(direct):
            return self.value()
        return 1 / self.value() if self.take(reciprocal) else None

    def take_pre_scale(self, columns: int) -> None:
        """Claim what AWQ and SmoothQuant multiply the input by, having divided the weight by it."""
        if header := self.take("pre_quant_scale"):
            self._pre_scale = self._parts[-1]
            if header.dtype not in UNQUANTIZED or header.shape not in ((columns,), (1, columns)):
                self._context.findings.add(
                    "scale-shape",
                    f"{self._pre_scale} is {header}, but {columns} inputs need {columns} floats.",
                )

    def missing(self, leaf: str) -> float:
        self._context.findings.add("scale-missing", f"{self.name}.{leaf} is missing.")
        return UNREAD

    def misshapen(self, need: str) -> None:
        assert self.scale is not None
        message = f"{self.scale_name} is {list(self.scale.shape)}, but {need}."
        self._context.findings.add("scale-shape", message)

    def check_blocks(self, codes_a_byte: int, block: int) -> tuple[int, int]:
        """Check for a scale to every `block` values of a row, and return the unpacked shape."""
        rows, columns = self.weight.shape[0], self.weight.shape[1] * codes_a_byte
        if self.scale is None:
            self.missing("weight_scale")
        elif self.scale.shape != (rows, columns / block):
            self.misshapen(
                f"a weight of {[rows, columns]} (packed as {list(self.weight.shape)}) "
                f"needs {[rows, -(-columns // block)]}"
            )
        return rows, columns

    def stored(
        self,
        format_: str,
        shape: tuple[int, ...],
        weight_scale: float = 1.0,
        input_scale: float | None = None,
        scales: str | None = None,
        block: tuple[int, int] | None = None,
    ) -> Stored:
        names = (self._parts[0], tuple(self._parts))
        return Stored(
            format_,
            shape,
            *names,
            self._size,
            weight_scale,
            input_scale,
            scales,
            block,
            self._pre_scale,
        )
