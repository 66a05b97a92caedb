"""How TensorRT-LLM runs one model, as the plan records it for the export."""

from dataclasses import dataclass, field
from typing import NamedTuple

from trtq.planning.plan import Plan, Route

LIBRARY = "TensorRT-LLM"


class SharedScale(NamedTuple):
    """The global scales that the parts of a fused module end up with."""

    weight: float
    input: float  # 0 if it has none
    by_loader: bool  # TensorRT-LLM rounds the parts again itself, so they are written as stored


@dataclass(frozen=True)
class ExportRoute(Route):
    """Its name is `engines` or `pytorch`."""

    reason: str  # why it is not `engines`
    algorithms: dict[str, str] = field(default_factory=dict)  # of each quantized module
    shared: dict[str, SharedScale] = field(default_factory=dict)


def route_of(plan: Plan) -> ExportRoute:
    assert isinstance(plan.route, ExportRoute)
    return plan.route
