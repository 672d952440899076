"""Gemma 4's per-layer embeddings: each block gets an input of its own for each token, and a branch that takes it in.

    p_i = (norm(projection_i(the token's embedding)) + sqrt(P) table_i[token]) / sqrt(2)

Shapes: B batch, N tokens, L blocks, P the width of each p_i.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from runtime.model.layers import Embedding, Linear, Scale
from runtime.model.mixer import Mixer
from runtime.model.norm import RMSNorm
from runtime.model.positions import PositionInputs
from runtime.quantized.taps import Tap


class LayerInputs(nn.Module):
    def __init__(self, vocabulary: int, dim: int, layers: int, width: int, norm_eps: float) -> None:
        super().__init__()
        self.width = width
        self.table, self.projection = Embedding(vocabulary, layers * width), Linear(dim, layers * width, bias=False)
        # The published model divides the projection by sqrt(dim). The norm takes that out again, but for its epsilon.
        self.norm = RMSNorm(width, norm_eps * dim)
        self.table_scale, self.total, self.scale = Scale(width**0.5, layers * width), Tap(), Scale(0.5**0.5, width)

    def forward(self, rows: Tensor, embedded: Tensor) -> list[Tensor]:
        """p_i [B, N, P] for each block. `rows` are the table's, which a backend looks up by itself."""
        rows, projected = self.table_scale(rows), self.projection(embedded)
        spans = (slice(start, start + self.width) for start in range(0, rows.shape[-1], self.width))
        return [self.scale(self.total(self.norm(projected[..., span]) + rows[..., span])) for span in spans]


@dataclass(frozen=True)
class InputGateConfig:
    width: int

    def build(self, dim: int, norm_eps: float) -> InputGate:
        return InputGate(dim, self.width)


class InputGate(Mixer):
    """down(gelu(gate(x)) * p_i)."""

    label = "per-layer input"
    reader_names, writer_name = ("gate_proj",), "down_proj"
    delicate_names = ("gate_proj", "down_proj")

    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.gate_proj, self.down_proj = Linear(dim, width, bias=False), Linear(width, dim, bias=False)
        self.activated, self.gated = Tap(), Tap()

    @property
    def mixed_tap(self) -> Tap:
        return self.gated

    def mix(self, x: Tensor, positions: PositionInputs, state: object = None) -> Tensor:
        return self.gated(self.activated(F.gelu(self.gate_proj(x), approximate="tanh")) * positions.layer_input)

    def settings(self) -> list[object]:
        return []
