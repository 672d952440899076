"""Which tokens attention may see. Every mask that Python makes, for eager mode or for a program, comes from here.

`queries` [N] and `keys` [T] are positions, as NumPy arrays or as tensors. Each result is a boolean table [N, T].
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def causal[Array: (np.ndarray, Tensor)](queries: Array, keys: Array) -> Array:
    """A token sees itself and those before it."""
    return keys[None, :] <= queries[:, None]


def recent[Array: (np.ndarray, Tensor)](queries: Array, keys: Array, window: int) -> Array:
    """A sliding window: a token sees no further back than `window - 1` positions. This is applied with `causal`."""
    return queries[:, None] - keys[None, :] < window


def additive(visible: Tensor) -> Tensor:
    """What is added to the scores before the softmax: 0 for a visible key, and minus infinity for a hidden one."""
    return torch.where(visible, 0.0, -torch.inf)


def ancestors(parents: Sequence[int]) -> np.ndarray:
    """[N, N], for tokens that form a tree: each sees itself and those above it. A root's parent is -1."""
    visible = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            visible[node] |= visible[parent]
    return visible
