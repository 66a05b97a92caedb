"""The few steps that the first-use check feeds. Every rank runs the same ones by itself."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from trtq.core.contract import LOGITS, STAGE_INPUT, STAGE_OUTPUT, Contract, room_for
from trtq.core.dtypes import Array
from trtq.core.step_inputs import IDS, LOGIT_ROWS
from trtq.runtime.executors.interface import TORCH_DTYPES, Executor
from trtq.runtime.runner import Row, Runner
from trtq.runtime.sizing import Sizes

SPLIT, WHOLE, TAIL = 0, 1, 2  # the same tokens in two steps and in one, and only the later ones
MAX_SEQUENCES = 20  # past the 16 at which products and attention change their method
_HEAD, _TAIL, _DECODED = 131, 13, 3  # the first passes a tile, a recurrence's chunk and some pages
_SHORT = 5
_STAGE_INPUTS = 251  # distinct ones

Token = tuple[int, int]  # its sequence, and its position there
Results = dict[Token, Array]  # its logits, or what the next pipeline stage takes


class Probe(NamedTuple):
    contract: Contract  # one rank's, with a longest sequence that just holds it
    tokens: list[Array]  # of each sequence
    rounds: list[list[int]]  # how many of them each round feeds
    tail: int
    together: int  # how many sequences run at once

    @staticmethod
    def of(contract: Contract, sequences: int, vocabulary: int | None = None) -> "Probe":
        """So many `sequences` run at once. It takes its tokens from so few, if that is given."""
        room = min(contract.max_seq_len, contract.max_chunk)
        decode = [int(room > turn + 1) for turn in range(_DECODED)]
        total = min(_HEAD + _TAIL, room - sum(decode))
        tail = min(_TAIL, total // 2)
        rounds = [
            [total - tail, tail, 0, *decode],
            [total, 0, 0, 0, *decode[1:]],
            [0, tail, 0, 0, *decode[1:]],
            [0, 0, min(_SHORT, total), 0, 0, decode[0]],
            *[[0, 0, 0, 0, 0, 1]] * (sequences - 4),
        ]
        generator = np.random.default_rng(0)
        known = generator.integers(contract.vocab_size, size=vocabulary or 4096)
        text = generator.choice(known, _HEAD + _TAIL + _DECODED + len(rounds))
        starts = [0, 0, total - tail, *range(3, len(rounds))]
        tokens = [text[start:][: sum(fed)] for start, fed in zip(starts, rounds, strict=True)]
        short = contract.model_copy(update={"max_seq_len": total + sum(decode)})
        return Probe(short, tokens, rounds, tail, sequences)

    def fed_whole(self) -> "Probe":
        return self._replace(rounds=[[sum(fed)] for fed in self.rounds])

    def sizes(self) -> Sizes:
        return Sizes(room_for(self.contract, self.together))

    def steps(self, sequences: Sequence[int]) -> Iterator[list[tuple[int, int]]]:
        """Each row's sequence, and how many tokens it has."""
        for turn in range(len(self.rounds[0])):
            rows = [(n, self.rounds[n][turn]) for n in sequences if self.rounds[n][turn]]
            is_decode = all(count == 1 for _, count in rows)
            size = len(sequences) if is_decode else self.contract.max_prefill_batch
            yield from (rows[start : start + size] for start in range(0, len(rows), size))


class ProbeRunner:
    """It keeps its pools and their addresses, so a second `play` replays the CUDA graphs."""

    def __init__(self, probe: Probe, executor: Executor) -> None:
        contract, self._probe = probe.contract, probe
        self._runner = Runner(contract, executor, sizes=probe.sizes())
        self._table = self._stream = None
        if not contract.embeds:
            assert contract.hidden_size
            values = np.random.default_rng(0).standard_normal((_STAGE_INPUTS, contract.hidden_size))
            exact = torch.from_numpy(values).to(torch.float8_e4m3fn)  # in any type of the stream
            self._table = exact.to(TORCH_DTYPES[contract.dtype]).to(executor.device)
            shape = contract.max_tokens, contract.hidden_size
            self._stream = torch.empty(shape, dtype=self._table.dtype, device=executor.device)

    def play(self) -> Results:
        probe, pools, results = self._probe, self._runner.pools, Results()
        for first in range(0, len(probe.tokens), probe.together):
            wave = range(len(probe.tokens))[first : first + probe.together]
            leases = {n: pools.reserve(max(1, len(probe.tokens[n]))) for n in wave}
            for step in probe.steps(wave):
                rows, wanted = [], list[Token]()
                for sequence, count in step:
                    start = leases[sequence].position
                    # A short prompt asks for one row of logits, as a served one does.
                    logits = min(count, probe.tail + _DECODED) if sequence <= TAIL else 1
                    logits = min(logits, max(1, probe.contract.max_scored // len(step)))
                    tokens = probe.tokens[sequence][start : start + count].tolist()
                    rows.append(Row(leases[sequence], tokens, logits))
                    wanted += [(sequence, n) for n in range(start + count - logits, start + count)]
                results.update(zip(wanted, self._step(rows), strict=False))
            for lease in leases.values():
                pools.release(lease)
        return results

    def _step(self, rows: list[Row]) -> Array:
        runner = self._runner
        orders = runner.start(rows).orders
        shape, ids = orders.shape, torch.from_numpy(orders.inputs[IDS.name])
        if self._table is not None and self._stream is not None:
            stream = self._stream[: ids.numel()]
            stream.copy_(self._table[ids.view(-1).long().to(stream.device) % _STAGE_INPUTS])
            runner.pools.feeds[STAGE_INPUT] = stream.view(shape.batch, shape.tokens, -1)
        outputs = runner.execute(orders)
        runner.executor.mark()()
        if LOGITS in outputs:
            return outputs[LOGITS].cpu().numpy()
        stream = outputs[STAGE_OUTPUT].float().cpu().flatten(0, -2)
        return stream.numpy()[orders.inputs[LOGIT_ROWS.name]]
