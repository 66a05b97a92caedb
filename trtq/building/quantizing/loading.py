"""The original model and its calibration samples, in a child process."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtq.core.names import common_name
from trtq.errors import TrtqError
from trtq.util import child

MAX_SAMPLES = 512
MAX_SAMPLE_TOKENS = 512
_TOWER = re.compile("vision|visual|audio")


def read_details(path: str) -> Any:
    """The part of a job that may be too long for a command line."""
    return json.loads(Path(path).read_text())


def tokenize(
    source: str, samples: list[Any], max_tokens: int = MAX_SAMPLE_TOKENS
) -> list[list[int]]:
    """Chats go through the checkpoint's template."""
    from trtq.runtime.text.tokenizer import Tokenizer

    tokenizer, encoded = Tokenizer(Path(source)), []
    for number, sample in enumerate(samples[:MAX_SAMPLES], 1):
        try:
            is_chat = not isinstance(sample, str)
            text = tokenizer.transcript(sample) if is_chat else sample
            encoded.append(tokenizer.encode(text, is_rendered=is_chat)[:max_tokens])
        except TrtqError as error:
            raise TrtqError(f"calibration sample {number}: {error}") from None
    return [ids for ids in encoded if ids]


def load_model(source: str) -> Any:
    child.report("loading the model")
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    auto = transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    model, report = auto.from_pretrained(
        source,
        dtype="auto",
        device_map="auto" if torch.cuda.is_available() else None,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):  # it would fill them with random values
        raise TrtqError(
            f"transformers expects {missing[0]}, which the checkpoint does not have under that "
            "name. Save the model with transformers, and quantize that."
        )
    return model.eval()


def names_in(model: Any, units: Iterable[str]) -> dict[str, str]:
    """What the loaded model calls each of the checkpoint's modules."""
    own = {common_name(name): name for name, _ in model.named_modules() if not _TOWER.search(name)}
    names = {}
    for unit in units:
        if common_name(unit) not in own:
            raise TrtqError(f"transformers has no module for {unit}. Add it to quantize.exclude.")
        names[unit] = own[common_name(unit)]
    return names
