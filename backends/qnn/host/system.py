"""Asks QNN's system library what a context binary holds. This module runs inside a `QnnProcess`.

That library reads any context, even one with shared weights, which the emulator cannot load. ExecuTorch's adaptor
does not give the SoC, so the library is called directly. The structures follow its C interface, up to the last field
that is read.
"""

import ctypes
from ctypes import POINTER, Structure, byref, c_char_p, c_float, c_int32, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from runtime.system.errors import HalfbyteError

SYSTEM_LIBRARY = "libQnnSystem.so"
HEADER_BYTES = 256  # ExecuTorch puts these before QNN's binary
INFO_VERSION = 3  # of the description of a binary and of its graphs
SCALE_OFFSET = 0  # the encoding with one scale and one offset, which is the only kind that our ports have


@dataclass(frozen=True)
class Port:
    name: str
    data_type: int  # QNN's number for it
    shape: tuple[int, ...]
    encoding: tuple[float, int] | None  # scale and offset


@dataclass(frozen=True)
class GraphPorts:
    inputs: list[Port]
    outputs: list[Port]


@dataclass(frozen=True)
class ContextInfo:
    compiler: str  # its build
    soc: int  # Qualcomm's number for it
    graphs: dict[str, GraphPorts]
    spill_fill: int  # the most bytes that any of its graphs parks outside the HTP's own memory


class CTensor(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("padding", c_uint32),
        ("id", c_uint32),
        ("name", c_char_p),
        ("kind", c_uint32),
        ("data_format", c_uint32),
        ("data_type", c_uint32),
        ("more_padding", c_uint32),
        ("encoding_definition", c_uint32),
        ("encoding", c_uint32),
        ("scale", c_float),
        ("offset", c_int32),
        ("other_encodings", c_uint64 * 3),
        ("rank", c_uint32),
        ("dimensions", POINTER(c_uint32)),
        ("memory", c_uint64 * 6),
    )

    def port(self) -> Port:
        encoding = (self.scale, self.offset) if self.encoding == SCALE_OFFSET else None
        return Port(self.name.decode(), self.data_type, tuple(self.dimensions[: self.rank]), encoding)


class CGraphBlob(Structure):
    _fields_ = (("version", c_uint32), ("spill_fill", c_uint64))


class CGraph(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("inputs", POINTER(CTensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(CTensor)),
        ("updatable_tensors", c_uint64 * 2),
        ("blob_bytes", c_uint32),
        ("blob", POINTER(CGraphBlob)),
        ("rest", c_uint64),
    )

    def ports(self) -> GraphPorts:
        inputs, outputs = self.inputs[: self.input_count], self.outputs[: self.output_count]
        return GraphPorts([tensor.port() for tensor in inputs], [tensor.port() for tensor in outputs])


class CBinary(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("padding", c_uint32),
        ("backend", c_uint32),
        ("build", c_char_p),
        ("api_versions", c_uint32 * 6),
        ("soc_version", c_char_p),
        ("blob_version", c_uint32 * 3),
        ("blob_bytes", c_uint64),
        ("tensor_count", c_uint32),
        ("tensors", c_void_p),
        ("graph_count", c_uint32),
        ("graphs", POINTER(CGraph)),
        ("hardware", c_void_p),
        ("metadata_bytes", c_uint32),
        ("metadata", c_void_p),
        ("soc", c_uint32),
    )


class CInterface(Structure):
    _fields_ = (
        ("backend", c_uint32),
        ("provider", c_char_p),
        ("api_version", c_uint32 * 3),
        ("create", ctypes.CFUNCTYPE(c_uint64, c_void_p)),
        ("get_binary_info", ctypes.CFUNCTYPE(c_uint64, c_void_p, c_void_p, c_uint64, c_void_p, c_void_p)),
        ("get_metadata", c_void_p),
        ("free", ctypes.CFUNCTYPE(c_uint64, c_void_p)),
    )


@cache
def interface() -> Any:
    providers, count = POINTER(POINTER(CInterface))(), c_uint32()
    ctypes.CDLL(SYSTEM_LIBRARY).QnnSystemInterface_getProviders(byref(providers), byref(count))
    return providers[0].contents


def open_context(context: bytes) -> ContextInfo:
    """`context` is a delegate's data, as a `.pte` holds it."""
    system, handle, found = interface(), c_void_p(), POINTER(CBinary)()
    address = ctypes.cast(c_char_p(context), c_void_p).value
    assert address
    system.create(byref(handle))
    try:
        size = max(len(context) - HEADER_BYTES, 0)
        if system.get_binary_info(handle, address + HEADER_BYTES, size, byref(found), byref(c_uint64())):
            raise HalfbyteError("QNN cannot open one of its contexts.")
        binary = found.contents
        if binary.version != INFO_VERSION or binary.graphs[0].version != INFO_VERSION:
            raise HalfbyteError(f"QNN describes its contexts in a form other than version {INFO_VERSION}.")
        graphs = {graph.name.decode(): graph.ports() for graph in binary.graphs[: binary.graph_count]}
        spills = [graph.blob.contents.spill_fill for graph in binary.graphs[: binary.graph_count] if graph.blob]
        return ContextInfo(binary.build.decode(), binary.soc, graphs, max(spills, default=0))
    finally:
        system.free(handle)
