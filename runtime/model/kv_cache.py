"""One layer's keys and values. They live outside the decoder, which only asks to extend them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Cache(Protocol):
    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Take new keys [B, H, D, N] and values [B, H, N, D]; return the past followed by them."""


class ConcatCache:
    """The form that a compiled graph has: the past comes in, and only the new entries go out."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.past = keys, values

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.new = keys, values
        return torch.cat([self.past[0], keys], dim=3), torch.cat([self.past[1], values], dim=2)


class BufferCache:
    """The same result for eager decoding, without copying the past at every step."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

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

    def select(self, rows: Sequence[int], length: int) -> "BufferCache":
        """A new cache with the first `length` tokens of these rows, and room for one more."""
        chosen = BufferCache(length + 1)
        chosen.extend(self.keys[list(rows), :, :length].mT, self.values[list(rows), :, :length])
        return chosen
