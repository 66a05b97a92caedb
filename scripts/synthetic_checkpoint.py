"""Write a checkpoint in the producer's layout for a folder of configs, with made-up weights.

    python scripts/synthetic_checkpoint.py CONFIGS OUT [--hollow] [--words N]

With --hollow the weights are holes in sparse files, so a 600 GB model takes a few megabytes of
disk. That serves to measure planning and building. Neither kind says anything of accuracy.
With --words it gets a tokenizer of that many words, w0, w1 and so on, and so can generate text.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from trtq.building.plan import plan_checkpoint
from trtq.building.sources import config_for, read_source
from trtq.checkpoint.tensors import INDEX
from trtq.checkpoint.writer import Entry, write_tensors
from trtq.core.dtypes import DTYPES, Array, byte_size
from trtq.formats.fp8 import FP8_MAX
from trtq.formats.nvfp4 import FP4_MAX, NVFP4_BLOCK

SHARD_BYTES = 5 * 10**9
LARGEST_INPUT = 16.0


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    mean: float = 0.0
    deviation: float = 0.0

    def entry(self, generator: np.random.Generator, *, hollow: bool) -> Entry:
        def pieces() -> list[Array]:
            if self.dtype == "uint8" and not self.mean:
                return [generator.integers(256, size=self.shape, dtype=np.uint8)]
            values = np.asarray(generator.normal(self.mean, self.deviation, self.shape))
            return [values.clip(-FP8_MAX, FP8_MAX).astype(DTYPES[self.dtype].numpy)]

        return Entry(self.name, self.dtype, self.shape, None if hollow and self.shape else pieces)


def tensors_for(configs: Path) -> Iterator[Tensor]:
    config = config_for(configs, [])
    plan, model = plan_checkpoint(read_source(config), config)
    plan.raise_errors()
    assert model is not None
    for name, declared in model.inventory.modules.items():
        kind, shape = declared.kind, declared.shape
        weights, spread = plan.modules[name].weights, shape[-1] ** -0.5
        if weights == "mxfp4":  # as gpt-oss has it. These exponents make the weights small enough.
            yield Tensor(f"{name}_blocks", "uint8", (*shape[:2], shape[2] // 32, 16))
            yield Tensor(f"{name}_scales", "uint8", (*shape[:2], shape[2] // 32), 120)
        elif weights == "fp8" and plan.modules[name].blocked:
            assert plan.scheme is not None
            grid = (-(-n // span) for n, span in zip(shape, plan.scheme.fp8_block, strict=True))
            yield Tensor(f"{name}.weight", "fp8", shape, 0, 100)
            yield Tensor(f"{name}.weight_scale_inv", "float32", tuple(grid), spread / 100)
        elif (
            weights == "fp8" and plan.scheme and plan.scheme.default and plan.scheme.default.dynamic
        ):
            yield Tensor(f"{name}.weight", "fp8", shape, 0, 100)
            yield Tensor(f"{name}.weight_scale", "float32", (shape[0], 1), spread / 100)
        elif weights == "fp8":
            yield Tensor(f"{name}.weight", "fp8", shape, 0, 100)
            yield Tensor(f"{name}.weight_scale", "float32", (), spread / 100, spread / 1000)
            yield Tensor(f"{name}.input_scale", "float32", (), LARGEST_INPUT / FP8_MAX)
        elif weights == "nvfp4":  # a random code is about 3 in size
            yield Tensor(f"{name}.weight", "uint8", (shape[0], shape[1] // 2))
            yield Tensor(
                f"{name}.weight_scale", "fp8", (shape[0], shape[1] // NVFP4_BLOCK), 200, 30
            )
            yield Tensor(f"{name}.weight_scale_2", "float32", (), spread / 600)
            yield Tensor(f"{name}.input_scale", "float32", (), LARGEST_INPUT / FP8_MAX / FP4_MAX)
        else:
            mean, deviation = {"norm": (1, 0.1), "embedding": (0, 1)}.get(kind, (0, spread))
            yield Tensor(f"{name}.weight", weights, shape, mean, deviation)
    for name, shape in model.inventory.parameters.items():
        yield Tensor(name, plan.dtype, shape, -2 if name.endswith("A_log") else 0, 0.3)
    attending = [cache for cache in model.inventory.caches if not cache.index_heads]
    for cache in attending if plan.kv_cache.dtype == "fp8" else ():
        for part, largest in (("k", LARGEST_INPUT), ("v", LARGEST_INPUT / 2)):
            yield Tensor(f"{cache.name}.{part}_proj.{part}_scale", "float32", (), largest / FP8_MAX)


def write_checkpoint(configs: Path, out: Path, *, hollow: bool = False) -> None:
    shards: list[list[Tensor]] = [[]]
    used = 0
    for tensor in tensors_for(configs):
        if used > SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(tensor)
        used += byte_size(tensor.dtype, tensor.shape)

    out.mkdir(parents=True)
    for path in configs.glob("*config.json"):
        shutil.copyfile(path, out / path.name)
    generator, index = np.random.default_rng(0), dict[str, str]()
    for number, tensors in enumerate(shards, 1):
        shard = f"model-{number:05}-of-{len(shards):05}.safetensors"
        index |= {tensor.name: shard for tensor in tensors}
        write_tensors(out / shard, (t.entry(generator, hollow=hollow) for t in tensors))
    (out / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))


def write_tokenizer(out: Path, words: int) -> None:
    vocabulary = {f"w{number}": number for number in range(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(out / "tokenizer.json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--hollow", action="store_true")
    parser.add_argument("--words", type=int)
    arguments = parser.parse_args()
    write_checkpoint(arguments.configs, arguments.out, hollow=arguments.hollow)
    if arguments.words:
        write_tokenizer(arguments.out, arguments.words)
