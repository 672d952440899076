"""Lists what a `.pte` holds, without loading it. This is the runtime's one use of ExecuTorch's program schema."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.errors import Refusal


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
    try:
        from executorch.exir._serialize._program import _flatbuffer_to_program, _get_extended_header
    except ImportError as error:
        raise Refusal(f"Reading a .pte takes the executorch package, which did not load: {error}.") from error
    with path.open("rb") as file:  # the delegates' gigabytes follow the program, and are not read
        size = _get_extended_header(file.read(64)).program_size
        file.seek(0)
        program = _flatbuffer_to_program(file.read(size))

    def ports(plan: Any, indices: list[int]) -> list[str]:
        tensors = (plan.values[index].val for index in indices)
        return [f"{tensor.scalar_type.name.lower()} {tensor.sizes}" for tensor in tensors]

    return [
        Method(
            plan.name,
            ports(plan, plan.inputs),
            ports(plan, plan.outputs),
            dict(Counter(delegate.id for delegate in plan.delegates)),
            sum(program.segments[delegate.processed.index].size for delegate in plan.delegates),
            sorted({operator.name for operator in plan.operators}),
        )
        for plan in program.execution_plan
        if plan.delegates
    ]
