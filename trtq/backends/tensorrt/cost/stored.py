"""The model of cost for what a bundle stores."""

from functools import partial

import onnx

from trtq.backends.tensorrt.cost.launched import LaunchedStep
from trtq.backends.tensorrt.cost.model import ModelledStep, StepCosts
from trtq.backends.tensorrt.cost.reported import ReportedStep
from trtq.backends.tensorrt.cost.step_graph import StepGraph
from trtq.backends.tensorrt.layer_report import stored_kernels
from trtq.bundle.store import Bundle
from trtq.core.contract import Phase
from trtq.core.target import Kernels


def costs_of(bundle: Bundle, kernels: Kernels) -> StepCosts:
    def load(stage: Bundle, phase: Phase) -> ModelledStep:
        graph = StepGraph(onnx.load(stage.graph(phase)), stage.manifest.contract, phase)
        return (
            LaunchedStep(graph, bundle.manifest.target.sm, _reported_launches(stage, phase))
            if kernels != "portable"
            else ReportedStep(graph, stored_kernels(stage, phase))
        )

    return StepCosts(
        bundle.manifest.contract, kernels, *(partial(load, s) for s in bundle.of_each_stage())
    )


def _reported_launches(stage: Bundle, phase: Phase) -> int | None:
    manifest = stage.manifest
    if not manifest.call_lists:
        return None
    calls = [call for call in stage.call_list(phase).calls if call.kind != "kernel"]
    return sum(manifest.engine_for(phase, c).kernels if c.kind == "engine" else 1 for c in calls)
