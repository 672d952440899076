"""The parts of the decoder that are traced for QNN."""

from typing import cast

import torch
from torch import Tensor

from backends.ir.blocks import attention_branch, run_block
from backends.qnn.recurrent import CountedState
from runtime.model.block import Block
from runtime.model.decoder import Decoder


class ConcatCache:
    """The form of a cache that Qualcomm's runner keeps: the past comes in, and only the new entries go out."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.past = keys, values
        self.new: tuple[Tensor, ...] = ()

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.new = keys, values
        return torch.cat([self.past[0], keys], dim=3), torch.cat([self.past[1], values], dim=2)


def stem(decoder: Decoder, tokens: Tensor, mask: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    """All that comes before the first block: the embedded tokens, then the tensors of each `PositionInputs`."""
    *window_mask, positions = rest
    x = decoder.embed(tokens)
    return x, *(part for kind in decoder.look_up_positions(positions, mask, *window_mask) for part in kind.tables)


def layer(block: Block, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """As `run_block`, with the block's state before `inputs`, and its new state before the results.

    That is attention's keys and values, if it has those. Then come its recurrent parts' tensors, which on the way in
    follow the count of real tokens.
    """
    state: dict[str, object] = {}
    cache, parts, given = None, block.recurrent_parts, iter(inputs)
    if (found := attention_branch(block)) and not found[1].config.borrows:
        name, attention = found
        # The runner copies cache bytes raw, so the past must have the encoding of the new entries.
        state[name] = cache = ConcatCache(attention.key(next(given)), attention.value(next(given)))
    if parts:
        count = next(given)
        for name, part in parts:
            part.store(state.setdefault(name, CountedState(count=count)), next(given))
    outputs = run_block(block, x, state, list(given))
    recurrent = (cast(Tensor, part.recall(state[name])) for name, part in parts)
    return *(cache.new if cache else ()), *recurrent, *outputs
