"""RMSNorm (Zhang and Sennrich, 2019): x / sqrt(mean(x^2) + eps), times a gain for each channel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.quantized.taps import Role, Tap


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim))
        self.gain, self.out = Tap(Role.CONSTANT), Tap()

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.rms_norm(x, self.weight.shape, self.gain(self.weight), self.eps))


class UnitNorm(nn.Module):
    """One without a gain."""

    ones: Tensor

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.register_buffer("ones", torch.ones(dim, device="cpu"), persistent=False)
        self.gain, self.out = Tap(Role.CONSTANT), Tap()

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.rms_norm(x, self.ones.shape, self.gain(self.ones.to(x.dtype)), self.eps))


class NoNorm(nn.Module):
    """For a branch that reads the stream as it is."""

    def __init__(self) -> None:
        super().__init__()
        self.out = Tap()

    def forward(self, x: Tensor) -> Tensor:
        return self.out(x)


class FloatNorm(nn.Module):
    """One that every backend runs in floats, so it has no taps. With a `gain`, it has no weights either."""

    weight: Tensor

    def __init__(self, dim: int, eps: float, gain: float | None = None) -> None:
        super().__init__()
        self.eps = eps
        if gain is None:
            self.weight = nn.Parameter(torch.ones(dim))
        else:
            self.register_buffer("weight", torch.full((dim,), gain, device="cpu"), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


def optional_norm(wanted: bool, dim: int, eps: float) -> nn.Module:
    return RMSNorm(dim, eps) if wanted else nn.Identity()
