"""The layers that families share. Making one declares its tensors; calling it records its maths."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from trtq.checkpoint.scheme import find_root
from trtq.checkpoint.tensors import Tensors
from trtq.dtypes import Array
from trtq.graph.attention import paged_attention
from trtq.graph.linear import linear
from trtq.graph.recurrences import causal_conv1d
from trtq.graph.step import Step
from trtq.graph.tensor import Layer, Tensor
from trtq.models.config import ModelConfig, check, one_of
from trtq.precision.inventory import Cache, Declared, Inventory, Kind, State


@dataclass(frozen=True)
class Scope:
    """A module's place in the checkpoint. `scope / "mlp"` is its child."""

    inventory: Inventory
    stored: Collection[str]  # the checkpoint's tensor names; empty when planning from configs
    name: str = ""

    @staticmethod
    def top(tensors: Tensors | None) -> Scope:
        return Scope(Inventory(), tensors.table if tensors else ())

    def __truediv__(self, child: str | int) -> Scope:
        return replace(self, name=f"{self.name}.{child}" if self.name else str(child))

    def decoder(self, usual: str = "model") -> Scope:
        """The decoder, under whichever wrapper this checkpoint has."""
        self.inventory.root = find_root(self.stored) or f"{usual}."
        return self / self.inventory.root.rstrip(".")

    def is_stored(self) -> bool:
        """Whether the checkpoint has this tensor, or this module's weight."""
        return any(self.name + leaf in self.stored for leaf in ("", ".weight", ".weight_packed"))

    def stored_as(self, *spellings: str) -> str:
        """The child's name that the checkpoint uses, else the first."""
        return next((name for name in spellings if (self / name).is_stored()), spellings[0])

    def state(self, *shape: int) -> State:
        self.inventory.states.append(State(self.name, shape))
        return self.inventory.states[-1]

    def declare(self, kind: Kind, *shape: int) -> str:
        self.inventory.modules[self.name] = Declared(kind, shape)
        return self.name


class Parameter:
    """A small tensor that is no module's weight."""

    def __init__(self, at: Scope, *shape: int) -> None:
        self.name = at.name
        at.inventory.parameters[at.name] = shape

    def values(self, step: Step) -> Array:
        return step.values(self.name)


class Linear:
    def __init__(
        self, at: Scope, inputs: int, outputs: int, *, bias: bool = False, kind: Kind = "linear"
    ) -> None:
        self.name, self.bias = at.declare(kind, outputs, inputs), bias
        if bias:
            Parameter(at / "bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, [self.name], bias=self.bias)[0]


class Projections:
    """Linear modules that read one input. The checkpoint may hold them as one, named `fused`."""

    def __init__(
        self,
        at: Scope,
        inputs: int,
        outputs: dict[str, int],
        *,
        bias: bool = False,
        fused: str = "",
    ) -> None:
        self.widths, self.bias = list(outputs.values()), bias
        self.is_fused = bool(fused) and (at / fused).is_stored()
        stored = {fused: sum(self.widths)} if self.is_fused else outputs
        self.names = [Linear(at / n, inputs, width, bias=bias).name for n, width in stored.items()]

    def __call__(self, x: Tensor) -> list[Tensor]:
        results = linear(x, self.names, bias=self.bias)
        return results[0].split(*self.widths) if self.is_fused else results


def normalize(x: Tensor, epsilon: float) -> Tensor:
    """Divide the last axis by its root mean square, in float32."""
    wide = x.float()
    return wide / ((wide * wide).mean(-1, keep=True) + epsilon).sqrt()


class RMSNorm:
    def __init__(self, at: Scope, width: int, epsilon: float, *, offset: float = 0.0) -> None:
        self.name, self.epsilon, self.offset = at.declare("norm", width), epsilon, offset

    def weight(self, step: Step) -> Tensor:
        return step.floats(step.values(f"{self.name}.weight") + self.offset)

    def __call__(self, x: Tensor) -> Tensor:
        return (normalize(x, self.epsilon) * self.weight(Step.of(x))).to(x.dtype)


class GatedMLP:
    def __init__(
        self, at: Scope, width: int, inner: int, activation: str, bias: bool = False
    ) -> None:
        one_of("hidden_act", activation, ("silu", "swish"))
        outputs = {"gate_proj": inner, "up_proj": inner}
        self.gate_up = Projections(at, width, outputs, bias=bias, fused="gate_up_proj")
        self.down_proj = Linear(at / "down_proj", inner, width, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x)
        return self.down_proj(gate.silu() * up)


class CausalConv1d:
    """Depthwise over tokens, then SiLU."""

    def __init__(self, at: Scope, channels: int, taps: int, bias: bool) -> None:
        check(taps > 1, "a convolution needs at least 2 taps")
        at.declare("conv", channels, 1, taps)
        self.bias = Parameter(at / "bias", channels) if bias else None
        self.state = at.state(taps - 1, channels)

    def __call__(self, x: Tensor) -> Tensor:
        step = Step.of(x)
        bias = step.floats(self.bias.values(step)) if self.bias else None
        return causal_conv1d(self.state, x, bias)


class Attention:
    """Grouped-query attention. `on_q` and `on_k` run on [tokens, heads, width]: norms, RoPE."""

    def __init__(
        self,
        at: Scope,
        width: int,
        heads: int,
        cache: Cache,
        *,
        on_q: Sequence[Layer] = (),
        on_k: Sequence[Layer] = (),
        bias: bool = False,
        output_bias: bool = False,
        query_width: int | None = None,
    ) -> None:
        kv_heads, key_width = cache.key
        check(heads % kv_heads == 0, f"{heads} attention heads cannot share {kv_heads} KV heads")
        at.inventory.caches.append(cache)
        self.heads, self.cache, self.on_q, self.on_k = heads, cache, on_q, on_k
        outputs = {
            "q_proj": heads * (query_width or key_width),
            "k_proj": kv_heads * key_width,
            "v_proj": kv_heads * cache.value[1],
        }
        self.qkv = Projections(at, width, outputs, bias=bias, fused="qkv_proj")
        self.o_proj = Linear(at / "o_proj", heads * cache.value[1], width, bias=output_bias)

    def project(self, x: Tensor) -> list[Tensor]:
        q, k, v = self.qkv(x)
        q = q.reshape(-1, self.heads, q.width() // self.heads)
        return [q, k.reshape(-1, *self.cache.key), v.reshape(-1, *self.cache.value)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        for layer in self.on_q:
            q = layer(q)
        for layer in self.on_k:
            k = layer(k)
        return paged_attention(self.cache, q, k, v, k.width() ** -0.5, sinks).flatten()

    def __call__(self, x: Tensor) -> Tensor:
        return self.o_proj(self.attend(*self.project(x)))


def transformer_layer(
    at: Scope, norm: Callable[[Scope], Layer], attention: Layer, mlp: Layer
) -> list[tuple[Layer, Layer]]:
    return [(norm(at / "input_layernorm"), attention), (norm(at / "post_attention_layernorm"), mlp)]


class Decoder:
    """An embedding, a residual stream to which each block adds `mixer(norm(x))`, and a head."""

    def __init__(
        self,
        at: Scope,
        config: ModelConfig,
        layers: Iterable[Sequence[tuple[Layer, Layer]]],
        norm: Layer,
        embedding: str = "embed_tokens",
    ) -> None:
        self.inventory = inventory = at.inventory
        shape = (config.vocab_size, config.hidden_size)
        self.embedding = (at / embedding).declare("embedding", *shape)
        self.layers, self.norm = list(layers), norm
        inventory.layers = len(self.layers)
        inventory.draft_layers = config.num_nextn_predict_layers or 0
        inventory.vocab_size = config.vocab_size
        inventory.trained_context = config.max_position_embeddings

        head = replace(at, name="language_model.lm_head")
        head = head if head.is_stored() else replace(at, name="lm_head")
        self.head = head.name
        self.tied = config.tie_word_embeddings and not head.is_stored()
        if not self.tied:
            head.declare("head", *shape)

    def __call__(self, step: Step) -> Tensor:
        """The logits of the rows that the step asks for."""
        # A tied head gets an input of its own, bound to the same memory. Were it this one, the
        # builder would transpose the whole table on every step.
        name, shape = f"{self.embedding}.weight", self.inventory.modules[self.embedding].shape
        table = step.weight(name, step.plan.dtype, shape, [name])
        step.note_share(1 / shape[0], table, gathered=True)
        x = table.take(step.ids.reshape(-1))
        for layer in self.layers:
            for norm, mixer in layer:
                x += mixer(norm(x))
        x = self.norm(x.take(step.logit_rows))
        return linear(x, [self.head], tied=self.embedding if self.tied else "")[0]
