"""Routed experts. Each projection of a layer is one bank, so any count gives the same graph."""

from collections.abc import Callable
from typing import Any

from trtq.contract import Product, each_expert
from trtq.graph.formats import Packed, packed, round_to_fp8
from trtq.graph.step import Step
from trtq.graph.tensor import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": Tensor.silu,
    "relu2": lambda x: x.op("Relu") * x.op("Relu"),
}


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
    plugin = step.plan.target.has_plugins
    inputs: dict[str, Tensor | None] = {"x": x, "chosen": chosen, "shares": shares}
    layouts = {}
    for role, bank in banks.items():
        experts = count if "{}" in bank else 0
        modules = [step.plan.modules[module] for module in each_expert([bank], experts)]
        parts = [module.stored for module in modules]
        first = parts[0]
        assert first is not None
        if experts:
            # The tensors of every expert are named as the first one's are.
            first = first._replace(
                weight=first.weight.replace(bank.format(0), bank),
                scales=first.scales and first.scales.replace(bank.format(0), bank),
            )
        label = bank.replace(".{}", "")
        codes, scales, block = packed(step, label, [first], x.dtype, experts=experts)
        step.note_share(chosen.width() / count, codes, scales, gathered=True)
        global_scales = [part.weight_scale for part in parts if part] * (1 if experts else count)
        fp8_input = all(module.activations == "fp8" for module in modules)
        input_scales = [part.input_scale for part in parts if part and part.input_scale]
        static = fp8_input and len(input_scales) == count
        inputs |= {
            role: codes,
            f"{role}_scales": scales,
            f"{role}_scale": step.floats(global_scales),
            f"{role}_input_scale": step.floats(input_scales) if static else None,
        }
        layouts[f"{role}_block_rows"], layouts[f"{role}_block_columns"] = block or (0, 0)
        layouts[f"{role}_fp8_input"] = int(fp8_input)
        step.products.append(
            Product(
                node=label,
                modules=[bank],
                experts=experts,
                weight=codes.name,
                stored=first.format,
                planned="fp8" if fp8_input else x.dtype,
                expands_in=[] if plugin else ["prefill"],
                plugin=plugin,
            )
        )
    body = _few_tokens if step.decoding else _many_tokens
    return step.fused("RoutedExperts", name, body, inputs, activation=activation, **layouts)[0]


def _bank(role: str, given: dict[str, Any]) -> tuple[Packed, Tensor]:
    block = given[f"{role}_block_rows"], given[f"{role}_block_columns"]
    return Packed(given[role], given.get(f"{role}_scales"), block), given[f"{role}_scale"]


def _rounded(role: str, rows: Tensor, experts: Tensor, given: dict[str, Any]) -> Tensor:
    """The input of a projection. `experts` broadcasts over the rows, and says whose each is."""
    if not given[f"{role}_fp8_input"]:
        return rows
    scales = given.get(f"{role}_input_scale")
    codes, scale = round_to_fp8(rows.float(), scales and scales.take(experts))
    return (codes * scale).to(rows.dtype)


def _hidden(project: Callable[[str], Tensor], activation: str, given: dict[str, Any]) -> Tensor:
    up, inner = project("up"), given["down"].width()
    if "gate" in given:
        return ACTIVATIONS[activation](project("gate")) * up
    if up.width() == inner:
        return ACTIVATIONS[activation](up)
    gate, up = up.split(inner, inner)
    return ACTIVATIONS[activation](gate) * up


def _few_tokens(
    x: Tensor, chosen: Tensor, shares: Tensor, activation: str, **given: Any
) -> list[Tensor]:
    """Multiply and sum. The builder fuses that with the unpacking, and writes no weight."""

    def project(role: str, rows: Tensor) -> Tensor:  # [tokens, 1 or top_k, inputs]
        bank, scale = _bank(role, given)
        rows = _rounded(role, rows, chosen.unsqueeze(2), given)
        products = bank.unpack(chosen).float() * rows.unsqueeze(2)
        return products.sum(-1) * scale.take(chosen).unsqueeze(2)

    hidden = _hidden(lambda role: project(role, x.float().unsqueeze(1)), activation, given)
    return [(project("down", hidden) * shares.unsqueeze(2)).sum(1).to(x.dtype)]


def _many_tokens(
    x: Tensor, chosen: Tensor, shares: Tensor, activation: str, **given: Any
) -> list[Tensor]:
    """Unpack as many experts as the tokens could have chosen, and run every token through each."""
    count = given["down"].width(0)
    is_chosen = (
        chosen.unsqueeze(2).equals(given["down"].arange(0)).float()
    )  # [tokens, top_k, count]
    tokens = x.size(0)
    assert isinstance(tokens, Tensor)
    _, used = is_chosen.sum(1).sum(0).top((tokens * chosen.width()).at_most(count))
    shares = (is_chosen * shares.unsqueeze(2)).sum(1).take(used, 1)  # [tokens, used]

    def weight(role: str) -> Tensor:  # [used, outputs, inputs]
        bank, scale = _bank(role, given)
        values = bank.unpack(used)
        if bank.codes.dtype == x.dtype:
            return values
        return (values * scale.take(used).reshape(-1, 1, 1)).to(x.dtype)

    def project(role: str, rows: Tensor) -> Tensor:
        return _rounded(role, rows, used.reshape(-1, 1, 1), given) @ weight(role).permute(0, 2, 1)

    # An expert that a token did not choose could overflow on it, and zero times that is NaN.
    shares = shares.permute(1, 0).unsqueeze(2)
    hidden = _hidden(lambda role: project(role, x.unsqueeze(0)), activation, given)
    hidden = hidden.like(0).where(shares.equals(0), hidden)
    return [(project("down", hidden).float() * shares).sum(0).to(x.dtype)]
