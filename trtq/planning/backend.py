"""What the planner asks of a backend. `trtq.backends` has the rest of the interface."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from trtq.config import BuildConfig, TargetSection
from trtq.core.contract import Contract
from trtq.core.declarations import Inventory
from trtq.core.findings import Findings
from trtq.core.gpus import Gpu
from trtq.core.target import Target
from trtq.formats.interface import Format
from trtq.planning.memory import Memory
from trtq.planning.plan import KvPlan, ModulePlan, Route
from trtq.planning.room import KVCacheCapacity, declared_pools


@dataclass(frozen=True, eq=False)
class ProvisionalPlan:
    """A plan before its backend has had a say."""

    config: BuildConfig
    target: Target
    model_config: Mapping[str, Any]  # config.json
    inventory: Inventory
    modules: dict[str, ModulePlan]
    kv_cache: KvPlan
    dtype: str
    dynamic: bool  # the config's FP8 activations are scaled token by token
    fp8_block: tuple[int, int] | None  # the config's, if its FP8 weights have block scales

    @property
    def family(self) -> str:
        return self.model_config["model_type"]

    @functools.cached_property
    def pools(self) -> Contract:
        return declared_pools(self.inventory, self.kv_cache.dtype, self.config.limits)


class PlanningBackend(ABC):
    has_block_fp8_gemm = False  # one whose inputs are FP8 too, with a scale for each group
    has_routes = False  # `adjust` chooses one, and may find none for a GPU

    @abstractmethod
    def chosen_for(self, gpu: Gpu, section: TargetSection) -> "PlanningBackend":
        """The backend that `section` would get for another GPU. Only `auto` changes with it."""

    @abstractmethod
    def why_unsupported(self, gpu: Gpu, formats: Collection[Format]) -> str | None:
        """Why it cannot build these formats for this GPU, if it cannot."""

    def expert_inputs(self, gpu: Gpu) -> tuple[str, ...]:
        """The formats to which it rounds routed experts' inputs."""
        return "fp8", "nvfp4"

    def why_unquantized(self, module: ModulePlan, gpu: Gpu) -> str | None:
        """Why this module has to be converted to an unquantized type, if it has to."""
        return None

    def adjust(
        self, draft: ProvisionalPlan, findings: Findings
    ) -> tuple[Route | None, dict[str, ModulePlan]]:
        """The route that it takes, and the modules as it will hold them."""
        return None, draft.modules

    @abstractmethod
    def room(self, memory: Memory, draft: ProvisionalPlan, gpu: Gpu) -> KVCacheCapacity | None:
        """The cache that fits on `gpu`, or None if that cannot be told. `memory` is from `fit`."""

    @abstractmethod
    def fit(
        self, memory: Memory, target: Target, draft: ProvisionalPlan | None, findings: Findings
    ) -> Memory:
        """`memory`, with the cache that fits, what each rank holds and any split that is better.

        `draft` is None where the architecture is not supported.
        """
