"""Checking a bundle: its files, its audit, its graph on the CPU and its engines on a GPU."""

from typing import TYPE_CHECKING

import numpy as np
import psutil

from trtq.backends.audit import audit, faults
from trtq.backends.engines import plugin_faults
from trtq.bundle import CHECKPOINT, Bundle, Check, graph_path
from trtq.dtypes import Array
from trtq.errors import install_command, installed
from trtq.gpus import local_gpu
from trtq.runtime.availability import why_no_engine

if TYPE_CHECKING:
    from trtq.runtime.evaluator import Mode
    from trtq.runtime.executor import Executor

# Two correct runs that round at different places each lie about one noise from the exact result.
NOISE_FACTOR = 2.0
_DECODE_STEPS = 8
_PROBE = (
    "A river rises in the hills, gathers smaller streams on its way, and slows as it reaches the "
    "plain. There it drops the sand that it has carried, and over 2,000 years builds a delta. "
    "Towns grow along its banks, because boats can bring them grain, timber and news."
)


def verify(bundle: Bundle) -> list[Check]:
    if damage := bundle.damage():
        return [Check(name="files", status="failed", detail=damage)]
    count = len(bundle.manifest.files)
    return [
        Check(name="files", status="passed", detail=f"{count} files match the manifest"),
        check_audit(bundle),
        _check_graph(bundle),
        check_engines(bundle, patient=True),
    ]


def check_audit(bundle: Bundle) -> Check:
    contract = bundle.manifest.contract
    if bundle.manifest.tensorrt_llm:
        return Check(name="audit", status="not run", detail="TensorRT-LLM's work is not audited")
    if not bundle.manifest.engines:
        return Check(name="audit", status="not run", detail="the bundle has no engines")
    for engine in bundle.manifest.engines:
        kernels = bundle.kernels(engine.phase)
        found = faults(contract, engine.phase, audit(contract, kernels))
        if bundle.manifest.target.has_plugins:
            found += plugin_faults(bundle.folder / graph_path(engine.phase), contract, kernels)
        if found:
            return Check(name="audit", status="failed", detail=found[0])
    detail = f"{len(contract.products)} matrix products were built as planned in both engines"
    return Check(name="audit", status="passed", detail=detail)


def _check_graph(bundle: Bundle) -> Check:
    """Decoding through the caches must give what one prefill gives."""
    if obstacle := _why_no_reference(bundle, patient=True):
        return Check(name="graph", status="not run", detail=obstacle)
    exact, noise = _reference(bundle)
    decoded = _logits(bundle, _on_cpu(bundle, "float32"), widen=True)
    return judge("graph", "on the CPU, decoding against one prefill", decoded, exact, noise)


def check_engines(bundle: Bundle, *, patient: bool) -> Check:
    """Without `patient`, a model whose reference run would take very long is not run."""
    if obstacle := why_no_engine(bundle) or _why_no_reference(bundle, patient=patient):
        return Check(name="engine", status="not run", detail=obstacle)
    from trtq.runtime.engine import EngineExecutor

    gpu = local_gpu()
    assert gpu is not None
    memory = bundle.manifest.memory  # its caches are for a full batch, and this is one sequence
    if memory.total - memory.cache_bytes > (gpu.memory or 0):
        return Check(name="engine", status="not run", detail=f"the model does not fit {gpu.name}")
    exact, noise = _reference(bundle)
    actual = _logits(bundle, EngineExecutor(bundle))
    return judge("engine", f"on {gpu.name}, against the reference executor", actual, exact, noise)


def judge(name: str, what: str, actual: Array, exact: Array, noise: Array) -> Check:
    """Compare an error with the error of 16-bit rounding, for prefill and for decode apart.

    Quantized activations turn one flipped rounding into a large change in later tokens, so no
    fixed tolerance can tell a right engine from a wrong one. Medians keep one flip from deciding.
    """
    errors, noises = _errors(actual, exact), _errors(noise, exact)
    parts = (slice(None, -_DECODE_STEPS), slice(-_DECODE_STEPS, None))
    passed = np.isfinite(errors).all() and all(
        np.median(errors[part]) <= NOISE_FACTOR * max(np.median(noises[part]), np.median(noises))
        for part in parts
        if len(errors[part])
    )
    detail = (
        f"{what}: median error {np.median(errors):.2g} over {len(errors)} tokens, "
        f"beside rounding noise of {np.median(noises):.2g}"
    )
    return Check(name=name, status="passed" if passed else "failed", detail=detail)


def _errors(actual: Array, exact: Array) -> Array:
    """Each token's relative L2 error, but for a shift of all its logits, which changes nothing."""
    actual, exact = (x - x.mean(-1, keepdims=True) for x in (actual, exact))
    sizes = np.maximum(np.linalg.norm(exact, axis=-1), 1e-30)
    errors: Array = np.linalg.norm(actual - exact, axis=-1) / sizes
    return errors


def _why_no_reference(bundle: Bundle, *, patient: bool) -> str | None:
    if not installed("torch"):
        return f"torch is not installed; run {install_command('run')}"
    weights = bundle.manifest.contract.weights
    available = psutil.virtual_memory().available
    if sum(weight.size for weight in weights) > available:
        return "the weights do not fit this machine's memory, as the reference executor needs"
    if not patient and sum(np.prod(weight.shape) for weight in weights) * 4 > available / 2:
        return "a reference run of a model this large is slow; `trtq verify BUNDLE` does it"
    return None


def _on_cpu(bundle: Bundle, mode: "Mode") -> "Executor":
    from trtq.runtime.reference import ReferenceExecutor

    return ReferenceExecutor(bundle, mode)


def noisy_mode(bundle: Bundle) -> "Mode":
    return "rounded" if bundle.manifest.contract.dtype == "float32" else "as_typed"


def _reference(bundle: Bundle) -> tuple[Array, Array]:
    """The logits in float32, and with 16-bit rounding."""
    return (
        _logits(bundle, _on_cpu(bundle, "float32"), widen=True, decode=False),
        _logits(bundle, _on_cpu(bundle, noisy_mode(bundle)), decode=False),
    )


def _logits(
    bundle: Bundle, executor: "Executor", *, widen: bool = False, decode: bool = True
) -> Array:
    """The probe's logits: in two chunks and then token by token, or else all at once."""
    from trtq.runtime.runner import Runner
    from trtq.runtime.tokenizer import Tokenizer

    contract = bundle.manifest.contract
    tokens = np.random.default_rng(0).integers(contract.vocab_size, size=56).tolist()
    if (bundle.folder / CHECKPOINT / "tokenizer.json").is_file():
        text = Tokenizer(bundle.folder / CHECKPOINT).encode(_PROBE)
        tokens = [token % contract.vocab_size for token in text] + tokens
    tokens = tokens[: min(56, contract.max_seq_len)]
    runner = Runner(contract, executor, widen=widen)
    if not decode:
        return runner.logits(tokens)
    lease = runner.pools.reserve(len(tokens))
    steps = [
        *runner.feed(lease, tokens[:-_DECODE_STEPS], 40),
        *runner.feed(lease, tokens[-_DECODE_STEPS:], 1),
    ]
    return np.concatenate([logits.cpu().numpy() for logits in steps])
