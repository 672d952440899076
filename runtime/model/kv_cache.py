"""Attention's state: the keys and values of the tokens so far.

Shapes: B batch, K key-value heads, N new tokens, D head size. Keys pass transposed, as the HTP keeps them.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Extendable(Protocol):
    """All that attention asks of a cache. Each backend has its own form."""

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Take new keys [B, K, D, N] and values [B, K, N, D]; return the past followed by them."""


class KVCache:
    """The form for eager mode: one buffer, which is allocated once, so that a step does not copy the past."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.keys: Tensor  # [B, K, capacity, D], like the values. They take their shape from the first entries
        self.values: Tensor

    def allocate(self, like: Tensor) -> None:
        batch, heads, _, dim = like.shape
        self.keys, self.values = like.new_empty(2, batch, heads, self.capacity, dim)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.length == 0:
            self.allocate(values)
        start, self.length = self.length, self.length + values.shape[2]
        self.keys[:, :, start : self.length] = keys.mT
        self.values[:, :, start : self.length] = values
        return self.keys[:, :, : self.length].mT, self.values[:, :, : self.length]

    def rewind(self, length: int) -> None:
        self.length = length

    def select(self, rows: Sequence[int]) -> KVCache:
        chosen = KVCache(self.length + 1)
        chosen.extend(self.keys[list(rows), :, : self.length].mT, self.values[list(rows), :, : self.length])
        return chosen
