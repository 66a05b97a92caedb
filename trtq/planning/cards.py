"""The cards that take a plan: a build for them succeeds, and its caches are whole."""

import functools
from collections.abc import Callable
from dataclasses import replace

from trtq.checkpoint.scheme import Scheme
from trtq.core.findings import Findings
from trtq.core.gpus import CARDS, Gpu, gpu_named
from trtq.formats import FORMATS
from trtq.planning.backend import PlanningBackend, ProvisionalPlan
from trtq.planning.checks import check_formats
from trtq.planning.memory import Memory
from trtq.planning.plan import ModulePlan


def cards_that_fit(
    memory: Memory,
    draft: ProvisionalPlan,
    backend: PlanningBackend,
    scheme: Scheme | None,
    formats: set[str],
    modules_for: Callable[[Gpu], dict[str, ModulePlan]],
) -> list[str]:
    """`draft` is as it was before `adjust`, and `modules_for` decides it again for another GPU."""
    decided = {_weight_only(draft.target.gpu): draft.modules}

    @functools.cache
    def builds(sm: int) -> bool:
        gpu, findings = gpu_named(f"sm_{sm}"), Findings()
        chosen = backend.chosen_for(gpu, draft.config.target)
        check_formats(scheme, formats, chosen, gpu, draft.kv_cache.dtype, findings)
        if chosen.has_routes and not findings.failed:
            if (kind := _weight_only(gpu)) not in decided:
                decided[kind] = modules_for(gpu)
            target = replace(draft.target, gpu=gpu)
            chosen.adjust(replace(draft, target=target, modules=decided[kind]), findings)
        return not findings.failed

    return [
        card.name
        for card in CARDS.values()
        if (room := backend.room(memory, draft, card)) and room.is_whole and builds(card.sm)
    ]


def _weight_only(gpu: Gpu) -> frozenset[str]:
    """All that deciding the modules takes from a GPU."""
    return frozenset(name for name, format_ in FORMATS.items() if format_.why_weight_only(gpu.sm))
