"""Looks up an embedding's rows on the CPU, with ExecuTorch's own kernel, outside any delegate."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from backends.ir.builder import as_array
from runtime.quantized.weights import Grid, QuantizedWeight

if TYPE_CHECKING:  # it imports ExecuTorch, which quantizing must do without
    from backends import pte


def nibbles(high: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
    """Two 4-bit codes in each byte, as 0 to 15."""
    return (high + 8).view(torch.uint8) * 16 + (low + 8).view(torch.uint8)


@dataclass(frozen=True)
class Table:
    kernel: str
    codes: np.ndarray
    scales: np.ndarray
    grid: Grid

    @classmethod
    def of(cls, weight: QuantizedWeight) -> Table:
        codes, kernel = weight.codes, "embedding_byte"
        if weight.grid.bits == 4 and codes.shape[1] % 2 == 0:  # with an odd width, each code keeps a byte
            codes, kernel = nibbles(codes[:, ::2], codes[:, 1::2]), "embedding_4bit"
        return cls(kernel, as_array(codes), as_array(weight.scales), weight.grid)

    def look_up(self, method: pte.Method, tokens: int, result: int) -> None:
        """`tokens` is int64 [1, N], and `result` float32 [1, N, width]."""
        weight = [method.constant(self.codes), method.constant(self.scales), method.scalar(None)]
        bounds = [method.scalar(self.grid.low), method.scalar(self.grid.high)]
        method.kernel(f"quantized_decomposed::{self.kernel}.out", [*weight, *bounds, tokens, result])
