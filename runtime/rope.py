"""Rotary position tables, with the frequency scalings that checkpoints ask for."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.errors import Refusal

# The parameters that each rope_type reads. Any other would be ignored, so it is refused.
SCALINGS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


@dataclass(frozen=True)
class Rope:
    dims: int
    theta: float
    kind: str
    scaling: dict[str, Any]

    @classmethod
    def parse(cls, parameters: dict[str, Any], head_dim: int) -> "Rope":
        scaling = {key: value for key, value in parameters.items() if key != "type"}
        kind, theta = scaling.pop("rope_type"), scaling.pop("rope_theta")
        if kind not in SCALINGS:
            raise Refusal(f"config.json has rope_type {kind!r}; supported: {', '.join(SCALINGS)}.")
        if unknown := sorted(scaling.keys() - SCALINGS[kind]):
            raise Refusal(f"config.json sets {unknown[0]}, which is not implemented for rope_type {kind!r}.")
        return cls(head_dim, float(theta), kind, scaling)

    def frequencies(self) -> Tensor:
        """Radians per position, for each pair of channels."""
        plain = 1.0 / self.theta ** (torch.arange(0, self.dims, 2, device="cpu") / self.dims)
        if self.kind == "default":
            return plain
        slowed = plain / self.scaling["factor"]
        if self.kind == "linear":
            return slowed
        # Llama 3 slows the pairs that turn seldom in its first context, keeps the fast ones, and blends between.
        turns = self.scaling["original_max_position_embeddings"] * plain / (2 * math.pi)
        low, high = self.scaling["low_freq_factor"], self.scaling["high_freq_factor"]
        return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))

    def tables(self, context: int) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines, [context, D], such that RoPE is `x * cos + swap_halves(x) * sin`."""
        angles = torch.arange(context, device="cpu")[:, None] * self.frequencies()
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
