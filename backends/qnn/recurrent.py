"""Recurrent parts, in the form that is traced for the HTP.

Each state is an input of the method, and its next value an output, which the runner passes back as it is. A chunk is
padded to N tokens, so the method also takes the `count` of real ones, and the padding leaves every state alone.
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from backends.ir import graph
from backends.ir.builder import Site, Weight
from backends.ir.trace import replaced
from backends.qnn import float16
from runtime.model.block import Block
from runtime.model.delta_net import DeltaRule, Floating, HeadLayout
from runtime.model.recurrence import Delay, Recurrent, RecurrentState


@torch.library.custom_op("halfbyte::row_of", mutates_args=())
def row_of_op(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, for a constant table and an index [1]."""
    raise NotImplementedError


row_of_op.register_fake(lambda table, index: table.new_empty(1, *table.shape[1:]))


def row_of(site: Site, table: Weight, index: graph.Tensor) -> graph.Tensor:
    values = table.value.cpu().numpy()
    source = float16.constant(site, values.astype(np.float16) if table.value.is_floating_point() else values)
    return site.add("Gather", [source, index], source.plain, axis=np.int32(0))


RECURRENT_VISITORS: dict[Any, Any] = {torch.ops.halfbyte.row_of.default: row_of}


@dataclass(kw_only=True)
class CountedState(RecurrentState):
    count: Tensor  # int32 [1]


class HtpDelay(Recurrent):
    latest: Tensor

    def __init__(self, delay: Delay, width: int) -> None:
        super().__init__(delay.name, delay.shape)
        self.inputs = delay.inputs
        # For each count, the rows of the window that are the next history.
        self.register_buffer("latest", (torch.arange(width + 1)[:, None] + torch.arange(delay.shape[0])).int())

    def forward(self, x: Tensor, state: CountedState) -> list[Tensor]:
        (steps, _), width = self.shape, x.shape[1]
        window = torch.cat([self.inputs(self.recall(state)), self.inputs(x)], 1)
        if width == 1:
            self.store(state, window[:, 1:])
        else:
            self.store(state, window.index_select(1, torch.ops.halfbyte.row_of(self.latest, state.count).reshape(-1)))
        return [window[:, at : at + width] for at in range(steps + 1)]


class HtpHeadLayout(HeadLayout):
    """Cuts heads out and stacks them. With tokens along the second of four axes, QNN 2.53 may lose some of them."""

    def split(self, x: Tensor, size: int, copies: int = 1) -> Tensor:
        image = x.unsqueeze(1)
        heads = [image[..., at : at + size] for at in range(0, x.shape[-1], size)]
        return torch.cat([head for head in heads for _ in range(copies)], 1)

    def join(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, at : at + 1] for at in range(x.shape[1])], 3).reshape(1, x.shape[2], -1)


class HtpDeltaRule(Recurrent):
    """`runtime.model.delta_net.delta_chunk`, in products and sums that float16 holds well.

    The triangular system (I - A) d = r is solved by inverting blocks of doubling size. If T inverts the diagonal blocks
    of size b, then T + T (A's entries that join two such blocks) T inverts those of size 2b.
    """

    real: Tensor
    lower: Tensor
    below: Tensor
    joins: Tensor

    def __init__(self, rule: DeltaRule, width: int) -> None:
        super().__init__(rule.name, rule.shape)
        rows, columns = torch.arange(width)[:, None], torch.arange(width)
        sizes = [2**level for level in range((width - 1).bit_length())]
        joins = [(rows // size == columns // size + 1) & (rows // size % 2 == 1) for size in sizes]
        tables = {"lower": rows >= columns, "below": rows > columns}
        for name, table in tables.items():
            self.register_buffer(name, table[None, None].float())
        self.register_buffer("joins", -torch.stack([rows == columns, *joins])[:, None, None].float())
        self.register_buffer("real", (torch.arange(width + 1)[:, None] > columns).float())

    def forward(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: CountedState) -> Tensor:
        # A lower g would leave no less of S, and its sums could overflow.
        matrix, width, g = cast(Tensor, self.recall(state)), q.shape[2], g.clamp_min(float16.VANISHING)
        if width > 1:
            real = torch.ops.halfbyte.row_of(self.real, state.count).reshape(1, 1, width, 1)
            g, beta = g * real, beta * real
        logs = g if width == 1 else self.lower @ g
        left, read = logs.exp(), torch.cat([k, q], 2) @ matrix
        corrections = beta * (v - left * read[:, :, :width])
        keys = k.transpose(2, 3)
        overlaps = q @ keys
        if width > 1:
            fades = (self.lower @ (g * self.below)).exp() * self.lower
            system = beta * (k @ keys) * fades
            inverse = system * self.joins[1] - self.joins[0]
            for level in range(2, len(self.joins)):
                inverse = inverse + inverse @ (system * self.joins[level]) @ inverse
            corrections, overlaps, keys = inverse @ corrections, overlaps * fades, keys * fades[:, :, -1:]
        # What fades from S is added to the correction first. Taken from S by itself, a slow fade would be rounded away.
        self.store(state, matrix + (keys @ corrections + logs[:, :, -1:].expm1() * matrix))
        return left * read[:, :, width:] + overlaps @ corrections


def with_htp_parts(block: Block, width: int) -> Block:
    """A shallow copy, for calls of `width` tokens."""
    for path, part in list(block.named_modules()):
        own: nn.Module | None = None
        match part:
            case Delay():
                own = HtpDelay(part, width)
            case DeltaRule():
                own = HtpDeltaRule(part, width)
            case HeadLayout():
                own = HtpHeadLayout()
            case Floating():
                own = float16.ToFloat16()
        if own:
            block = replaced(block, path, own)
    return block
