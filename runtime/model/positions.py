"""What the mixers are told of the new tokens: the attention mask, the rows of the rotary tables, and any side inputs.

Shapes: B batch, N new tokens, T past and new tokens, D head size.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from runtime.model.rope import Rope
from runtime.quantized.taps import Role, Tap


@dataclass
class SharedCache:
    """The keys and the values that one layer attended to in this call, which later layers attend to as well."""

    entries: tuple[Tensor, ...] = ()


class PositionInputs(NamedTuple):
    mask: Tensor  # [1, 1, N, T]: 0 attends, a large negative hides
    q_cos: Tensor  # [1, 1, N, D], like the rest
    q_sin: Tensor
    k_cos: Tensor
    k_sin: Tensor
    layer_input: Tensor | None = None  # [B, N, P], in a model with per-layer embeddings
    shared: SharedCache | None = None  # in a model whose last layers have no cache of their own

    @classmethod
    def of(cls, tables: Iterable[Tensor]) -> PositionInputs:
        mask, q_cos, q_sin, k_cos, k_sin = tables
        return cls(mask, q_cos, q_sin, k_cos, k_sin)

    @property
    def tables(self) -> tuple[Tensor, ...]:
        """Those that go by position alone."""
        return self.mask, self.q_cos, self.q_sin, self.k_cos, self.k_sin

    def rows(self, rows: Tensor | slice) -> PositionInputs:
        """For some rows of the batch."""
        layer_input = None if self.layer_input is None else self.layer_input[rows]
        shared = self.shared and SharedCache(tuple(x[rows] for x in self.shared.entries))
        return self._replace(layer_input=layer_input, shared=shared)


TABLES = 5  # how many `tables` those have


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
        return PositionInputs.of([self.mask(mask), *rows])
