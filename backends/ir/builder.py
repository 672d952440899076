"""Builds a graph by walking traced parts of the decoder with a backend's node visitors.

Blocks of one structure share a trace, which is walked once for each of them.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from backends.ir.graph import Graph, Quantization, Tensor
from backends.ir.trace import trace
from runtime.model.layers import Weighted
from runtime.quantized.weights import QuantizedWeight
from runtime.system.errors import Refusal

aten = torch.ops.aten
FOLDED: tuple[Any, ...] = (aten.select.int, aten.exp.default, aten.neg.default, aten.to.dtype)  # of a constant


@dataclass(frozen=True)
class Site:
    """One node of a traced part, at one place in the model."""

    graph: Graph
    root: nn.Module  # the real module that the traced part stands for
    prefix: str  # its path in the decoder
    node: fx.Node
    constants: dict[str, Tensor]  # shared by all methods
    head: int | None = None  # if the node is built for each attention head apart, along its second axis

    @property
    def path(self) -> str:
        """Within `root`, of the module whose code made the node."""
        path, _ = list(self.node.meta["nn_module_stack"].values())[-1]
        return path.removeprefix("root").lstrip(".")

    @property
    def name(self) -> str:
        """The module's path, then the node's name: what an error shows."""
        name = self.prefix + f"{self.path}.{self.node.name}".lstrip(".")
        return name if self.head is None else f"{name}.head{self.head}"

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.node.meta["val"].shape)
        return shape if self.head is None else (shape[0], 1, *shape[2:])

    def add(self, kind: str, inputs: list[Tensor], encoding: Quantization | str | None = None, **params: Any) -> Tensor:
        return self.graph.add(kind, self.name, inputs, self.shape, encoding, **params)

    def constant(self, name: str, build: Callable[[str], Tensor]) -> Tensor:
        if name not in self.constants:
            self.constants[name] = build(name)
        return self.constants[name]


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer that no op has used yet."""

    name: str
    value: Any


def quantized(weight: Weight) -> QuantizedWeight:
    if not isinstance(weight.value, QuantizedWeight):
        raise Refusal(f"{weight.name} is not quantized, and the backend takes integer weights only.")
    return weight.value


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A constant's values. A rehearsal's weights are shapes alone, and give ones that take no memory."""
    if tensor.is_meta:
        tensor = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
    return tensor.cpu().numpy()


class Builder:
    """Adds traced parts to one graph. `constants` is shared by all the graphs of a file."""

    def __init__(self, visitors: Mapping[Any, Callable[..., Any]], constants: dict[str, Tensor]) -> None:
        self.graph, self.visitors, self.constants = Graph(), visitors, constants

    def example(self, tensor: Tensor) -> torch.Tensor:
        is_integer = tensor.plain and not tensor.plain.startswith("float")
        return torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype if is_integer else "float32"), device="meta")

    def add(self, root: nn.Module, prefix: str, function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
        """Add `function(root, *inputs)`, with the weights and encodings of `root`, whose path is `prefix`."""
        program = trace(root, function, [self.example(tensor) for tensor in inputs])
        paths = {**program.graph_signature.inputs_to_parameters, **program.graph_signature.inputs_to_buffers}
        results: dict[fx.Node, Any] = {}
        arguments = iter(inputs)
        for node in program.graph.nodes:
            if node.op == "placeholder":
                path = paths.get(node.name)
                results[node] = next(arguments) if path is None else weight(root, prefix, path.removeprefix("root."))
            elif node.op == "call_function" and node.target != torch.ops.aten._assert_tensor_metadata.default:
                site = Site(self.graph, root, prefix, node, self.constants)
                results[node] = self.visit(site, *fx.map_arg(node.args, results.__getitem__))
        return [results[node] for node in program.graph.output_node().args[0]]

    def visit(self, site: Site, *arguments: Any) -> Any:
        target: Any = site.node.target
        if target is operator.getitem:
            return arguments[0][arguments[1]]
        if target in FOLDED and isinstance(constant := arguments[0], Weight):
            return Weight(f"{constant.name}.{site.node.name}", target(constant.value, *arguments[1:]))
        if target not in self.visitors:
            raise Refusal(f"No visitor builds {target}, which {site.name} needs.")
        return self.visitors[target](site, *arguments, **site.node.kwargs)


def weight(root: nn.Module, prefix: str, path: str) -> Weight:
    owner, _, attribute = path.rpartition(".")
    module = root.get_submodule(owner)
    quantized = module.quantized if isinstance(module, Weighted) and attribute == "weight" else None
    return Weight(prefix + path, quantized or getattr(module, attribute))
