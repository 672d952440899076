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


def optional_norm(wanted: bool, dim: int, eps: float) -> nn.Module:
    return RMSNorm(dim, eps) if wanted else nn.Identity()
