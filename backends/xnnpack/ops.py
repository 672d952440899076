"""Adds XNNPACK's ops to a graph. A shape is that for one token, and its second axis grows with the tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from backends.ir.builder import Site, Weight
from backends.ir.graph import Tensor

Operand = Tensor | Weight | float
MOST_PARTS = 4  # of one concatenation


class Tokenless(Tensor):
    """One whose size does not go with the number of new tokens, such as a cache. Its shape is the most it can be."""


class HeadsFirst(Tensor):
    """One whose tokens lie along its third axis."""


def token_axis(tensor: Tensor) -> int:
    return 2 if isinstance(tensor, HeadsFirst) else 1


def shape_for(tensor: Tensor, tokens: int) -> list[int]:
    shape = list(tensor.shape)
    if not isinstance(tensor, Tokenless):
        shape[token_axis(tensor)] *= tokens
    return shape


def operand(site: Site, item: Operand) -> Tensor:
    if isinstance(item, Tensor):
        return item
    name, data = (item.name, item.value.cpu().float().numpy()) if isinstance(item, Weight) else (str(item), [item])
    values = np.ascontiguousarray(data, np.float32)
    return site.constant(name, lambda label: Tokenless(label, values.shape, None, values, "float32"))


def op(
    site: Site, kind: str, *inputs: Operand, shape: Sequence[int] = (), dtype: str = "float32", **params: Any
) -> Tensor:
    """Without a `shape`, the inputs are broadcast."""
    tensors = [operand(site, item) for item in inputs]
    shape = shape or np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    result = Tokenless if all(isinstance(tensor, Tokenless) for tensor in tensors) else Tensor
    output = result(f"{site.name}.{len(site.graph.ops)}", tuple(shape), plain=dtype)
    return site.graph.append(kind, tensors, output, **params)


def reshaped(site: Site, x: Tensor, *shape: int) -> Tensor:
    return x if x.shape == shape else op(site, "StaticReshape", x, shape=shape)


def sliced(site: Site, x: Tensor, axis: int, start: int, size: int) -> Tensor:
    """Along an axis after that of the tokens."""
    if size == x.shape[axis]:
        return x
    starts, shape = np.zeros(len(x.shape), np.int32), list(x.shape)
    starts[axis], shape[axis] = start, size
    return op(site, "StaticSlice", x, shape=shape, dtype=x.dtype, starts=starts)


def joined(site: Site, parts: Sequence[Tensor]) -> Tensor:
    """Along the last axis."""
    if len(parts) == 1:
        return parts[0]
    first = parts[:MOST_PARTS]
    shape = (*first[0].shape[:-1], sum(part.shape[-1] for part in first))
    return joined(site, [op(site, "Concatenate", *first, shape=shape), *parts[MOST_PARTS:]])
