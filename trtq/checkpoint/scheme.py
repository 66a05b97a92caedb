"""What a quantization config says, in one form for every dialect."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trtq.core.findings import Finding

# Where checkpoints and loaders put the same decoder.
ROOTS = ("model.language_model.", "language_model.model.", "language_model.", "backbone.", "model.")


class Formats(NamedTuple):
    weights: str
    activations: str | None  # None: weights only
    dynamic: bool = False  # FP8 activations are scaled token by token, with no stored scale
    blocked: bool = False  # FP8 weights are scaled in 2-D blocks

    @property
    def in_groups(self) -> bool:
        """Whether a token has a scale for each block of columns, which is found at run time."""
        return self.blocked and self.dynamic


# exact: the name. parent: the name or a module above it. prefix, glob: as str.startswith and
# fnmatch do. match, search: as `re` does. component: whole dotted parts, anywhere in the name.
# skip: transformers' rule, a regex from the start up to a dot, or else a suffix.
# subtree: a glob on the name or on a module above it.
How = Literal[
    "exact", "parent", "prefix", "glob", "match", "search", "component", "skip", "subtree"
]
DEFAULT_EXCLUSIONS = "the default exclusions"  # the key of rules that no user wrote


class Rule(NamedTuple):
    """One entry of a config, with the way its producer matches it against a module's name."""

    pattern: str
    how: How
    formats: Formats | None  # None: excluded
    key: str  # the list that holds it

    @property
    def text(self) -> str:
        """The pattern as the config spells it."""
        return f"re:{self.pattern}" if self.how == "match" else self.pattern


Waiver = Literal["activations", "kv_cache"]  # keys of a build's `precision` section


class Objection(NamedTuple):
    """A key of a config that trtq does not know, or knows and does not implement."""

    finding: Finding
    waiver: Waiver | None  # the key has no effect once the user sets this to `unquantized`


@dataclass(frozen=True)
class Scheme:
    dialect: str
    file: str
    default: Formats | None  # of a linear module that no rule names
    rules: tuple[Rule, ...] = ()  # the first that matches wins
    kv_cache: str | None = None  # None: the config does not ask for a quantized cache
    fp8_block: tuple[int, int] = (128, 128)
    unlisted: str = "no rule of the config names it"  # why, if `default` is None
    objections: tuple[Objection, ...] = ()
    pre_scaled: bool = False  # it says that modules have a `pre_quant_scale`

    @property
    def formats(self) -> set[str]:
        stated = (self.default, *(rule.formats for rule in self.rules))
        return {formats.weights for formats in stated if formats}

    @property
    def weights(self) -> str | None:
        return summarize(self.formats)


def is_regex(pattern: str) -> bool:
    return re.search(r"[*+?^$()\[\]{}|\\]", pattern) is not None


def summarize(formats: set[str]) -> str | None:
    return "mixed" if len(formats) > 1 else next(iter(formats), None)


def find_root(names: Iterable[str]) -> str | None:
    """The prefix under which these tensors or modules keep the decoder's layers."""
    layers = tuple(f"{root}layers." for root in ROOTS)
    name = next((name for name in names if name.startswith(layers)), None)
    return name and name[: name.index("layers.")]
