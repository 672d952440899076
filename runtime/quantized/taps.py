"""Taps mark each tensor that a fixed-point backend stores, so that it can be observed or rounded."""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor, nn

DROPPED = 256  # a fixed-point matrix product drops the lowest byte of its sums; see runtime/model/sums.py


class Role(Enum):
    """What a tensor is. A backend picks the kind of encoding by this."""

    ACTIVATION = "activation"
    CONSTANT = "constant"
    CACHE = "cache"
    MASK = "mask"
    SCORES = "scores"
    MASKED_SCORES = "masked scores"
    FRACTION = "fraction"  # lies in [0, 1]
    SIGNED_FRACTION = "signed fraction"  # lies in [-1, 1]
    LOGITS = "logits"


@dataclass(frozen=True)
class Encoding:
    """A static unsigned grid for a whole tensor: value = (code - zero) * scale."""

    scale: float
    zero: int
    bits: int

    @classmethod
    def covering(cls, low: float, high: float, bits: int, symmetric: bool = False) -> Encoding:
        top = 2**bits - 1
        low, high = min(low, 0.0), max(high, 0.0)
        span = 2 * max(-low, high) * top / (top - 1) if symmetric else high - low
        scale = torch.tensor(max(span, 1e-6) / top).item()  # as float32, which is what the file holds
        return cls(scale, 2 ** (bits - 1) if symmetric else round(-low / scale), bits)

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    @property
    def low(self) -> float:
        return -self.zero * self.scale

    @property
    def high(self) -> float:
        return (self.top - self.zero) * self.scale

    def steps(self, x: Tensor) -> Tensor:
        """Codes less the zero point, as floats."""
        return (x / self.scale).round_().clamp_(-self.zero, self.top - self.zero)


class Tap(nn.Module):
    """Passes a tensor on: unchanged, or rounded to its encoding once it has one."""

    sum_step: Tensor | None  # after a matrix product: its sums are first rounded down to multiples of this

    def __init__(self, role: Role = Role.ACTIVATION) -> None:
        super().__init__()
        self.role = role
        self.encoding: Encoding | None = None
        self.float16 = False  # it is stored in that type
        self.register_buffer("sum_step", None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.sum_step is not None:  # half a code is added, so that float error cannot take a whole multiple down
            x = (x / self.sum_step).add_(0.5 / DROPPED).floor_().mul_(self.sum_step)
        if self.float16:
            return x.half().to(x.dtype)
        return x if self.encoding is None else self.encoding.steps(x).mul_(self.encoding.scale)


def optional_tap(wanted: bool, role: Role = Role.ACTIVATION) -> nn.Module:
    """A result that every backend holds as a float needs none."""
    return Tap(role) if wanted else nn.Identity()


def taps(module: nn.Module) -> dict[str, Tap]:
    return {name: tap for name, tap in module.named_modules() if isinstance(tap, Tap)}


def encodings(module: nn.Module) -> dict[str, Encoding]:
    return {name: tap.encoding for name, tap in taps(module).items() if tap.encoding}
