"""MiMo-V2's config. transformers and Xiaomi's own code spell it differently, and both are read."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from trtq.core.findings import Finding
from trtq.core.schema import Count, Positive
from trtq.models.config import TOWERS, Layers, check, per_layer
from trtq.models.keys import Document, Values, disputed, settled, words
from trtq.models.layers.experts import SigmoidRouting
from trtq.models.layers.rope import read_parameters
from trtq.models.rope_keys import ATTENTION_KINDS, Parameters, RotaryConfig, type_of

_MLP_TYPES = ("dense", "sparse")
_NOT_READ_BY_TRANSFORMERS = words("""
    layernorm_epsilon hybrid_layer_pattern moe_layer_freq
    swa_num_attention_heads swa_num_key_value_heads swa_head_dim swa_v_head_dim
    add_swa_attention_sink_bias add_full_attention_sink_bias
    rope_theta swa_rope_theta partial_rotary_factor original_max_position_embeddings
""")


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    window: int | None
    has_sinks: bool


class MimoConfig(RotaryConfig, SigmoidRouting):
    """The defaults are those of Xiaomi's code for `mimo_v2`."""

    num_hidden_layers: Layers
    intermediate_size: Count
    hidden_act: str = "silu"
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    v_head_dim: Count | None = None
    attention_bias: bool = False
    attention_value_scale: Positive | None = None
    sliding_window: Count | None = None
    sliding_window_size: Count | None = None

    # transformers
    rms_norm_eps: Positive = 1e-6
    layer_types: list[str] | None = None
    mlp_layer_types: list[str] | None = None

    # Xiaomi
    layernorm_epsilon: Positive | None = None
    hybrid_layer_pattern: list[int] | None = None
    moe_layer_freq: list[int] | None = None
    swa_num_attention_heads: Count | None = None
    swa_num_key_value_heads: Count | None = None
    swa_head_dim: Count | None = None
    swa_v_head_dim: Count | None = None
    swa_rope_theta: Positive | None = None
    add_swa_attention_sink_bias: bool = False
    add_full_attention_sink_bias: bool = False

    # Xiaomi's configs repeat the window as `attention_chunk_size`, but no layer is chunked.
    harmless = TOWERS | words("attention_chunk_size moe_router_dtype")
    supported: ClassVar[Values] = {
        "n_shared_experts": (None, 0),
        "attention_projection_layout": ("split", "fused_qkv", None),
    }

    def epsilon(self) -> float:
        return self.layernorm_epsilon or self.rms_norm_eps

    def window(self) -> int | None:
        return self.sliding_window or self.sliding_window_size

    def sliding_kv_heads(self) -> int:
        return self.swa_num_key_value_heads or self.num_key_value_heads

    def sliding(self) -> list[bool]:
        return self._flags("layer_types", "hybrid_layer_pattern", ATTENTION_KINDS)

    def sparse(self) -> list[bool]:
        return self._flags("mlp_layer_types", "moe_layer_freq", _MLP_TYPES)

    def _flags(self, key: str, other_key: str, kinds: tuple[str, str]) -> list[bool]:
        """Each layer's flag says whether it is the second of `kinds`, in either spelling."""
        names, numbers = getattr(self, key), getattr(self, other_key)
        check(names or numbers, f"`{key}` or `{other_key}` is missing")
        if numbers:
            return [bool(n) for n in per_layer(other_key, numbers, self.num_hidden_layers, (0, 1))]
        return [name == kinds[1] for name in per_layer(key, names, self.num_hidden_layers, kinds)]

    def attention(self, sliding: bool) -> AttentionShape:
        heads, key = self.num_attention_heads, self.head_dim
        value = self.v_head_dim or key
        if not sliding:
            sinks = self.add_full_attention_sink_bias
            return AttentionShape(heads, self.num_key_value_heads, key, value, None, sinks)
        check(self.window(), "`sliding_window` is missing")
        return AttentionShape(
            self.swa_num_attention_heads or heads,
            self.sliding_kv_heads(),
            self.swa_head_dim or key,
            self.swa_v_head_dim or value,
            self.window(),
            self.add_swa_attention_sink_bias,
        )

    def rope(self, sliding: bool) -> Parameters:
        stated, kind = self.stated_rope(), ATTENTION_KINDS[sliding]
        if self._has_rope_by_layer():
            check(isinstance(stated.get(kind), dict), f"`rope_parameters` has no `{kind}`")
            stated = stated[kind]
        elif sliding and self.swa_rope_theta:
            stated = stated | {"rope_theta": self.swa_rope_theta}
        if sliding and self.swa_rope_theta:
            stated = {"rope_theta": self.swa_rope_theta} | stated
        return read_parameters(self, stated)

    def _has_rope_by_layer(self) -> bool:
        return any(isinstance(self.stated_rope().get(kind), dict) for kind in ATTENTION_KINDS)

    def rope_sets(self) -> dict[str, Document]:
        sets = super().rope_sets()
        if not self._has_rope_by_layer():
            return sets
        ((path, stated),) = sets.items()
        return {f"{path}{k}.": own for k, own in stated.items() if isinstance(own, dict)}

    def disputes(self, document: Document, path: str) -> Iterator[Finding]:
        yield from super().disputes(document, path)
        for key, other, agree in self._pairs():
            if document.get(key) is not None and document.get(other) is not None and not agree:
                reading = f"trtq follows it, but other loaders follow `{other}`, which differs."
                is_xiaomis = key in _NOT_READ_BY_TRANSFORMERS
                yield (settled if is_xiaomis else disputed)(key, document[key], reading)
        if self._has_rope_by_layer():
            for key, value in self.stated_rope().items():
                if key not in ATTENTION_KINDS and value is not None:
                    reading = "trtq reads only the parameters of each layer type beside it."
                    yield disputed(f"rope_parameters.{key}", value, reading)

    def _pairs(self) -> Iterator[tuple[str, str, bool]]:
        """A key that trtq follows, another for the same thing, and whether the two agree."""
        yield "layernorm_epsilon", "rms_norm_eps", self.epsilon() == self.rms_norm_eps
        yield "sliding_window", "sliding_window_size", self.window() == self.sliding_window_size
        named = [kind == "sliding_attention" for kind in self.layer_types or ()]
        yield "hybrid_layer_pattern", "layer_types", self.sliding() == named


class FlashConfig(MimoConfig):
    """The defaults are those of transformers for `mimo_v2_flash`."""

    v_head_dim: Count | None = 128
    attention_value_scale: Positive | None = 0.707
    sliding_window: Count | None = 129
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 5_000_000.0
    swa_rope_theta: Positive | None = 10_000.0
    partial_rotary_factor: Positive | None = 0.334
    add_swa_attention_sink_bias: bool = True

    def window(self) -> int | None:
        # transformers reads `sliding_window_size` as not counting the query itself.
        return self.sliding_window_size + 1 if self.sliding_window_size else self.sliding_window

    def sliding_kv_heads(self) -> int:
        return self.swa_num_key_value_heads or 2 * self.num_key_value_heads

    def sliding(self) -> list[bool]:
        if self.layer_types or self.hybrid_layer_pattern:
            return super().sliding()
        return [index > 0 and (index + 1) % 6 > 0 for index in range(self.num_hidden_layers)]

    def sparse(self) -> list[bool]:
        if self.mlp_layer_types or self.moe_layer_freq:
            return super().sparse()
        return [index > 0 for index in range(self.num_hidden_layers)]

    def _pairs(self) -> Iterator[tuple[str, str, bool]]:
        agree = self.sliding_window in (self.sliding_window_size, self.window())
        yield "sliding_window_size", "sliding_window", agree

    def _meaning(self) -> list[object]:
        kinds = sorted(set(self.sliding()))
        layers = [(self.attention(sliding), self.rope(sliding)) for sliding in kinds]
        return [self.epsilon(), self.sliding(), self.sparse(), layers]

    def disputes(self, document: Document, path: str) -> Iterator[Finding]:
        yield from super().disputes(document, path)
        stated = sorted(_NOT_READ_BY_TRANSFORMERS & document.keys())
        defaults = {key: type(self).model_fields[key].default for key in stated}
        for key in stated:
            without = self.model_copy(update={key: defaults[key]})
            if without._meaning() != self._meaning():
                reading = "trtq follows it, as Xiaomi's code does. transformers does not read it."
                yield settled(key, document[key], reading)
        for where, own in self.rope_sets().items():
            if type_of(own) == "default":
                continue
            if "partial_rotary_factor" not in own.keys() | document.keys():
                reading = (
                    "Without `partial_rotary_factor`, transformers then rotates the whole head. "
                    f"trtq rotates {self.partial_rotary_factor} of it, as with default RoPE."
                )
                yield settled(f"{where}rope_type", type_of(own), reading)
            if not own.get("truncate", True):
                reading = "trtq follows it. transformers does not read it for one layer type."
                yield settled(f"{where}truncate", own["truncate"], reading)
