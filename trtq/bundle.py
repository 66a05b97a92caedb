"""A bundle: the manifest and the files of a build. It holds no absolute path."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from trtq.backends.audit import Built, is_as_planned, listed
from trtq.backends.report import Kernel, parse_report
from trtq.backends.traffic import decode_step
from trtq.checkpoint.tensors import Tensors, open_tensors
from trtq.contract import PHASES, Contract, Phase, Product, each_expert
from trtq.errors import TrtqError
from trtq.files import digest
from trtq.findings import Findings
from trtq.gpus import Target, gpu_named
from trtq.precision.convert import CONVERTED, Conversion
from trtq.precision.folding import split_layer
from trtq.schema import Schema, describe
from trtq.text import read_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
CHECKPOINT = "checkpoint"
TRITON_CONFIG = "config.pbtxt"
TENSORRT_LLM = "tensorrt_llm"  # the folder of that backend
EDITABLE = (TRITON_CONFIG, "llm_api.yaml")


class File(Schema):
    bytes: int
    digest: str


class Engine(Schema):
    phase: Phase
    path: str
    bytes: int
    scratch_bytes: int
    kernels: int  # launched by one step
    built: dict[str, Built]


class BuiltFor(Schema):
    gpu: str
    sm: int
    backend: str
    version: str | None  # of the backend; None without engines

    @property
    def has_plugins(self) -> bool:
        return Target(gpu_named(self.gpu), self.backend).has_plugins


class GpuMemory(Schema):
    weights_bytes: int  # with the engines themselves
    cache_bytes: int
    scratch_bytes: int | None  # None without engines

    @property
    def total(self) -> int:
        return self.weights_bytes + self.cache_bytes + (self.scratch_bytes or 0)


class Check(Schema):
    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str


class Handover(Schema):
    """What the `tensorrt_llm` folder is for."""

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


class Manifest(Schema):
    format_version: int = FORMAT_VERSION
    producer: str = "trtq"
    trtq_version: str
    key: str  # a hash of the build's inputs
    model: str
    architecture: str
    layers: int
    config: dict[str, Any]  # what of the build config is needed to finish or repeat the build
    target: BuiltFor
    memory: GpuMemory
    verification: Check
    engines: list[Engine]
    audit_faults: list[str] = []  # noqa: RUF012  # only `audit: warn` keeps a bundle that has any
    conversions: list[Conversion]
    tensorrt_llm: Handover | None = None
    contract: Contract
    files: dict[str, File]


class AuditRow(NamedTuple):
    role: str
    modules: int
    stored: str
    planned: str
    prefill: str
    decode: str
    copied: str


def graph_path(phase: Phase) -> str:
    return f"graphs/{phase}.onnx"


def is_bundle(folder: Path) -> bool:
    """Whether trtq, of any version, wrote this folder."""
    try:
        document = read_json(folder / MANIFEST)
    except TrtqError:
        return False
    return document.get("producer") == "trtq" and "format_version" in document


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @staticmethod
    def open(path: str | os.PathLike[str]) -> "Bundle":
        folder = Path(path).expanduser()
        if not (folder / MANIFEST).is_file():
            raise TrtqError(
                f"{folder} is not a bundle: it has no {MANIFEST}. "
                "Give the folder that `trtq build` wrote."
            )
        document = read_json(folder / MANIFEST)
        version = document.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise TrtqError(
                f"{folder} has bundle format {version}, and this trtq reads up to "
                f"{FORMAT_VERSION}. Upgrade trtq."
            )
        try:
            return Bundle(folder, Manifest.model_validate(document))
        except ValidationError as error:
            raise TrtqError(
                f"{folder / MANIFEST} is damaged: {describe(error.errors()[0])} Build it again."
            ) from None

    def damage(self, under: str = "") -> str | None:
        """What is wrong with the bundle's files, if anything."""
        for name, expected in self.manifest.files.items():
            path = self.folder / name
            if not name.startswith(under):
                continue
            if not path.is_file():
                return f"{name} is missing"
            if path.name in EDITABLE:
                continue
            if (size := path.stat().st_size) != expected.bytes:
                return f"{name} has {size:,} bytes, and the manifest says {expected.bytes:,}"
            if digest(path) != expected.digest:
                return f"{name} has changed since the build"
        return None

    def require_whole(self, under: str = "") -> None:
        if damage := self.damage(under):
            raise TrtqError(
                f"{self.folder}: {damage}. Copy the bundle again, or build it again from the "
                "original checkpoint."
            )

    def tensors(self) -> Tensors:
        tensors = open_tensors(self.folder / CHECKPOINT, Findings())
        assert tensors is not None
        return (
            tensors.with_file(self.folder / CONVERTED)
            if CONVERTED in self.manifest.files
            else tensors
        )

    @property
    def audit_status(self) -> Literal["passed", "failed", "not run"]:
        if not self.manifest.engines:
            return "not run"
        return "failed" if self.manifest.audit_faults else "passed"

    def audit_failure(self) -> str | None:
        """What to tell the user of a bundle whose audit failed."""
        if not self.manifest.audit_faults:
            return None
        faults = listed(self.manifest.audit_faults)
        return f"The audit failed, and `audit: warn` kept the bundle:{faults}"

    def image_build_arg(self) -> str | None:
        """For the serve image, because engines load only in the version that built them."""
        target = self.manifest.target
        return f"BACKEND={target.backend}=={target.version}" if self.manifest.engines else None

    def _audited(self, product: Product) -> dict[str, Any]:
        results = {engine.phase: engine.built[product.node] for engine in self.manifest.engines}
        found = [result.precision for result in results.values()]
        wrong = [built for built in found if not is_as_planned(product.planned, built)]
        agreed = product.planned if product.planned in found else next(iter(found), None)
        return {
            "planned": product.planned,
            "built": wrong[0] if wrong else agreed,
            "stored": product.stored,
            "engines": {phase: result.precision for phase, result in results.items()},
            "weight_copied_in": [phase for phase, result in results.items() if result.copied_by],
            "plugin": product.plugin,
            "node": product.node,
        }

    def audit(self) -> Iterator[dict[str, Any]]:
        """Planned against built precision, for each linear module."""
        for product in self.manifest.contract.products:
            row = self._audited(product)
            yield from (
                {"name": name, **row} for name in each_expert(product.modules, product.experts)
            )

    def audit_by_role(self) -> list[AuditRow]:
        """The audit, folded over layers and experts."""
        counts: Counter[tuple[str, ...]] = Counter()
        for product in self.manifest.contract.products:
            row = self._audited(product)
            built = [row["engines"].get(phase, "not built") for phase in PHASES]
            copied = ", ".join(row["weight_copied_in"]) or "never"
            for name in product.modules:
                role = split_layer(name.replace("{}", "*"))[1]
                counts[role, product.stored, product.planned, *built, copied] += (
                    product.experts or 1
                )
        return [AuditRow(role, count, *rest) for (role, *rest), count in counts.items()]

    def io(self) -> list[dict[str, Any]]:
        """The engines' inputs and outputs."""
        contract = self.manifest.contract
        tables = dict.fromkeys(pool.table for pool in contract.pools)
        steps = ["input_ids", "positions", "logit_rows", *tables] + ["lengths"] * (
            "slots" in tables
        )
        inputs = [
            *((name, "int32", "step") for name in steps),
            *((w.name, w.dtype, "weight") for w in contract.weights if not w.embedded),
            *((name, pool.dtype, pool.role) for pool in contract.pools for name in pool.inputs),
        ]
        in_place = self.manifest.target.has_plugins
        outputs = [
            ("logits", "float32", "logits"),
            *(
                (p.name, p.dtype, p.role)
                for p in contract.pools
                if not (in_place and p.role == "state")
            ),
        ]
        return [
            {"name": name, "dtype": dtype, "role": role, "direction": direction}
            for direction, entries in (("input", inputs), ("output", outputs))
            for name, dtype, role in entries
        ]

    def kernels(self, phase: Phase) -> list[Kernel]:
        return parse_report((self.folder / f"engines/{phase}.layers.txt").read_text())

    def decode_step(self, batch: int, context: int | None) -> dict[str, Any] | None:
        """Its traffic, by the model of `traffic`. None without engines."""
        contract, plugins = self.manifest.contract, self.manifest.target.has_plugins
        if not self.manifest.engines or contract.max_seq_len == 1:
            return None
        context = context or min(1024, contract.max_seq_len - 1)
        return decode_step(contract, self.kernels("decode"), batch, context, plugins=plugins)

    def rank_engines(self) -> list[dict[str, Any]]:
        """TensorRT-LLM's, which a container may have added after the build."""
        return [
            {"path": path.relative_to(self.folder).as_posix(), "bytes": path.stat().st_size}
            for path in sorted(self.folder.glob(f"{TENSORRT_LLM}/engines/*.engine"))
        ]

    def describe(self) -> dict[str, Any]:
        """The document that `trtq inspect --json` writes."""
        manifest, contract = self.manifest, self.manifest.contract
        document = manifest.model_dump(exclude={"contract", "files", "key", "engines"})
        return document | {
            "dtype": contract.dtype,
            "limits": contract.model_dump(
                include={
                    "max_batch_size",
                    "max_seq_len",
                    "max_chunk",
                    "max_prefill_batch",
                    "page_size",
                }
            ),
            "engines": [engine.model_dump(exclude={"built"}) for engine in manifest.engines]
            + self.rank_engines(),
            "audit": list(self.audit()),
            "audit_status": self.audit_status,
            "image_build_arg": self.image_build_arg(),
            "io": self.io(),
        }
