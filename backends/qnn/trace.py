"""Traces the decoder's own modules with `torch.export`: its stem, one block, and its head.

Blocks of one structure share a trace, which the visitors walk once for each of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from runtime.cache import ConcatCache
from runtime.decoder import Attend, Block, Decoder, View
from runtime.layers import weighted
from runtime.model import fork
from runtime.taps import taps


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


class ByHead(nn.Module):
    """Attention one query head at a time. It computes the same, and its scores stay in the HTP's own memory."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.head = attend

    def forward(self, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        group, heads = q.shape[1] // keys.shape[1], []
        for shared in range(keys.shape[1]):
            k, v = keys[:, shared : shared + 1], values[:, shared : shared + 1]
            heads += [self.head(q[:, at : at + 1], k, v, mask) for at in range(shared * group, (shared + 1) * group)]
        return torch.cat(heads, 1)


def stem(decoder: Decoder, tokens: Tensor, mask: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    *window_mask, positions = rest
    return decoder.embed(tokens), *(part for view in decoder.look(positions, mask, *window_mask) for part in view)


def layer(block: Block, x: Tensor, keys: Tensor, values: Tensor, *view: Tensor) -> tuple[Tensor, ...]:
    # The runner copies cache bytes raw, so the past must have the encoding of the new entries.
    cache = ConcatCache(block.self_attn.key(keys), block.self_attn.value(values))
    return block(x, View(*view), cache), *cache.new


def trace(root: nn.Module, function: Callable[..., Any], inputs: Sequence[Tensor], by_head: bool) -> ExportedProgram:
    """Trace `function(root, *inputs)` on shapes alone, with each tap left in the graph as a marker."""
    twin = fork(root)
    for matrix in weighted(twin).values():
        matrix.assign(torch.empty(matrix.shape, device="meta"))
    for name in taps(twin):
        twin.set_submodule(name, Marker(name))
    if by_head and isinstance(twin, Block):
        twin.set_submodule("self_attn.attend", ByHead(twin.self_attn.attend))
    shapes = {name: torch.empty_like(tensor, device="meta") for name, tensor in twin.state_dict().items()}
    twin.load_state_dict(shapes, assign=True)
    return torch.export.export(Part(twin.to("meta"), function), tuple(inputs))
