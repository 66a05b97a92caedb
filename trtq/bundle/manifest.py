"""manifest.json: what a bundle holds, and how it was built."""

from typing import Any, Literal

from trtq.bundle.accuracy import Accuracy, Quantized
from trtq.core.contract import Contract, Phase
from trtq.core.schema import Schema
from trtq.planning.convert import Conversion

FORMAT_VERSION = 2  # the newest that this release reads


def format_of(contract: Contract) -> int:
    """The oldest format that can hold the bundle, so that as many releases as possible run it."""
    is_split = contract.parallel.gpus > 1
    return 2 if contract.batch_decode_above or is_split or contract.needs_format_2 else 1


Verdict = Literal["passed", "failed", "not run"]


class Built(Schema):
    """What one engine does for one product."""

    precision: str
    copied_by: str | None = None  # a kernel that rewrites the whole weight on every step
    unknown_kernel: str | None = None  # what may compute it, if its precision is unknown


class File(Schema):
    bytes: int
    digest: str  # of a shard, only samples
    full_digest: str | None = None  # of every byte of a shard; the first release recorded none


class Engine(Schema):
    phase: Phase
    path: str
    bytes: int
    scratch_bytes: int
    kernels: int  # launched by one step
    built: dict[str, Built]
    ranks: list[int] = [0]  # noqa: RUF012  # those that load it
    collectives: int = 0  # among its kernels


class BuiltFor(Schema):
    gpu: str
    sm: int
    backend: str
    version: str | None  # of the backend; None without engines


class GpuMemory(Schema):
    weights_bytes: int  # with the engines themselves
    cache_bytes: int
    scratch_bytes: int | None  # None without engines

    @property
    def total(self) -> int:
        return self.weights_bytes + self.cache_bytes + (self.scratch_bytes or 0)


class Check(Schema):
    name: str
    status: Verdict
    detail: str


class Export(Schema):
    """What an export in the bundle was written for."""

    route: str
    version: str
    tensor_parallel: int
    expert_parallel: int
    pipeline_parallel: int
    build_flags: list[str]
    serve_arguments: list[str] = []  # noqa: RUF012

    @property
    def gpus(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel


class Provenance(Schema):
    """Where a bundle's weights came from, and what made it."""

    hub_id: str | None  # None for a local folder
    revision: str | None  # as the build config gave it
    commit: str | None
    quantization: dict[str, Any]  # the `quantize` section, or what the checkpoint's config says
    tools: dict[str, str]  # each one's version


class Manifest(Schema):
    format_version: int = 1
    producer: str = "trtq"
    trtq_version: str
    key: str  # a hash of the build's inputs
    model: str
    architecture: str
    layers: int
    config: dict[str, Any]  # what of the build config is needed to finish or repeat the build
    provenance: Provenance | None = None  # the first release recorded none
    quantized: Quantized | None = None  # if trtq quantized the weights
    accuracy: Accuracy | None = None  # against the original, on the built-in text
    target: BuiltFor
    memory: GpuMemory
    verification: Check
    engines: list[Engine]
    audit_faults: list[str] = []  # noqa: RUF012  # only `audit: warn` keeps a bundle that has any
    conversions: list[Conversion]
    tensorrt_llm: Export | None = None
    contract: Contract
    files: dict[str, File]
