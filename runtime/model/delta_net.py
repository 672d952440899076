"""The gated delta net (Yang et al., "Gated Delta Networks", 2024), as Qwen3.5 has it.

Each head keeps a matrix S [K, V] that maps keys to values. A token first lets it fade, then corrects what it holds for
the token's key, and then reads it with the query:

    S <- exp(g) S,    d = beta (v - S^T k),    S <- S + k d^T,    o = S^T q

Keys and queries have length 1, g <= 0, and beta lies between 0 and 1.

Shapes: B batch, N new tokens, H heads, K key size, V value size.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.model.layers import Linear
from runtime.model.mixer import Mixer
from runtime.model.norm import FloatNorm
from runtime.model.positions import PositionInputs
from runtime.model.recurrence import CausalConv, Recurrent, RecurrentState
from runtime.quantized.taps import Role, Tap
from runtime.system.errors import Refusal

CHUNK = 64  # tokens that eager mode takes at once
LENGTH_EPS = 1e-6  # added to a key's or a query's squared length


@dataclass(frozen=True)
class DeltaNetConfig:
    n_key_heads: int
    n_heads: int  # of values
    key_dim: int
    value_dim: int
    conv_width: int

    @classmethod
    def read(cls, hf: Any) -> DeltaNetConfig:
        if hf.linear_num_value_heads % hf.linear_num_key_heads:
            raise Refusal("config.json: linear_num_value_heads must be a multiple of linear_num_key_heads.")
        if hf.hidden_act != "silu":
            raise Refusal(f"config.json has hidden_act {hf.hidden_act!r}, and a delta net is implemented with silu.")
        sizes = hf.linear_key_head_dim, hf.linear_value_head_dim, hf.linear_conv_kernel_dim
        return cls(hf.linear_num_key_heads, hf.linear_num_value_heads, *sizes)

    def build(self, dim: int, norm_eps: float) -> DeltaNet:
        return DeltaNet(self, dim, norm_eps)


def delta_chunk(matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the next S, for several tokens at once. All but S are [B, H, N, any].

    Let f_i be what is left of S at token i, and F_ij what is left then of token j's correction. Unrolling S gives

        d_i = beta_i (v_i - f_i S^T k_i - the sum over j < i of F_ij (k_i . k_j) d_j)

    which is a triangular system for the corrections d.
    """
    ones = g.new_ones(g.shape[2], g.shape[2])
    fades = (g * ones.tril(-1)).cumsum(2).exp() * ones.tril()  # F. Differences of one running sum would lose digits
    left = g.cumsum(2).exp()
    system, misses = beta * (k @ k.mT) * fades, beta * (v - left * (k @ matrix))
    corrections = torch.linalg.solve_triangular(system, misses, upper=False, unitriangular=True)
    outputs = left * (q @ matrix) + ((q @ k.mT) * fades) @ corrections
    return outputs, left[:, :, -1:] * matrix + (k.mT * fades[:, :, -1:]) @ corrections


class DeltaRule(Recurrent):
    """Takes q, k, v, g and beta [B, H, N, any]. Gives o [B, H, N, V]."""

    def __init__(self, config: DeltaNetConfig) -> None:
        super().__init__("matrix", (config.n_heads, config.key_dim, config.value_dim))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: object) -> Tensor:
        inputs = (x.float().split(CHUNK, 2) for x in (q, k, v, g, beta))
        matrix, outputs = self.recall(state), []
        if matrix is None:
            matrix = torch.zeros(len(q), *self.shape, device=q.device)
        with torch.autocast(q.device.type, enabled=False):
            for chunk in zip(*inputs, strict=True):
                output, matrix = delta_chunk(matrix, *chunk)
                outputs.append(output)
        self.store(state, matrix)
        return torch.cat(outputs, 2).to(v.dtype)


class HeadLayout(nn.Module):
    def split(self, x: Tensor, size: int, copies: int = 1) -> Tensor:
        """From [B, N, heads * size] to [B, heads * copies, N, size]."""
        heads = x.reshape(*x.shape[:2], -1, size)
        if copies > 1:
            heads = torch.cat([heads] * copies, -1).reshape(*x.shape[:2], -1, size)
        return heads.transpose(1, 2)

    def join(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], -1)


class Floating(nn.Identity):
    """Marks where values go on as floats, even on a backend of fixed point. They stay so up to the next tap."""


class DeltaNet(Mixer):
    label = "delta net"
    reader_names, writer_name = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), "out_proj"
    delicate_names = ("in_proj_b", "in_proj_a")

    def __init__(self, config: DeltaNetConfig, dim: int, norm_eps: float) -> None:
        super().__init__()
        self.config = config
        keys, values, size = config.n_key_heads * config.key_dim, config.n_heads * config.value_dim, config.key_dim
        self.in_proj_qkv, self.in_proj_z = Linear(dim, 2 * keys + values, False), Linear(dim, values, False)
        self.in_proj_b, self.in_proj_a = Linear(dim, config.n_heads, False), Linear(dim, config.n_heads, False)
        self.out_proj = Linear(values, dim, False)
        self.A_log, self.dt_bias = (nn.Parameter(torch.empty(config.n_heads)) for _ in range(2))
        # Heads differ too much in size to share one fixed range, so all from the convolution to the norm is floats.
        self.floating, self.heads = Floating(), HeadLayout()
        self.conv1d = CausalConv(2 * keys + values, config.conv_width, bias=False, tapped=False)
        self.unit = FloatNorm(size, LENGTH_EPS / size, gain=size**-0.5)
        self.rule = DeltaRule(config)
        # The published model divides its queries by sqrt(K). This norm takes that out again, but for its epsilon.
        self.norm = FloatNorm(config.value_dim, norm_eps * size)
        self.normed, self.sigmoid, self.activated, self.gated = Tap(), Tap(Role.FRACTION), Tap(), Tap()

    @property
    def mixed_tap(self) -> Tap:
        return self.gated

    def mix(self, x: Tensor, positions: PositionInputs, state: object = None) -> Tensor:
        config, split = self.config, self.heads.split
        keys, z = config.n_key_heads * config.key_dim, self.in_proj_z(x)
        a, b, qkv = (self.floating(layer(x)) for layer in (self.in_proj_a, self.in_proj_b, self.in_proj_qkv))
        qkv = self.conv1d(qkv, state)
        qkv = qkv * qkv.sigmoid()
        copies = config.n_heads // config.n_key_heads
        q, k = (self.unit(split(qkv[..., at : at + keys], config.key_dim, copies)) for at in (0, keys))
        v = split(qkv[..., 2 * keys :], config.value_dim)
        g, beta = split(F.softplus(a + self.dt_bias) * -self.A_log.exp(), 1), split(b.sigmoid(), 1)
        read = self.normed(self.heads.join(self.norm(self.rule(q, k, v, g, beta, state))))
        return self.gated(read * self.activated(z * self.sigmoid(z.sigmoid())))

    def settings(self) -> list[object]:
        return [self.config.n_key_heads]

    def new_state(self, capacity: int) -> RecurrentState:
        return RecurrentState()
