"""The runtime over an executor that computes nothing, for measuring the host's own work."""

from collections.abc import Mapping

import torch

from trtq.core.contract import Contract, Phase
from trtq.runtime.batcher import Batcher, Request
from trtq.runtime.executors.interface import TORCH_DTYPES, Executor
from trtq.runtime.runner import Runner
from trtq.runtime.sampling import Sampler, Sampling


class IdleExecutor(Executor):
    """Computes nothing, so that only the runtime's own work is left."""

    def __init__(self, contract: Contract, batch: int) -> None:
        self.outputs = {"logits": torch.zeros(batch, 8)} | {
            p.name: torch.zeros(len(p.inputs), batch, *p.row).to(TORCH_DTYPES[p.dtype])
            for p in contract.pools
        }

    def run(self, phase: Phase, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self.outputs


def decoding_batch(contract: Contract, context: int, tokens: int) -> Batcher:
    """Eight requests that have `context` tokens behind them, and no executor."""
    contract = contract.model_copy(update={"max_batch_size": 8, "max_seq_len": context + tokens})
    batcher = Batcher(Runner(contract, IdleExecutor(contract, 8), 8), 0)
    for _ in range(8):
        request = Request([0] * context, tokens, sampler=Sampler(Sampling(), [], ()), text=None)
        batcher.scheduler.add(request)
        assert request.lease is not None
        request.lease.position, request.tokens = context, [0]
    return batcher
