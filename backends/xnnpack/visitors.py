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
from backends.xnnpack.parts import attend_op  # noqa: F401 - defines torch.ops.halfbyte.attend
from runtime.quantized.bands import by_width
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system.errors import Refusal

aten = torch.ops.aten
ATTENTION = "Attention"  # the one op that is not XNNPACK's; each has a stage to itself
DYNAMIC = Quantization(8, True, np.empty(0, np.float32))  # its scale is chosen for each token
Operand = Tensor | Weight | float


def laid_out(shape: Sequence[int]) -> tuple[int, ...]:
    """Heads stay behind the tokens, wherever the trace has moved them."""
    return (1, 1, math.prod(shape[:-1]), shape[-1]) if len(shape) == 4 else tuple(shape)


def op(site: Site, kind: str, *inputs: Operand, step: str = "", shape: Sequence[int] = (), **params: Any) -> Tensor:
    tensors = [operand(site, item) for item in inputs]
    shape = shape or np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return site.graph.add(kind, site.name + step, tensors, shape, "float32", **params)


def operand(site: Site, item: Operand) -> Tensor:
    if isinstance(item, Tensor):
        return item
    name, data = (item.name, item.value.cpu().float().numpy()) if isinstance(item, Weight) else (str(item), [item])
    return site.constant(name, lambda label: Tensor(label, np.shape(data), None, np.array(data, np.float32), "float32"))


def nibbles(high: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
    """Two 4-bit codes in each byte, as 0 to 15."""
    return (high + 8).view(torch.uint8) * 16 + (low + 8).view(torch.uint8)


def filters(name: str, weight: QuantizedWeight) -> Tensor:
    codes = weight.codes
    stored = nibbles(codes[:, 1::2], codes[:, ::2]) if weight.grid.bits == 4 else codes
    quantization = Quantization(weight.grid.bits, True, as_array(weight.scales))
    return Tensor(name, tuple(codes.shape), quantization, as_array(stored))


def one_wider(site: Site, x: Tensor) -> Tensor:
    """`x` with its first column repeated at the end. That leaves each token's range, and so its rounding, as it is."""

    def build(name: str) -> Tensor:
        *tokens, width = x.shape
        first = site.graph.add("StaticSlice", f"{name}.first", [x], (*tokens, 1), "float32", start=np.int32(0))
        return site.graph.add("Concatenate", name, [x, first], (*tokens, width + 1), "float32")

    return site.constant(f"{x.name}.wider", build)


def rounded_for(site: Site, x: Tensor, grid: Grid) -> Tensor:
    """XNNPACK may pack rounded inputs for one kernel, so only layers on the same grid share them."""
    return site.constant(f"{x.name}.for {grid}", lambda name: site.graph.add("Convert", name, [x], x.shape, DYNAMIC))


def linear(site: Site, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    results = []
    for index, part in enumerate([quantized(weight)] if bias else by_width(quantized(weight))):
        source = x
        if part.grid.bits == 4 and x.shape[-1] % 2:  # 4-bit columns come in pairs, so add one of zeros
            source, part = one_wider(site, x), replace(part, codes=F.pad(part.codes, (0, 1)))
        inputs: list[Operand] = [rounded_for(site, source, part.grid), filters(f"{weight.name}.{index}", part)]
        inputs += [bias] if bias else []
        results.append(op(site, "FullyConnected", *inputs, step=f".{index}", shape=(*x.shape[:-1], len(part.codes))))
    return concatenate(site, results)


def require_last_axis(site: Site, dim: int) -> None:
    """One token is traced, so an op along any other axis would not mean the same for many."""
    if dim % len(site.shape) != len(site.shape) - 1:
        raise Refusal(f"{site.name} works along axis {dim}, and XNNPACK's graph takes it only along the last.")


def concatenate(site: Site, parts: list[Tensor], dim: int = -1) -> Tensor:
    """One op takes at most four parts."""
    require_last_axis(site, dim)
    if len(parts) == 1:
        return parts[0]
    first, shape = parts[:4], (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts[:4]))
    return concatenate(site, [op(site, "Concatenate", *first, step=f".of{len(parts)}", shape=shape), *parts[4:]])


def rms_norm(site: Site, x: Tensor, _: Sequence[int], gain: Weight, eps: float) -> Tensor:
    """XNNPACK has no norm, and its one mean is a pooling over the two axes before the last."""
    squares = op(site, "Square", x, step=".square")
    rows = op(site, "StaticReshape", squares, step=".rows", shape=(*x.shape[:-1], 1, x.shape[-1], 1))
    mean = op(site, "GlobalAvgPooling2d", rows, step=".mean", shape=(*x.shape[:-1], 1, 1, 1))
    mean = op(site, "StaticReshape", mean, step=".column", shape=(*x.shape[:-1], 1))
    scale = op(site, "ReciprocalSquareRoot", op(site, "Add", mean, eps, step=".eps"), step=".scale")
    return op(site, "Multiply", op(site, "Multiply", x, scale, step=".scaled"), gain)


def reshape(site: Site, x: Tensor, *_: object) -> Tensor:
    return x if x.shape == laid_out(site.shape) else op(site, "StaticReshape", x, shape=laid_out(site.shape))


def narrow(site: Site, x: Tensor, dim: int, start: int | None = None, _end: int | None = None) -> Tensor:
    require_last_axis(site, dim)
    return op(site, "StaticSlice", x, shape=laid_out(site.shape), start=np.int32(start or 0))


def attend(site: Site, q: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    site.graph.stage += 1
    params: dict[str, Any] = {"window": np.int32(window)} if window else {}
    result = op(site, ATTENTION, q, keys, values, shape=q.shape, **params)
    site.graph.stage += 1
    return result


def same(_site: Site, x: Tensor | Weight, *_: object) -> Tensor | Weight:
    return x


def arithmetic(kind: str) -> Callable[..., Tensor]:
    """`approximate` is GELU's. XNNPACK has the exact function only, and the tanh form stays within 0.0005 of it."""
    return lambda site, *inputs, approximate=None: op(site, kind, *inputs)


VISITORS: dict[Any, Callable[..., Tensor | Weight]] = {
    torch.ops.halfbyte.tap.default: same,
    torch.ops.halfbyte.attend.default: attend,
    aten.linear.default: linear,
    aten.rms_norm.default: rms_norm,
    aten.add.Tensor: arithmetic("Add"),
    aten.mul.Tensor: arithmetic("Multiply"),
    aten.sigmoid.default: arithmetic("Sigmoid"),
    aten.gelu.default: arithmetic("Gelu"),
    aten.cos.default: arithmetic("Cos"),
    aten.sin.default: arithmetic("Sin"),
    aten.reshape.default: reshape,
    aten.transpose.int: same,
    aten.slice.Tensor: narrow,
    aten.cat.default: concatenate,
}
