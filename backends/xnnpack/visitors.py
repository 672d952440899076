"""Node visitors for XNNPACK. Shapes are those of one token; the second axis counts tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from backends.ir.builder import Site, Weight, as_array, quantized
from backends.ir.graph import Quantization, Tensor
from backends.lookup import nibbles
from backends.xnnpack.attention import attend
from backends.xnnpack.ops import Operand, joined, op, reshaped, sliced
from backends.xnnpack.parts import attend_op  # noqa: F401 - defines torch.ops.halfbyte.attend
from backends.xnnpack.recurrent import delay, delta_rule
from runtime.quantized.bands import by_width
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system.errors import Refusal

aten = torch.ops.aten
DYNAMIC = Quantization(8, True, np.empty(0, np.float32))  # its scale is chosen for each token


def laid_out(shape: Sequence[int]) -> tuple[int, ...]:
    """Heads stay behind the tokens, wherever the trace has moved them."""
    return (1, 1, math.prod(shape[:-1]), shape[-1]) if len(shape) == 4 else tuple(shape)


def filters(name: str, weight: QuantizedWeight) -> Tensor:
    codes = weight.codes
    stored = nibbles(codes[:, 1::2], codes[:, ::2]) if weight.grid.bits == 4 else codes
    quantization = Quantization(weight.grid.bits, True, as_array(weight.scales))
    return Tensor(name, tuple(codes.shape), quantization, as_array(stored))


def one_wider(site: Site, x: Tensor) -> Tensor:
    """`x` with its first column repeated at the end. That leaves each token's range, and so its rounding, as it is."""
    return site.constant(f"{x.name}.wider", lambda _: joined(site, [x, sliced(site, x, -1, 0, 1)]))


def rounded_for(site: Site, x: Tensor, grid: Grid) -> Tensor:
    """XNNPACK may pack rounded inputs for one kernel, so only layers on the same grid share them."""
    return site.constant(
        f"{x.name}.for {grid} in {site.graph.stage}",
        lambda name: site.graph.add("Convert", name, [x], x.shape, DYNAMIC),
    )


def linear(site: Site, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    results = []
    for index, part in enumerate([quantized(weight)] if bias else by_width(quantized(weight))):
        source = x
        if part.grid.bits == 4 and x.shape[-1] % 2:  # 4-bit columns come in pairs, so add one of zeros
            source, part = one_wider(site, x), replace(part, codes=F.pad(part.codes, (0, 1)))
        inputs: list[Operand] = [rounded_for(site, source, part.grid), filters(f"{weight.name}.{index}", part)]
        inputs += [bias] if bias else []
        results.append(op(site, "FullyConnected", *inputs, shape=(*x.shape[:-1], len(part.codes))))
    return joined(site, results)


def require_last_axis(site: Site, dim: int) -> None:
    """One token is traced, so an op along any other axis would not mean the same for many."""
    if dim % len(site.shape) != len(site.shape) - 1:
        raise Refusal(f"{site.name} works along axis {dim}, and XNNPACK's graph takes it only along the last.")


def concatenate(site: Site, parts: list[Tensor], dim: int = -1) -> Tensor:
    require_last_axis(site, dim)
    return joined(site, parts)


def rms_norm(site: Site, x: Tensor, _: Sequence[int], gain: Weight, eps: float) -> Tensor:
    """XNNPACK has no norm, and its one mean is a pooling over the two axes before the last."""
    squares = op(site, "Square", x)
    rows = op(site, "StaticReshape", squares, shape=(*x.shape[:-1], 1, x.shape[-1], 1))
    mean = op(site, "GlobalAvgPooling2d", rows, shape=(*x.shape[:-1], 1, 1, 1))
    mean = op(site, "StaticReshape", mean, shape=(*x.shape[:-1], 1))
    scale = op(site, "ReciprocalSquareRoot", op(site, "Add", mean, eps))
    return op(site, "Multiply", op(site, "Multiply", x, scale), gain)


def reshape(site: Site, x: Tensor, *_: object) -> Tensor:
    return reshaped(site, x, *laid_out(site.shape))


def narrow(site: Site, x: Tensor, dim: int, start: int | None = None, _end: int | None = None) -> Tensor:
    require_last_axis(site, dim)
    return sliced(site, x, -1, start or 0, site.shape[-1])


def softplus(site: Site, x: Tensor) -> Tensor:
    """max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
    small = op(site, "Exp", op(site, "Negate", op(site, "Abs", x)))
    return op(site, "Add", op(site, "Maximum", x, 0.0), op(site, "Log", op(site, "Add", small, 1.0)))


def same(_site: Site, x: Tensor | Weight, *_: object) -> Tensor | Weight:
    return x


def arithmetic(kind: str) -> Callable[..., Tensor]:
    """`approximate` is GELU's. XNNPACK has the exact function only, and the tanh form stays within 0.0005 of it."""
    return lambda site, *inputs, approximate=None: op(site, kind, *inputs)


VISITORS: dict[Any, Callable[..., Any]] = {
    torch.ops.halfbyte.tap.default: same,
    torch.ops.halfbyte.attend.default: attend,
    torch.ops.halfbyte.delay.default: delay,
    torch.ops.halfbyte.delta_rule.default: delta_rule,
    aten.linear.default: linear,
    aten.rms_norm.default: rms_norm,
    aten.add.Tensor: arithmetic("Add"),
    aten.mul.Tensor: arithmetic("Multiply"),
    aten.sigmoid.default: arithmetic("Sigmoid"),
    aten.gelu.default: arithmetic("Gelu"),
    aten.softplus.default: softplus,
    aten.exp.default: arithmetic("Exp"),
    aten.tanh.default: arithmetic("Tanh"),
    aten.cos.default: arithmetic("Cos"),
    aten.sin.default: arithmetic("Sin"),
    aten.reshape.default: reshape,
    aten.transpose.int: same,
    aten.slice.Tensor: narrow,
    aten.cat.default: concatenate,
}
