"""Draws tokens from logits."""

import torch
from torch import Tensor


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One index for each row. Inverting the running sum takes one random number a row, not one a token."""
    totals = probabilities.cumsum(-1)
    targets = torch.rand(*totals.shape[:-1], 1, generator=generator).to(totals.device) * totals[..., -1:]
    return torch.searchsorted(totals, targets, right=True).squeeze(-1).clamp_max_(totals.shape[-1] - 1)
