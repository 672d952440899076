"""Rotary position tables, with the frequency scalings that checkpoints ask for."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.system.errors import Refusal

FIRST_CONTEXT = "original_max_position_embeddings"  # that of the model before it was stretched
YARN_OPTIONS = {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"}
# The parameters that each rope_type reads. Any other would be ignored, so it is refused.
SCALINGS = {
    "default": set(),
    "linear": {"factor"},
    "proportional": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", FIRST_CONTEXT},
    "longrope": {"factor", "short_factor", "long_factor", "attention_factor", FIRST_CONTEXT},
    "yarn": {FIRST_CONTEXT, *YARN_OPTIONS},
}
SHARED = {FIRST_CONTEXT}  # Transformers copies this in whether or not it is used
OPTIONAL = {"proportional": {"factor"}, "longrope": {"factor", "attention_factor"}, "yarn": YARN_OPTIONS}
# These change nothing here. In a text, all of M-RoPE's axes have the same position.
UNUSED = ("type", "mrope_section", "mrope_interleaved", "max_position_embeddings")
PER_PAIR = ("short_factor", "long_factor")
SMALLEST, LARGEST = 1e-30, 1e30  # numbers are used in float32


def positive_number(key: str, value: Any, most: float = LARGEST) -> float:
    if type(value) not in (int, float) or not SMALLEST <= value <= most:
        raise Refusal(f"config.json must give {key} as a number above 0 and at most {most:g}, not {value!r}.")
    return float(value)


def check_scaling(kind: str, scaling: dict[str, Any], pairs: int) -> None:
    if unknown := sorted(scaling.keys() - SCALINGS[kind] - SHARED):
        raise Refusal(f"config.json sets {unknown[0]}, which is not implemented for rope_type {kind!r}.")
    for key in sorted(SCALINGS[kind]):
        value = scaling.get(key)
        if key in PER_PAIR:
            if not isinstance(value, list) or len(value) != pairs:
                raise Refusal(f"config.json must give RoPE's {key} as a list of {pairs} numbers.")
            for factor in value:
                positive_number(f"each of RoPE's {key}", factor)
        elif value is not None or key not in OPTIONAL.get(kind, ()):
            positive_number(f"RoPE's {key}", value)
    if kind == "llama3" and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
        raise Refusal("config.json must give RoPE a high_freq_factor above its low_freq_factor.")
    if kind == "longrope" and scaling[FIRST_CONTEXT] < 2:
        raise Refusal("config.json must give original_max_position_embeddings as 2 or more.")


def yarn_settings(scaling: dict[str, Any], max_positions: int) -> dict[str, Any]:
    """With the defaults of YaRN (Peng et al., 2023), whose gain on cosines and sines is 1 + 0.1 ln(factor)."""
    given = {key: value for key, value in scaling.items() if value is not None}
    settings = {"factor": max_positions / scaling[FIRST_CONTEXT], "beta_fast": 32, "beta_slow": 1} | given
    growth = 0.1 * math.log(max(settings["factor"], 1))
    gain = 1 + growth
    if "mscale" in given and "mscale_all_dim" in given:
        gain = (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
    return {"attention_factor": gain} | settings


@dataclass(frozen=True)
class Rope:
    head_dim: int
    dims: int  # the first this many channels of a head turn
    theta: float
    kind: str
    scaling: dict[str, Any]
    longest: int | None = None  # beyond this many positions, the model does something that is not implemented

    @classmethod
    def parse(cls, parameters: Any, head_dim: int, max_positions: int) -> Rope:
        if not isinstance(parameters, dict):
            raise Refusal(f"config.json must give rope_parameters as an object, not {parameters!r}.")
        scaling = {key: value for key, value in parameters.items() if key not in UNUSED}
        kind = scaling.pop("rope_type", None)
        theta = positive_number("rope_theta", scaling.pop("rope_theta", None))
        share = scaling.pop("partial_rotary_factor", None)
        dims = head_dim if share is None else int(head_dim * positive_number("partial_rotary_factor", share, most=1))
        if not dims or dims % 2:
            raise Refusal(f"config.json's partial_rotary_factor leaves RoPE {dims} channels, and it turns pairs.")
        if kind not in tuple(SCALINGS):
            raise Refusal(f"config.json has rope_type {kind!r}; supported: {', '.join(SCALINGS)}.")
        # Ministral 3 scales its queries up once a text is longer than its first context.
        grows = scaling.pop("llama_4_scaling_beta", None)
        truncate = scaling.pop("truncate", True) if kind == "yarn" else True
        check_scaling(kind, scaling, dims // 2)
        if kind == "proportional":  # the pairs and their rates are those of a whole head, and the slowest stand still
            scaling, dims = {"factor": scaling.get("factor") or 1.0, "pairs": dims // 2}, head_dim
        if kind == "yarn":
            if theta <= 1:
                raise Refusal("config.json must give YaRN a rope_theta above 1.")
            scaling = yarn_settings(scaling, max_positions) | {"truncate": bool(truncate)}
        if kind == "longrope" and scaling.get("attention_factor") is None:
            first = scaling[FIRST_CONTEXT]
            stretch = max(scaling.get("factor") or max_positions / first, 1)
            scaling["attention_factor"] = math.sqrt(1 + math.log(stretch) / math.log(first))
        longest = int(positive_number(FIRST_CONTEXT, scaling.get(FIRST_CONTEXT))) if grows else None
        return cls(head_dim, dims, theta, kind, scaling, longest)

    @classmethod
    def still(cls, head_dim: int) -> Rope:
        """That of a layer without RoPE: no channel turns."""
        return cls(head_dim, dims=0, theta=1.0, kind="default", scaling={})

    def frequencies(self, context: int) -> Tensor:
        """Radians per position, for each pair of channels."""
        plain = 1.0 / self.theta ** (torch.arange(0, self.dims, 2, device="cpu") / self.dims)
        if self.kind == "default":
            return plain
        if self.kind == "longrope":  # a cache cannot change tables midway, so the context length decides
            long = context > self.scaling[FIRST_CONTEXT]
            return plain / torch.tensor(self.scaling["long_factor" if long else "short_factor"], device="cpu")
        slowed = plain / self.scaling["factor"]
        if self.kind == "linear":
            return slowed
        if self.kind == "proportional":
            return slowed * (torch.arange(len(slowed), device="cpu") < self.scaling["pairs"])
        if self.kind == "yarn":
            return torch.lerp(plain, slowed, self.yarn_ramp())
        # Llama 3 slows the pairs that turn seldom in its first context, keeps the fast ones, and blends between.
        turns = self.scaling[FIRST_CONTEXT] * plain / (2 * math.pi)
        low, high = self.scaling["low_freq_factor"], self.scaling["high_freq_factor"]
        return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))

    def yarn_ramp(self) -> Tensor:
        """How far each pair is slowed: not at all if it turns `beta_fast` times in the first context, and fully if it
        turns only `beta_slow` times."""
        scaling = self.scaling
        low, high = (
            self.dims / 2 * math.log(scaling[FIRST_CONTEXT] / (2 * math.pi * scaling[key]), self.theta)
            for key in ("beta_fast", "beta_slow")
        )
        if scaling["truncate"]:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.dims - 1)
        return ((torch.arange(self.dims // 2, device="cpu") - low) / (high - low or 0.001)).clamp(0, 1)

    def turns(self, context: int) -> tuple[Tensor, Tensor]:
        """For each channel, its signed radians per position, and the gain on their cosine and sine."""
        rates = self.frequencies(context)
        rates = torch.cat([-rates, rates, rates.new_zeros(self.head_dim - self.dims)])
        return rates, torch.where(rates == 0, 1.0, self.scaling.get("attention_factor", 1.0))

    def tables(self, context: int) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines, [context, D], such that RoPE is `x * cos + swap_halves(x) * sin`."""
        rates, gains = self.turns(context)
        angles = torch.arange(context, device="cpu")[:, None] * rates
        return angles.cos() * gains, angles.sin() * gains

    def moved(self, x: Tensor, distances: Tensor, context: int) -> Tensor:
        """Vectors [..., N, D] that RoPE has turned, as they would be `distances` [N] positions later. Turns add up."""
        angles = distances[:, None] * self.turns(context)[0].to(x.device)
        return x * angles.cos() + self.swap_halves(x) * angles.sin()

    def swap_halves(self, x: Tensor) -> Tensor:
        """Each channel's partner. A channel that does not turn is its own."""
        half, still = self.dims // 2, [x[..., self.dims :]] if self.dims < self.head_dim else []
        return torch.cat([x[..., half : self.dims], x[..., :half], *still], dim=-1)
