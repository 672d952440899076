"""Hands graphs to the HTP compiler and wraps the result in a `.pte`. Runs inside a `QnnProcess`.

Every private ExecuTorch name that the QNN backend uses is in this file.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch  # noqa: F401 - the adaptor links against its libraries
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as qnn
from executorch.backends.qualcomm.serialization import qc_schema
from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION

from backends.qnn.graph import Graph, Op, Quantization, Tensor
from runtime.errors import HalfbyteError
from runtime.qnn.sdk import HTP_LIBRARY

Constant = bool | int | float
LogLevel = qc_schema.QnnExecuTorchLogLevel


def data_type(name: str) -> Any:
    return getattr(qnn.Qnn_DataType_t, f"QNN_DATATYPE_{name}")


def plain_type(dtype: np.dtype) -> Any:
    kind = {"u": "UINT", "i": "INT", "f": "FLOAT"}[dtype.kind]
    return data_type(f"{kind}_{dtype.itemsize * 8}")


def encoding(q: Quantization | None) -> tuple[Any, str, dict[str, Any]]:
    """QNN's data type, the name of its encoding, and that encoding's fields."""
    if q is None:
        return data_type("INT_32"), "UNDEFINED", {}
    dtype = data_type(f"{'S' if q.signed else 'U'}FIXED_POINT_{max(q.bits, 8)}")
    if q.axis is None:
        return dtype, "SCALE_OFFSET", {"scale": float(q.scales[0]), "offset": -q.zero}
    channels = np.zeros(len(q.scales), [("scale", np.float32), ("offset", np.int32)])
    channels["scale"] = q.scales
    if q.multiples is None:
        fields = {"axis": q.axis, "scale_offset": channels, "bitwidth": q.bits}
        return dtype, "BW_AXIS_SCALE_OFFSET" if q.bits < 8 else "AXIS_SCALE_OFFSET", fields
    storage = qnn.Qnn_BlockwiseExpansionBlockScaleStorageType_t.QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8
    fields = {"axis": q.axis, "block_scale_offset": channels, "block_scales": q.multiples.flatten()}
    fields |= {"num_blocks_per_axis": q.multiples.shape[1], "block_scale_bitwidth": 4, "block_storage_type": storage}
    return dtype, "BLOCKWISE_EXPANSION", fields


class Wrappers:
    """One graph, as the adaptor's objects."""

    def __init__(self, graph: Graph) -> None:
        # The runtime sorts inputs by the number in their names, and knows outputs by their prefix.
        self.ports = {tensor: ("APP_WRITE", f"input_{index}_") for index, tensor in enumerate(graph.inputs)}
        self.ports |= dict.fromkeys(graph.outputs, ("APP_READ", "output_"))
        self.tensors: dict[Tensor, Any] = {}
        self.ops = [self.op(op) for op in graph.ops]

    def tensor(self, tensor: Tensor) -> Any:
        if tensor not in self.tensors:
            kind, prefix = self.ports.get(tensor, ("NATIVE" if tensor.data is None else "STATIC", ""))
            dtype, scheme, fields = encoding(tensor.quantization)
            self.tensors[tensor] = qnn.TensorWrapper(
                prefix + tensor.name,
                getattr(qnn.Qnn_TensorType_t, f"QNN_TENSOR_TYPE_{kind}"),
                dtype,
                getattr(qnn.Qnn_QuantizationEncoding_t, f"QNN_QUANTIZATION_ENCODING_{scheme}"),
                fields,
                len(tensor.shape),
                list(tensor.shape),
                [],
                np.array([]) if tensor.data is None else tensor.data,
                False,  # no copy: the graph outlives the compilation
            )
        return self.tensors[tensor]

    def op(self, op: Op) -> Any:
        wrapper = qnn.PyQnnOpWrapper(op.name, "qti.aisw", op.kind)
        wrapper.AddInputTensors([self.tensor(tensor) for tensor in op.inputs])
        wrapper.AddOutputTensors([self.tensor(op.output)])
        for name, value in op.params.items():
            if isinstance(value, np.ndarray):
                wrapper.AddTensorParam(name, plain_type(value.dtype), value.ndim, list(value.shape), value, True)
            else:
                wrapper.AddScalarParam(name, plain_type(value.dtype), {"data": value})
        return wrapper.GetOpWrapper()


def options(soc: str, shared: bool, log_level: Any) -> bytes:
    htp = qc_schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=qc_schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst, use_weight_sharing=shared
    )
    backend = qc_schema.QnnExecuTorchBackendOptions(qc_schema.QnnExecuTorchBackendType.kHtpBackend, htp)
    chip = qc_schema._soc_info_table[qc_schema.QcomChipset[soc]]
    return option_to_flatbuffer(qc_schema.QnnExecuTorchOptions(chip, backend, log_level=log_level))


def compile_context(graphs: dict[str, Graph], soc: str, shared: bool) -> bytes:
    manager = qnn.QnnManager(options(soc, shared, LogLevel.kLogLevelInfo))  # this level prints the DDR summary
    if manager.InitBackend().value or manager.InitContext(list(graphs)).value:
        raise HalfbyteError(f"QNN could not start its HTP backend for {soc}.")
    wrapped = [Wrappers(graph).ops for graph in graphs.values()]
    context = bytes(manager.Compile(list(graphs), wrapped))
    if not context:
        for graph in graphs.values():
            for op, wrapper in zip(graph.ops, Wrappers(graph).ops, strict=True):
                if not manager.IsNodeSupportedByBackend([wrapper]):
                    raise HalfbyteError(f"QNN rejects the op {op.name} ({op.kind}) on {soc}.")
        raise HalfbyteError(f"The HTP compiler accepted each op, but could not compile the graph for {soc}.")
    manager.Destroy()
    return context


def value(tensor: Tensor) -> Any:
    """A method's input or output. It has no planned memory, because the runner binds its own buffers."""
    bits = tensor.quantization.bits if tensor.quantization else None
    dtype = {None: schema.ScalarType.INT, 8: schema.ScalarType.BYTE, 16: schema.ScalarType.UINT16}[bits]
    order = list(range(len(tensor.shape)))
    static = schema.TensorShapeDynamism.STATIC
    return schema.EValue(schema.Tensor(dtype, 0, list(tensor.shape), order, False, 0, 0, None, static))


def plan(name: str, values: list[Any], inputs: int, call: list[int] | None = None, delegate: Any = None) -> Any:
    ins, outs = list(range(inputs)), list(range(inputs, len(values)))
    steps = [schema.Instruction(schema.DelegateCall(0, call))] if call else []
    chain = schema.Chain(ins, outs, steps, None)
    delegates = [delegate] if delegate else []
    return schema.ExecutionPlan(name, schema.ContainerMetadata("", ""), values, ins, outs, [chain], [], delegates, [0])


def delegate_plan(name: str, graph: Graph, spec: bytes) -> Any:
    ports = {tensor: index for index, tensor in enumerate(graph.inputs + graph.outputs)}
    # QNN lists outputs in the order that ops produce them, which is not the method's order.
    call = [*range(len(graph.inputs)), *(ports[op.output] for op in graph.ops if op.output in ports)]
    context = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    delegate = schema.BackendDelegate("QnnBackend", context, [CompileSpec("qnn_compile_spec", spec)])
    return plan(name, [value(tensor) for tensor in ports], len(graph.inputs), call, delegate)


def write_pte(path: Path, graphs: dict[str, Graph], constants: dict[str, Constant], soc: str, shared: bool) -> None:
    context = compile_context(graphs, soc, shared)
    spec = options(soc, shared, LogLevel.kLogLevelError)
    plans = [delegate_plan(name, graph, spec) for name, graph in graphs.items()]
    kinds = {bool: schema.Bool, int: schema.Int, float: schema.Double}
    plans += [plan(name, [schema.EValue(kinds[type(item)](item))], 0) for name, item in constants.items()]
    data = [schema.BackendDelegateInlineData(context)]
    reserved = [schema.Buffer(b"")]  # constant 0 means "none"
    program = schema.Program(EXECUTORCH_SCHEMA_VERSION, plans, reserved, data, [], schema.SubsegmentOffsets(0, []))
    alignment = qnn.GetQNNCtxBinAlignment()
    with path.open("wb") as file:
        pte = serialize_pte_binary(PTEFile(program), extract_delegate_segments=True, segment_alignment=alignment)
        pte.write_to_file(file)


def sdk_version() -> str:
    """Such as "2.53.0"."""
    return ".".join(qnn.GetQnnSdkBuildId(HTP_LIBRARY).lstrip("v").split(".")[:3])
