"""What quantizing cost, as `trtq eval` reports it and a manifest stores it."""

from trtq.core.schema import Schema


class Accuracy(Schema):
    """Each `_error` is one standard error."""

    tokens: int
    perplexity: float
    perplexity_error: float
    reference_perplexity: float
    reference_perplexity_error: float
    kl: float  # of the model from its reference, in nats a token
    kl_error: float
    top1_agreement: float
    top1_agreement_error: float

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.3g} ± {self.kl_error:.2g}, the same top token "
            f"{self.top1_agreement:.1%} ± {self.top1_agreement_error:.1%}, perplexity "
            f"{self.perplexity:,.2f} against {self.reference_perplexity:,.2f}, "
            f"on {self.tokens:,} tokens"
        )


class KvCacheCost(Schema):
    """A quantized model's KL from its original, with each type of KV cache."""

    tokens: int
    fp8_kl: float
    unquantized_kl: float

    @property
    def keeps_fp8(self) -> bool:
        return self.fp8_kl <= 2 * self.unquantized_kl

    def __str__(self) -> str:
        return (
            f"the KL is {self.fp8_kl:.3g} with an FP8 cache and {self.unquantized_kl:.3g} "
            f"without, on {self.tokens:,} tokens"
        )


class Estimate(Schema):
    """The best that a search expects at one size."""

    bits: float
    kl: float


class Quantized(Schema):
    """What the `quantize` stage wrote."""

    bits: float  # for a weight of the modules that can be quantized, with their scales
    original_bits: int
    # Of a search: the KL that each module, or each layer's experts, would add in each format.
    sensitivities: dict[str, dict[str, float]] = {}  # noqa: RUF012
    estimates: list[Estimate] = []  # noqa: RUF012
