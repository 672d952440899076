"""Hands graphs to the HTP compiler and wraps the result in a `.pte`. Runs inside a `QnnProcess`.

Every private ExecuTorch name that the QNN backend uses is in this file.
"""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch  # noqa: F401 - the adaptor links against its libraries
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as qnn
from executorch.backends.qualcomm.serialization import qc_schema
from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer

from backends import pte
from backends.ir.graph import Graph, Op, Tensor
from backends.qnn.contract import LOOKED_UP
from backends.qnn.cycles import reading_estimates
from backends.qnn.host.system import open_context
from backends.qnn.methods import Methods
from backends.qnn.socs import find_soc
from runtime.qnn.sdk import HTP_LIBRARY
from runtime.system.errors import HalfbyteError

LogLevel = qc_schema.QnnExecuTorchLogLevel


def data_type(name: str) -> Any:
    return getattr(qnn.Qnn_DataType_t, f"QNN_DATATYPE_{name}")


def plain_type(dtype: np.dtype) -> Any:
    kind = {"u": "UINT", "i": "INT", "f": "FLOAT", "b": "BOOL"}[dtype.kind]
    return data_type(f"{kind}_{dtype.itemsize * 8}")


def encoding(tensor: Tensor) -> tuple[Any, str, dict[str, Any]]:
    """QNN's data type, the name of its encoding, and that encoding's fields."""
    if (q := tensor.quantization) is None:
        return plain_type(np.dtype(tensor.dtype)), "UNDEFINED", {}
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


def laid_out(tensor: Tensor) -> np.ndarray:
    """A constant's bytes as QNN reads them. They replace the tensor's own, which keeps them alive."""
    assert tensor.data is not None
    tensor.data = np.require(tensor.data, requirements=("C", "W"))
    if (q := tensor.quantization) and q.bits == 4 and q.multiples is None:
        tensor.data &= 0x0F  # QNN reads the low half of each byte, and packs them itself
    return tensor.data


class Wrappers:
    """One graph, as the adaptor's objects."""

    def __init__(self, graph: Graph) -> None:
        # The runtime sorts inputs by the number in their names, and knows outputs by their prefix.
        self.ports = {tensor: ("APP_WRITE", f"input_{index}_") for index, tensor in enumerate(graph.inputs)}
        self.ports |= dict.fromkeys(graph.outputs, ("APP_READ", "output_"))
        for number, (state, updated) in enumerate(graph.buffers.items()):  # it gives each such pair one buffer
            self.ports[state] = "APP_WRITE", f"input_{len(graph.inputs) + number}_mutbuf_{number}_"
            self.ports[updated] = "APP_READ", f"output_mutbuf_{number}_"
        self.tensors: dict[Tensor, Any] = {}
        self.ops = [self.op(op) for op in graph.ops]

    def tensor(self, tensor: Tensor) -> Any:
        if tensor not in self.tensors:
            kind, prefix = self.ports.get(tensor, ("NATIVE" if tensor.data is None else "STATIC", ""))
            dtype, scheme, fields = encoding(tensor)
            self.tensors[tensor] = qnn.TensorWrapper(
                prefix + tensor.name,
                getattr(qnn.Qnn_TensorType_t, f"QNN_TENSOR_TYPE_{kind}"),
                dtype,
                getattr(qnn.Qnn_QuantizationEncoding_t, f"QNN_QUANTIZATION_ENCODING_{scheme}"),
                fields,
                len(tensor.shape),
                list(tensor.shape),
                [],
                np.array([]) if tensor.data is None else laid_out(tensor),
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


def options(soc: str, shared: bool, spill_fill: int = 0, **reporting: Any) -> bytes:
    """Given the size of a `spill_fill` buffer, the phone's runtime allocates one for all contexts, not one for each."""
    htp = qc_schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=qc_schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst,
        use_weight_sharing=shared,
        use_multi_contexts=spill_fill > 0,
        max_sf_buf_size=spill_fill,
    )
    backend = qc_schema.QnnExecuTorchBackendOptions(qc_schema.QnnExecuTorchBackendType.kHtpBackend, htp)
    chip = qc_schema._soc_info_table[qc_schema.QcomChipset[soc]]
    # With shared_buffer, the runtime registers a caller's RPC memory with the HTP. It still copies any other buffer.
    return option_to_flatbuffer(qc_schema.QnnExecuTorchOptions(chip, backend, shared_buffer=True, **reporting))


def compile_context(path: Path, graphs: dict[str, Graph], soc: str, shared: bool) -> tuple[str, dict[str, int]]:
    """The SHA-256 of the context as the compiler gave it, and each graph's cycles, if the compiler estimates them."""
    reporting = {"log_level": LogLevel.kLogLevelInfo}  # this level prints the DDR summary
    if find_soc(soc).has_cycle_estimate:
        reporting["profile_level"] = qc_schema.QnnExecuTorchProfileLevel.kProfileBasic
    with reading_estimates() as estimates:
        manager = qnn.QnnManager(options(soc, shared, **reporting))
        if manager.InitBackend().value or manager.InitContext(list(graphs)).value:
            raise HalfbyteError(f"QNN could not start its HTP backend for {soc}.")
        wrapped = [Wrappers(graph).ops for graph in graphs.values()]
        context = manager.Compile(list(graphs), wrapped)
    if not len(context):
        for graph in graphs.values():
            for op, wrapper in zip(graph.ops, Wrappers(graph).ops, strict=True):
                if not manager.IsNodeSupportedByBackend([wrapper]):
                    raise HalfbyteError(f"QNN rejects the op {op.name} ({op.kind}) on {soc}.")
        raise HalfbyteError(f"The HTP compiler accepted each op, but could not compile the graph for {soc}.")
    path.write_bytes(context)
    manager.Destroy()
    cycles = {name: count for name, count in zip(graphs, estimates, strict=True) if count}
    return hashlib.sha256(context).hexdigest(), cycles


def write_pte(path: Path, program: Methods, calls: dict[str, list[tuple[Graph, Path]]], soc: str, shared: bool) -> None:
    """`calls` has, for each method, each shard's ports and the file of its context."""
    file, read, spill_fill = pte.File(), cache(Path.read_bytes), 0
    if len(program.shards) > 1:
        contexts = {context for shards in calls.values() for _, context in shards}
        spill_fill = max(open_context(read(context)).spill_fill for context in contexts)
    spec = options(soc, shared, spill_fill, log_level=LogLevel.kLogLevelError)
    for name, graph in program.graphs.items():
        method = pte.Method(name, file)
        ports = {port: method.tensor(port.dtype, port.shape, program.planned) for port in graph.inputs + graph.outputs}
        for part, context in calls[name]:
            arguments = part.inputs + part.outputs
            ports |= {port: method.tensor(port.dtype, port.shape) for port in arguments if port not in ports}
            for rows in (port for port in part.inputs if port.name == LOOKED_UP):
                assert program.table
                tokens = method.converted(ports[graph.inputs[0]], method.tensor("int64", graph.inputs[0].shape))
                program.table.look_up(method, tokens, ports[rows])
            method.delegate("QnnBackend", read(context), [ports[port] for port in arguments], qnn_compile_spec=spec)
        method.finish([ports[port] for port in graph.inputs], [ports[port] for port in graph.outputs])
    file.write(path, program.constants, qnn.GetQNNCtxBinAlignment())


def sdk_version() -> str:
    """Such as "2.53.0"."""
    return ".".join(qnn.GetQnnSdkBuildId(HTP_LIBRARY).lstrip("v").split(".")[:3])
