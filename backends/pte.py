"""Writes a `.pte` around compiled delegates. Every use of ExecuTorch's program schema is in this file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION

from backends.runners import Constant

TYPES = {"uint8": "BYTE", "int8": "CHAR", "uint16": "UINT16", "int32": "INT", "int64": "LONG"}
TYPES |= {"float16": "HALF", "float32": "FLOAT", "bool": "BOOL"}
SCALARS = {bool: schema.Bool, int: schema.Int, float: schema.Double}
ALIGNMENT = 64  # of each tensor in planned memory; XNNPACK also reads up to 16 bytes past the end of one


def layout(shape: Sequence[int], dynamic: bool) -> dict[str, Any]:
    order = list(range(len(shape)))
    return {"sizes": list(shape), "dim_order": order, "shape_dynamism": schema.TensorShapeDynamism(int(dynamic))}


class Method:
    """One method. Its values are known by the indices that these calls return."""

    def __init__(self, name: str, file: File) -> None:
        self.name, self.file = name, file
        self.values: list[Any] = []
        self.steps: list[Any] = []
        self.operators: list[Any] = []
        self.delegates: list[Any] = []
        self.memory = 0

    def value(self, value: Any) -> int:
        self.values.append(schema.EValue(value))
        return len(self.values) - 1

    def scalar(self, value: bool | int | float | None) -> int:
        return self.value(schema.Null() if value is None else SCALARS[type(value)](value))

    def numbers(self, scalars: list[int]) -> int:
        return self.value(schema.IntList(scalars))

    def tensor(self, dtype: str, shape: Sequence[int], planned: bool = True, dynamic: bool = False) -> int:
        """The caller binds its own buffer to one that is not planned. A dynamic one is at most `shape`."""
        place = None
        if planned:
            place = schema.AllocationDetails(1, self.memory & 0xFFFFFFFF, self.memory >> 32)
            self.memory += (math.prod(shape) * np.dtype(dtype).itemsize // ALIGNMENT + 2) * ALIGNMENT
        return self.describe(dtype, shape, 0, place, dynamic)

    def constant(self, data: np.ndarray) -> int:
        index = self.file.buffers.setdefault(data.tobytes(), len(self.file.buffers))
        return self.describe(data.dtype.name, data.shape, index, None, False)

    def view(self, tensor: int, shape: Sequence[int]) -> int:
        """A dynamic tensor in the memory of a planned one."""
        return self.value(replace(self.values[tensor].val, **layout(shape, dynamic=True), extra_tensor_info=None))

    def name_tensor(self, tensor: int, name: str) -> None:
        """Lets the host reach it."""
        self.values[tensor].val.extra_tensor_info = schema.ExtraTensorInfo(fully_qualified_name=name)

    def describe(self, dtype: str, shape: Sequence[int], buffer: int, place: Any, dynamic: bool) -> int:
        memory = {"storage_offset": 0, "data_buffer_idx": buffer, "allocation_info": place}
        kind = schema.ScalarType[TYPES[dtype]]
        return self.value(schema.Tensor(kind, requires_grad=False, layout=0, **memory, **layout(shape, dynamic)))

    def delegate(self, backend: str, blob: bytes, arguments: list[int], **specs: bytes) -> None:
        """Methods that call the same blob share it."""
        index = self.file.blobs.setdefault(blob, len(self.file.blobs))
        data = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, index)
        self.delegates.append(schema.BackendDelegate(backend, data, [CompileSpec(*spec) for spec in specs.items()]))
        self.steps.append(schema.DelegateCall(len(self.delegates) - 1, arguments))

    def kernel(self, name: str, arguments: list[int], out_variant: bool = True) -> int:
        """Call "namespace::op.overload". The last argument receives the result, and is returned."""
        op, _, overload = name.partition(".")
        if (operator := schema.Operator(op, overload)) not in self.operators:
            self.operators.append(operator)
        returned = [arguments[-1]] if out_variant else []
        self.steps.append(schema.KernelCall(self.operators.index(operator), arguments + returned))
        return arguments[-1]

    def primitive(self, name: str, left: int, right: int, result: bool | int = 0) -> int:
        """One of the runtime's operations on two scalars. `result` shows the type of the answer."""
        return self.kernel(f"executorch_prim::{name}.Scalar", [left, right, self.scalar(result)], False)

    def length(self, tensor: int) -> int:
        """Along its second axis."""
        return self.kernel("aten::sym_size.int", [tensor, self.scalar(1), self.scalar(0)], False)

    def sliced(self, source: int, start: int, end: int, result: int, axis: int = 1) -> int:
        """As in Python, an `end` past the last index stands for the last."""
        return self.kernel(
            "aten::slice_copy.Tensor_out", [source, self.scalar(axis), start, end, self.scalar(1), result]
        )

    def converted(self, source: int, result: int) -> int:
        """To the result's type."""
        return self.kernel("aten::_to_copy.out", [source, self.scalar(False), self.scalar(None), result])

    def resized(self, tensor: int, sizes: list[int]) -> int:
        """Gives a dynamic tensor another shape, and leaves its bytes as they are."""
        return self.kernel("aten::empty.out", [self.numbers(sizes), self.scalar(None), tensor])

    def move(self, source: int, target: int) -> None:
        self.steps.append(schema.MoveCall(source, target))

    @contextmanager
    def when(self, condition: int) -> Iterator[None]:
        """The steps inside run only if the condition holds."""
        self.steps.append(jump := schema.JumpFalseCall(condition, 0))
        yield
        jump.destination_instruction = len(self.steps)

    @contextmanager
    def counting(self, end: int) -> Iterator[int]:
        """The steps inside run for each number from 1 to `end`, which they are given."""
        self.move(self.scalar(0), index := self.scalar(0))
        top = len(self.steps)
        with self.when(self.primitive("lt", index, end, False)):
            following = self.primitive("add", index, self.scalar(1))
            yield following
            self.move(following, index)
            self.steps.append(schema.JumpFalseCall(self.scalar(False), top))

    def finish(self, inputs: list[int], outputs: list[int]) -> None:
        chain = schema.Chain(inputs, outputs, [schema.Instruction(step) for step in self.steps], None)
        arenas, trees = [0, self.memory] if self.memory else [0], schema.ContainerMetadata("", "")
        parts = self.values, inputs, outputs, [chain], self.operators, self.delegates, arenas
        self.file.plans.append(schema.ExecutionPlan(self.name, trees, *parts))


class File:
    def __init__(self) -> None:
        self.plans: list[Any] = []
        self.blobs: dict[bytes, int] = {}
        self.buffers = {b"": 0}  # constant 0 means "none"
        self.named = NamedDataStore()

    def name_data(self, name: str, data: bytes) -> None:
        """A delegate finds it by this name."""
        self.named.add_named_data(name, data, ALIGNMENT)

    def write(self, path: Path, constants: Mapping[str, Constant], alignment: int = 128) -> None:
        """Each constant becomes a method that returns it."""
        for name, value in constants.items():
            method = Method(name, self)
            items = value if isinstance(value, list) else [value]
            method.finish([], [method.constant(x) if isinstance(x, np.ndarray) else method.scalar(x) for x in items])
        data, none = [schema.BackendDelegateInlineData(blob) for blob in self.blobs], schema.SubsegmentOffsets(0, [])
        buffers = [schema.Buffer(buffer) for buffer in self.buffers]
        program = schema.Program(EXECUTORCH_SCHEMA_VERSION, self.plans, buffers, data, [], none)
        contents = PTEFile(program, named_data=self.named.get_named_data_store_output())
        pte = serialize_pte_binary(contents, extract_delegate_segments=True, segment_alignment=alignment)
        with path.open("wb") as file:
            pte.write_to_file(file)
