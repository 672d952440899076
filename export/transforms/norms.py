"""Moves a norm's gain g into the layers that read it: (g * x) W^T = x (W diag(g))^T.

A norm whose gain is one commutes with a rotation, since a rotation keeps each token's length. This is the computational
invariance of SliceGPT (Ashkboos et al., 2024).
"""

import torch

from runtime.model.block import Branch
from runtime.model.layers import frozen
from runtime.model.norm import RMSNorm


def fold_norm(branch: Branch) -> None:
    if not isinstance(branch.norm, RMSNorm):
        return
    for reader in branch.mixer.readers:
        reader.assign(reader.weight * branch.norm.weight)
    branch.norm.weight = frozen(torch.ones_like(branch.norm.weight))
