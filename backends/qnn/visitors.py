"""Node visitors: each builds the QNN ops for one kind of node in an exported graph.

Arithmetic leaves its result without an encoding, and the tap that follows gives it one. Ops that
only move data keep the encoding of their input. So every scale in the file is one that eager used.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from backends.ir.builder import Site, Weight, quantized
from backends.ir.graph import Graph, Quantization, Tensor
from backends.qnn import constants
from runtime.quantized.bands import by_width
from runtime.quantized.taps import Encoding
from runtime.quantized.weights import QuantizedWeight
from runtime.system.errors import Refusal

aten = torch.ops.aten
TILE = 32  # channels, or tokens, that the HTP takes at a time
NARROWEST_HEAD = 64  # in channels; see `multiply`
PAD_WITH_CONSTANT = np.uint32(0)  # a scheme of QNN's Pad


def encoding_of(site: Site, name: str) -> Encoding:
    encoding = site.root.get_submodule(name).encoding
    if not isinstance(encoding, Encoding):
        raise Refusal(f"{site.prefix}{name} has no activation range. Calibrate the model before lowering it.")
    return encoding


def tap(site: Site, x: Tensor | Weight, name: str) -> Tensor:
    encoding = encoding_of(site, name)
    if isinstance(x, Weight):
        return site.constant(x.name, lambda label: constants.encoded(label, x.value, encoding))
    if x.quantization is None:
        x.quantization = constants.per_tensor(encoding)
    site.graph.taps[site.prefix + name] = result = converted(site, site.name, x, constants.per_tensor(encoding))
    return result


def converted(site: Site, name: str, x: Tensor, wanted: Quantization) -> Tensor:
    return x if x.quantization == wanted else site.graph.add("Convert", name, [x], x.shape, wanted)


def indices_of(site: Site, x: Tensor | Weight) -> Tensor:
    return x if isinstance(x, Tensor) else site.constant(x.name, lambda label: constants.integers(label, x.value))


def leading(shape: Sequence[int]) -> np.ndarray:
    """The ranges of a StridedSlice that keeps this many entries from the start of each axis."""
    return np.array([[0, size, 1] for size in shape], np.int32)


def sliced(graph: Graph, name: str, x: Tensor, axis: int, start: int, end: int) -> Tensor:
    if end - start == x.shape[axis]:
        return x
    ranges, shape = leading(x.shape), list(x.shape)
    ranges[axis], shape[axis] = (start, end, 1), end - start
    return graph.add("StridedSlice", name, [x], shape, x.encoding, ranges=ranges)


def padded(graph: Graph, name: str, x: Tensor, axis: int, count: int) -> Tensor:
    """`x` with `count` more entries at the end of an axis."""
    amounts, shape = np.zeros((len(x.shape), 2), np.uint32), list(x.shape)
    amounts[axis, 1] = count
    shape[axis] += count
    return graph.add("Pad", name, [x], shape, x.quantization, scheme=PAD_WITH_CONSTANT, pad_amount=amounts)


def in_whole_tiles(site: Site, x: Tensor, weight: QuantizedWeight) -> tuple[Tensor, QuantizedWeight]:
    """QNN 2.53 compiles LPBQ blocks that end in half a tile, and computes them wrongly. They get a block of zeros."""
    *tokens, width = x.shape
    missing = -width % TILE
    if not weight.grid.lpbq or not missing:
        return x, weight
    ranges = leading((*tokens, missing))
    filler = site.graph.add(
        "StridedSlice", f"{site.name}.filler", [x], (*tokens, missing), x.quantization, ranges=ranges
    )
    shape, axis = (*tokens, width + missing), np.uint32(len(tokens))
    wider = site.graph.add("Concat", f"{site.name}.wider", [x, filler], shape, x.quantization, axis=axis)
    scales = torch.cat([weight.scales, weight.scales[:, -1:]], 1)
    return wider, QuantizedWeight(weight.grid, F.pad(weight.codes, (0, missing)), scales)


def linear(site: Site, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    """A 1x1 convolution over [1, 1, N, channels], which is the form that the HTP's matrix unit takes."""
    graph, unit = site.graph, np.ones(2, np.uint32)
    params: dict[str, Any] = {"stride": unit, "dilation": unit, "pad_amount": np.zeros((2, 2), np.uint32)}
    x, whole = in_whole_tiles(site, x, quantized(weight))
    image = graph.add("Reshape", f"{site.name}.in", [x], (1, *x.shape), x.quantization)

    def convolve(matrix: QuantizedWeight, part: str = "") -> Tensor:
        inputs = [image, site.constant(weight.name + part, lambda label: constants.filters(label, matrix))]
        if bias is not None:
            inputs.append(site.constant(bias.name, lambda label: constants.bias(label, bias.value, *inputs[:2])))
        return graph.add("Conv2d", f"{site.name}.conv{part}", inputs, (*image.shape[:3], len(matrix.codes)), **params)

    parts = [whole] if bias else by_width(whole)
    if len(parts) == 1:
        return site.add("Reshape", [convolve(parts[0])])
    results = [convolve(matrix, f".{index}") for index, matrix in enumerate(parts)]
    return site.add("Reshape", [graph.add("Concat", f"{site.name}.all", results, (1, *site.shape), axis=np.uint32(3))])


def embedding(site: Site, table: Tensor | Weight, indices: Tensor) -> Tensor:
    def rows(name: str, source: Tensor) -> Tensor:
        shape = (*indices.shape, *source.shape[1:])
        return site.graph.add("Gather", name, [source, indices], shape, source.quantization, axis=np.int32(0))

    if isinstance(table, Tensor):
        return rows(site.name, table)
    # A gathered tensor has one scale, so codes and row scales are looked up apart and multiplied.
    matrix = quantized(table)
    codes = rows(f"{site.name}.codes", site.constant(table.name, lambda label: constants.row_codes(label, matrix)))
    output = encoding_of(site, table.name.removeprefix(site.prefix).removesuffix("weight") + "out")
    scales = site.constant(f"{table.name}_scale", lambda label: constants.row_scales(label, matrix, output))
    wide = constants.per_tensor(Encoding(1 / 256, 32768, 16))
    widened = site.graph.add("Convert", f"{site.name}.wide", [codes], codes.shape, wide)
    # Looked up as [V, 1], QNN 2.53 gives every 32 tokens the scales of the first 32. So this table is flat.
    flat = rows(f"{site.name}.scales", scales)
    column = site.graph.add("Reshape", f"{site.name}.column", [flat], (*flat.shape, 1), scales.quantization)
    return multiply(site, widened, column)


def select(site: Site, x: Tensor | Weight, dim: int, indices: Tensor | Weight) -> Tensor | Weight:
    if isinstance(x, Weight):
        assert isinstance(indices, Weight)
        return Weight(f"{x.name}_columns", quantized(x).columns(indices.value))
    return site.add("Gather", [x, indices_of(site, indices)], x.encoding, axis=np.int32(dim))


def rms_norm(site: Site, x: Tensor, _: Sequence[int], gain: Tensor, eps: float) -> Tensor:
    axes = np.array([len(x.shape) - 1], np.uint32)
    return site.add("RmsNorm", [x, gain], epsilon=np.float32(eps), axes=axes)


def softmax(site: Site, x: Tensor, dim: int) -> Tensor:
    return site.add("Softmax", [x], axis=np.uint32(dim % len(x.shape)))


def greatest(site: Site, x: Tensor, dims: Sequence[int], keep: bool = False) -> Tensor:
    axes = np.array([dim % len(x.shape) for dim in dims], np.uint32)
    return site.add("ReduceMax", [x], x.quantization, axes=axes, keep_dims=np.bool_(keep))


def arithmetic(kind: str) -> Callable[..., Tensor]:
    return lambda site, *inputs: site.add(kind, list(inputs))


def add(site: Site, *terms: Tensor) -> Tensor:
    """A head's key offsets are repeated for each token, which is quicker than to broadcast them."""
    if site.head is not None:
        terms = tuple(spread(site, x, (1,) * (len(site.shape) - len(x.shape)) + x.shape, site.shape) for x in terms)
    return site.add("ElementWiseAdd", list(terms))


def multiply(site: Site, *factors: Tensor) -> Tensor:
    """On narrow heads, QNN 2.53 may give a call's later tokens the rotary rows of its first. They get more channels."""
    has_heads = len(site.shape) == 4
    tokens, channels = site.shape[-2:]
    if tokens > 1:  # a factor for each token is slow to broadcast, and several layers can read one tiled copy
        factors = tuple(spread(site, x, x.shape, (*x.shape[:-1], channels)) for x in factors)
    if not has_heads or tokens == 1 or channels >= NARROWEST_HEAD:
        return site.add("ElementWiseMultiply", list(factors))
    missing = NARROWEST_HEAD - channels
    wider = [padded(site.graph, f"{site.name}.wider.{index}", x, -1, missing) for index, x in enumerate(factors)]
    product = site.graph.add("ElementWiseMultiply", f"{site.name}.all", wider, (*site.shape[:-1], NARROWEST_HEAD))
    return site.add("StridedSlice", [product], ranges=leading(site.shape))


def magnitude(site: Site, x: Tensor) -> Tensor:
    """A leaky ReLU whose slope is -1. For more than one token, QNN's own Abs takes as long as a whole layer."""
    grid = Encoding.covering(-1.0, 0.0, 16)
    slope = site.constant("minus_one", lambda label: constants.encoded(label, torch.tensor([-1.0]), grid))
    return site.add("Prelu", [x, slope])


def gelu(site: Site, x: Tensor, approximate: str) -> Tensor:
    """QNN has the exact function only. The tanh form stays within 0.0005 of it."""
    return site.add("Gelu", [x])


def reshape(site: Site, x: Tensor, *_: object) -> Tensor:
    return x if x.shape == site.shape else site.add("Reshape", [x], x.encoding)


def transpose(site: Site, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):  # no bytes move, as when decoding one token
        return reshape(site, x)
    return site.add("Transpose", [x], x.encoding, perm=np.array(order, np.uint32))


def narrow(site: Site, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None) -> Tensor:
    return sliced(site.graph, site.name, x, dim, *slice(start, end).indices(x.shape[dim])[:2])


def concatenate(site: Site, parts: list[Tensor], dim: int = 0) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return site.add("Concat", list(parts), parts[0].encoding, axis=np.uint32(dim % len(site.shape)))


def cast(site: Site, x: Tensor, dtype: torch.dtype, *_: object) -> Tensor:
    return site.add("Cast", [x], str(dtype).removeprefix("torch."))


def at_most(site: Site, *sides: Tensor | Weight) -> Tensor:
    return site.add("ElementWiseLessEqual", [indices_of(site, side) for side in sides], "bool")


def where(site: Site, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return site.add("ElementWiseSelect", [condition, chosen, other], chosen.quantization)


def spread(site: Site, x: Tensor, aligned: Sequence[int], shape: Sequence[int]) -> Tensor:
    """`x`, read as `aligned`, and repeated along that shape's unit axes. Layers that ask for the same share it."""
    for kind, target in (("Reshape", tuple(aligned)), ("Tile", tuple(shape))):
        if x.shape != target:
            params = {"multiples": (np.array(target) // x.shape).astype(np.uint32)} if kind == "Tile" else {}
            name = f"{x.name}.{'x'.join(map(str, target))}"
            x = site.graph.find(name) or site.graph.add(kind, name, [x], target, x.encoding, **params)
    return x


def index_put(
    site: Site, x: Tensor | Weight, indices: Sequence[Tensor | Weight | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """One ScatterElements. Positions that arrive at run time must not be negative."""
    indexed = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if accumulate or len(indexed) != 1:
        raise Refusal(f"{site.name}: ScatterElements replaces values along one axis. It cannot add, or index two.")
    axis, index = indexed[0]
    example = site.node.args[1][axis].meta["val"]  # type: ignore[index, union-attr]
    if example.ndim != 1 or example.dtype not in (torch.int32, torch.int64):
        raise Refusal(f"{site.name}: ScatterElements takes a flat list of positions, not a mask or a table.")
    if isinstance(index, Weight):
        index = Weight(f"{site.name}.positions", index.value % site.shape[axis])
    elif index.plain != "int32":
        index = site.graph.add("Cast", f"{site.name}.positions", [index], index.shape, "int32")
    target = Tensor(x.name, site.shape, values.quantization) if isinstance(x, Weight) else x
    assert target.quantization
    shape = [len(example) if at == axis else size for at, size in enumerate(site.shape)]
    places = spread(site, indices_of(site, index), [size if at == axis else 1 for at, size in enumerate(shape)], shape)
    values = converted(site, f"{site.name}.values", values, target.quantization)
    values = spread(site, values, (1,) * (len(shape) - len(values.shape)) + values.shape, shape)
    result = site.add("ScatterElements", [target, places, values], target.quantization, axis=np.uint32(axis))
    if isinstance(x, Weight):  # a buffer of the model, which the delegate keeps from one call to the next
        site.graph.buffers[target] = result
    return result


VISITORS: dict[Any, Callable[..., Tensor | Weight]] = {
    torch.ops.halfbyte.tap.default: tap,
    aten.linear.default: linear,
    aten.embedding.default: embedding,
    aten.index_select.default: select,
    aten.rms_norm.default: rms_norm,
    aten.softmax.int: softmax,
    aten.add.Tensor: add,
    aten.mul.Tensor: multiply,
    aten.div.Tensor: arithmetic("ElementWiseDivide"),
    aten.abs.default: magnitude,
    aten.maximum.default: arithmetic("ElementWiseMaximum"),
    aten.amax.default: greatest,
    aten.sigmoid.default: arithmetic("Sigmoid"),
    aten.tanh.default: arithmetic("Tanh"),
    aten.gelu.default: gelu,
    aten.matmul.default: arithmetic("MatMul"),
    aten.reshape.default: reshape,
    aten.unsqueeze.default: reshape,
    aten.alias.default: reshape,  # how a slice of a whole axis is traced, as when there is one key-value head
    aten.transpose.int: transpose,
    aten.slice.Tensor: narrow,
    aten.cat.default: concatenate,
    aten.to.dtype: cast,
    aten.le.Tensor: at_most,
    aten.where.self: where,
    aten.index_put.default: index_put,
    aten.index_put_.default: index_put,
}
