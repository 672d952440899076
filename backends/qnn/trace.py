"""Traces the decoder's own modules with `torch.export`: its stem, one block, and its head.

All blocks have one structure, so the visitors walk the one traced block once for each layer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from runtime.activations import hide_padding
from runtime.cache import ConcatCache
from runtime.decoder import Block, Decoder, View
from runtime.layers import HidePadding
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


def stem(decoder: Decoder, tokens: Tensor, mask: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    return decoder.embed_tokens(tokens), *decoder.positions(positions, mask)


def layer(block: Block, x: Tensor, keys: Tensor, values: Tensor, *view: Tensor) -> tuple[Tensor, ...]:
    # The runner copies cache bytes raw, so the past must have the encoding of the new entries.
    cache = ConcatCache(block.self_attn.key(keys), block.self_attn.value(values))
    return block(x, View(*view), cache), *cache.new


@dataclass(frozen=True)
class Traced:
    stem: ExportedProgram
    block: ExportedProgram
    head: ExportedProgram


def trace(decoder: Decoder, count: int) -> Traced:
    """Trace, on shapes alone, for `count` new tokens."""
    config, context = decoder.config, decoder.context
    with torch.device("meta"):
        twin = Decoder(replace(config, n_layers=1), context)
        hide_padding(twin, decoder.padding.tokens if isinstance(decoder.padding, HidePadding) else config.vocab_size)
        twin.to("meta").requires_grad_(False)
        block = twin.layers.pop(0)
        tokens, positions = (torch.empty(1, count, dtype=torch.int32) for _ in range(2))
        mask = torch.empty(1, 1, count, context)
        keys = torch.empty(1, config.n_kv_heads, config.head_dim, context - count)
        values = torch.empty(1, config.n_kv_heads, context - count, config.head_dim)
        x = torch.empty(1, count, config.dim)
        tables = [torch.empty(1, 1, count, config.head_dim) for _ in View._fields[1:]]
    for root in (twin, block):
        for name in taps(root):
            root.set_submodule(name, Marker(name))
    return Traced(
        torch.export.export(Part(twin, stem), (tokens, mask, positions)),
        torch.export.export(Part(block, layer), (x, keys, values, mask, *tables)),
        torch.export.export(Part(twin, Decoder.logits), (x,)),
    )
