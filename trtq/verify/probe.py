"""Running a fixed text through a bundle, for its logits."""

from typing import TYPE_CHECKING

import numpy as np

from trtq.bundle.layout import CHECKPOINT
from trtq.bundle.store import Bundle
from trtq.core.dtypes import Array
from trtq.verify.judge import DECODE_STEPS

if TYPE_CHECKING:
    from trtq.runtime.executors.evaluator import Mode
    from trtq.runtime.executors.interface import Executor

_PROBE = (
    "A river rises in the hills, gathers smaller streams on its way, and slows as it reaches the "
    "plain. There it drops the sand that it has carried, and over 2,000 years builds a delta. "
    "Towns grow along its banks, because boats can bring them grain, timber and news."
)


def on_cpu(bundle: Bundle, mode: "Mode") -> "Executor":
    from trtq.runtime.executors.reference import ReferenceExecutor

    return ReferenceExecutor(bundle, mode)


def noisy_mode(bundle: Bundle) -> "Mode":
    return "rounded" if bundle.manifest.contract.dtype == "float32" else "as_typed"


def reference_logits(bundle: Bundle) -> tuple[Array, Array]:
    """The logits in float32, and with 16-bit rounding."""
    return (
        probe_logits(bundle, on_cpu(bundle, "float32"), widen=True, decode=False),
        probe_logits(bundle, on_cpu(bundle, noisy_mode(bundle)), decode=False),
    )


def probe_logits(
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
        *runner.feed(lease, tokens[:-DECODE_STEPS], 40),
        *runner.feed(lease, tokens[-DECODE_STEPS:], 1),
    ]
    return np.concatenate([logits.cpu().numpy() for logits in steps])
