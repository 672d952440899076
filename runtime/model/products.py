"""Float32 matrix products, by the fastest route that PyTorch has."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. On a CPU that goes to MKL, which runs at half the speed of oneDNN on AMD processors."""
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    tracked = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if plain and not tracked and x.numel() and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
