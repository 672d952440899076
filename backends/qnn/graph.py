"""A QNN graph as plain data: what the visitors build, and what the compiler's process is sent."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Quantization:
    """value = (code - zero) * scale. One scale, or one for each index along `axis`."""

    bits: int
    signed: bool
    scales: np.ndarray  # float32
    zero: int = 0
    axis: int | None = None
    multiples: np.ndarray | None = None  # LPBQ: uint8 [channels, blocks]


@dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    quantization: Quantization | None = None  # None: int32 indices, or a result that awaits its tap
    data: np.ndarray | None = None  # set for constants


@dataclass(frozen=True)
class Op:
    kind: str
    inputs: list[Tensor]
    output: Tensor
    params: dict[str, np.ndarray | np.generic]

    @property
    def name(self) -> str:
        return self.output.name


@dataclass
class Graph:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    def add(
        self,
        kind: str,
        name: str,
        inputs: list[Tensor],
        shape: Iterable[int],
        quantization: Quantization | None = None,
        **params: np.ndarray | np.generic,
    ) -> Tensor:
        output = Tensor(name, tuple(shape), quantization)
        self.ops.append(Op(kind, inputs, output, params))
        return output

    def prune(self) -> None:
        """Drop the ops that no output needs, such as the global rotary tables of a model whose layers are all local."""
        needed = set(self.outputs)
        for op in reversed(self.ops):
            if op.output in needed:
                needed.update(op.inputs)
        self.ops = [op for op in self.ops if op.output in needed]


def fingerprint(graphs: dict[str, Graph]) -> str:
    """A SHA-256 of every op, shape, encoding and weight."""
    digest = hashlib.sha256()

    def absorb(*items: object) -> None:
        for item in items:
            digest.update(np.ascontiguousarray(item).data if isinstance(item, np.ndarray) else repr(item).encode())

    for method, graph in graphs.items():
        absorb(method, [tensor.name for tensor in graph.inputs + graph.outputs])
        for op in graph.ops:
            absorb(op.kind, *op.params, *op.params.values())
            for tensor in [*op.inputs, op.output]:
                absorb(tensor.name, tensor.shape, tensor.data)
                absorb(*(vars(tensor.quantization).values() if tensor.quantization else ()))
    return digest.hexdigest()
