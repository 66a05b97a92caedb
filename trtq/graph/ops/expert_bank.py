"""One projection of all of a layer's experts, and how portable graphs multiply by it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trtq.formats.fp8 import dequantize
from trtq.formats.nvfp4 import dequantize_nvfp4
from trtq.graph.packed import Packed
from trtq.graph.quantization import (
    round_in_groups,
    round_to_fp4,
    round_to_fp8,
    to_fp8_codes,
    token_scales,
)
from trtq.graph.tensor import Tensor

_SMALL = 2.0**-8


class Bank(NamedTuple):
    """`gate`, `up` or `down`."""

    weight: Packed
    scale: Tensor  # each expert's global scale
    input_format: str | None  # what its inputs are rounded to, if anything: `fp8` or `nvfp4`
    input_scale: Tensor | None  # each expert's; without them, FP8 finds each token's own
    # The same codes under another name. Were a product and a gather to read one input, the builder
    # would transpose the bank on every step.
    again: Tensor | None = None
    ranks: int = 1  # that each have a part of its input, if they must agree on each token's scale
    bias: Tensor | None = None  # [experts, rows]

    # A node has only flat inputs and attributes. Stored graphs and plugins know these names.

    def inputs(self, role: str) -> dict[str, Tensor | None]:
        return {
            role: self.weight.codes,
            f"{role}_scales": self.weight.scales,
            f"{role}_scale": self.scale,
            f"{role}_input_scale": self.input_scale,
            f"{role}_again": self.again,
            f"{role}_bias": self.bias,
        }

    def attributes(self, role: str) -> dict[str, int]:
        rows, columns = self.weight.block or (0, 0)
        return {
            f"{role}_block_rows": rows,
            f"{role}_block_columns": columns,
            f"{role}_fp8_input": int(self.input_format == "fp8"),
            **({f"{role}_fp4_input": 1} if self.input_format == "nvfp4" else {}),
            **({f"{role}_ranks": self.ranks} if self.ranks > 1 else {}),
        }

    @staticmethod
    def among(node: Mapping[str, Any], role: str) -> "Bank":
        """Rebuild a bank from a node's inputs and attributes."""
        block = node[f"{role}_block_rows"], node[f"{role}_block_columns"]
        is_fp4 = node.get(f"{role}_fp4_input")
        return Bank(
            Packed(node[role], node.get(f"{role}_scales"), block),
            node[f"{role}_scale"],
            "nvfp4" if is_fp4 else "fp8" if node[f"{role}_fp8_input"] else None,
            node.get(f"{role}_input_scale"),
            node.get(f"{role}_again"),
            node.get(f"{role}_ranks", 1),
            node.get(f"{role}_bias"),
        )

    @property
    def group(self) -> int:
        """The columns of its input that share a scale, if it is block FP8 that rounds them."""
        if self.input_format != "fp8" or not (self.weight.scales and self.weight.block):
            return 0
        rows, columns = self.weight.block
        return 0 if rows == 1 and columns >= self.weight.codes.width() else columns

    def rounded(self, rows: Tensor, experts: Tensor) -> Tensor:
        """Round the bank's input. `experts` broadcasts over the rows, and says whose each is."""
        if not self.input_format:
            return rows
        if self.group:
            return round_in_groups(rows.float(), self.group).to(rows.dtype)
        scale = self.input_scale and self.input_scale.take(experts)
        if self.input_format == "nvfp4":
            assert scale
            codes = round_to_fp4(rows.float() / scale, scale.like(1))
        else:
            scale = scale or token_scales(rows.float(), self.ranks)
            codes = round_to_fp8(rows.float(), scale)
        return (codes * scale).to(rows.dtype)

    def is_in_place(self, dtype: str) -> bool:
        """Whether a GEMM can read it as it is stored."""
        return bool(self.input_format) or self.weight.codes.dtype == dtype

    def gathers_in_place(self, dtype: str) -> bool:
        """Whether experts gathered from it stay in its format. FP4 ones become 16-bit."""
        return self.is_in_place(dtype) and self.input_format != "nvfp4"

    def multiply(self, blocks: Tensor, owners: Tensor | None) -> Tensor:
        """Multiply [blocks, rows, inputs], each by its owner's weight.

        By default expert n owns block n.
        """
        product = self._matmul(blocks, owners)
        if not self.bias:
            return product
        return product + (self.bias.take(owners) if owners else self.bias).unsqueeze(1)

    def _matmul(self, blocks: Tensor, owners: Tensor | None) -> Tensor:
        def each(values: Tensor) -> Tensor:  # [experts, ...] as [blocks, ...]
            return values.take(owners) if owners else values

        dtype, weight = blocks.dtype, self.weight
        if owners and self.again:
            weight = weight._replace(codes=self.again)
        scale = each(self.scale).reshape(-1, 1, 1)
        if weight.codes.dtype == dtype:
            return blocks @ each(weight.codes).permute(0, 2, 1)
        if self.group:  # only a plugin is built for this
            rows = round_in_groups(blocks.float(), self.group)
            return (rows @ weight.unpack(owners).permute(0, 2, 1) * scale).to(dtype)
        if not self.input_format:
            values = weight.unpack(owners)
            if dtype == "float16":  # which has no room for an unscaled result
                return blocks @ (values * scale).to(dtype).permute(0, 2, 1)
            # Scaling the weight would write it out in float32 first.
            return ((blocks @ values.to(dtype).permute(0, 2, 1)).float() * scale).to(dtype)
        # A gather stays in FP8 only behind one scale for the whole bank. The experts' own scales
        # follow the product, and until then this one keeps it within the range of float16.
        small = blocks.graph.constant(_SMALL, "float32")
        stored = self.input_scale and each(self.input_scale).reshape(-1, 1, 1)
        if self.input_format == "nvfp4":
            assert stored and weight.scales
            rows, input_scale = (
                round_to_fp4(blocks.float() / stored * small, small).to(dtype),
                stored,
            )
            values = each(dequantize_nvfp4(weight.codes, weight.scales, small)).to(dtype)
        else:
            input_scale = stored or token_scales(blocks.float(), self.ranks)
            rows = dequantize(to_fp8_codes(blocks.float(), input_scale, _SMALL), small, dtype)
            values = each(dequantize(weight.codes, small, dtype))
            if weight.scales:  # one for each row of the weight
                scale *= each(weight.scales).permute(0, 2, 1)
        product = rows @ values.permute(0, 2, 1)
        return (product.float() * (scale * input_scale / _SMALL**2)).to(dtype)
