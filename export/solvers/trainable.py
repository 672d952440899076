"""A quantized weight that gradient descent can move, for distillation and AutoRound.

    weight = (round(latent) - zero point) * scale * stretch

    latent   [out, groups, group size]  each code before it is rounded; trained
    scale    [out, groups]              as the solver chose it; fixed, like the zero point
    stretch  [out, groups]              a factor on the scale, which starts at 1; trained

Rounding has no slope. `Trainable` treats it as the identity in the backward pass, which is the straight-through
estimator (Bengio et al., "Estimating or Propagating Gradients Through Stochastic Neurons", 2013). `Relaxed` leaves it
out, for each code until that is fixed.
"""

from typing import Any

import torch
from torch import Tensor, nn

from runtime.model.layers import Weighted
from runtime.quantized.weights import Grid, QuantizedWeight

UNDER_HALF = 0.499  # a latent value this far from a code still rounds to it


class StraightThrough(torch.autograd.Function):
    """(round(latent) - zeros) * scales. The gradients are by hand: autograd would keep five full-size tensors."""

    @staticmethod
    def forward(context: Any, latent: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        steps = latent.round().to(dtype) if zeros is None else (latent.round() - zeros).to(dtype)
        context.save_for_backward(steps, scales)
        return (steps * scales).to(dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        steps, scales = context.saved_tensors
        for_latent = gradient * scales
        for_scales = (gradient * steps).sum(-1, keepdim=True, dtype=torch.float32)
        return for_latent, for_scales, None, None


class Trainable(nn.Module):
    """Stands in for a layer's weight, and equals `start` until it is trained.

    `unrounded` [out, in] holds the values that the codes of `start` round. It tells how near each code is to flipping.
    """

    def __init__(self, start: QuantizedWeight, unrounded: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.start, self.dtype = start, dtype
        self.zeros = None if start.zeros is None else start.zeros[..., None].float()
        codes = self.grid.grouped(start.codes).float()
        latent = self.grid.grouped(unrounded) / start.scales[..., None] + self.offset
        self.latent = nn.Parameter(latent.clamp(codes - UNDER_HALF, codes + UNDER_HALF))
        # LPBQ blocks must stay whole multiples of their channel's step, so they stretch together.
        self.stretch = nn.Parameter(torch.ones_like(start.scales[:, :1] if self.grid.lpbq else start.scales))

    @property
    def grid(self) -> Grid:
        return self.start.grid

    @property
    def offset(self) -> Tensor | int:
        """The code that stands for a weight of zero."""
        return 0 if self.zeros is None else self.zeros

    def forward(self) -> Tensor:
        scales = (self.start.scales * self.stretch)[..., None]
        return StraightThrough.apply(self.latent, scales, self.zeros, self.dtype).flatten(1)

    @torch.no_grad()
    def result(self) -> QuantizedWeight:
        codes = self.latent.round().flatten(1).to(torch.int8)
        scales = self.grid.snap(self.start.scales * self.stretch)
        return QuantizedWeight(self.grid, codes, scales, self.start.zeros)


class Relaxed(Trainable):
    """Its free codes are real numbers. If it `trains_codes`, all are free at first, and `fix_within` rounds them."""

    def __init__(self, start: QuantizedWeight, dtype: torch.dtype, trains_codes: bool) -> None:
        super().__init__(start, start.dequantize(), dtype)
        self.latent = nn.Parameter(self.latent.detach().round_(), requires_grad=trains_codes)
        self.free = torch.full_like(self.latent, trains_codes, dtype=torch.bool)

    def forward(self) -> Tensor:
        steps = self.latent if self.zeros is None else self.latent - self.zeros
        return (steps * (self.start.scales * self.stretch)[..., None]).to(self.dtype).flatten(1)

    @torch.no_grad()
    def distances(self, stride: int) -> Tensor:
        """From the grid, of every `stride`-th code. That of a fixed code is 0."""
        latent = self.latent.flatten()[::stride].clamp(self.grid.low, self.grid.high)
        return (latent - latent.round()).abs_().mul_(self.free.flatten()[::stride])

    @torch.no_grad()
    def fix_within(self, reach: Tensor) -> None:
        """Fix the codes that are this near to the grid. Those fixed before are put back, since an update moves all."""
        nearest = self.latent.clamp_(self.grid.low, self.grid.high).round()
        self.free &= (self.latent - nearest).abs_() > reach
        torch.where(self.free, self.latent, nearest, out=self.latent)


def attach(layer: Weighted, trainable: Trainable) -> None:
    """Make the layer compute with the trainable weight, until it is quantized again."""
    layer.compute(lambda rows: trainable()[rows])
