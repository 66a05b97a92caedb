"""The first TensorRT-LLM release with each feature that trtq depends on.

Release candidates count one by one, because those of 1.3 span more than half a year. A bound of
two numbers, such as 1.2, takes in that release's candidates.
"""

from packaging.version import Version

from trtq.util.extras import parse_version

# From the release notes.
MIXED_DEEPSEEK = "1.3.0rc7"
SERVED_MODEL_NAME = "1.3.0rc7"
MIXED_NEMOTRON = "1.3.0rc8"
QWEN3_5 = "1.3.0rc9"
QWEN3_5_NVFP4 = "1.3.0rc10"
MARLIN_ON_HOPPER = "1.3.0rc20"
NO_ENGINES = "1.3.0rc21"

# These fail loudly where they are missing, so the bound is the earliest that their dates allow.
BLOCK_FP8_ON_SM120 = "1.3.0rc7"
WEIGHT_ONLY_NVFP4 = "1.3.0rc22"

# These are ignored where they are missing, or are optional, so the bound is one known to have them.
SAMPLING_BY_DEFAULT = "1.1.0"
CHAT_PARSERS = "1.2.0"  # --tool_parser, and the qwen3 reasoning parser
SWITCHED_REASONING_PARSER = "1.3.0rc9"
PENALTIES = "1.3.0rc24"
SEEDS = "1.3.0rc26"
MARLIN_ON_ADA = "1.3.0rc26"
CHUNKED_MLA_BEYOND_SM100 = "1.3.0"
CHUNKED_QWEN3_5 = "1.3.0"


def _order(version: str) -> Version:
    earliest = f"{version}.dev0" if version.count(".") == 1 else version
    return parse_version(earliest) or Version("0")


def reaches(version: str, first: str) -> bool:
    """Whether `version` is `first` or later, where 1.3.0rc9 < 1.3.0rc20 < 1.3.0."""
    return _order(version) >= _order(first)
