"""What recurrent mixers are made of: a state of fixed size, and a convolution over the latest tokens.

Shapes: B batch, N new tokens, C channels, W the convolution's width.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.quantized.taps import Role, optional_tap


@dataclass
class RecurrentState:
    """Tensors by name, whose sizes do not grow with the text. One that is absent is all zeros."""

    tensors: dict[str, Tensor] = field(default_factory=dict)

    def rewind(self, length: int) -> None:
        if length == 0:
            self.tensors = {}

    def select(self, rows: Sequence[int]) -> RecurrentState:
        return RecurrentState({name: tensor[list(rows)] for name, tensor in self.tensors.items()})


class Recurrent(nn.Module):
    """A part of a mixer that keeps one tensor in a `RecurrentState`. A backend puts a part of its own in its place."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        """`shape` is that of the tensor, for one text."""
        super().__init__()
        self.name, self.shape = name, shape

    def recall(self, state: object) -> Tensor | None:
        return None if state is None else cast(RecurrentState, state).tensors.get(self.name)

    def store(self, state: object, tensor: Tensor) -> None:
        if state is not None:
            cast(RecurrentState, state).tensors[self.name] = tensor


class Delay(Recurrent):
    """Gives x [B, N, C] as it was `steps` tokens ago, and so on down to one token ago and to now."""

    def __init__(self, steps: int, channels: int, tapped: bool) -> None:
        super().__init__("history", (steps, channels))
        self.inputs = optional_tap(tapped)

    def forward(self, x: Tensor, state: object) -> list[Tensor]:
        x, past, (steps, _) = self.inputs(x), self.recall(state), self.shape
        window = F.pad(x, (0, 0, steps, 0)) if past is None else torch.cat([past, x], 1)
        self.store(state, window[:, -steps:].clone())
        return [window[:, at : at + x.shape[1]] for at in range(steps + 1)]


class CausalConv(nn.Module):
    """A depthwise convolution over tokens: y[t] = bias + the sum over j < W of weight[j] * x[t - (W - 1) + j]."""

    def __init__(self, channels: int, width: int, bias: bool, tapped: bool = True) -> None:
        """One that is not `tapped` runs in floats on every backend."""
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.delay = Delay(width - 1, channels, tapped)
        terms = width + 1 if bias else width
        self.constants = nn.ModuleList(optional_tap(tapped, Role.CONSTANT) for _ in range(terms))
        self.products = nn.ModuleList(optional_tap(tapped) for _ in range(width))
        self.sums = nn.ModuleList(optional_tap(tapped) for _ in range(terms - 1))

    def forward(self, x: Tensor, state: object) -> Tensor:
        delayed = enumerate(self.delay(x, state))
        total, *terms = (self.products[j](then * self.constants[j](self.weight[:, 0, j])) for j, then in delayed)
        if self.bias is not None:
            terms.append(self.constants[-1](self.bias))
        for term, tap in zip(terms, self.sums, strict=True):
            total = tap(total + term)
        return total
