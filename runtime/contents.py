"""Lists what a `.pte` holds, without loading it. This is the runtime's one use of ExecuTorch's program schema."""

import mmap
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
        from executorch.exir._serialize.generated.executorch_flatbuffer.Program import ProgramT
        from executorch.exir.scalar_type import ScalarType
    except ImportError as error:
        raise Refusal(f"Reading a .pte takes the executorch package, which did not load: {error}.") from error
    with path.open("rb") as file:
        program = ProgramT.InitFromPackedBuf(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0)

    def ports(plan: Any, indices: Any) -> list[str]:
        tensors = (plan.values[index].val for index in indices)
        return [f"{ScalarType(tensor.scalarType).name.lower()} {tensor.sizes.tolist()}" for tensor in tensors]

    return [
        Method(
            plan.name.decode(),
            ports(plan, plan.inputs),
            ports(plan, plan.outputs),
            dict(Counter(delegate.id.decode() for delegate in plan.delegates)),
            sum(program.segments[delegate.processed.index].size for delegate in plan.delegates),
            sorted({operator.name.decode() for operator in plan.operators or ()}),
        )
        for plan in program.executionPlan
        if plan.delegates
    ]
