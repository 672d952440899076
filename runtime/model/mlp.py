"""The gated MLP (SwiGLU or GeGLU; Shazeer, 2020): down(activation(gate(x)) * up(x))."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.model.layers import Linear
from runtime.model.mixer import Mixer
from runtime.model.positions import PositionInputs
from runtime.quantized.taps import Role, Tap

PARALLEL_CHANNELS = 128  # ranks take this many channels at a time where they can, which suits every kernel


@dataclass(frozen=True)
class MlpConfig:
    hidden_dim: int
    activation: str
    bias: bool

    def build(self, dim: int, norm_eps: float) -> Mlp:
        return Mlp(self, dim)


class Spikes(nn.Module):
    """A side path for the few channels that are far larger than the rest on ordinary tokens.

    Sharing their scale would leave the other channels a few bits, and no gain for each token can help that.
    """

    channels: Tensor
    keep: Tensor

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.register_buffer("channels", torch.tensor(channels, dtype=torch.int32), persistent=False)
        self.register_buffer("keep", torch.ones(width).index_fill_(0, self.channels.long(), 0), persistent=False)
        self.mask, self.kept = Tap(Role.CONSTANT), Tap()
        self.gated, self.projected, self.out = Tap(), Tap(), Tap()

    def forward(self, mlp: Mlp, gate: Tensor, up: Tensor) -> Tensor:
        rest = mlp.down_proj(mlp.gated(gate * self.kept(up * self.mask(self.keep))))
        spikes = self.gated(gate.index_select(2, self.channels) * up.index_select(2, self.channels))
        return self.out(rest + self.projected(F.linear(spikes, mlp.down_proj.matrix().index_select(1, self.channels))))


class Mlp(Mixer):
    label = "MLP"
    reader_names, writer_name, linear_reader_name = ("gate_proj", "up_proj"), "down_proj", "up_proj"

    def __init__(self, config: MlpConfig, dim: int) -> None:
        super().__init__()
        self.config = config
        self.gate_proj = Linear(dim, config.hidden_dim, config.bias)
        self.up_proj = Linear(dim, config.hidden_dim, config.bias)
        self.down_proj = Linear(config.hidden_dim, dim, config.bias)
        self.sigmoid = Tap(Role.FRACTION) if config.activation == "silu" else None
        self.activated, self.gated = Tap(), Tap()
        self.spikes: Spikes | None = None

    @property
    def mixed_tap(self) -> Tap:
        return self.gated

    def gate(self, x: Tensor) -> Tensor:
        gate = self.gate_proj(x)
        if self.sigmoid is None:
            return self.activated(F.gelu(gate, approximate="tanh"))
        return self.activated(gate * self.sigmoid(gate.sigmoid()))  # QNN has no SiLU

    def mix(self, x: Tensor, positions: PositionInputs, state: object = None) -> Tensor:
        return self.gated(self.gate(x) * self.up_proj(x))

    def project(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj(self.gated(gate * up)) if self.spikes is None else self.spikes(self, gate, up)

    def forward(self, x: Tensor, positions: PositionInputs, state: object = None) -> Tensor:
        return self.project(self.gate(x), self.up_proj(x))

    def settings(self) -> list[object]:
        return [self.config.activation]

    def parallel_units(self, parts: int) -> dict[str, int]:
        channels = math.gcd(self.config.hidden_dim, PARALLEL_CHANNELS)
        while self.config.hidden_dim < channels * parts:
            channels //= 2
        return dict.fromkeys((*self.reader_names, self.writer_name), channels)
