"""Reads what a `.pte` holds, without loading it. This is the runtime's one use of ExecuTorch's program schema."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runtime.system.errors import HalfbyteError, Refusal

HEADER_BYTES = 64  # enough for ExecuTorch's extended header
IDENTIFIER = b"ET12"  # of the schema; the runtime checks it, and ExecuTorch's Python reader does not
SEGMENT_ALIGNMENT = 256  # what a QNN context needs
SCALAR_TYPES = {"uint8": "BYTE", "uint16": "UINT16"}


@dataclass(frozen=True)
class Contents:
    """A file's program. The delegates' gigabytes follow it as segments, and are read only when asked for."""

    path: Path
    header: Any
    program: Any

    def read(self, start: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def segment(self, index: int) -> bytes:
        place = self.program.segments[index]
        return self.read(self.header.segment_base_offset + place.offset, place.size)

    def is_whole(self) -> bool:
        """Whether the file is its program and its segments, with only zeros between them."""
        end, base = self.header.program_size, self.header.segment_base_offset
        for place in self.program.segments:
            padding = base + place.offset - end
            if padding < 0 or any(self.read(end, padding)):
                return False
            end += padding + place.size
        return end == base + self.header.segment_data_size == self.path.stat().st_size

    def add_input(self, plan: Any, dtype: str, shape: Sequence[int]) -> int:
        """Give a method one more input, in the caller's own memory. Returns its index among the method's values."""
        from executorch.exir import schema

        changes = {"sizes": list(shape), "dim_order": list(range(len(shape))), "allocation_info": None}
        tensor = replace(plan.values[plan.inputs[0]].val, scalar_type=schema.ScalarType[SCALAR_TYPES[dtype]], **changes)
        plan.inputs = [*plan.inputs, len(plan.values)]
        plan.values.append(schema.EValue(tensor))
        return plan.inputs[-1]

    def write(self, path: Path, delegate_data: Mapping[int, bytes]) -> None:
        """Write a program that has no constant tensors, with this data in place of each delegate's segment."""
        from executorch.exir import schema
        from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

        order = list(delegate_data)
        for plan in self.program.execution_plan:
            for delegate in plan.delegates:
                index = order.index(delegate.processed.index)
                delegate.processed = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, index)
        inline = [schema.BackendDelegateInlineData(data) for data in delegate_data.values()]
        program = replace(self.program, backend_delegate_data=inline, segments=[], constant_buffer=[schema.Buffer(b"")])
        pte = serialize_pte_binary(
            PTEFile(program), extract_delegate_segments=True, segment_alignment=SEGMENT_ALIGNMENT
        )
        with path.open("wb") as file:
            pte.write_to_file(file)


def read_contents(path: Path) -> Contents:
    try:
        from executorch.exir._serialize._program import _flatbuffer_to_program, _get_extended_header
    except ImportError as error:
        raise Refusal(f"Reading a .pte takes the executorch package, which did not load: {error}.") from error
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
        header = _get_extended_header(start)
        if header is None or start[4:8] != IDENTIFIER:
            raise HalfbyteError(f"{path.name} does not start as a .pte does.")
        file.seek(0)
        return Contents(path, header, _flatbuffer_to_program(file.read(header.program_size)))


@dataclass(frozen=True)
class Method:
    name: str
    inputs: list[str]
    outputs: list[str]
    partitions: dict[str, int]  # delegate calls, by backend
    partition_bytes: int  # methods with shared weights each count the same bytes
    operators: list[str]  # what runs outside the delegates


def methods(path: Path) -> list[Method]:
    """Those that compute. The rest only return a constant."""
    program = read_contents(path).program
    named_bytes = sum(program.segments[entry.segment_index].size for entry in program.named_data or ())

    def ports(plan: Any, indices: list[int]) -> list[str]:
        tensors = (plan.values[index].val for index in indices)
        return [f"{tensor.scalar_type.name.lower()} {tensor.sizes}" for tensor in tensors]

    return [
        Method(
            plan.name,
            ports(plan, plan.inputs),
            ports(plan, plan.outputs),
            dict(Counter(delegate.id for delegate in plan.delegates)),
            sum(program.segments[delegate.processed.index].size for delegate in plan.delegates) + named_bytes,
            sorted({operator.name for operator in plan.operators}),
        )
        for plan in program.execution_plan
        if plan.delegates
    ]
