"""Draws tokens from logits.

One row is handled in NumPy: its calls cost less than PyTorch's, and wake no threads to compete with an engine's.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from runtime.system.errors import Refusal


def pick(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """One index for each row, given a uniform number for each. Inverting the running sum needs no more than that."""
    totals = probabilities.cumsum(-1)
    targets = uniforms[..., None].to(totals.device) * totals[..., -1:]
    return torch.searchsorted(totals, targets, right=True).squeeze(-1).clamp_max_(totals.shape[-1] - 1)


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    return pick(probabilities, torch.rand(probabilities.shape[:-1], generator=generator))


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0: always the likeliest token
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise Refusal("--temperature must be 0, for greedy text, or a finite number above it.")
        if self.top_k is not None and self.top_k < 1:
            raise Refusal("--top_k must be at least 1.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise Refusal("--top_p must be above 0 and at most 1.")

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The tokens that may be drawn (None: all), and weights in proportion to their chances."""
        tokens = None
        if self.top_k and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        weights = np.exp((logits - logits.max()) / max(self.temperature, 1e-20))  # float32 holds little less
        if self.top_p is None or self.top_p == 1:
            return tokens, weights
        total = weights.sum()
        # Tokens below this floor cannot add up to the share that is cut, so they need not be sorted.
        ranked = np.sort(weights[weights >= total * (1 - self.top_p) / len(weights)])[::-1]
        last = min(int(ranked.cumsum(dtype=np.float64).searchsorted(total * self.top_p)), len(ranked) - 1)
        kept = np.flatnonzero(weights >= ranked[last])
        return kept if tokens is None else tokens[kept], weights[kept]

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        """A token for one row of logits. It takes one random number, whatever the logits are."""
        if not self.temperature:
            return int((logits.numpy() if logits.is_cpu else logits).argmax())
        tokens, weights = self.candidates(logits.numpy(force=True))
        index = int(draw(torch.from_numpy(weights), generator))
        return index if tokens is None else int(tokens[index])


GREEDY = Sampling()
