"""transformers' own FP8, and the methods of which only the name and exclusions are read."""

from typing import Any

from trtq.checkpoint.dialects.common import Exclusions
from trtq.checkpoint.scheme import Formats, Scheme
from trtq.core.findings import Fault
from trtq.core.schema import Count, parse


class _Fp8(Exclusions):
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[Count, Count] | None = None


def read_transformers_fp8(document: dict[str, Any], file: str) -> Scheme:
    config = parse(_Fp8, document, file)
    dynamic = config.activation_scheme.lower() != "static"
    return Scheme(
        "transformers-fp8",
        file,
        Formats("fp8", "fp8", dynamic, blocked=config.weight_block_size is not None),
        tuple(config.excluded("skip")),
        fp8_block=config.weight_block_size or Scheme.fp8_block,
    )


def read_other(document: dict[str, Any], method: str, file: str) -> Scheme:
    # Early GPTQ, AWQ and bitsandbytes configs have no `quant_method`, and MLX has none at all.
    marks = {
        "desc_act": "gptq",
        "w_bit": "awq",
        "zero_point": "awq",
        "load_in_4bit": "bitsandbytes",
        "load_in_8bit": "bitsandbytes",
        "group_size": "mlx",
    }
    name = method or next((name for key, name in marks.items() if key in document), None)
    if name is None:
        raise Fault(
            "config-invalid",
            f"{file} is no quantization config that trtq knows: it has neither `quant_method` "
            "nor `quant_algo`.",
        )
    rules = tuple(parse(Exclusions, document, file).excluded("skip"))
    return Scheme(name[:40], file, Formats(name[:40], None), rules)
