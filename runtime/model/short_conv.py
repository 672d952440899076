"""LFM2's gated short convolution (Liquid AI, 2025): o(c(x) * conv(b(x) * x'(x))), where b, c, x' and o are linear."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from runtime.model.layers import Linear
from runtime.model.mixer import Mixer
from runtime.model.positions import PositionInputs
from runtime.model.recurrence import CausalConv, RecurrentState
from runtime.quantized.taps import Tap


@dataclass(frozen=True)
class ShortConvConfig:
    width: int  # tokens that the convolution sees
    bias: bool

    @classmethod
    def read(cls, hf: Any) -> ShortConvConfig:
        return cls(hf.conv_L_cache, hf.conv_bias)

    def build(self, dim: int, norm_eps: float) -> ShortConv:
        return ShortConv(self, dim)


class ShortConv(Mixer):
    label = "convolution"
    reader_names, writer_name, linear_reader_name = ("b_proj", "c_proj", "x_proj"), "o_proj", "c_proj"

    def __init__(self, config: ShortConvConfig, dim: int) -> None:
        super().__init__()
        self.b_proj, self.c_proj, self.x_proj, self.o_proj = (Linear(dim, dim, config.bias) for _ in range(4))
        self.conv, self.gated = CausalConv(dim, config.width, config.bias), Tap()

    @property
    def mixed_tap(self) -> Tap:
        return self.gated

    def mix(self, x: Tensor, positions: PositionInputs, state: object = None) -> Tensor:
        return self.gated(self.c_proj(x) * self.conv(self.b_proj(x) * self.x_proj(x), state))

    def settings(self) -> list[object]:
        return []

    def new_state(self, capacity: int) -> RecurrentState:
        return RecurrentState()
