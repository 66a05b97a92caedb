"""The `lower` stage: a check of the scales, any converted weights, and each phase's graph."""

import json
from pathlib import Path
from typing import NamedTuple

from trtq.building.plan import Planned
from trtq.bundle.layout import DERIVED, GRAPHS, call_list_name, graph_name, segment_name
from trtq.checkpoint.folder import Checkpoint
from trtq.checkpoint.interleaved import stacked
from trtq.checkpoint.writer import Entry, write_tensors
from trtq.config import LimitsSection
from trtq.core.contract import Contract
from trtq.core.target import Parallel
from trtq.graph.lowering import Graphs, lower
from trtq.planning.convert import CONVERTED, Conversion, convert
from trtq.planning.scan import check_values
from trtq.util.collector import collector_paused
from trtq.util.progress import Update
from trtq.util.stages import StageLog


class Lowered(NamedTuple):
    folder: Path
    contract: Contract
    conversions: list[Conversion]

    def files(self) -> dict[str, Path]:
        """The keys are their place in the bundle."""
        graphs = sorted([*self.folder.rglob("*.onnx"), *self.folder.glob("*.calls.json")])
        tensors = (self.folder / name for name in (CONVERTED, DERIVED))
        return {f"{GRAPHS}/{path.relative_to(self.folder)}": path for path in graphs} | {
            path.name: path for path in tensors if path.exists()
        }


def _write(graphs: Graphs, out: Path) -> None:
    models = {segment_name(name): segment for name, segment in graphs.segments.items()}
    for stage, own in enumerate(graphs.contract.of_each_stage()):
        models |= {graph_name(phase, own.stage): m for phase, m in graphs.by_stage[stage].items()}
        for phase, calls in graphs.call_lists[stage].items():
            (out / call_list_name(phase, own.stage)).write_text(calls.model_dump_json())
    for name, model in models.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(model.SerializeToString(deterministic=True))
    write_tensors(out / DERIVED, (Entry.of(n, "float32", x) for n, x in graphs.derived.items()))
    (out / "contract.json").write_text(graphs.contract.model_dump_json())


def lower_stage(
    checkpoint: Checkpoint,
    planned: Planned,
    limits: LimitsSection,
    parallel: Parallel,
    stages: StageLog,
) -> Lowered:
    def make(out: Path, update: Update) -> None:
        plan, model = planned.decided()
        assert checkpoint.tensors is not None
        with collector_paused():
            check_values(plan, model.inventory, checkpoint.tensors, update)
            tensors = stacked(checkpoint.tensors, plan.interleaved)
            plan, tensors, conversions = convert(plan, tensors, out)
            graphs = lower(model, model.inventory, plan, tensors, limits, parallel)
        (out / "conversions.json").write_text(json.dumps([c.model_dump() for c in conversions]))
        _write(graphs, out)

    folder = stages.cached("lower", planned.key, make)
    conversions = json.loads((folder / "conversions.json").read_bytes())
    return Lowered(
        folder,
        Contract.model_validate_json((folder / "contract.json").read_bytes()),
        [Conversion.model_validate(conversion) for conversion in conversions],
    )
