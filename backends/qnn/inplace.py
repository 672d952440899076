"""The decoder with its cache inside it, as `TextLLMRunner` wants: `forward(tokens, position)`."""

import torch
from torch import Tensor, nn

from backends.ir.blocks import attention_branch, run_block
from backends.qnn.parts import stem
from runtime.model.attention import AttentionConfig
from runtime.model.block import Block
from runtime.model.decoder import Decoder


class InPlaceCache(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, config: AttentionConfig, context: int) -> None:
        super().__init__()
        heads, dim = config.n_kv_heads, config.head_dim
        self.register_buffer("keys", torch.empty(1, heads, dim, context, device="meta"))
        self.register_buffer("values", torch.empty(1, heads, context, dim, device="meta"))


class Writer:
    """Extends a cache at the given positions."""

    def __init__(self, cache: InPlaceCache, positions: Tensor) -> None:
        self.cache, self.positions = cache, positions

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        put = torch.ops.aten.index_put_
        keys = put(self.cache.keys, [None, None, None, self.positions], keys)
        return keys, put(self.cache.values, [None, None, self.positions], values)


def add_mask_tables(ends: Decoder, context: int) -> None:
    """What the graph needs to make its own masks. `own_stem` states `runtime.model.masks` in the ops that QNN has."""
    slots = torch.arange(context, dtype=torch.int32).view(1, 1, 1, -1)
    tables = {"slots": slots, "last_seen": slots + (ends.config.window or 0) - 1}
    tables |= {"visible": torch.zeros(slots.shape), "invisible": torch.full(slots.shape, -torch.inf)}
    ends._buffers = {**ends._buffers, **tables}


def own_stem(decoder: Decoder, tokens: Tensor, start: Tensor) -> tuple[Tensor, ...]:
    """The stem of one token, and then its position."""
    position = start.to(torch.int32)
    now, table = position.reshape(1, 1, 1, 1), decoder.get_buffer
    shown, hidden = decoder.positions.mask(table("visible")), decoder.positions.mask(table("invisible"))
    masks = [torch.where(table("slots") <= now, shown, hidden)]
    if decoder.config.window and decoder.config.window < decoder.context:
        masks.append(torch.where(now <= table("last_seen"), shown, hidden))
    return *stem(decoder, tokens.to(torch.int32), *masks, position[None]), position


def own_layer(block: Block, x: Tensor, position: Tensor, *inputs: Tensor) -> list[Tensor]:
    """As `run_block`. A block with attention has been given a `cache`."""
    state = {}
    if found := attention_branch(block):
        assert isinstance(block.cache, InPlaceCache)
        state[found[0]] = Writer(block.cache, position)
    return run_block(block, x, state, inputs)
