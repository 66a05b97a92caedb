"""What a build is for: a GPU, a backend and a split over several GPUs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from trtq.core import gpus
from trtq.core.gpus import Gpu

# What becomes of a fused op: the backend's own layer, trtq's kernel, or its body in plain ONNX.
Implementation = Literal["native", "plugin", "portable"]
# Where trtq's kernels run: inside one engine, between small engines, or not at all.
Kernels = Literal["plugins", "segments", "portable"]


class Parallel(NamedTuple):
    tensor: int = 1
    expert: int = 1  # on the GPUs of `tensor`
    pipeline: int = 1

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline

    def stage_of(self, rank: int) -> int:
        """With trtq's own engines, rank 0 is in the last stage, because it samples."""
        return self.pipeline - 1 - rank // self.tensor

    def ranks_of(self, stage: int) -> range:
        first = (self.pipeline - 1 - stage) * self.tensor
        return range(first, first + self.tensor)

    def settings(self) -> dict[str, int]:
        """The keys are those of the build config."""
        return {f"{kind}_parallel": size for kind, size in self._asdict().items()}

    def __str__(self) -> str:
        return ", ".join(f"{key}: {size}" for key, size in self.settings().items() if size > 1)


@dataclass(frozen=True)
class Target:
    gpu: Gpu
    backend: str  # its name, for messages and the manifest
    kernels: Kernels | None  # None on a backend with its own runtime
    version: str | None = None  # the backend's release, if the plan depends on it and it is known
    parallel: Parallel = Parallel()  # noqa: RUF009

    @property
    def backend_and_kernels(self) -> str:
        return f"{self.backend} ({self.kernels})" if self.kernels else self.backend

    @property
    def has_kernels(self) -> bool:
        return self.kernels in ("plugins", "segments")

    @property
    def fused_ops(self) -> Implementation:
        return "plugin" if self.has_kernels else "portable" if self.kernels else "native"

    @property
    def is_local(self) -> bool:
        local = gpus.local_gpu()
        return local is not None and local.sm == self.gpu.sm
