"""Builds, bundles and checks on a terminal."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from trtq.backends.tensorrt_llm.commands import in_container
from trtq.bundle import Bundle, Check
from trtq.cli.output import print_findings, say, table
from trtq.contract import each_expert
from trtq.gpus import gpu_named
from trtq.pipeline import Outcome
from trtq.precision.convert import Conversion
from trtq.precision.folding import split_layer
from trtq.precision.memory import shortfall
from trtq.text import human_bytes

_PURPOSES = {
    "build": "To build its engines",
    "serve": "To serve it with an OpenAI API",
    "triton": "To serve it on Triton, as the model `text`",
}


def show_outcome(outcome: Outcome) -> None:
    rows = [
        (
            s.name,
            s.status,
            f"{s.seconds:.1f} s" if s.status == "done" and s.seconds else "",
            s.detail,
        )
        for s in outcome.stages
    ]
    table(rows)
    if outcome.findings:
        say()
        print_findings(outcome.findings)
    if outcome.bundle:
        say()
        show_bundle(outcome.bundle)
        if not outcome.bundle.manifest.tensorrt_llm:
            say(f"\nTry it: trtq run {shlex.quote(str(outcome.bundle.folder))} 'Hello'")


def show_bundle(bundle: Bundle) -> None:
    manifest, contract = bundle.manifest, bundle.manifest.contract
    target, memory, check = manifest.target, manifest.memory, manifest.verification
    say(f"{bundle.folder}", "bold")
    counts: dict[str, int] = {}
    for product in contract.products:
        math = "" if product.stored == product.planned else f" computed in {product.planned}"
        label = product.stored + math
        counts[label] = counts.get(label, 0) + len(each_expert(product.modules, product.experts))
    kv_types = {pool.dtype for pool in contract.pools if pool.role == "kv_cache"}
    scratch = human_bytes(memory.scratch_bytes) if memory.scratch_bytes is not None else "unknown"
    engines = [
        (
            f"{engine.phase} engine",
            f"{human_bytes(engine.bytes)}, {engine.kernels:,} kernels a step "
            f"({engine.kernels / manifest.layers:.1f} a layer)",
        )
        for engine in manifest.engines
    ]
    table(
        [
            ("model", f"{manifest.model}: {manifest.architecture}, {manifest.layers} layers"),
            ("target", f"{target.gpu}, {target.backend} {target.version or ''}"),
            ("limits", f"batch {contract.max_batch_size}, {contract.max_seq_len:,} tokens"),
            ("linear modules", "; ".join(f"{count:,} {label}" for label, count in counts.items())),
            *_conversions(manifest.conversions),
            ("KV cache", ", ".join(sorted(kv_types)) or "none"),
            *(_handover(bundle) or engines or [("engines", "not built")]),
            ("audit", bundle.audit_status),
            (
                "memory a rank" if manifest.tensorrt_llm else "GPU memory",
                f"{human_bytes(memory.total)}: weights{' and engines' * bool(engines)} "
                f"{human_bytes(memory.weights_bytes)}, "
                f"caches {human_bytes(memory.cache_bytes)}, scratch {scratch}",
            ),
            ("run on a GPU", f"{check.status}: {check.detail}"),
        ]
    )
    if failure := bundle.audit_failure():
        say(failure, "bold red")
    if message := shortfall(memory.total, gpu_named(target.gpu), "In all, it"):
        say(message, "yellow")
    if manifest.tensorrt_llm:
        for purpose, command in in_container(bundle.folder, manifest.tensorrt_llm).items():
            say(f"\n{_PURPOSES[purpose]}:\n  {command}")


def _handover(bundle: Bundle) -> list[tuple[str, str]]:
    if not (handover := bundle.manifest.tensorrt_llm):
        return []
    sizes = [engine["bytes"] for engine in bundle.rank_engines()]
    engines = f"{len(sizes)}, {human_bytes(sum(sizes))}; not audited" if sizes else "not built"
    return [
        ("route", f"{handover.route}, TensorRT-LLM {handover.version}; ranks: {handover.gpus}"),
        ("engines", engines if handover.route == "engines" else "none: this route makes no file"),
    ]


def _conversions(conversions: list[Conversion]) -> Iterator[tuple[str, str]]:
    errors: dict[str, list[float]] = {}
    for entry in conversions:
        label = f"{split_layer(entry.name)[1]} from {entry.stored} to {entry.built}"
        errors.setdefault(label, []).append(entry.error)
    for label, found in errors.items():
        yield "converted", f"{len(found):,} {label}: weights change by up to {max(found):.2%}"


def show_audit(bundle: Bundle) -> None:
    say("\nGEMM operands, from the builder's layer reports:")
    headers = ("module", "count>", "stored", "planned", "prefill", "decode", "copied")
    table(bundle.audit_by_role(), *headers)
    say("\nCache tensors:")
    table(
        (
            (
                pool.role,
                len(pool.inputs),
                pool.dtype,
                " x ".join(map(str, pool.row)),
                pool.window or "",
            )
            for pool in bundle.manifest.contract.pools
        ),
        *("role", "count>", "type", "entry", "window"),
    )


def show_traffic(step: dict[str, Any] | None) -> None:
    if step is None:
        return
    say("\nDecoding at batch {batch} after {context:,} tokens ({basis}):".format(**step))
    say(
        f"{step['kernels']:,} kernels, and {step['runtime_kernels']} of the runtime's, move "
        f"{human_bytes(step['bytes'])}, which is {step['ratio']:.2f} times the floor of "
        f"{human_bytes(step['floor_bytes'])}."
    )
    rows = [(s["name"], s["bytes"], s["floor_bytes"]) for s in step["sources"]]
    table(
        ((name, *map(human_bytes, (moved, floor, moved - floor))) for name, moved, floor in rows),
        *("source", "moved>", "floor>", "excess>"),
    )


def show_image(bundle: Bundle) -> None:
    if argument := bundle.image_build_arg():
        say("\nTo serve these engines from Docker, build the `serve` image with:")
        say(f"  --build-arg {shlex.quote(argument)}")


def show_checks(checks: Iterable[Check]) -> None:
    table((check.name, check.status, check.detail) for check in checks)


def show_doctor(report: dict[str, Any]) -> None:
    gpu, cache = report["gpu"], report["cache"]
    say(f"trtq {report['trtq']} on Python {report['python']}", "bold")
    say(
        "GPU: "
        + (f"{gpu['name']}, sm_{gpu['sm']}, {human_bytes(gpu['memory_bytes'])}" if gpu else "none")
    )
    used, free = human_bytes(cache["bytes"]), human_bytes(cache["free_bytes"])
    say(f"Cache: {cache['path']}, {used} ({free} free)\n")
    table((a["name"], "yes" if a["available"] else "no", a["detail"]) for a in report["abilities"])
