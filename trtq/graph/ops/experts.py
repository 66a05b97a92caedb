"""Routed experts. Each projection of a layer is one bank, so any count gives the same graph."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trtq.core.contract import Product, each_expert
from trtq.graph.packed import Packed, packed
from trtq.graph.quantization import round_to_fp8
from trtq.graph.step import Step
from trtq.graph.tensor import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": Tensor.silu,
    "relu2": lambda x: x.op("Relu") * x.op("Relu"),
}


class Bank(NamedTuple):
    """One projection of all of a layer's experts: `gate`, `up` or `down`."""

    weight: Packed
    scale: Tensor  # each expert's global scale
    fp8_input: bool
    input_scale: Tensor | None  # each expert's; without them, each token's own is found

    # A node has only flat inputs and attributes. Stored graphs and plugins know these names.

    def inputs(self, role: str) -> dict[str, Tensor | None]:
        return {
            role: self.weight.codes,
            f"{role}_scales": self.weight.scales,
            f"{role}_scale": self.scale,
            f"{role}_input_scale": self.input_scale,
        }

    def attributes(self, role: str) -> dict[str, int]:
        rows, columns = self.weight.block or (0, 0)
        return {
            f"{role}_block_rows": rows,
            f"{role}_block_columns": columns,
            f"{role}_fp8_input": int(self.fp8_input),
        }

    @staticmethod
    def among(node: Mapping[str, Any], role: str) -> "Bank":
        """From a node's inputs and attributes."""
        block = node[f"{role}_block_rows"], node[f"{role}_block_columns"]
        return Bank(
            Packed(node[role], node.get(f"{role}_scales"), block),
            node[f"{role}_scale"],
            bool(node[f"{role}_fp8_input"]),
            node.get(f"{role}_input_scale"),
        )

    def rounded(self, rows: Tensor, experts: Tensor) -> Tensor:
        """Its input. `experts` broadcasts over the rows, and says whose each is."""
        if not self.fp8_input:
            return rows
        scales = self.input_scale
        codes, scale = round_to_fp8(rows.float(), scales and scales.take(experts))
        return (codes * scale).to(rows.dtype)


class _Banks(NamedTuple):
    gate: Bank | None
    up: Bank  # may hold the gate's rows first
    down: Bank

    @staticmethod
    def among(node: Mapping[str, Any]) -> "_Banks":
        gate = Bank.among(node, "gate") if "gate" in node else None
        return _Banks(gate, Bank.among(node, "up"), Bank.among(node, "down"))

    def hidden(self, project: Callable[[Bank], Tensor], activation: str) -> Tensor:
        up, inner = project(self.up), self.down.weight.codes.width()
        if self.gate:
            return ACTIVATIONS[activation](project(self.gate)) * up
        if up.width() == inner:
            return ACTIVATIONS[activation](up)
        gate, up = up.split(inner, inner)
        return ACTIVATIONS[activation](gate) * up


def routed_experts(
    name: str,
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    banks: dict[str, str],
    count: int,
    activation: str,
) -> Tensor:
    """The sum of each token's `chosen` experts, [tokens, top_k], each times its share.

    `banks` names the modules of `up`, `down` and perhaps `gate`, with `{}` for the expert. A name
    without it is a bank that the checkpoint stores whole, and its `up` may have gate rows first.
    """
    step = Step.of(x)
    inputs: dict[str, Tensor | None] = {"x": x, "chosen": chosen, "shares": shares}
    layouts: dict[str, int] = {}
    for role, pattern in banks.items():
        bank = _record_bank(step, pattern, count, chosen.width(), x.dtype)
        inputs |= bank.inputs(role)
        layouts |= bank.attributes(role)
    body = _few_tokens if step.decoding else _many_tokens
    return step.fused("RoutedExperts", name, body, inputs, activation=activation, **layouts)[0]


def _record_bank(step: Step, pattern: str, count: int, top_k: int, dtype: str) -> Bank:
    """Add a bank's weight to the step's inputs, and its product to those that are audited."""
    experts = count if "{}" in pattern else 0
    modules = [step.plan.modules[module] for module in each_expert([pattern], experts)]
    parts = [module.stored for module in modules if module.stored]
    first = parts[0]
    if experts:  # the tensors of every expert are named as the first one's are
        first = first._replace(
            weight=first.weight.replace(pattern.format(0), pattern),
            scales=first.scales and first.scales.replace(pattern.format(0), pattern),
        )
    label = pattern.replace(".{}", "")
    weight = packed(step, label, [first], dtype, experts=experts)
    step.note_share(top_k / count, weight.codes, weight.scales, gathered=True)
    fp8_input = all(module.activations == "fp8" for module in modules)
    plugin = step.plan.target.has_plugins
    step.products.append(
        Product(
            node=label,
            modules=[pattern],
            experts=experts,
            weight=weight.codes.name,
            stored=first.format,
            planned="fp8" if fp8_input else dtype,
            expands_in=[] if plugin else ["prefill"],
            plugin=plugin,
        )
    )
    scale = step.floats([part.weight_scale for part in parts] * (1 if experts else count))
    input_scales = [part.input_scale for part in parts if part.input_scale]
    is_static = fp8_input and len(input_scales) == count
    return Bank(weight, scale, fp8_input, step.floats(input_scales) if is_static else None)


def _few_tokens(
    x: Tensor, chosen: Tensor, shares: Tensor, activation: str, **node: Any
) -> list[Tensor]:
    """Multiply and sum. The builder fuses that with the unpacking, and writes no weight."""
    banks = _Banks.among(node)

    def project(bank: Bank, rows: Tensor) -> Tensor:  # [tokens, 1 or top_k, inputs]
        rows = bank.rounded(rows, chosen.unsqueeze(2))
        products = bank.weight.unpack(chosen).float() * rows.unsqueeze(2)
        return products.sum(-1) * bank.scale.take(chosen).unsqueeze(2)

    hidden = banks.hidden(lambda bank: project(bank, x.float().unsqueeze(1)), activation)
    return [(project(banks.down, hidden) * shares.unsqueeze(2)).sum(1).to(x.dtype)]


def _many_tokens(
    x: Tensor, chosen: Tensor, shares: Tensor, activation: str, **node: Any
) -> list[Tensor]:
    """Unpack as many experts as the tokens could have chosen, and run every token through each."""
    banks = _Banks.among(node)
    codes = banks.down.weight.codes
    count = codes.width(0)
    is_chosen = chosen.unsqueeze(2).equals(codes.arange(0)).float()  # [tokens, top_k, count]
    tokens = x.size(0)
    assert isinstance(tokens, Tensor)
    _, used = is_chosen.sum(1).sum(0).top((tokens * chosen.width()).at_most(count))
    shares = (is_chosen * shares.unsqueeze(2)).sum(1).take(used, 1)  # [tokens, used]

    def weight(bank: Bank) -> Tensor:  # [used, outputs, inputs]
        values = bank.weight.unpack(used)
        if bank.weight.codes.dtype == x.dtype:
            return values
        return (values * bank.scale.take(used).reshape(-1, 1, 1)).to(x.dtype)

    def project(bank: Bank, rows: Tensor) -> Tensor:
        return bank.rounded(rows, used.reshape(-1, 1, 1)) @ weight(bank).permute(0, 2, 1)

    # An expert that a token did not choose could overflow on it, and zero times that is NaN.
    shares = shares.permute(1, 0).unsqueeze(2)
    hidden = banks.hidden(lambda bank: project(bank, x.unsqueeze(0)), activation)
    hidden = hidden.like(0).where(shares.equals(0), hidden)
    return [(project(banks.down, hidden).float() * shares).sum(0).to(x.dtype)]
