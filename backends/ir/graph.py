"""A graph as plain data: what the visitors build, and what a backend's compiler is given."""

import hashlib
import math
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
    quantization: Quantization | None = None
    data: np.ndarray | None = None  # set for constants
    plain: str | None = None  # the type of one that is not quantized; with neither, it is a result that awaits its tap

    @property
    def encoding(self) -> Quantization | str | None:
        """What an op that only moves its values passes on."""
        return self.quantization or self.plain

    @property
    def dtype(self) -> str:
        """As ExecuTorch holds an input or an output."""
        return f"uint{self.quantization.bits}" if self.quantization else str(self.plain)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * (self.quantization.bits if self.quantization else 32) // 8


@dataclass(frozen=True)
class Op:
    kind: str
    inputs: list[Tensor]
    output: Tensor
    params: dict[str, np.ndarray | np.generic]
    stage: int = 0  # a graph can be cut between stages

    @property
    def name(self) -> str:
        return self.output.name


@dataclass
class Graph:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    buffers: dict[Tensor, Tensor] = field(default_factory=dict)  # state kept between calls, and its next value
    taps: dict[str, Tensor] = field(default_factory=dict)  # by their path in the decoder
    stage: int = 0  # of the ops being added

    def add(
        self,
        kind: str,
        name: str,
        inputs: list[Tensor],
        shape: Iterable[int],
        encoding: Quantization | str | None = None,
        **params: np.ndarray | np.generic,
    ) -> Tensor:
        """`encoding` is the result's quantization, or its plain type."""
        plain, quantization = (encoding, None) if isinstance(encoding, str) else (None, encoding)
        return self.append(kind, inputs, Tensor(name, tuple(shape), quantization, plain=plain), **params)

    def append(self, kind: str, inputs: list[Tensor], output: Tensor, **params: np.ndarray | np.generic) -> Tensor:
        self.ops.append(Op(kind, inputs, output, params, self.stage))
        return output

    def find(self, name: str) -> Tensor | None:
        """The result of an op that was added before."""
        return next((op.output for op in self.ops if op.name == name), None)

    def prune(self) -> None:
        """Drop the ops that no output needs, such as the global rotary tables of a model whose layers are all local."""
        needed = {*self.outputs, *self.buffers.values()}
        for op in reversed(self.ops):
            if op.output in needed:
                needed.update(op.inputs)
        self.ops = [op for op in self.ops if op.output in needed]

    def hollow(self) -> Graph:
        """Its inputs and outputs alone."""
        return Graph(self.inputs, self.outputs)

    def part(self, stages: range) -> Graph:
        """The ops of these stages. Whatever crosses its edges becomes an input or an output."""
        ops = [op for op in self.ops if op.stage in stages]
        made = {op.output for op in ops}
        buffers = {state: updated for state, updated in self.buffers.items() if updated in made}
        read = dict.fromkeys(tensor for op in ops for tensor in op.inputs if tensor.data is None)
        wanted = {*self.outputs, *(tensor for op in self.ops if op.stage not in stages for tensor in op.inputs)}
        inputs = [tensor for tensor in read if tensor not in made and tensor not in buffers]
        # QNN lists outputs in the order that ops produce them.
        return Graph(inputs, [op.output for op in ops if op.output in wanted], ops, buffers)


def fingerprint(graphs: dict[str, Graph]) -> str:
    """A SHA-256 of every op, shape, encoding and weight."""
    digest, seen = hashlib.sha256(), set()

    def absorb(*items: object) -> None:
        for item in items:
            digest.update(item.ravel("K").data if isinstance(item, np.ndarray) else repr(item).encode())

    for method, graph in graphs.items():
        absorb(method, [tensor.name for tensor in graph.inputs + graph.outputs])
        for op in graph.ops:
            absorb(op.kind, *op.params, *op.params.values())
            for tensor in [*op.inputs, op.output]:
                absorb(tensor.name)
                if tensor not in seen:
                    seen.add(tensor)
                    absorb(tensor.shape, tensor.plain, tensor.data)
                    absorb(*(vars(tensor.quantization).values() if tensor.quantization else ()))
    return digest.hexdigest()
