"""What the mixers are told of the new tokens' positions: the attention mask, and the rows of the rotary tables.

Shapes: N new tokens, T past and new tokens, D head size.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from runtime.model.rope import Rope
from runtime.quantized.taps import Role, Tap


class PositionInputs(NamedTuple):
    mask: Tensor  # [1, 1, N, T]: 0 attends, a large negative hides
    q_cos: Tensor  # [1, 1, N, D], like the rest
    q_sin: Tensor
    k_cos: Tensor
    k_sin: Tensor


class RotaryTables(nn.Module):
    """Looks up cosines and sines by position. Those for queries carry the attention scale, which saves an op."""

    def __init__(self, rope: Rope, scale: float, context: int) -> None:
        super().__init__()
        cos, sin = rope.tables(context)
        tables = {"q_cos": cos * scale, "q_sin": sin * scale, "k_cos": cos, "k_sin": sin}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)
        self.tables = nn.ModuleDict({name: Tap(Role.CONSTANT) for name in tables})
        self.mask = Tap(Role.MASK)

    def forward(self, positions: Tensor, mask: Tensor) -> PositionInputs:
        rows = [F.embedding(positions, tap(getattr(self, name)))[:, None] for name, tap in self.tables.items()]
        return PositionInputs(self.mask(mask), *rows)
