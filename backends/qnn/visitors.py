"""Node visitors: each builds the QNN ops for one kind of node in an exported graph.

Arithmetic leaves its result without an encoding, and the tap that follows gives it one. Ops that
only move data keep the encoding of their input. So every scale in the file is one that eager used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from backends.qnn import constants
from backends.qnn.graph import Graph, Quantization, Tensor
from backends.qnn.trace import tap_op  # noqa: F401 - defines torch.ops.halfbyte.tap
from runtime.errors import Refusal
from runtime.taps import Encoding
from runtime.weights import QuantizedWeight

aten = torch.ops.aten


@dataclass(frozen=True)
class Site:
    """One node of a traced part, at one place in the model."""

    graph: Graph
    root: nn.Module  # the real module that the traced part stands for
    prefix: str  # its path in the decoder
    node: fx.Node
    constants: dict[str, Tensor]  # shared by all methods

    @property
    def name(self) -> str:
        """The module's path, then the node's name: what an error shows."""
        path, _ = list(self.node.meta["nn_module_stack"].values())[-1]
        return self.prefix + f"{path}.{self.node.name}".removeprefix("root").lstrip(".")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node.meta["val"].shape)

    def add(self, kind: str, inputs: list[Tensor], quantization: Quantization | None = None, **params: Any) -> Tensor:
        return self.graph.add(kind, self.name, inputs, self.shape, quantization, **params)

    def constant(self, name: str, build: Callable[[str], Tensor]) -> Tensor:
        if name not in self.constants:
            self.constants[name] = build(name)
        return self.constants[name]


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer that no op has used yet."""

    name: str
    value: Any


def tap(site: Site, x: Tensor | Weight, name: str) -> Tensor:
    encoding = site.root.get_submodule(name).encoding
    if not isinstance(encoding, Encoding):
        raise Refusal(f"{site.prefix}{name} has no activation range. Calibrate the model before lowering it.")
    if isinstance(x, Weight):
        return site.constant(x.name, lambda label: constants.encoded(label, x.value, encoding))
    if x.quantization is None:
        x.quantization = constants.per_tensor(encoding)
        return x
    return site.add("Convert", [x], constants.per_tensor(encoding))


def quantized(weight: Weight) -> QuantizedWeight:
    if not isinstance(weight.value, QuantizedWeight):
        raise Refusal(f"{weight.name} is not quantized, and the HTP takes integer weights only.")
    return weight.value


def linear(site: Site, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    """A 1x1 convolution over [1, 1, N, channels], which is the form that the HTP's matrix unit takes."""
    matrix, graph = quantized(weight), site.graph
    inputs = [
        graph.add("Reshape", f"{site.name}.in", [x], (1, *x.shape), x.quantization),
        site.constant(weight.name, lambda label: constants.filters(label, matrix)),
    ]
    if bias is not None:
        inputs.append(site.constant(bias.name, lambda label: constants.bias(label, bias.value, *inputs[:2])))
    unit = np.ones(2, np.uint32)
    params: dict[str, Any] = {"stride": unit, "dilation": unit, "pad_amount": np.zeros((2, 2), np.uint32)}
    result = graph.add("Conv2d", f"{site.name}.conv", inputs, (1, *site.shape), **params)
    return site.add("Reshape", [result])


def embedding(site: Site, table: Tensor | Weight, indices: Tensor) -> Tensor:
    def rows(name: str, source: Tensor) -> Tensor:
        shape = (*indices.shape, *source.shape[1:])
        return site.graph.add("Gather", name, [source, indices], shape, source.quantization, axis=np.int32(0))

    if isinstance(table, Tensor):
        return rows(site.name, table)
    # A gathered tensor has one scale, so codes and row scales are looked up apart and multiplied.
    matrix = quantized(table)
    codes = rows(f"{site.name}.codes", site.constant(table.name, lambda label: constants.row_codes(label, matrix)))
    scales = site.constant(f"{table.name}_scale", lambda label: constants.row_scales(label, matrix))
    wide = constants.per_tensor(Encoding(1 / 256, 32768, 16))
    widened = site.graph.add("Convert", f"{site.name}.wide", [codes], codes.shape, wide)
    # Looked up as [V, 1], QNN 2.53 gives every 32 tokens the scales of the first 32. So this table is flat.
    flat = rows(f"{site.name}.scales", scales)
    column = site.graph.add("Reshape", f"{site.name}.column", [flat], (*flat.shape, 1), scales.quantization)
    return site.add("ElementWiseMultiply", [widened, column])


def select(site: Site, x: Tensor | Weight, dim: int, indices: Weight) -> Tensor | Weight:
    if isinstance(x, Weight):
        return Weight(f"{x.name}_columns", constants.columns(quantized(x), indices.value))
    listed = site.constant(indices.name, lambda label: constants.integers(label, indices.value))
    return site.add("Gather", [x, listed], x.quantization, axis=np.int32(dim))


def rms_norm(site: Site, x: Tensor, _: Sequence[int], gain: Tensor, eps: float) -> Tensor:
    axes = np.array([len(x.shape) - 1], np.uint32)
    return site.add("RmsNorm", [x, gain], epsilon=np.float32(eps), axes=axes)


def softmax(site: Site, x: Tensor, dim: int) -> Tensor:
    return site.add("Softmax", [x], axis=np.uint32(dim % len(x.shape)))


def arithmetic(kind: str) -> Callable[..., Tensor]:
    return lambda site, *inputs: site.add(kind, list(inputs))


def gelu(site: Site, x: Tensor, approximate: str) -> Tensor:
    """QNN has the exact function only. The tanh form stays within 0.0005 of it."""
    return site.add("Gelu", [x])


def reshape(site: Site, x: Tensor, *_: object) -> Tensor:
    return x if x.shape == site.shape else site.add("Reshape", [x], x.quantization)


def transpose(site: Site, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):  # no bytes move, as when decoding one token
        return reshape(site, x)
    return site.add("Transpose", [x], x.quantization, perm=np.array(order, np.uint32))


def narrow(site: Site, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None) -> Tensor:
    ranges = np.array([[0, size, 1] for size in x.shape], np.int32)
    ranges[dim] = slice(start, end).indices(x.shape[dim])
    return site.add("StridedSlice", [x], x.quantization, ranges=ranges)


def concatenate(site: Site, parts: list[Tensor], dim: int = 0) -> Tensor:
    return site.add("Concat", list(parts), parts[0].quantization, axis=np.uint32(dim % len(site.shape)))


VISITORS: dict[Any, Callable[..., Tensor | Weight]] = {
    torch.ops.halfbyte.tap.default: tap,
    aten.linear.default: linear,
    aten.embedding.default: embedding,
    aten.index_select.default: select,
    aten.rms_norm.default: rms_norm,
    aten.softmax.int: softmax,
    aten.add.Tensor: arithmetic("ElementWiseAdd"),
    aten.mul.Tensor: arithmetic("ElementWiseMultiply"),
    aten.sigmoid.default: arithmetic("Sigmoid"),
    aten.gelu.default: gelu,
    aten.matmul.default: arithmetic("MatMul"),
    aten.reshape.default: reshape,
    aten.unsqueeze.default: reshape,
    aten.transpose.int: transpose,
    aten.slice.Tensor: narrow,
    aten.cat.default: concatenate,
}
