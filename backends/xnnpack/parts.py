"""The parts of the decoder that are traced for XNNPACK.

All but attention treats each token alike, so one token is traced, and the graph gets a dynamic axis of tokens.
"""

import torch
from torch import Tensor, nn

from backends.ir.blocks import run_block
from runtime.model.block import Block
from runtime.model.decoder import Decoder
from runtime.model.positions import PositionInputs
from runtime.model.rope import Rope


@torch.library.custom_op("halfbyte::attend", mutates_args=())
def attend_op(q: Tensor, keys: Tensor, values: Tensor, position: Tensor, window: int, context: int) -> Tensor:
    """Stands for the ops that extend the cache and attend to it."""
    raise NotImplementedError


attend_op.register_fake(lambda q, *_: torch.empty_like(q))


class FusedAttend(nn.Module):
    """Causal attention to the last `window` tokens. In the mask's place it takes the tokens' positions."""

    def __init__(self, window: int, context: int) -> None:
        super().__init__()
        self.window, self.context = window, context

    def forward(self, q: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
        return torch.ops.halfbyte.attend(q, keys, values, position, self.window, self.context)


class Turning(nn.Module):
    """Computes the rows of the rotary tables, so that the file does not grow with the context."""

    rates: Tensor
    q_gains: Tensor
    k_gains: Tensor

    def __init__(self, rope: Rope, scale: float, context: int) -> None:
        super().__init__()
        rates, gains = rope.turns(context)
        for name, vector in {"rates": rates, "q_gains": gains * scale, "k_gains": gains}.items():
            self.register_buffer(name, vector)

    def forward(self, position: Tensor) -> PositionInputs:
        angles = position * self.rates
        cos, sin = angles.cos(), angles.sin()
        return PositionInputs(position, cos * self.q_gains, sin * self.q_gains, cos * self.k_gains, sin * self.k_gains)


class Stem(nn.Module):
    """Everything between the embedding and the first block."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        config, context = decoder.config, decoder.context
        self.embed_scale = decoder.embed_scale
        ropes = (config.rope, config.local_rope) if config.window else (config.rope,)
        self.turnings = nn.ModuleList(Turning(rope, config.attention_scale, context) for rope in ropes)

    def forward(self, x: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        return self.embed_scale(x), *(part for turning in self.turnings for part in turning(position).tables)


def layer(block: Block, x: Tensor, *inputs: Tensor) -> list[Tensor]:
    return run_block(block, x, {}, inputs)
