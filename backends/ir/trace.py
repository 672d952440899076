"""Traces parts of the decoder with `torch.export`, on shapes alone.

Tracing is the slow part of building a graph. A trace holds no weight and no encoding, so each is made once: blocks
of one structure share it, and so do the rehearsal in preflight and the real lowering.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from runtime.model.decoder import Decoder
from runtime.model.layers import Linear, Weighted, weighted
from runtime.model.model import fork
from runtime.quantized.taps import Tap, taps

# The attributes of a module that quantizing sets, none of which shows in a trace.
NOT_TRACED = {"quantized", "computed", "encoding", "float16", "dynamic", "training"}
TRACES: dict[Hashable, ExportedProgram] = {}


@torch.library.custom_op("halfbyte::tap", mutates_args=())
def tap_op(x: Tensor, name: str) -> Tensor:
    """Stands for a tap in a traced graph. `name` is its path within the traced module."""
    return x.clone()


tap_op.register_fake(lambda x, name: torch.empty_like(x))


class Marker(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.halfbyte.tap(x, self.name)


class Part(nn.Module):
    """A function of a module, as a module."""

    def __init__(self, root: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.root, self.function = root, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.root, *inputs)


def structure(root: nn.Module) -> Iterator[Hashable]:
    """All that a trace of `root` depends on: each module's class and code, its settings, and its tensors' shapes."""
    for path, module in root.named_modules():
        yield path, type(module).__qualname__, type(module).forward
        for name, setting in vars(module).items():
            if not name.startswith("_") and name not in NOT_TRACED:
                yield name, repr(setting)
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            # A weight is gone once quantized, and `shape` has its size. A tap is traced as a marker.
            if not (isinstance(module, Tap) or (isinstance(module, Weighted) and name == "weight")):
                yield name, tensor.shape, tensor.dtype


def trace(root: nn.Module, function: Callable[..., Any], inputs: Sequence[Tensor]) -> ExportedProgram:
    """The graph of `function(root, *inputs)`, with each tap left in it as a marker."""
    key = function, tuple(structure(root)), tuple((x.shape, x.dtype) for x in inputs)
    if key not in TRACES:
        TRACES[key] = export_on_shapes(root, function, inputs)
    return TRACES[key]


def export_on_shapes(root: nn.Module, function: Callable[..., Any], inputs: Sequence[Tensor]) -> ExportedProgram:
    twin = fork(root)
    for matrix in weighted(twin).values():
        matrix.assign(torch.empty(matrix.shape, device="meta"))
        if isinstance(matrix, Linear):
            matrix.dynamic = False  # that rounding is part of the backend's own op
    for name in taps(twin):
        twin.set_submodule(name, Marker(name))
    shapes = {name: torch.empty_like(tensor, device="meta") for name, tensor in twin.state_dict().items()}
    twin.load_state_dict(shapes, assign=True)
    return torch.export.export(Part(twin.to("meta"), function), tuple(inputs))


def replaced[M: nn.Module](module: M, path: str, part: nn.Module) -> M:
    """A shallow copy of `module` that has `part` at `path`."""
    name, _, rest = path.partition(".")
    twin = copy.copy(module)
    twin._modules = {**module._modules, name: replaced(module.get_submodule(name), rest, part) if rest else part}
    return twin


def without_blocks(decoder: Decoder) -> Decoder:
    """The stem and the head, without the blocks' thousands of modules."""
    return replaced(decoder, "layers", nn.ModuleList())
