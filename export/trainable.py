"""Quantized weights that gradient descent can move: rounded going forward, smooth going back."""

from typing import Any

import torch
from torch import Tensor, nn

from runtime.layers import Weighted
from runtime.weights import Grid, QuantizedWeight


class StraightThrough(torch.autograd.Function):
    """weight = (round(latent) - zero) * scale. Written out, because autograd would keep five full-size tensors."""

    @staticmethod
    def forward(context: Any, latent: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        steps = latent.round().to(dtype) if zeros is None else (latent.round() - zeros).to(dtype)
        context.save_for_backward(steps, scales)
        return (steps * scales).to(dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        steps, scales = context.saved_tensors
        return gradient * scales, (gradient * steps).sum(-1, keepdim=True, dtype=torch.float32), None, None


class Trainable(nn.Module):
    """Stands in for a layer's weight. `latent` is each code before rounding, and `stretch` multiplies the scales."""

    def __init__(self, start: QuantizedWeight, wanted: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.start, self.dtype = start, dtype
        self.zeros = None if start.zeros is None else start.zeros[..., None].float()
        codes = self.grid.grouped(start.codes).float()
        exact = self.grid.grouped(wanted) / start.scales[..., None] + (0 if self.zeros is None else self.zeros)
        self.latent = nn.Parameter(exact.clamp(codes - 0.499, codes + 0.499))
        # LPBQ blocks must stay whole multiples of their channel's step, so they stretch together.
        self.stretch = nn.Parameter(torch.ones_like(start.scales[:, :1] if self.grid.lpbq else start.scales))

    @property
    def grid(self) -> Grid:
        return self.start.grid

    def forward(self) -> Tensor:
        scales = (self.start.scales * self.stretch)[..., None]
        return StraightThrough.apply(self.latent, scales, self.zeros, self.dtype).flatten(1)

    @torch.no_grad()
    def project(self) -> None:
        self.latent.clamp_(self.grid.low - 0.499, self.grid.high + 0.499)

    @torch.no_grad()
    def result(self) -> QuantizedWeight:
        codes, scales = self.latent.round().flatten(1).to(torch.int8), self.start.scales * self.stretch
        return QuantizedWeight(self.grid, codes, self.grid.snap(scales), self.start.zeros)


def attach(layer: Weighted, trainable: Trainable) -> None:
    """Until the layer is quantized again."""
    layer.compute(lambda rows: trainable()[rows])
