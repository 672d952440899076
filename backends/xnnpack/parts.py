"""The parts of the decoder that are traced for XNNPACK.

All but attention treats each token alike, so one token is traced, and the graph gets a dynamic axis of tokens.
"""

import torch
from torch import Tensor, nn

from runtime.decoder import Block, Decoder, View
from runtime.rope import Rope

HIDDEN = 1e9  # times the distance from the nearest visible slot


@torch.library.custom_op("halfbyte::attend", mutates_args=())
def attend_op(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Stands for ExecuTorch's kernels, which extend the cache and attend to it."""
    raise NotImplementedError


attend_op.register_fake(lambda q, keys, values, mask: torch.empty_like(q))


class FusedAttend(nn.Module):
    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.ops.halfbyte.attend(*inputs)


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

    def forward(self, position: Tensor, mask: Tensor) -> View:
        angles = position * self.rates
        cos, sin = angles.cos(), angles.sin()
        return View(mask, cos * self.q_gains, sin * self.q_gains, cos * self.k_gains, sin * self.k_gains)


class Stem(nn.Module):
    """Everything between the embedding and the first block."""

    slots: Tensor

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        config, context = decoder.config, decoder.context
        self.embed_scale, self.window = decoder.embed_scale, config.window
        ropes = (config.rope, config.local_rope) if config.window else (config.rope,)
        self.turnings = nn.ModuleList(Turning(rope, config.attention_scale, context) for rope in ropes)
        self.register_buffer("slots", torch.arange(context, dtype=torch.float32))

    def forward(self, x: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        """Where a view's mask is just the position, attention is causal."""
        masks = [position] * len(self.turnings)
        if self.window and self.window < len(self.slots):
            ahead = (position * -1.0 + self.slots).reshape(1, -1)
            masks[1] = (ahead * -1.0).clamp_max(0.0) * HIDDEN + (ahead + (self.window - 1.0)).clamp_max(0.0) * HIDDEN
        views = (turning(position, mask) for turning, mask in zip(self.turnings, masks, strict=True))
        return self.embed_scale(x), *(part for view in views for part in view)


def layer(block: Block, x: Tensor, *view: Tensor) -> Tensor:
    return block(x, View(*view))
