"""Builds the parts of a graph that the HTP runs in float16: all from a `Floating` mark up to the next tap."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import fx, nn

from backends.ir.builder import Site, Weight
from backends.ir.graph import Tensor
from backends.qnn import constants
from backends.qnn.visitors import TILE, encoding_of, sliced
from runtime.system.errors import Refusal

aten = torch.ops.aten
FLOAT = "float16"
VANISHING = -20.0  # its exponential is 0 in float16
Operand = Tensor | Weight | float
# log(1 + s) / s, for s from 0 to 1, to within 0.0001
LOG_1P = Chebyshev.interpolate(lambda s: np.log1p(s) / s, 4, (0, 1)).convert(kind=Polynomial).coef.tolist()


@torch.library.custom_op("halfbyte::to_float16", mutates_args=())
def to_float16_op(x: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError


to_float16_op.register_fake(torch.empty_like)


class ToFloat16(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.halfbyte.to_float16(x)


def constant(site: Site, values: np.ndarray) -> Tensor:
    """It is named by its values, so all layers share it."""
    shape, digest = "x".join(map(str, values.shape)), hashlib.sha256(values.tobytes()).hexdigest()[:16]
    name = f"{values.dtype}_{shape}_{digest}"
    return site.constant(name, lambda label: Tensor(label, values.shape, None, values, values.dtype.name))


def looked_up(site: Site, values: np.ndarray) -> Tensor:
    """A constant, gathered from a table at run time, so that the compiler cannot lay it out beforehand.

    QNN 2.53 would pad it with whatever its memory held. Verification needs one method whose constants are the same
    bytes in each compilation, and prefill is made that method, since it does not feel the cost.
    """
    values = values[None] if values.ndim == 1 else values
    graph, table = site.graph, constant(site, np.concatenate([values, values]))
    tokens, count = graph.inputs
    zeros = constant(site, np.zeros(tokens.shape[1] + 1, np.int32))
    row = graph.find("first_row") or graph.add("Gather", "first_row", [zeros, count], (1,), "int32", axis=np.int32(0))
    name = f"{table.name}.row"
    return graph.find(name) or graph.add("Gather", name, [table, row], values.shape, FLOAT, axis=np.int32(0))


def operand(site: Site, item: Operand) -> Tensor:
    if isinstance(item, Tensor):
        return item
    values = np.array(item.value.cpu().numpy() if isinstance(item, Weight) else [item], np.float16)
    is_prefill = site.graph.inputs[0].shape[1] > 1
    return looked_up(site, values) if is_prefill and values.size > 1 else constant(site, values)


def op(site: Site, kind: str, *inputs: Operand, **params: Any) -> Tensor:
    """One of the ops that a node becomes. All have its shape."""
    name = f"{site.name}.{len(site.graph.ops)}"
    return site.graph.add(kind, name, [operand(site, x) for x in inputs], site.shape, FLOAT, **params)


def plain(kind: str) -> Callable[..., Tensor]:
    return lambda site, *inputs: op(site, kind, *inputs)


def rms_norm(site: Site, x: Tensor, _: Sequence[int], gain: Weight, eps: float) -> Tensor:
    """In float16, QNN 2.53 gets RmsNorm wrong at many shapes, and L2Norm unless the channels fill whole tiles.

    So x gets more channels, all 0 but one, which adds the epsilon to its squared length.
    """
    *rows, size = x.shape
    graph, axis, more = site.graph, np.uint32(len(rows)), TILE - size % TILE
    filler = torch.zeros(*rows, more)
    filler[..., 0] = (size * eps) ** 0.5
    parts = [x, operand(site, Weight("", filler))]
    wide = graph.add("Concat", f"{site.name}.wide", parts, (*rows, size + more), FLOAT, axis=axis)
    unit = graph.add("L2Norm", f"{site.name}.unit", [wide], wide.shape, FLOAT, axis=axis, epsilon=np.float32(1e-12))
    own = sliced(graph, f"{site.name}.own", unit, -1, 0, size)
    return op(site, "ElementWiseMultiply", own, Weight("", gain.value * size**0.5))


def exp(site: Site, x: Tensor) -> Tensor:
    """QNN's gives NaN below -88."""
    return op(site, "ElementWiseExp", op(site, "ElementWiseMaximum", x, VANISHING))


def polynomial(site: Site, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """c[0] x + c[1] x^2 + ..., by Horner's rule. Near 0 it keeps its digits, which a sum with 1 would lose."""
    total = op(site, "ElementWiseMultiply", x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = op(site, "ElementWiseMultiply", op(site, "ElementWiseAdd", total, coefficient), x)
    return total


def softplus(site: Site, x: Tensor) -> Tensor:
    """max(x, 0) + log(1 + exp(-|x|))."""
    small = exp(site, op(site, "ElementWiseMinimum", x, op(site, "ElementWiseMultiply", x, -1.0)))
    return op(site, "ElementWiseAdd", op(site, "ElementWiseMaximum", x, 0.0), polynomial(site, small, LOG_1P))


def expm1(site: Site, x: Tensor) -> Tensor:
    """For x <= 0, where it lies between the sums of three and of two terms of its series. Near 0 those are closer to it
    than exp(x) - 1 is in float16, so that is clamped to them. Below -12 it is -1, and the series would overflow."""
    x = op(site, "ElementWiseMaximum", x, -12.0)
    rough = op(site, "ElementWiseAdd", op(site, "ElementWiseExp", x), -1.0)
    low, high = polynomial(site, x, (1.0, 1 / 2, 1 / 6)), polynomial(site, x, (1.0, 1 / 2))
    return op(site, "ElementWiseMinimum", op(site, "ElementWiseMaximum", rough, low), high)


def quantize(site: Site, x: Tensor, name: str) -> Tensor:
    site.graph.taps[site.prefix + name] = site.add("Quantize", [x], constants.per_tensor(encoding_of(site, name)))
    return site.graph.taps[site.prefix + name]


ARITHMETIC: dict[Any, Callable[..., Tensor]] = {
    torch.ops.halfbyte.tap.default: quantize,
    aten.add.Tensor: plain("ElementWiseAdd"),
    aten.sub.Tensor: plain("ElementWiseSubtract"),
    aten.mul.Tensor: plain("ElementWiseMultiply"),
    aten.clamp_min.default: plain("ElementWiseMaximum"),
    aten.matmul.default: plain("MatMul"),
    aten.exp.default: exp,
    aten.sigmoid.default: plain("Sigmoid"),
    aten.expm1.default: expm1,
    aten.softplus.default: softplus,
    aten.rms_norm.default: rms_norm,
}


def with_float16(visitors: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """These visitors, but for arithmetic that has a float16 operand. Ops that only move data serve both kinds."""

    def either(target: Any) -> Callable[..., Any]:
        def visit(site: Site, *arguments: Any, **options: Any) -> Any:
            flat: list[Any] = []
            fx.node.map_aggregate(arguments, flat.append)
            if any(isinstance(x, Tensor) and x.plain in (FLOAT, "float32") for x in flat):
                return ARITHMETIC[target](site, *arguments, **options)
            if target not in visitors:
                raise Refusal(f"No visitor builds {target}, which {site.name} needs.")
            return visitors[target](site, *arguments, **options)

        return visit

    marks = {torch.ops.halfbyte.to_float16.default: plain("Dequantize")}
    return visitors | marks | {target: either(target) for target in ARITHMETIC}
