"""The parts of the decoder that are traced for QNN."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backends.ir.blocks import attention_branch
from runtime.model.block import Block, BlockState
from runtime.model.decoder import Decoder
from runtime.model.positions import PositionInputs
from runtime.model.sinks import TokenGain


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
    return x, *(part for kind in decoder.look_up_positions(positions, mask, *window_mask) for part in kind)


def run_block(block: Block, x: Tensor, state: BlockState, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`inputs` are the block's `PositionInputs`, and then the tokens' gain, if they have one yet.

    Returns the stream, and then that gain.
    """
    size = len(PositionInputs._fields)
    gain = TokenGain(*inputs[size:])
    x = block(x, PositionInputs(*inputs[:size]), state, gain)
    return (x,) if gain.value is None else (x, gain.value)


def layer(block: Block, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """As `run_block`. With attention, the past keys and values come first in `inputs`, and the new ones first out."""
    found = attention_branch(block)
    if found is None:
        return run_block(block, x, {}, inputs)
    (name, attention), (keys, values, *rest) = found, inputs
    # The runner copies cache bytes raw, so the past must have the encoding of the new entries.
    cache = ConcatCache(attention.key(keys), attention.value(values))
    outputs = run_block(block, x, {name: cache}, rest)
    return *cache.new, *outputs
