"""Grouped-query attention with rotary positions: softmax(q k^T * scale + mask) v.

Shapes: B batch, N new tokens, T past and new tokens, H query heads, K key-value heads, D head size.
"""

from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from runtime.model.kv_cache import Extendable, KVCache
from runtime.model.layers import Linear, Offset, Scale
from runtime.model.mixer import Mixer
from runtime.model.norm import UnitNorm, optional_norm
from runtime.model.positions import PositionInputs
from runtime.model.rope import Rope
from runtime.quantized.taps import Role, Tap
from runtime.system.errors import Refusal


@dataclass(frozen=True)
class AttentionConfig:
    n_heads: int
    n_kv_heads: int
    head_dim: int
    scale: float  # of the scores
    rope: Rope
    window: int | None  # how many positions a token sees, itself included; None: all
    qk_norm: bool
    qkv_bias: bool
    o_bias: bool
    gated: bool = False  # each query has a gate beside it, which multiplies its head's output by a sigmoid
    value_norm: bool = False
    # The last layers may have no keys or values. They borrow those of the last layer of their kind that has some.
    lends: bool = False
    borrows: bool = False

    def build(self, dim: int, norm_eps: float) -> Attention:
        return Attention(self, dim, norm_eps)


class ApplyRotary(nn.Module):
    """Turns each pair of channels by its position's angle (RoPE; Su et al., 2021)."""

    def __init__(self, rope: Rope) -> None:
        super().__init__()
        self.rope = rope
        self.straight, self.crossed, self.out = Tap(), Tap(), Tap()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self.out(self.straight(x * cos) + self.crossed(self.rope.swap_halves(x) * sin))


class NoRotary(nn.Module):
    """Stands for `ApplyRotary` in a layer without RoPE. Its queries still need the scale that the tables carry."""

    def __init__(self, scale: nn.Module) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor, _cos: Tensor, _sin: Tensor) -> Tensor:
        return self.scale(x)


class DotProductAttention(nn.Module):
    """Step by step, so that each result has a tap. On a CPU that is as fast as the fused kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.scores, self.masked = Tap(Role.SCORES), Tap(Role.MASKED_SCORES)
        self.weights, self.out = Tap(Role.FRACTION), Tap()

    def forward(self, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """q [B, H, N, D], which carries the scale; keys [B, K, D, T]; values [B, K, T, D]."""
        B, H, N, D = q.shape
        _, K, _, T = keys.shape
        # The heads that share a key-value head are stacked as rows, so the cache is read once, never repeated.
        scores = self.scores(q.reshape(B, K, -1, D) @ keys).reshape(B, H, N, T)
        weights = self.weights(self.masked(scores + mask).softmax(-1))
        return self.out(weights.reshape(B, K, -1, T) @ values).reshape(B, H, N, D)


class OutputGate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sigmoid, self.out = Tap(Role.FRACTION), Tap()

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.out(x * self.sigmoid(gate.sigmoid()))


class Attention(Mixer):
    label = "attention"
    writer_name = "o_proj"
    rewinds = True

    def __init__(self, config: AttentionConfig, dim: int, norm_eps: float) -> None:
        super().__init__()
        self.config = config
        q_dim, kv_dim = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
        self.q_proj = Linear(dim, 2 * q_dim if config.gated else q_dim, config.qkv_bias)
        self.reader_names = ("q_proj",) if config.borrows else ("q_proj", "k_proj", "v_proj")
        if not config.borrows:
            self.k_proj = Linear(dim, kv_dim, config.qkv_bias)
            self.v_proj = Linear(dim, kv_dim, config.qkv_bias)
        self.o_proj = Linear(q_dim, dim, config.o_bias)
        self.q_norm = optional_norm(config.qk_norm, config.head_dim, norm_eps)
        turns = config.rope.dims > 0
        self.q_rope = ApplyRotary(config.rope) if turns else NoRotary(Scale(config.scale, config.head_dim))
        self.key_offset: Offset | None = None  # centres the keys in the cache's range. The softmax does not see it
        if not config.borrows:
            self.k_norm = optional_norm(config.qk_norm, config.head_dim, norm_eps)
            self.v_norm = UnitNorm(config.head_dim, norm_eps) if config.value_norm else None
            self.k_rope = ApplyRotary(config.rope) if turns else NoRotary(nn.Identity())
            self.key, self.value = Tap(Role.CACHE), Tap(Role.CACHE)
        self.attend = DotProductAttention()
        self.gate = OutputGate() if config.gated else None

    @property
    def mixed_tap(self) -> Tap:
        return self.gate.out if self.gate else self.attend.out

    @property
    def query_tap(self) -> Tap:
        """The last before the scores."""
        return cast(Tap, self.q_rope.get_submodule("out" if self.config.rope.dims else "scale.out"))

    def split_heads(self, x: Tensor, size: int) -> Tensor:
        return x.reshape(*x.shape[:2], -1, size).transpose(1, 2)  # [B, heads, N, size]

    def join_heads(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], -1)  # [B, N, heads * D]

    def mix(self, x: Tensor, positions: PositionInputs, state: object = None) -> Tensor:
        size = self.config.head_dim
        q = self.split_heads(self.q_proj(x), 2 * size if self.gate else size)
        if self.gate:
            q, gate = q[..., :size], q[..., size:]
        q = self.q_rope(self.q_norm(q), positions.q_cos, positions.q_sin)
        if self.config.borrows:
            assert positions.shared
            keys, values = positions.shared.entries
        else:
            keys, values = self.new_entries(x, positions)
            if state is not None:
                keys, values = cast(Extendable, state).extend(keys, values)
            if self.config.lends:
                assert positions.shared
                positions.shared.entries = keys, values
        heads = self.attend(q, keys, values, positions.mask)
        return self.join_heads(self.gate(heads, gate) if self.gate else heads)

    def new_entries(self, x: Tensor, positions: PositionInputs) -> tuple[Tensor, Tensor]:
        """Keys [B, K, D, N] and values [B, K, N, D]."""
        size = self.config.head_dim
        k = self.k_rope(self.k_norm(self.split_heads(self.k_proj(x), size)), positions.k_cos, positions.k_sin)
        keys = self.key(k if self.key_offset is None else self.key_offset(k)).transpose(2, 3)
        if self.v_norm is None:
            return keys, self.split_heads(self.value(self.v_proj(x)), size)
        return keys, self.value(self.v_norm(self.split_heads(self.v_proj(x), size)))

    def settings(self) -> list[object]:
        return [self.config.n_heads, self.config.window, self.config.rope.dims]

    def new_state(self, capacity: int) -> KVCache | None:
        return None if self.config.borrows else KVCache(capacity)

    def state_size(self, tokens: int) -> int:
        return 0 if self.config.borrows else 2 * self.config.n_kv_heads * self.config.head_dim * tokens

    def parallel_units(self, parts: int) -> dict[str, int]:
        """A key-value head stays with the query heads that read it."""
        config = self.config
        if parts > config.n_kv_heads:
            raise Refusal(
                f"This model has {config.n_kv_heads} key-value heads to share out. Use at most that many ranks."
            )
        queries = config.n_heads // config.n_kv_heads * config.head_dim
        rows = 2 * queries if config.gated else queries
        return dict.fromkeys(self.reader_names, config.head_dim) | {"q_proj": rows, "o_proj": queries}
