"""Keeps attention sinks from setting the static ranges of the other tokens.

A sink is a token on which one MLP writes values up to 10,000 times the usual ones, which then stay in the residual
stream (Sun et al., "Massive Activations in Large Language Models", 2024). The first token is always one. Which others
are depends on the text: in Granite, "Hello there" makes two. So the program finds them as it runs.

Every branch reads the stream through an RMSNorm, which ignores a token's overall size. So a token's stream may be
multiplied by any gain u, as long as all that is added to it later is multiplied by u too. A `Limiter` gives

    h = limit / max(limit, the token's largest magnitude)

That is 1 for an ordinary token, and brings a sink down to the limit. The logits are the same whatever h is, apart from
the norms' epsilon, so h may be computed coarsely. u is the product of the token's h so far.

Shapes: B batch, N tokens. Gains are [B, N, 1].
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from runtime.model.mlp import Mlp
from runtime.model.positions import PositionInputs
from runtime.quantized.taps import Role, Tap

if TYPE_CHECKING:
    from runtime.model.block import Branch


@dataclass
class TokenGain:
    """u, on its way through the blocks in one call. It is None before the first limiter."""

    value: Tensor | None = None


@dataclass(frozen=True)
class SinkPlan:
    """What one branch does about sinks."""

    carries: bool = False  # an earlier branch has a limiter, so what this one adds is multiplied by u
    in_mlp: bool = False  # the MLP's own product spikes on sinks, so gains go on its up projection, before that product
    product_limit: float | None = None  # of that product, if u alone does not bring it down
    stream_limit: float | None = None  # of the stream after the branch, for a sink that arises in any other way


class Limiter(nn.Module):
    """Gives h for x [B, N, channels]."""

    limit: Tensor

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.register_buffer("limit", torch.full((1, 1, 1), limit, device="cpu"), persistent=False)
        self.constant, self.magnitudes = Tap(Role.CONSTANT), Tap()
        self.peak, self.out = Tap(), Tap(Role.FRACTION)

    def forward(self, x: Tensor) -> Tensor:
        limit = self.constant(self.limit)
        peak = self.magnitudes(x.abs()).amax(-1, keepdim=True)
        return self.out(limit / self.peak(torch.maximum(peak, limit)))


class Descent(nn.Module):
    """Multiplies the stream, and so its gain u, by h."""

    def __init__(self, carries: bool) -> None:
        super().__init__()
        self.gain, self.out = Tap(Role.FRACTION) if carries else None, Tap()

    def forward(self, x: Tensor, h: Tensor, gain: TokenGain) -> Tensor:
        gain.value = h if self.gain is None or gain.value is None else self.gain(gain.value * h)
        return self.out(x * h)


class SinkPath(nn.Module):
    """Runs a branch as its plan says. It has a tap for each result that the plain branch lacks."""

    def __init__(self, plan: SinkPlan, has_out_norm: bool) -> None:
        super().__init__()
        self.plan = plan
        # A gain on the up projection reaches the stream, unless a norm after the MLP takes it out again.
        self.mlp_passes_gain = plan.in_mlp and not has_out_norm
        if plan.carries:
            self.carried = Tap()
        if plan.product_limit:
            self.product, self.product_limiter, self.limited = Tap(), Limiter(plan.product_limit), Tap()
        self.descends_in_mlp = self.mlp_passes_gain and plan.product_limit is not None
        if self.descends_in_mlp:
            self.before = Descent(plan.carries)
        if plan.stream_limit:
            self.stream_limiter, self.after = Limiter(plan.stream_limit), Descent(plan.carries or self.descends_in_mlp)

    def forward(self, branch: Branch, x: Tensor, positions: PositionInputs, state: object, gain: TokenGain) -> Tensor:
        plan, mixer, normed = self.plan, branch.mixer, branch.norm(x)
        if plan.in_mlp:
            assert isinstance(mixer, Mlp)
            gate, up = mixer.gate(normed), mixer.up_proj(normed)
            if plan.carries and self.mlp_passes_gain:
                up = self.carried(up * gain.value)
            if plan.product_limit:
                h = self.product_limiter(self.product(gate * up))
                up = self.limited(up * h)
                if self.descends_in_mlp:
                    x = self.before(x, h, gain)
            added = branch.out_norm(mixer.project(gate, up))
        else:
            added = branch.out_norm(mixer(normed, positions, state))
        if plan.carries and not self.mlp_passes_gain:
            added = self.carried(added * gain.value)
        x = branch.total(x + added)
        return self.after(x, self.stream_limiter(x), gain) if plan.stream_limit else x
