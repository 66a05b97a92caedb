"""Running totals of time, bytes, FLOPs and launches, and the names of their parts."""

from collections import defaultdict
from dataclasses import dataclass, field

# The kinds of data that a step moves.
WEIGHTS, COPIES, CACHE, STATE = "weights", "copies of weights", "KV cache", "recurrent state"
BY_CONTEXT, BY_TOKEN = "temporaries that grow with the context", "other activations"
STORES = "the runtime's stores and sampling"

# The operations that move them.
LINEAR, EXPERTS, ATTENTION, RECURRENCES = "linear modules", "experts", "attention", "recurrences"
COLLECTIVES = "collectives"
OTHER, RUNTIME = "norms and other elementwise work", "the runtime"


def _totals() -> dict[str, float]:
    return defaultdict(float)


@dataclass
class Tally:
    bytes_by_source: dict[str, float] = field(default_factory=_totals)
    bytes_by_operation: dict[str, float] = field(default_factory=_totals)
    flops_by_type: dict[str, float] = field(default_factory=_totals)
    flops_by_operation: dict[str, float] = field(default_factory=_totals)
    launches: dict[str, float] = field(default_factory=_totals)  # by operation
    seconds: dict[str, float] = field(default_factory=_totals)  # by operation
    collective_bytes: float = 0
    pipeline_bytes: int = 0

    def move(self, operation: str, source: str, size: float) -> None:
        self.bytes_by_source[source] += size
        self.bytes_by_operation[operation] += size

    def compute(self, operation: str, operands: str, flops: float) -> None:
        if flops:
            self.flops_by_type[operands] += flops
            self.flops_by_operation[operation] += flops

    def launch(self, operation: str, seconds: float, count: int = 1) -> None:
        self.launches[operation] += count
        self.seconds[operation] += seconds

    def add(self, other: "Tally", times: int = 1) -> None:
        for name, theirs in vars(other).items():
            if isinstance(theirs, dict):
                for key, value in theirs.items():
                    getattr(self, name)[key] += times * value
            else:
                setattr(self, name, getattr(self, name) + times * theirs)

    @property
    def milliseconds(self) -> float:
        return 1e3 * sum(self.seconds.values())

    @property
    def bytes(self) -> int:
        return round(sum(self.bytes_by_source.values()))

    @property
    def flops(self) -> int:
        return round(sum(self.flops_by_type.values()))
