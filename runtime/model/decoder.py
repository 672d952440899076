"""The one decoder. Float, calibrating, quantized and traced models are this, with modules swapped.

Every arithmetic result passes through a `Tap`, because the HTP stores each in fixed point.
Shapes: B batch, N new tokens, T past and new tokens, H heads, K key-value heads, D head size.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.model.config import ModelConfig
from runtime.model.kv_cache import Cache
from runtime.model.layers import Embedding, Linear, Scale
from runtime.model.rope import Rope
from runtime.quantized.taps import Role, Tap


class View(NamedTuple):
    """What attention needs to know of the new tokens' positions."""

    mask: Tensor  # [1, 1, N, T]: 0 attends, a large negative hides
    q_cos: Tensor  # [1, 1, N, D], like the rest
    q_sin: Tensor
    k_cos: Tensor
    k_sin: Tensor


class Norm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim))
        self.gain, self.out = Tap(Role.CONSTANT), Tap()

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.rms_norm(x, self.weight.shape, self.gain(self.weight), self.eps))


def optional_norm(wanted: bool, dim: int, eps: float) -> nn.Module:
    return Norm(dim, eps) if wanted else nn.Identity()


class Positions(nn.Module):
    """Looks up the rotary tables. Those for queries carry the attention scale, which saves an op per layer."""

    def __init__(self, rope: Rope, scale: float, context: int) -> None:
        super().__init__()
        cos, sin = rope.tables(context)
        tables = {"q_cos": cos * scale, "q_sin": sin * scale, "k_cos": cos, "k_sin": sin}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)
        self.tables = nn.ModuleDict({name: Tap(Role.CONSTANT) for name in tables})
        self.mask = Tap(Role.MASK)

    def forward(self, positions: Tensor, mask: Tensor) -> View:
        rows = [F.embedding(positions, tap(getattr(self, name)))[:, None] for name, tap in self.tables.items()]
        return View(self.mask(mask), *rows)


class Rotate(nn.Module):
    def __init__(self, rope: Rope) -> None:
        super().__init__()
        self.rope = rope
        self.straight, self.crossed, self.out = Tap(), Tap(), Tap()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self.out(self.straight(x * cos) + self.crossed(self.rope.swap_halves(x) * sin))


class Attend(nn.Module):
    """Softmax attention, step by step. On a CPU that is as fast as the fused kernel, and faster in bfloat16."""

    def __init__(self) -> None:
        super().__init__()
        self.scores, self.masked = Tap(Role.SCORES), Tap(Role.MASKED_SCORES)
        self.weights, self.out = Tap(Role.FRACTION), Tap()

    def forward(self, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        B, H, N, D = q.shape
        _, K, _, T = keys.shape
        # The heads that share a key-value head are stacked as rows, so the cache is read once, never repeated.
        scores = self.scores(q.reshape(B, K, -1, D) @ keys).reshape(B, H, N, T)
        weights = self.weights(self.masked(scores + mask).softmax(-1))
        return self.out(weights.reshape(B, K, -1, T) @ values).reshape(B, H, N, D)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        q_dim, kv_dim = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
        self.q_proj = Linear(config.dim, q_dim, config.qkv_bias)
        self.k_proj = Linear(config.dim, kv_dim, config.qkv_bias)
        self.v_proj = Linear(config.dim, kv_dim, config.qkv_bias)
        self.o_proj = Linear(q_dim, config.dim, config.o_bias)
        self.q_norm, self.k_norm = (optional_norm(config.family.qk_norm, self.head_dim, config.norm_eps) for _ in "qk")
        self.q_rope, self.k_rope = Rotate(config.rope), Rotate(config.rope)
        self.key, self.value = Tap(Role.CACHE), Tap(Role.CACHE)
        self.attend = Attend()

    def heads(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], -1, self.head_dim).transpose(1, 2)  # [B, heads, N, D]

    def mix(self, x: Tensor, view: View, cache: Cache | None = None) -> Tensor:
        """Everything before the output projection."""
        q = self.q_rope(self.q_norm(self.heads(self.q_proj(x))), view.q_cos, view.q_sin)
        k = self.k_rope(self.k_norm(self.heads(self.k_proj(x))), view.k_cos, view.k_sin)
        keys, values = self.key(k).transpose(2, 3), self.heads(self.value(self.v_proj(x)))
        if cache is not None:
            keys, values = cache.extend(keys, values)
        return self.attend(q, keys, values, view.mask).transpose(1, 2).reshape(*x.shape[:2], -1)

    def forward(self, x: Tensor, view: View, cache: Cache | None = None) -> Tensor:
        return self.o_proj(self.mix(x, view, cache))


class Spikes(nn.Module):
    """A side path for the few MLP channels that are hundreds of times larger than the rest.

    They fire on the attention sink. Sharing their scale would leave the other channels a few bits.
    """

    channels: Tensor
    keep: Tensor

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.register_buffer("channels", torch.tensor(channels, dtype=torch.int32), persistent=False)
        self.register_buffer("keep", torch.ones(width).index_fill_(0, self.channels.long(), 0), persistent=False)
        self.mask, self.kept = Tap(Role.CONSTANT), Tap()
        self.gated, self.projected, self.out = Tap(), Tap(), Tap()

    def forward(self, mlp: "Mlp", gate: Tensor, up: Tensor) -> Tensor:
        rest = mlp.down_proj(mlp.gated(gate * self.kept(up * self.mask(self.keep))))
        spikes = self.gated(gate.index_select(2, self.channels) * up.index_select(2, self.channels))
        return self.out(rest + self.projected(F.linear(spikes, mlp.down_proj.matrix().index_select(1, self.channels))))


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.dim, config.hidden_dim, config.mlp_bias)
        self.up_proj = Linear(config.dim, config.hidden_dim, config.mlp_bias)
        self.down_proj = Linear(config.hidden_dim, config.dim, config.mlp_bias)
        self.sigmoid = Tap(Role.FRACTION) if config.activation == "silu" else None
        self.activated, self.gated = Tap(), Tap()
        self.spikes: Spikes | None = None

    def gate(self, x: Tensor) -> Tensor:
        gate = self.gate_proj(x)
        if self.sigmoid is None:
            return self.activated(F.gelu(gate, approximate="tanh"))
        return self.activated(gate * self.sigmoid(gate.sigmoid()))  # QNN has no SiLU

    def mix(self, x: Tensor) -> Tensor:
        """Everything before the output projection."""
        return self.gated(self.gate(x) * self.up_proj(x))

    def forward(self, x: Tensor) -> Tensor:
        if self.spikes is not None:
            return self.spikes(self, self.gate(x), self.up_proj(x))
        return self.down_proj(self.mix(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = Norm(config.dim, config.norm_eps)
        self.mlp = Mlp(config)
        self.attention_out_norm = optional_norm(config.family.out_norms, config.dim, config.norm_eps)
        self.mlp_out_norm = optional_norm(config.family.out_norms, config.dim, config.norm_eps)
        self.attended, self.out = Tap(), Tap()

    def forward(self, x: Tensor, view: View, cache: Cache | None = None) -> Tensor:
        x = self.attended(x + self.attention_out_norm(self.self_attn(self.input_layernorm(x), view, cache)))
        return self.out(x + self.mlp_out_norm(self.mlp(self.post_attention_layernorm(x))))


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, context: int) -> None:
        super().__init__()
        self.config, self.context = config, context
        self.embed_tokens = Embedding(config.vocab_size, config.dim)
        self.embed_scale = Scale(config.dim**0.5, config.dim) if config.family.scaled_embedding else nn.Identity()
        self.positions = Positions(config.rope, config.attention_scale, context)
        self.local_positions = Positions(config.local_rope, config.attention_scale, context) if config.window else None
        self.window_mask = Tap(Role.MASK) if config.window else None
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = Norm(config.dim, config.norm_eps)
        self.lm_head = Linear(config.dim, config.vocab_size, bias=False, role=Role.LOGITS)
        self.padding: nn.Module = nn.Identity()

    @property
    def blocks(self) -> Iterator[Block]:
        return (block for block in self.layers if isinstance(block, Block))

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_scale(self.embed_tokens(tokens))

    def look(self, positions: Tensor, mask: Tensor, window_mask: Tensor | None = None) -> list[View]:
        """The view of layers that see everything, then that of layers with a window, if the model has any."""
        full = self.positions(positions, mask)
        if self.local_positions is None or self.window_mask is None:
            return [full]
        narrowed = full.mask if window_mask is None else full.mask + self.window_mask(window_mask)
        return [full, self.local_positions(positions, narrowed)]

    def views(self, count: int, start: int = 0, pads: Tensor | None = None) -> list[View]:
        """Each layer's causal view of `count` tokens after `start` others. Row i opens with `pads[i]` of filler."""
        device, dtype, window = self.device, self.norm.weight.dtype, self.config.window
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        hidden = torch.full((1, 1, count, start + count), -torch.inf, device=device)
        positions = torch.arange(start, start + count, device=device)[None]
        mask = hidden.triu(start + 1)
        if pads is not None:  # filler sees only itself, and nothing sees filler
            filler = torch.arange(start + count, device=device) < pads[:, None, None, None]
            mask = torch.where(filler, mask + hidden.tril(start - 1), mask)
            positions = (positions - pads[:, None]).clamp_min(0)
        views = self.look(positions, mask, hidden.tril(start - window) if window else None)
        views = [View(*(part.to(dtype) for part in view)) for view in views]
        return [views[windowed] for windowed in self.config.windowed]

    def hidden(
        self, tokens: Tensor, start: int = 0, caches: Sequence[Cache] | None = None, pads: Tensor | None = None
    ) -> Tensor:
        x = self.embed(tokens)
        for index, view in enumerate(self.views(tokens.shape[1], start, pads)):
            x = self.layers[index](x, view, caches[index] if caches else None)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.padding(self.lm_head(self.norm(hidden)))

    def forward(self, tokens: Tensor, start: int = 0, caches: Sequence[Cache] | None = None) -> Tensor:
        """Logits [B, N, vocabulary] for tokens [B, N]."""
        return self.logits(self.hidden(tokens, start, caches))
