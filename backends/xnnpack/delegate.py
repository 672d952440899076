"""Serializes one graph for the XNNPACK delegate. Every use of ExecuTorch's XNNPACK schema is in this file."""

import hashlib
from typing import Any

import numpy as np
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import serialize_xnnpack_binary

from backends import pte
from backends.ir.graph import Graph, Op, Tensor
from backends.xnnpack.ops import shape_for
from backends.xnnpack.visitors import DYNAMIC

INPUT, OUTPUT, TRANSPOSE_SECOND, KEEP_DIMS = 1, 2, 1, 0x40  # XNNPACK's flags
NONE, NOT_INLINE = 2**32 - 1, 2**64 - 1
OVERREAD = 16  # bytes that XNNPACK may read past the end of an array
TYPES = {"float32": "fp32", "float16": "fp16"}


class Delegate:
    """Its arguments are the graph's inputs, then `loose`, then its outputs. Its weights go into `file`."""

    def __init__(self, graph: Graph, file: pte.File) -> None:
        # The runtime frees a delegate's weights once it has packed the matrices, so other constants are passed in.
        read = dict.fromkeys(tensor for op in graph.ops if op.kind != "FullyConnected" for tensor in op.inputs)
        self.loose = {tensor: tensor.data for tensor in read if tensor.data is not None}
        self.ports = dict.fromkeys([*graph.inputs, *self.loose], INPUT) | dict.fromkeys(graph.outputs, OUTPUT)
        self.file, self.offsets = file, [schema.ConstantDataOffset(0, 0)]
        self.ids: dict[Tensor, int] = {}
        self.values: list[Any] = []
        ports = [self.id(port) for port in self.ports]
        nodes = [schema.XNode(self.node(op), 0) for op in graph.ops]
        ends = ports[: -len(graph.outputs)], ports[-len(graph.outputs) :]
        whole = schema.XNNGraph("0", nodes, self.values, len(ports), *ends, self.offsets)
        self.blob: bytes = serialize_xnnpack_binary(whole, bytearray())

    def store(self, array: np.ndarray, scales: np.ndarray | None = None) -> int:
        """As named data. A runtime with a weight cache shares what it has packed under one name, among all the methods
        and files of a process. So the name is a hash of all that goes into the packed form."""
        data = array.tobytes() + bytes(OVERREAD)
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(data)
        digest.update(b"" if scales is None else scales.tobytes())
        self.file.name_data(digest.hexdigest(), data)
        self.offsets.append(schema.ConstantDataOffset(NOT_INLINE, array.nbytes, digest.hexdigest()))
        return len(self.offsets) - 1

    def encoding(self, tensor: Tensor) -> tuple[str, Any]:
        if (q := tensor.quantization) is None:
            return TYPES[tensor.dtype], None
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
            dims = shape_for(tensor, 2) if tensor.data is None else tensor.shape
            scales = tensor.quantization.scales if tensor.quantization else None
            data = 0 if tensor.data is None or flag else self.store(tensor.data, scales)
            dtype = schema.XNNDatatype[f"xnn_datatype_{kind}"]
            value = schema.XNNTensorValue(dtype, len(dims), list(dims), data, number if flag else NONE, flag, number)
            self.values.append(schema.XValue(schema.XNNQuantizedTensorValue(value, encoding) if encoding else value))
        return self.ids[tensor]

    def node(self, op: Op) -> Any:
        inputs, output, shape = [self.id(tensor) for tensor in op.inputs], self.id(op.output), op.output.shape
        rank, sizes = len(shape), shape_for(op.output, 0)  # 0: as many as the input has
        match op.kind:
            case "FullyConnected":
                return schema.XNNFullyConnected(*[*inputs, NONE][:3], output, 0)
            case "Concatenate":
                kind = getattr(schema, f"XNNConcatenate{len(inputs)}")
                return kind(rank - 1, *[*inputs, NONE, NONE][:4], output, 0, NONE)
            case "StaticReshape":
                return schema.XNNStaticReshape(rank, sizes, *inputs, output, 0)
            case "StaticSlice":
                return schema.XNNStaticSlice(rank, op.params["starts"].tolist(), sizes, *inputs, output, 0)
            case "StaticTranspose":
                return schema.XNNStaticTranspose(rank, [0, 2, 1, 3][:rank], *inputs, output, 0)
            case "BatchMatrixMultiply":
                return schema.XNNBatchMatrixMultiply(*inputs, output, TRANSPOSE_SECOND if op.params else 0)
        return getattr(schema, f"XNN{op.kind}")(*inputs, output, KEEP_DIMS if op.kind == "GlobalAvgPooling2d" else 0)
