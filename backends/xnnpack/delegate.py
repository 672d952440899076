"""Serializes one graph for the XNNPACK delegate. Every use of ExecuTorch's XNNPACK schema is in this file."""

from typing import Any

import numpy as np
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import serialize_xnnpack_binary

from backends.ir.graph import Graph, Op, Tensor
from backends.xnnpack.visitors import DYNAMIC

INPUT, OUTPUT, KEEP_DIMS = 1, 2, 0x40  # XNNPACK's flags
NONE = 2**32 - 1
ALIGNMENT = 16


def with_tokens(shape: tuple[int, ...], count: int) -> list[int]:
    return [shape[0], count, *shape[2:]]


class Delegate:
    """Its arguments are the graph's inputs, then `loose`, then its outputs."""

    def __init__(self, graph: Graph) -> None:
        # The runtime frees a delegate's bytes once it has packed the matrices, so other constants are passed in.
        read = dict.fromkeys(tensor for op in graph.ops if op.kind != "FullyConnected" for tensor in op.inputs)
        self.loose = {tensor: tensor.data for tensor in read if tensor.data is not None}
        self.ports = dict.fromkeys([*graph.inputs, *self.loose], INPUT) | dict.fromkeys(graph.outputs, OUTPUT)
        self.data, self.offsets = bytearray(), [schema.ConstantDataOffset(0, 0)]
        self.ids: dict[Tensor, int] = {}
        self.values: list[Any] = []
        ports = [self.id(port) for port in self.ports]
        nodes = [schema.XNode(self.node(op), 0) for op in graph.ops]
        ends = ports[: -len(graph.outputs)], ports[-len(graph.outputs) :]
        whole = schema.XNNGraph("0", nodes, self.values, len(ports), *ends, self.offsets)
        self.blob: bytes = serialize_xnnpack_binary(whole, self.data + bytes(ALIGNMENT))
        del self.data

    def store(self, array: np.ndarray) -> int:
        self.offsets.append(schema.ConstantDataOffset(len(self.data), array.nbytes, None))  # no key: it is inline
        self.data += array.tobytes() + bytes(-array.nbytes % ALIGNMENT)
        return len(self.offsets) - 1

    def encoding(self, tensor: Tensor) -> tuple[str, Any]:
        if (q := tensor.quantization) is None:
            return "fp32", None
        if q is DYNAMIC:
            return "qdint8", schema.PerTokenDynamicQuant(1)
        if (groups := q.scales.shape[1]) == 1:
            return f"qcint{q.bits}", schema.PerChannelQuant([], 0, self.store(q.scales), q.scales.size)
        bfloats = self.store((q.scales.view(np.uint32) >> 16).astype(np.uint16))
        return "qbint4", schema.PerChannelGroupQuant([], 0, tensor.shape[1] // groups, None, bfloats, q.scales.size)

    def id(self, tensor: Tensor) -> int:
        if tensor not in self.ids:
            number = self.ids[tensor] = len(self.ids)
            (kind, encoding), flag = self.encoding(tensor), self.ports.get(tensor, 0)
            # Declared with two tokens, so that XNNPACK's optimizer does not take that axis for one to drop.
            dims = with_tokens(tensor.shape, 2) if tensor.data is None else tensor.shape
            data = 0 if tensor.data is None or flag else self.store(tensor.data)
            dtype = schema.XNNDatatype[f"xnn_datatype_{kind}"]
            value = schema.XNNTensorValue(dtype, len(dims), list(dims), data, number if flag else NONE, flag, number)
            self.values.append(schema.XValue(schema.XNNQuantizedTensorValue(value, encoding) if encoding else value))
        return self.ids[tensor]

    def node(self, op: Op) -> Any:
        inputs, output, shape = [self.id(tensor) for tensor in op.inputs], self.id(op.output), op.output.shape
        rank, sizes = len(shape), with_tokens(shape, 0)  # 0: as many as the input has
        match op.kind:
            case "FullyConnected":
                return schema.XNNFullyConnected(*[*inputs, NONE][:3], output, 0)
            case "Concatenate":
                kind = getattr(schema, f"XNNConcatenate{len(inputs)}")
                return kind(rank - 1, *[*inputs, NONE, NONE][:4], output, 0, NONE)
            case "StaticReshape":
                return schema.XNNStaticReshape(rank, sizes, *inputs, output, 0)
            case "StaticSlice":
                return schema.XNNStaticSlice(
                    rank, [0] * (rank - 1) + [int(op.params["start"])], sizes, *inputs, output, 0
                )
        return getattr(schema, f"XNN{op.kind}")(*inputs, output, KEEP_DIMS if op.kind == "GlobalAvgPooling2d" else 0)
